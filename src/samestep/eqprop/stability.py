"""Keeping the block a contraction: two penalties, the controller of one's weight, and the alarm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.engine.objective import MicroBatch
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.model import Block
from samestep.seeds import seed_of

PROBED_ROWS = 4  # the first of the global batch, wherever they are held
UNSETTLED = 0.05  # a force of this fraction of the state is not an equilibrium


def jacobian_penalty(pushed: Tensor, z: Tensor, batch: MicroBatch, seed: int) -> Tensor:
    """[rows] mean of (Jᵀv)² for Gaussian v, where `pushed` is G(z) with its graph.

    Each row's v comes from its position in the run, on the CPU, so no split or device changes it.
    """
    generator = torch.Generator()
    noise = torch.empty(z.shape, dtype=torch.float32, device="cpu")
    for row, values in enumerate(noise, batch.first_row):
        values.normal_(generator=generator.manual_seed(seed_of(seed, "jacreg", batch.step, row)))
    (product,) = torch.autograd.grad((pushed * noise.to(z)).sum(), z, create_graph=True)
    return product.square().mean((1, 2))


def residual_penalty(block: Block, z: Tensor, x: Tensor, eps: float) -> Tensor:
    """[rows] squared residual at the constant state z."""
    return eps**2 * block.force(z, x).square().sum((1, 2)) / z.square().sum((1, 2))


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
        symptom = "the state or the gradient is not finite"
        remedies += ["a smaller --eps", "a smaller --hr" if config.holo else "a smaller --beta"]
    elif metrics["residual"] > limit:
        symptom = f"the free phase ends with a residual of {metrics['residual']:.1e}"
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
