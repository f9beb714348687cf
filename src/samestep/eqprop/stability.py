"""Keeping the force a contraction: two penalties, the controller of one's weight, and the alarm."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.data.micro_batches import MicroBatch
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.field import Field, row_norms
from samestep.eqprop.free import after_t1, residual
from samestep.seeds import seed_of

PROBED_ROWS = 4  # the first of the global batch, wherever they are held
UNSETTLED = 0.05  # a force of this fraction of the state is not an equilibrium
ADVISE_EVERY = 100  # steps between repeats of a warning


def jacobian_penalty(feedback: Tensor, z: Tensor, batch: MicroBatch, seed: int) -> Tensor:
    """[rows] mean of (Jᵀv)² for Gaussian v, where `feedback` is G(z) with its graph.

    Each row's v comes from its position in the run, so no split changes it.
    """
    generator = torch.Generator(z.device)
    noise = torch.empty(z.shape, dtype=torch.float32, device=z.device)
    for row, values in enumerate(noise, batch.first_row):
        values.normal_(generator=generator.manual_seed(seed_of(seed, "jacreg", batch.step, row)))
    (product,) = torch.autograd.grad((feedback * noise.to(z)).sum(), z, create_graph=True)
    return product.square().flatten(1).mean(1)


def residual_penalty(field: Field, z: Tensor, eps: float) -> Tensor:
    """[rows] squared residual at the constant state z."""
    size = z.square().flatten(1).sum(1).clamp(min=1e-20)
    return eps**2 * field(z).square().flatten(1).sum(1) / size


@dataclass
class Controller:
    """Steers the Jacobian penalty's weight so that `t1` Euler steps keep reaching the target residual."""

    config: EqpropConfig
    weight: float
    smoothed: float = 0.0

    def update(self, residual: float) -> None:
        self.smoothed = (self.smoothed + residual) / 2
        factor = min(max((self.smoothed / self.config.res_target) ** 0.3, 0.5), 2.0)
        self.weight = min(max(self.weight * factor, self.config.jacreg), self.config.jacreg_max)

    def state_dict(self) -> dict[str, float]:
        return {"jacreg": self.weight, "smoothed_residual": self.smoothed}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.weight, self.smoothed = state["jacreg"], state["smoothed_residual"]


class Monitor:
    """Measures how well each micro-batch settles. From a step's totals, it moves the controller and warns."""

    sums = (
        *("rows", "residual", "gated", "probed_rows", "residual_t1"),
        *("free_iterations", "nudged_iterations", "fallbacks", "unsettled"),
    )

    def __init__(self, config: EqpropConfig) -> None:
        self.config, self.controller = config, Controller(config, config.jacreg)
        self.advice: str | None = None
        self._advised_at = -math.inf

    def penalty_weights(self, step: int) -> tuple[float, float]:
        """Of the Jacobian penalty and the residual penalty."""
        return (self.controller.weight, self.config.resreg) if step >= self.config.reg_delay else (0.0, 0.0)

    def gated(self, residuals: Tensor) -> Tensor:
        return residuals > (self.config.res_gate or math.inf)

    def unsettled(self, residuals: Tensor) -> Tensor:
        """The rows that ended well above both solvers' tolerances, or not finite."""
        config = self.config
        return ~(residuals <= 2 * max(config.res_est, config.eps * config.free_tol))

    def probed_rows(self, batch: MicroBatch) -> int:
        """How many of this micro-batch's first rows the controller measures at this step."""
        if not self.config.res_every or batch.step % self.config.res_every:
            return 0
        return max(0, min(len(batch.inputs), PROBED_ROWS - batch.first_row))

    def probe(self, batch: MicroBatch, field: Field, t1_state: Tensor | None) -> Tensor:
        """Those rows' residuals after `t1` Euler steps. Anderson's would hide a force that Euler cannot settle."""
        count = self.probed_rows(batch)
        if not count:
            return field.start().new_zeros(0)
        field = field.select(torch.arange(count, device=field.x.device))
        z = after_t1(field, self.config) if t1_state is None else t1_state[:count]
        return residual(row_norms(field(z)), z, self.config.eps)

    def account(self, residuals: Tensor, probed: Tensor) -> dict[str, Tensor | float]:
        """One micro-batch's share of the sums that concern residuals."""
        return {
            "rows": len(residuals),
            "residual": residuals.sum(),
            "unsettled": self.unsettled(residuals).sum(),
            "gated": self.gated(residuals).sum(),
            "probed_rows": len(probed),
            # An overflow has to reach the controller as a large number.
            "residual_t1": probed.nan_to_num(1.0).clamp(max=1.0).sum(),
        }

    def finish_step(self, step: int, totals: Mapping[str, float]) -> dict[str, float]:
        """Returns the step's metrics."""
        rows, jacreg = totals["rows"], self.penalty_weights(step)[0]
        metrics = {name: totals[name] / rows for name in ("residual", "free_iterations", "nudged_iterations")}
        metrics |= {name: totals[name] for name in ("fallbacks", "unsettled", "gated")} | {"jacreg": jacreg}
        if totals["probed_rows"] > 0:
            metrics["residual_t1"] = totals["residual_t1"] / totals["probed_rows"]
            # While the penalty is off its weight has no effect, and must not wind up.
            if jacreg and math.isfinite(metrics["residual_t1"]):
                self.controller.update(metrics["residual_t1"])

        self.advice = None
        if step - self._advised_at >= ADVISE_EVERY:
            self.advice = diagnose(self.config, step, {**metrics, "loss": totals["loss"]}, rows)
            if self.advice:
                self._advised_at = step
        return metrics


