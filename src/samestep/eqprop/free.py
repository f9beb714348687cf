"""The free phase: find the state z* at which the block is at rest."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from samestep.eqprop.anderson import anderson, row_norms
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.model import Block


@dataclass(frozen=True)
class FreeField:
    block: Block
    x: Tensor  # [rows, length, dim]
    fused: bool

    def __call__(self, z: Tensor) -> Tensor:
        return self.block.force(z, self.x, self.fused)

    def select(self, rows: Tensor) -> Self:
        return replace(self, x=self.x[rows])


@dataclass(frozen=True)
class Rest:
    state: Tensor  # z* [rows, length, dim]
    residual: Tensor  # [rows] at `state`
    iterations: Tensor  # [rows]
    fell_back: Tensor  # [rows]


def residual(force: Tensor, z: Tensor, eps: float) -> Tensor:
    """How far one more Euler step would move each row, relative to its size."""
    return eps * row_norms(force) / row_norms(z)


def damping(block: Block) -> float:
    """Anderson's step: half of the one that would be exact without G. Larger ones fail on stiff weights."""
    return 0.5 / block.decay


def after_t1(field: FreeField, config: EqpropConfig) -> Tensor:
    """The state that evaluation would use."""
    z = field.x.clone()
    for _ in range(config.t1):
        z.add_(field(z), alpha=config.eps)
    return z


def settle(field: FreeField, config: EqpropConfig, t1_state: Tensor | None = None) -> Rest:
    """Solve F(z) = 0 with the chosen solver. Pass `t1_state` if it is known already."""
    if config.solver == "euler":
        return _euler(field, config, t1_state)
    start = field.x if t1_state is None else t1_state
    z, force, converged, iterations = anderson(
        field,
        start,
        lambda z, _: config.free_tol * row_norms(z),
        config.free_iters,
        damping(field.block),
        never_backwards=True,
    )
    rest = Rest(z, config.eps * force / row_norms(z), iterations, ~converged)
    if rest.fell_back.any():
        rows = rest.fell_back.nonzero()[:, 0]
        redone = _euler(field.select(rows), config, None if t1_state is None else t1_state[rows])
        rest.state[rows], rest.residual[rows] = redone.state, redone.residual
        rest.iterations[rows] += redone.iterations
    return rest


def _euler(field: FreeField, config: EqpropConfig, t1_state: Tensor | None) -> Rest:
    z = after_t1(field, config) if t1_state is None else t1_state
    rows = torch.arange(len(z), device=z.device)
    rest = Rest(z.clone(), z.new_empty(len(z)), torch.empty_like(rows), torch.zeros_like(rows).bool())
    last = max(config.t1, config.t1max)
    for step in range(config.t1, last + 1):
        force = field(z)
        res = residual(force, z, config.eps)
        going = (res > config.res_est) & (step < last)  # NaN stops too: more steps will not mend it
        if not going.all():
            finished = rows[~going]
            rest.state[finished], rest.residual[finished] = z[~going], res[~going]
            rest.iterations[finished] = step
            kept = going.nonzero()[:, 0]
            if len(kept) == 0:
                break
            rows, z, force, field = rows[kept], z[kept], force[kept], field.select(kept)
        z = z.add(force, alpha=config.eps)
    return rest
