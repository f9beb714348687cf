"""The free phase: find the state z* at which the force vanishes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.eqprop.anderson import Anderson
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.field import Field, PerRow, along_rows, row_norms
from samestep.eqprop.loop import Graphs, Solver, solve, tf32


class Rest(NamedTuple):
    state: Tensor  # z* [rows, ...]
    residual: Tensor  # [rows] the last that was measured
    iterations: Tensor  # [rows]
    fell_back: Tensor  # [rows]


def residual(force_norms: Tensor, z: Tensor, eps: float) -> Tensor:
    """How far one more Euler step would move each row, relative to its size."""
    return eps * force_norms / row_norms(z).clamp(min=torch.finfo(z.dtype).tiny)


def after_t1(field: Field, config: EqpropConfig) -> Tensor:
    """The state after `t1` Euler steps."""
    z = field.start()
    for _ in range(config.t1):
        z = z.add(field(z), alpha=config.eps)
    return z


def settle(
    field: Field, config: EqpropConfig, t1_state: Tensor | None = None, graphs: Graphs | None = None
) -> Rest:
    """Solve F(z) = 0 with the chosen solver. Pass `t1_state` if it is known already."""
    if config.solver == "euler":
        return _by_euler(field, config, t1_state)
    solver = Anderson(
        _Rounded(field, config.rounds_free_phase),
        field.start() if t1_state is None else t1_state,
        config.free_tol,
        config.damping / field.decay,
        config.memory,
        never_backwards=True,
        one_more_step=config.warm_start,
    )
    z, force, iterations, unfinished = solve(solver, config.free_iters, graphs)
    if not field.bounded:  # a state that has been flung far away makes any force look small beside it
        unfinished |= force > 0.1 * row_norms(field(field.start()))
    rest = Rest(z, residual(force, z, config.eps), iterations, unfinished)
    rows = unfinished.nonzero()[:, 0]
    if len(rows):
        redone = _by_euler(field.select(rows), config, None if t1_state is None else t1_state[rows])
        rest.state[rows], rest.residual[rows] = redone.state, redone.residual
        rest.iterations[rows] += redone.iterations
    return rest


@dataclass
class _Rounded(PerRow):
    """A field whose products may use TF32."""

    field: Field
    allowed: bool

    def __call__(self, z: Tensor) -> Tensor:
        with tf32(self.allowed and z.is_cuda):
            return self.field(z)


def _by_euler(field: Field, config: EqpropConfig, t1_state: Tensor | None) -> Rest:
    solver = _Euler(field, after_t1(field, config) if t1_state is None else t1_state, config)
    z, force, steps, _ = solve(solver, solver.most + 1)
    return Rest(z, residual(force, z, config.eps), config.t1 + steps, torch.zeros_like(steps).bool())


class _Euler(Solver):
    """The steps after the first `t1`, which a row takes until it has settled."""

    def __init__(self, field: Field, start: Tensor, config: EqpropConfig) -> None:
        super().__init__(start)
        self.field, self.config, self.most = field, config, max(0, config.t1max - config.t1)

    def step(self, iteration: int) -> None:
        z, eps = self.state, self.config.eps
        force = self.field(z)
        self.force.copy_(row_norms(force))
        # NaN stops too: more steps will not mend it.
        self.moving &= (residual(self.force, z, eps) > self.config.res_est) & (iteration < self.most)
        self.iterations += self.moving
        torch.where(along_rows(self.moving, z), z.add(force, alpha=eps), z, out=z)