def diagnose(config: EqpropConfig, step: int, metrics: Mapping[str, float], rows: float) -> str | None:
    """What is wrong with a step's convergence and what to try, or None."""
    limit = UNSETTLED * config.eps
    remedies = ["a lower --max-lr"]
    if config.jacreg == 0 or step < config.reg_delay:
        remedies.append("the Jacobian penalty (--jacreg 0.1 --reg-delay 0)")
    else:
        remedies.append("a higher --jacreg")
    remedies.append("a higher --leak")

    if not all(map(math.isfinite, metrics.values())):
        symptom = "the force does not settle, and the state or the gradient is not finite"
        remedies += ["a smaller --eps", "a smaller --hr" if config.holo else "a smaller --beta"]
    elif metrics["residual"] > limit or 2 * metrics["unsettled"] > rows:
        symptom = (
            f"the force does not settle, and the free phase ends with a residual of {metrics['residual']:.1e}"
        )
        remedies.append("a smaller --eps with more steps (--t1, --t1max)")
    elif metrics.get("residual_t1", 0) > limit:
        symptom = f"the Euler steps that evaluation takes leave a residual of {metrics['residual_t1']:.1e}"
        remedies.append("a higher --t1")
    elif 2 * metrics.get("gated", 0) > rows:
        symptom = f"{metrics['gated']:.0f} of {rows:.0f} sequences are above --res-gate and teach nothing"
        remedies.append("a higher --res-gate")
    elif 2 * metrics.get("fallbacks", 0) > rows:
        symptom = f"{metrics['fallbacks']:.0f} of {rows:.0f} sequences fell back to Euler, which is slow"
        remedies.append("more iterations (--free-iters, --nudge-iters)")
    else:
        return None
    return (
        f"The equilibrium is not converging at step {step}: {symptom}. "
        f"Try {', '.join(remedies[:-1])} or {remedies[-1]}."
    )


def in_keywords(message: str) -> str:
    """A message about the command's flags, reworded for a user of `Objective`."""
    for flags, words in {
        "--max-lr": "learning rate",
        "a higher --leak": "a force that pulls harder towards zero",
        "the Euler steps that evaluation takes": "t1 Euler steps",
        "--jacreg 0.1 --reg-delay 0": "jacreg=0.1, reg_delay=0",
        " at --leak 0.0": "",
        "sequences": "rows",
    }.items():
        message = message.replace(flags, words)
    return re.sub(r"--([\w-]+)", lambda found: found[1].replace("-", "_"), message)
