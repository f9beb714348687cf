"""The three learning rules of the equilibrium transformer."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.engine.objective import IGNORE, MicroBatch, Objective
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.estimators import Adjoint, Anchor, Nudged
from samestep.eqprop.free import FreeField, after_t1, residual, settle
from samestep.eqprop.jacobian import Jacobian
from samestep.eqprop.model import Block, EquilibriumConfig, EquilibriumTransformer
from samestep.eqprop.nudged import EstimatorType, respond
from samestep.eqprop.stability import (
    PROBED_ROWS,
    Controller,
    diagnose,
    jacobian_penalty,
    residual_penalty,
)
from samestep.errors import UsageError

ADVISE_EVERY = 100  # steps between repeats of a warning


def model_config(
    config: EqpropConfig, *, vocab_size: int, dim: int, heads: int, seq: int, qk_norm: bool
) -> EquilibriumConfig:
    return EquilibriumConfig(vocab_size, dim, heads, seq, qk_norm, config.leak, config.eps, config.t1)


def make_rule(
    name: Literal["eqprop", "adjoint", "bptt"], model: EquilibriumTransformer, config: EqpropConfig, seed: int
) -> Objective:
    if name == "bptt":
        return ThroughTime(model, config, seed)
    if name not in ("eqprop", "adjoint"):
        raise UsageError(f"An equilibrium transformer learns by eqprop, adjoint or bptt, not by {name!r}.")
    return AtRest(model, config, seed, Nudged if name == "eqprop" else Adjoint)


class EquilibriumRule(Objective):
    """What the rules share: the penalties, the controller, and the account of each step."""

    model: EquilibriumTransformer
    sums = (
        *Objective.sums,
        *("rows", "residual", "gated", "probed_rows", "residual_t1"),
        *("free_iterations", "nudged_iterations", "fallbacks"),
    )

    def __init__(self, model: EquilibriumTransformer, config: EqpropConfig, seed: int) -> None:
        self.model, self.config, self.seed = model, config, seed
        self.controller = Controller(config, config.jacreg)
        self._advice: str | None = None
        self._advised_at = -math.inf

    def loss(self, batch: MicroBatch) -> Tensor:
        return _token_losses(self.model(batch.inputs), batch.targets).sum()

    def finish_step(self, step: int, totals: Mapping[str, float]) -> dict[str, float]:
        def total(name: str) -> float:
            return totals.get(name, 0.0)

        rows, jacreg = total("rows"), self._weights(step)[0]
        metrics = {name: total(name) / rows for name in ("residual", "free_iterations", "nudged_iterations")}
        metrics |= {"fallbacks": total("fallbacks"), "gated": total("gated"), "jacreg": jacreg}
        if total("probed_rows") > 0:
            metrics["residual_t1"] = total("residual_t1") / total("probed_rows")
            # While the penalty is off its weight has no effect, and must not wind up.
            if jacreg and math.isfinite(metrics["residual_t1"]):
                self.controller.update(metrics["residual_t1"])

        self._advice = None
        if step - self._advised_at >= ADVISE_EVERY:
            self._advice = diagnose(self.config, step, {**metrics, "loss": total("loss")}, rows)
            if self._advice:
                self._advised_at = step
        return metrics

    def advice(self) -> str | None:
        return self._advice

    def state_dict(self) -> dict[str, float]:
        return {"jacreg": self.controller.weight, "smoothed_residual": self.controller.smoothed}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.controller = Controller(self.config, state["jacreg"], state["smoothed_residual"])

    def _weights(self, step: int) -> tuple[float, float]:
        """Of the Jacobian and residual penalties."""
        return (self.controller.weight, self.config.resreg) if step >= self.config.reg_delay else (0.0, 0.0)

    def _probed_rows(self, batch: MicroBatch) -> int:
        """How many of this micro-batch's first rows the controller measures at this step."""
        if not self.config.res_every or batch.step % self.config.res_every:
            return 0
        return max(0, min(len(batch.inputs), PROBED_ROWS - batch.first_row))

    def _penalties(
        self, batch: MicroBatch, block: Block, x: Tensor, z: Tensor, pushed: Tensor, t1_state: Tensor | None
    ) -> Tensor:
        """Both penalties, once for each target, since the trainer divides by the count. `pushed` is G(z)."""
        jacreg, resreg = self._weights(batch.step)
        penalty = z.new_zeros(len(z))
        if jacreg:
            penalty = penalty + jacreg * jacobian_penalty(pushed, z, batch, self.seed)
        if resreg:
            assert t1_state is not None
            penalty = penalty + resreg * residual_penalty(block, t1_state, x, self.config.eps)
        return (penalty * (batch.targets != IGNORE).sum(1)).sum()

    def _gated(self, residuals: Tensor) -> Tensor:
        return residuals > (self.config.res_gate or math.inf)

    def _account(
        self, batch: MicroBatch, losses: Tensor, residuals: Tensor, probed: Tensor
    ) -> dict[str, Tensor | float]:
        return {
            "loss": losses.detach().sum(),
            "targets": (batch.targets != IGNORE).sum(),
            "rows": len(residuals),
            "residual": residuals.sum(),
            "gated": self._gated(residuals).sum(),
            "probed_rows": len(probed),
            # An overflow has to reach the controller as a large number.
            "residual_t1": probed.nan_to_num(1.0).clamp(max=1.0).sum(),
        }


