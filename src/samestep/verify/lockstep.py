"""Comparing with a reference, which rounds differently.

Training magnifies rounding, so two free runs soon need a tolerance that would hide real faults. Here the
reference starts each step from our weights, and its optimizer is given our gradient, once that has been
checked. Errors cannot build up, and no history is kept.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from samestep.data.micro_batches import MicroBatch
from samestep.engine.callback import Callback, StepResult
from samestep.engine.reducer import Reduced
from samestep.mesh.shard import Shard, join
from samestep.models.foreign import stored_buffers
from samestep.run.spec import RunSpec
from samestep.run.trainer import Trainer
from samestep.verify.causes import Finding, explain_factor, explain_rate, explain_samples, ratio_of
from samestep.verify.config import Fault
from samestep.verify.faults import plant
from samestep.verify.observe import Samples, hash_samples
from samestep.verify.plain import PlainLoop
from samestep.verify.plain_update import PlainUpdate, norm, scheduled_rate

# Relative to the reference's figure, or to the norm of its tensor.
TOLERANCES = {
    "loss": 1e-5,
    "gradient": 1e-3,
    "gradient scale": 1e-4,
    "grad_norm": 1e-4,
    "learning rate": 1e-9,
}
TOLERANCES |= {"optimizer state": 1e-4, "update": 1e-3}
BF16_TOLERANCES = {"loss": 2e-3, "gradient": 5e-2, "gradient scale": 1e-2}
MUON_TOLERANCE = 0.15  # torch's Muon orthogonalises in bf16, whatever the recipe says
# A tensor whose gradient cancels to less than this share of the whole is judged against that share.
SMALLEST_SHARE = 1e-3
# bf16 is not blamed for a distance from the fp32 gradient above both this and so many times the reference's own.
BF16_OUTLIER, BF16_HEADROOM = 0.25, 10
ULP = torch.finfo(torch.float32).eps


def tolerances(spec: RunSpec) -> dict[str, float]:
    muon = {"Muon update": MUON_TOLERANCE} if spec.config.update.optimizer == "muon" else {}
    return TOLERANCES | (BF16_TOLERANCES if spec.config.kernels.bf16 else {}) | muon


@dataclass
class Agreement:
    """How a reference compares with the run that it followed."""

    loss: float = math.nan  # the reference's own, at the last step
    errors: dict[str, float] = field(default_factory=dict)  # the largest of each kind
    steps_in_fp32: list[int] = field(default_factory=list)  # where bf16's rounding hid the answer
    finding: Finding | None = None  # the first


def _whole(shards: Iterable[tuple[Shard, Tensor]]) -> dict[str, Tensor]:
    """Copies of the full tensors."""
    pieces = defaultdict(list)
    for shard, values in shards:
        pieces[shard.name].append((shard, values))
    return {name: join(own) for name, own in pieces.items()}


def _relative(distance: float, size: float) -> float:
    return distance / size if size else math.inf if distance else 0.0


def _gradient_errors(
    ours: dict[str, Tensor], theirs: dict[str, Tensor], factor: float = 1
) -> dict[str, float]:
    least = SMALLEST_SHARE * norm(theirs.values())
    return {
        name: _relative(norm([ours[name] / factor - other]), max(norm([other]), least))
        for name, other in theirs.items()
    }


def _factor(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> float:
    """Ours over theirs, along theirs. Rounding points in all directions, so it hardly moves this."""
    along = sum((ours[name] * other).sum(dtype=torch.float64).item() for name, other in theirs.items())
    return ratio_of(along, norm(theirs.values()) ** 2)


def _distance(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> float:
    return _relative(norm(ours[name] - other for name, other in theirs.items()), norm(theirs.values()))


def _close(
    our_loss: float, ours: dict[str, Tensor], loss: float, theirs: dict[str, Tensor], limits: dict[str, float]
) -> bool:
    return (
        abs(ratio_of(our_loss, loss) - 1) <= limits["loss"]
        and abs(_factor(ours, theirs) - 1) <= limits["gradient scale"]
        and all(error <= limits["gradient"] for error in _gradient_errors(ours, theirs).values())
    )


class Follower(Callback):
    """Runs a reference beside a trainer: the plain loop on one rank, DDP on more. Each rank holds everything."""

    def __init__(self, trainer: Trainer, fault: Fault | None) -> None:
        spec, mesh = trainer.spec, trainer.mesh
        assert mesh.tp.size == 1 and (mesh.size == 1 or not spec.config.layout.zero)
        self.trainer, self.config, self.mesh, self._fault = trainer, spec.config, mesh, fault
        self.agreement, self._tolerances = Agreement(), tolerances(spec)
        self._parts = trainer.engine.partition.updated(mesh.rank)
        self._loop = PlainLoop(spec, mesh)
        self._parameters = {
            name: each for name, each in self._loop.model.named_parameters() if each.requires_grad
        }
        self._plain = PlainUpdate(self.config.update, self._parameters, spec.model.is_embedding)
        self._step = 0
        self._samples: Samples = []  # that this rank has read in this step
        self._mean: dict[str, Tensor] = {}  # our gradient, before clipping
        self._used: set[str] = set()  # the parameters that the reference's backward pass reached

    def on_batch(self, step: int, index: int, batch: MicroBatch) -> None:
        self._samples.append((index, self.mesh.dp.index, hash_samples(batch)))

    def on_gradient(self, step: int, reduced: Reduced) -> None:
        """Give the reference the state from which this step started."""
        for name, values in _whole(self.trainer.engine.state(self._parts)["weights"]).items():
            self._parameters[name].data.copy_(values)
        self._loop.buffers = {name: each.clone() for name, each in stored_buffers(self.trainer.model).items()}
        if self._loop.objective:
            self._loop.objective.load_state_dict(self.trainer.objective.state_dict())
        self._step, (_, self._mean) = step, self._means(reduced)

    def after_step(self, step: int, result: StepResult) -> None:
        expected = [(batch.index, 0, hash_samples(batch)) for batch in self._loop.batches(step)]
        read = sorted(tuple(each) for theirs in self.mesh.world.gather_json(self._samples) for each in theirs)
        self._samples = []
        self._note(explain_samples(step, expected, read))
        self._compare_gradient(step, result.row)
        self._compare_update(step, result.row)

    def _means(self, reduced: Reduced) -> tuple[float, dict[str, Tensor]]:
        """The loss and its gradient."""
        loss, targets, *_ = reduced.totals.tolist()
        gradient = _whole(
            (part.shard, part.values(reduced.gradient) / (targets or 1)) for part in self._parts
        )
        return loss / (targets or 1), gradient

    def _note(self, finding: Finding | None) -> None:
        self.agreement.finding = self.agreement.finding or finding

    def _exceeds(self, kind: str, error: float, limit: float) -> bool:
        errors = self.agreement.errors
        errors[kind] = max(errors.get(kind, 0.0), math.inf if math.isnan(error) else error)
        return not error <= limit

    def _judge(
        self, kind: str, error: float, cause: str, why: str, tensor: str | None = None, limit: float = 0.0
    ) -> None:
        limit = limit or self._tolerances[kind]
        if self._exceeds(kind, error, limit):
            message = f"the {kind} is off by {error:.3g} of its size, and {limit:.2g} is allowed: {why}"
            self._note(Finding(self._step, kind, cause, message, tensor))

    @cached_property
    def _in_fp32(self) -> Trainer:
        kernels = replace(self.config.kernels, bf16=False, compile=False)
        trainer = Trainer(replace(self.trainer.spec, config=replace(self.config, kernels=kernels)), self.mesh)
        plant(self._fault, trainer)
        return trainer

    def _compare_gradient(self, step: int, row: dict[str, float]) -> None:
        bf16, limits = bool(self.config.kernels.bf16), self._tolerances
        our_loss, ours = row["loss"], self._mean
        loss, theirs = self._loop.gradient(step, torch.bfloat16 if bf16 else torch.float32)
        self.agreement.loss, self._used = loss, set(theirs)
        if bf16 and not all(self.mesh.world.gather_json(_close(our_loss, ours, loss, theirs, limits))):
            # bf16's rounding has rare large outliers. If that may be the cause, both sides repeat the step in fp32.
            exact_loss, exact = self._loop.gradient(step, torch.float32)
            plausible = _distance(ours, exact) <= max(BF16_OUTLIER, BF16_HEADROOM * _distance(theirs, exact))
            if all(self.mesh.world.gather_json(plausible)):
                self._in_fp32.engine.weights.fill(lambda tensor: self._parameters[tensor.name].data)
                self._in_fp32.buffers.load_state_dict(self._loop.buffers)
                our_loss, ours = self._means(self._in_fp32.engine.gradient(step))
                loss, theirs, limits = exact_loss, exact, TOLERANCES
                self.agreement.steps_in_fp32.append(step)

        # Near zero, the loss and its gradient are small differences of fp32 numbers near one.
        coarsest = _relative(TOLERANCES["loss"], abs(loss)) if math.isfinite(loss) else 0.0
        limits = {kind: max(limit, coarsest) for kind, limit in limits.items()}
        why = "the forward pass or the mean differs"
        self._judge("loss", abs(ratio_of(our_loss, loss) - 1), "forward", why, None, limits["loss"])
        factor = _factor(ours, theirs)
        scaled = factor and abs(factor - 1) > limits["gradient scale"]
        if scaled and max(_gradient_errors(ours, theirs, factor).values()) <= limits["gradient"]:
            self._note(explain_factor(step, self._parts[0].shard.name, factor, self.mesh.size))
        why = "a share is lost or counted twice, or the backward pass differs"
        for name, error in _gradient_errors(ours, theirs).items():
            self._judge("gradient", error, "reduction", why, name, limits["gradient"])
        self._judge("gradient scale", abs(factor - 1), "reduction", why, None, limits["gradient scale"])

    @torch.no_grad()
    def _compare_update(self, step: int, row: dict[str, float]) -> None:
        before = {name: weight.clone() for name, weight in self._parameters.items()}
        for name, weight in self._parameters.items():
            weight.grad = self._mean[name] if name in self._used else None
        lr = scheduled_rate(self.config.update, step, self.config.step.steps)
        error = abs(ratio_of(row["grad_norm"], self._plain.step(lr)) - 1)
        self._judge("grad_norm", error, "norm", "it is added or divided wrongly")
        # Against the peak, since a schedule may end at zero.
        error = _relative(abs(row["lr"] - lr), self.config.update.max_lr or 0)
        if self._exceeds("learning rate", error, self._tolerances["learning rate"]):
            self._note(explain_rate(step, row["lr"], lr, self.mesh.size, None))

        state = self.trainer.engine.state(self._parts)
        weights = state.pop("weights")
        for kind, shards in state.items():
            for name, ours in _whole(shards).items():
                theirs = self._plain.state(kind, name)
                if theirs is None and name not in self._used and not ours.any():
                    continue
                error = math.inf if theirs is None else _relative(norm([ours - theirs]), norm([theirs]))
                self._judge("optimizer state", error, "optimizer", f"clipping or {kind} is wrong", name)
        why = "the gradient and the learning rate agree, so clipping or the optimizer is wrong"
        for name, ours in _whole(weights).items():
            theirs, kind = self._parameters[name], "update"
            # Both results were rounded to fp32, which is not small beside a small step.
            gap, moved, rounding = ours - theirs, theirs - before[name], 2 * ULP * norm([theirs])
            if name in self._plain.by_muon and name in self._used:
                # Orthogonalising blows rounding up in the directions that the momentum lacks, so weigh by it.
                momentum = self._plain.state("momentum", name)
                assert momentum is not None
                weigh = self._mean[name].lerp(momentum, self.config.update.momentum or 0.0)
                kind, rounding = "Muon update", rounding * norm([weigh])
                gap, moved = gap @ weigh.T, moved @ weigh.T
            distance = norm([gap])
            error = 0.0 if distance <= rounding else _relative(distance - rounding, norm([moved]))
            self._judge(kind, error, "optimizer", why, name)
