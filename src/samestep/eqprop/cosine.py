"""How well an estimated gradient points along the exact one. Measuring it changes nothing else."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.estimators import Adjoint, Anchor
from samestep.eqprop.field import Cost, Field
from samestep.eqprop.free import settle
from samestep.eqprop.nudged import respond

SUMS = ("estimate_dot_exact", "estimate_squared", "exact_squared")


def exact_adjoint(field: Field, cost: Cost, near: Tensor, config: EqpropConfig) -> tuple[Tensor, Tensor]:
    """The equilibrium next to the state `near`, and the adjoint there, both close to what rounding allows."""
    tolerance = max(1e-9, 100 * torch.finfo(near.dtype).eps)
    strict = replace(
        config,
        solver="anderson",
        damping=0.5,
        memory=8,
        free_tol=tolerance,
        nudge_tol=10 * tolerance,
        free_iters=300,
        nudge_iters=300,
        # For the rows that fall back to Euler.
        res_est=config.eps * tolerance,
        t1max=config.t1 + 1000,
        t2sel=1000,
    )
    z = settle(field, strict, near).state
    return z, respond(Adjoint, Anchor(z, field, field.linearise(z), cost), strict).adjoint


def products(estimate: Tensor, exact: Tensor, weights: Sequence[Tensor]) -> dict[str, Tensor]:
    """One micro-batch's share of each name in SUMS, for the gradients of two scalars."""
    gradients = (torch.autograd.grad(each, weights, retain_graph=True) for each in (estimate, exact))
    a, b = (torch.cat([part.flatten() for part in gradient]).double() for gradient in gradients)
    return dict(zip(SUMS, (a @ b, a @ a, b @ b), strict=True))


def cosine(dot: float, estimate_squared: float, exact_squared: float) -> float:
    lengths = (estimate_squared * exact_squared) ** 0.5
    return min(max(dot / lengths, -1.0), 1.0) if lengths else 0.0
