"""Equilibrium propagation as an objective: a force and a cost in, summed gradients out."""

import difflib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from samestep.data.micro_batches import MicroBatch
from samestep.engine import objective
from samestep.eqprop import cosine
from samestep.eqprop.autodiff import AutoCost, AutoField, Function
from samestep.eqprop.config import TRANSFORMER_ONLY, EqpropConfig
from samestep.eqprop.estimators import Adjoint, Anchor, Nudged
from samestep.eqprop.field import ByHand, Cost, Field, row_norms
from samestep.eqprop.free import after_t1, residual, settle
from samestep.eqprop.loop import Graphs
from samestep.eqprop.nudged import respond
from samestep.eqprop.stability import Monitor, in_keywords, jacobian_penalty, residual_penalty
from samestep.errors import UsageError
from samestep.graph import leaves

Rule = Literal["eqprop", "adjoint", "bptt"]
Sums = dict[str, Tensor | float]


class Objective(objective.Objective[MicroBatch]):
    """Trains a network whose output is the state at which a force vanishes. Give it to `Stepper.backward`.

    Samples are pairs (input, target). A row's force and cost must not depend on the other rows.

    Args:
        force: `force(z, x)` returns dz/dt, shaped like the states z [rows, ...]. Usually a module.
        cost: `cost(z, targets)` returns losses [rows] or [rows, ...], which a step averages. It may have weights.
        state: The shape of one row's state, which starts at zero. Default: that of x.
        embed: Makes x from the inputs, once for all iterations. Default: x is the inputs.
        decay: How strongly the force pulls z to zero: F = -decay·z + G. The solvers scale their steps by it, and
            the Jacobian penalty shrinks ∂G/∂z.
        rule: `adjoint` and `bptt` are the exact rules to compare with.
        seed: Decides the penalty's noise.
        options: The flags of `--rule eqprop`, with underscores. `jacreg` defaults to 0, so that the gradient is
            that of the cost alone.
    """

    sums = (*objective.Objective.sums, *Monitor.sums, *cosine.SUMS)

    def __init__(
        self,
        force: Function | ByHand,
        cost: Function | ByHand,
        *,
        state: int | Sequence[int] | None = None,
        embed: Callable[[Tensor], Tensor] | None = None,
        decay: float = 1.0,
        rule: Rule = "eqprop",
        seed: int = 0,
        **options: Any,
    ) -> None:
        if rule not in ("eqprop", "adjoint", "bptt"):
            raise UsageError(f"the rule must be eqprop, adjoint or bptt, not {rule!r}")
        if not isinstance(decay, int | float) or not 0 < decay < math.inf:
            raise UsageError(f"decay must be a finite number above 0, not {decay!r}")
        for name, function in (("force", force), ("cost", cost)):
            if not callable(function) and not isinstance(function, ByHand):
                raise UsageError(f"the {name} must be a module or a function, not {function!r}")
        self._shape = None if state is None else tuple(state) if isinstance(state, Sequence) else (state,)
        if not all(isinstance(size, int) and size > 0 for size in self._shape or ()):
            raise UsageError(
                f"state must be the shape of one row's state, such as 64 or (8, 8), not {state!r}"
            )
        self._by_hand = isinstance(force, ByHand) and isinstance(cost, ByHand)
        self.config = EqpropConfig(**options) if self._by_hand else _users_config(options)
        self.model = nn.ModuleList(each for each in (force, cost, embed) if isinstance(each, nn.Module))
        self.metrics: dict[str, float] = {}
        """The last step's residual, iterations and so on, as in a run's metrics.jsonl. The same on every rank."""
        self.monitor = Monitor(self.config)
        self._force, self._cost, self._embed, self._decay = force, cost, embed, decay
        self._rule, self._seed, self._checked = rule, seed, False
        # A user's Python may do something else at each call, which a replayed graph would miss.
        self._graphs = Graphs() if self._by_hand else None

    @torch.no_grad()
    def settle(self, inputs: Tensor) -> Tensor:
        """The states at rest for these inputs. Warns if some do not settle."""
        rest = settle(self._field(inputs), self.config)
        if count := int(self.monitor.unsettled(rest.residual).sum()):
            warnings.warn(
                f"The force did not settle for {count} of {len(inputs)} rows, whose residual is up to "
                f"{float(rest.residual.max()):.1e}. Try a smaller eps with a higher t1max, or training with jacreg",
                RuntimeWarning,
                stacklevel=3,
            )
        return rest.state

    def __call__(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The summed cost of (inputs, targets) and the count of targets, as `Stepper.evaluate` takes them."""
        inputs, targets = batch
        z = self.settle(inputs)
        cost = self._cost_of(targets, z)
        with torch.no_grad():
            return cost(z).sum(), cost.counts.sum()

    def evaluate(self, batch: MicroBatch) -> Sums:
        loss, targets = self((batch.inputs, batch.targets))
        return {"loss": loss, "targets": targets}

    def gradients(self, batch: MicroBatch) -> Sums:
        return self._through_time(batch) if self._rule == "bptt" else self._at_rest(batch)

    def finish_step(self, step: int, totals: Mapping[str, float]) -> dict[str, float]:
        self.metrics = self.monitor.finish_step(step, totals)
        if self._measures_cosine(step):
            self.metrics["cosine"] = cosine.cosine(*(totals[name] for name in cosine.SUMS))
        return self.metrics

    def advice(self) -> str | None:
        return self.monitor.advice and in_keywords(self.monitor.advice)

    def state_dict(self) -> dict[str, float]:
        return self.monitor.controller.state_dict()

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.monitor.controller.load_state_dict(state)

    def _at_rest(self, batch: MicroBatch) -> Sums:
        """Equilibrium propagation or the exact adjoint. Neither keeps anything of the path to the fixed point."""
        config = self.config
        with self._without_autograd():
            field = self._field(batch.inputs)
            needs_t1 = config.solver == "euler" or self.monitor.penalty_weights(batch.step)[1] > 0
            t1_state = after_t1(field, config) if needs_t1 else None
            rest = settle(field, config, t1_state, self._graphs)
            probed = self.monitor.probe(batch, field, t1_state)
            cost = self._cost_of(batch.targets, rest.state)
            adjoint, iterations, fell_back = self._adjoint(field, cost, rest.state, rest.residual)

        # The gradient is that of a·F(z*) + ℓ(z*) with a and z* held constant: one pass through the force.
        # Autograd cannot keep what inference mode made, hence the copies.
        field, z = self._field(batch.inputs), rest.state.clone().requires_grad_()
        cost, feedback = self._cost_of(batch.targets, z), field.feedback(z)
        losses = cost(z.detach())
        estimate = (adjoint.clone() * field.force(z, feedback)).sum()
        sums = self._cosine_sums(batch, estimate, z)
        total = estimate + (losses * ~self.monitor.gated(rest.residual)[:, None]).sum()
        t1_state = None if t1_state is None else t1_state.clone()
        _backward(total + self._penalties(batch, field, cost, z, feedback, t1_state), but=z)
        sums |= {"loss": losses.detach().sum(), "targets": cost.counts.sum()}
        sums |= {"free_iterations": rest.iterations.sum(), "nudged_iterations": iterations}
        sums |= {"fallbacks": (rest.fell_back | fell_back).sum()}
        return sums | self.monitor.account(rest.residual, probed)

    def _adjoint(self, field: Field, cost: Cost, z: Tensor, residuals: Tensor) -> tuple[Tensor, ...]:
        """The second phase, for the rows that have something to teach: a, the iterations, and who fell back."""
        taught = ~self.monitor.gated(residuals) & (cost.counts > 0)
        rows, kind = taught.nonzero()[:, 0], Nudged if self._rule == "eqprop" else Adjoint
        if len(rows) == len(z):
            response = respond(kind, Anchor(z, field, field.linearise(z), cost), self.config, self._graphs)
            return response.adjoint, response.iterations.sum(), response.fell_back
        adjoint, iterations, fell_back = torch.zeros_like(z), rows.new_zeros(()), torch.zeros_like(taught)
        if len(rows):  # without graphs, since each count of rows would need its own
            field, z = field.select(rows), z[rows]
            response = respond(kind, Anchor(z, field, field.linearise(z), cost.select(rows)), self.config)
            adjoint[rows], fell_back[rows] = response.adjoint, response.fell_back
            iterations = response.iterations.sum()
        return adjoint, iterations, fell_back

    def _through_time(self, batch: MicroBatch) -> Sums:
        """Backpropagation through the `t1` Euler steps, whose activations it all keeps."""
        field = self._field(batch.inputs)
        state = after_t1(field, self.config)
        cost = self._cost_of(batch.targets, state)
        losses = cost(state)

        x, field = field.x, self._field(batch.inputs)
        field.x, z = x, state.detach().requires_grad_()
        feedback = field.feedback(z)
        with torch.no_grad():
            residuals = residual(row_norms(field.force(z, feedback)), z, self.config.eps)
        total = (losses * ~self.monitor.gated(residuals)[:, None]).sum()
        sums = self._cosine_sums(batch, total, z)
        _backward(total + self._penalties(batch, field, cost, z, feedback, state.detach()), but=z)
        sums |= {"loss": losses.detach().sum(), "targets": cost.counts.sum()}
        sums |= {"free_iterations": len(z) * self.config.t1}
        return sums | self.monitor.account(residuals, residuals[: self.monitor.probed_rows(batch)])

    def _penalties(
        self,
        batch: MicroBatch,
        field: Field,
        cost: Cost,
        z: Tensor,
        feedback: Tensor,
        t1_state: Tensor | None,
    ) -> Tensor:
        """Both penalties, once for each target, since the engine divides by the count."""
        jacreg, resreg = self.monitor.penalty_weights(batch.step)
        penalty = z.new_zeros(len(z))
        if jacreg:
            penalty = penalty + jacreg * jacobian_penalty(feedback, z, batch, self._seed)
        if resreg:
            assert t1_state is not None
            penalty = penalty + resreg * residual_penalty(field, t1_state, self.config.eps)
        return (penalty * cost.counts).sum()

    def _measures_cosine(self, step: int) -> bool:
        return bool(self.config.cosine_every) and step % self.config.cosine_every == 0

    def _cosine_sums(self, batch: MicroBatch, estimate: Tensor, z: Tensor) -> Sums:
        """Compares over the force's weights. The cost's own need no adjoint, and would flatter any estimate."""
        if not self._measures_cosine(batch.step):
            return {}
        with self._without_autograd():
            field, cost = self._field(batch.inputs), self._cost_of(batch.targets, z)
            rest, adjoint = cosine.exact_adjoint(field, cost, z.detach(), self.config)
        exact = (adjoint.clone() * self._field(batch.inputs)(rest.clone())).sum()
        weights = leaves([exact])
        return dict(cosine.products(estimate, exact, weights)) if weights else {}

    def _without_autograd(self) -> Any:
        # Inference mode dispatches thousands of small operations faster, but autograd cannot work within it.
        return torch.inference_mode() if self._by_hand else torch.no_grad()

    def _field(self, inputs: Tensor) -> Field:
        x = inputs if self._embed is None else self._embed(inputs)
        _require_tensor("the input" if self._embed is None else "what embed returns", x)
        if isinstance(self._force, ByHand):
            return self._force.bind(x)
        # The dtype of the force's own numbers, since x may hold ids.
        like = next(
            each
            for each in chain([x], self.model.parameters(), [torch.zeros(())])
            if each.is_floating_point()
        )
        if like.dtype.itemsize < 4:
            raise UsageError(
                f"the gradient is a small difference between two states, which {like.dtype} rounds away"
            )
        shape = (x.shape[1:] if self._shape is None else self._shape) or (1,)
        field = AutoField(self._force, x, x.new_zeros(len(x), *shape, dtype=like.dtype), self._decay)
        if not self._checked:
            field.check()
            self._checked = True
        return field

    def _cost_of(self, targets: Tensor, z: Tensor) -> Cost:
        _require_tensor("the target", targets)
        return (
            self._cost.bind(targets) if isinstance(self._cost, ByHand) else AutoCost(self._cost, targets, z)
        )


def _backward(total: Tensor, but: Tensor) -> None:
    """To every weight that `total` depends on, wherever the user keeps it, and not to the state."""
    if weights := [leaf for leaf in leaves([total]) if leaf is not but]:
        total.backward(inputs=weights)


def _require_tensor(what: str, value: Any) -> None:
    if not isinstance(value, Tensor) or not value.ndim:
        raise UsageError(f"{what} must be one tensor whose first dim is the rows, not {type(value).__name__}")


def _users_config(options: Mapping[str, Any]) -> EqpropConfig:
    known = [each.name for each in fields(EqpropConfig) if each.name not in TRANSFORMER_ONLY]
    for name in options.keys() - known:
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"they are {', '.join(known)}"
        raise UsageError(f"{name} is not an option for a force of your own; {hint}")
    try:
        config = EqpropConfig(**{"jacreg": 0.0, "leak": 0.0, "tf32": False, **options})
    except UsageError as error:
        raise UsageError(in_keywords(str(error))) from None
    if config.holo > 2:
        raise UsageError(
            "holo must be 0 or 2: more copies have complex states, which torch's layers do not take"
        )
    return config