class AtRest(EquilibriumRule):
    """Equilibrium propagation or the exact adjoint. Neither keeps anything of the path to the fixed point."""

    def __init__(
        self, model: EquilibriumTransformer, config: EqpropConfig, seed: int, estimator: EstimatorType
    ) -> None:
        super().__init__(model, config, seed)
        self.estimator = estimator

    def gradients(self, batch: MicroBatch) -> Mapping[str, Tensor | float]:
        model, config = self.model, self.config
        with torch.inference_mode():  # thousands of small operations, which dispatch faster so
            field = FreeField(model.block(), model.embed(batch.inputs), config.sdpa)
            needs_t1 = config.solver == "euler" or self._weights(batch.step)[1] > 0
            t1_state = after_t1(field, config) if needs_t1 else None
            rest = settle(field, config, t1_state)
            probed = self._probe(batch, field, t1_state)

            taught = ~self._gated(rest.residual)
            rows = (taught & (batch.targets != IGNORE).any(1)).nonzero()[:, 0]
            adjoint, fell_back = torch.zeros_like(rest.state), rest.fell_back.clone()
            nudged_iterations: Tensor | float = 0.0
            if len(rows):
                z = rest.state[rows]
                anchor = Anchor(z, Jacobian.at(field.block, z), model.head, batch.targets[rows])
                response = respond(self.estimator, anchor, config)
                adjoint[rows], nudged_iterations = response.adjoint, response.iterations.sum()
                fell_back[rows] |= response.fell_back

        # The gradient is that of a·F(z*) + ℓ(z*) with a and z* held constant: one pass through one block.
        # Autograd cannot keep what inference mode made, hence the copies.
        block, x, z = model.block(), model.embed(batch.inputs), rest.state.clone().requires_grad_()
        t1_state = None if t1_state is None else t1_state.clone()
        pushed = block(z)
        losses = _token_losses(F.linear(z.detach(), model.head), batch.targets)
        objective = (adjoint.clone() * (x + pushed)).sum() + (losses * taught.clone()[:, None]).sum()
        objective = objective + self._penalties(batch, block, x, z, pushed, t1_state)
        objective.backward(inputs=list(model.parameters()))
        return self._account(batch, losses, rest.residual, probed) | {
            "free_iterations": rest.iterations.sum(),
            "nudged_iterations": nudged_iterations,
            "fallbacks": fell_back.sum(),
        }

    def _probe(self, batch: MicroBatch, field: FreeField, t1_state: Tensor | None) -> Tensor:
        """Residuals after `t1` Euler steps. Anderson's own would hide a block that Euler cannot settle."""
        count = self._probed_rows(batch)
        if not count:
            return field.x.new_zeros(0)
        field = field.select(torch.arange(count, device=field.x.device))
        z = after_t1(field, self.config) if t1_state is None else t1_state[:count]
        return residual(field(z), z, self.config.eps)


class ThroughTime(EquilibriumRule):
    """Backpropagation through the `t1` Euler steps, whose activations it all keeps."""

    def gradients(self, batch: MicroBatch) -> Mapping[str, Tensor | float]:
        model = self.model
        x = model.embed(batch.inputs)
        state = model.relax(x)
        losses = _token_losses(F.linear(state, model.head), batch.targets)

        block, z = model.block(), state.detach().requires_grad_()
        pushed = block(z)
        with torch.no_grad():
            residuals = residual(pushed + x - block.decay * z, z, self.config.eps)
        objective = (losses * ~self._gated(residuals)[:, None]).sum()
        objective = objective + self._penalties(batch, block, x, z, pushed, state.detach())
        objective.backward(inputs=list(model.parameters()))
        account = self._account(batch, losses, residuals, residuals[: self._probed_rows(batch)])
        return account | {"free_iterations": len(z) * model.config.t1}


def _token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """[rows, length], zero where the target is ignored."""
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE, reduction="none")
    return losses.view(targets.shape)
