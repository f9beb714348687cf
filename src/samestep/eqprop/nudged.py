"""The second phase: relax an estimator with the chosen solver, and read the adjoint from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from samestep.eqprop.anderson import Anderson
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.estimators import Anchor, Estimator, Nudged
from samestep.eqprop.field import along_rows, row_norms
from samestep.eqprop.loop import Graphs, solve

SNAPSHOT_EVERY = 5
# The second of a pair starts about as close as the first ended. With no slack, half would go on for nothing.
MIRROR_SLACK = 2.0


class Response(NamedTuple):
    adjoint: Tensor  # [rows, ...]
    iterations: Tensor  # [rows]
    fell_back: Tensor  # [rows]


def respond(
    kind: type[Estimator], anchor: Anchor, config: EqpropConfig, graphs: Graphs | None = None
) -> Response:
    """The adjoint at the free state, as this kind of estimator finds it."""
    if config.solver == "euler":
        estimator = kind(anchor, config, True)
        steps = torch.full((len(anchor.state),), estimator.steps, device=anchor.state.device)
        return Response(euler_estimate(estimator, config.eps), steps, torch.zeros_like(steps).bool())

    response = _by_anderson(kind(anchor, config, False), config, graphs)
    rows = response.fell_back.nonzero()[:, 0]
    if len(rows):
        estimator = kind(anchor.select(rows), config, True)
        response.adjoint[rows] = euler_estimate(estimator, config.eps)
        response.iterations[rows] += estimator.steps
    return response


def _by_anderson(estimator: Estimator, config: EqpropConfig, graphs: Graphs | None) -> Response:
    mirror = None
    if isinstance(estimator, Nudged) and config.holo == 2 and config.warm_start:
        estimator, mirror = estimator.alone(0), estimator.alone(1)
    push, decay = estimator.first_force(), estimator.anchor.field.decay
    small = torch.maximum(config.nudge_tol * row_norms(push), estimator.noise())

    def relax(each: Estimator, start: Tensor, tolerance: Tensor) -> tuple[Tensor, Response]:
        solver = Anderson(
            each, start, tolerance, config.damping / decay, config.memory, one_more_step=config.warm_start
        )
        state, _, iterations, unfinished = solve(solver, config.nudge_iters, graphs)
        return state, Response(each.estimate(state), iterations, unfinished)

    offset, first = relax(estimator, push / decay, small)
    if mirror is None:
        return first
    # To first order in the nudge, the other copy rests at the opposite offset.
    # A row that will fall back anyway may stop at once.
    _, second = relax(mirror, -offset, torch.where(first.fell_back, torch.inf, MIRROR_SLACK * small))
    return Response(
        first.adjoint + second.adjoint,
        first.iterations + second.iterations,
        first.fell_back | second.fell_back,
    )


def euler_estimate(estimator: Estimator, eps: float) -> Tensor:
    """Take the estimator's Euler steps.

    The copies can close in on the answer and then drift off, so each row may keep the snapshot at which
    its estimate was changing least.
    """
    state = torch.zeros_like(estimator.first_force())
    best = previous = estimator.estimate(state).clone()
    least = best.new_full((len(best),), torch.inf)
    taken = 0
    while taken < estimator.steps:
        stretch = min(SNAPSHOT_EVERY, estimator.steps - taken)
        for _ in range(stretch):
            state = state.add(estimator(state), alpha=eps)
        estimate = estimator.estimate(state)
        change = row_norms(estimate - previous) / stretch
        # The first snapshot is always taken, so that a row that blows up at once shows as not finite.
        better = (change < least) | (taken == 0 or not estimator.keeps_steadiest)
        best, least = (
            torch.where(along_rows(better, best), estimate, best),
            torch.where(better, change, least),
        )
        previous, taken = estimate, taken + stretch
    return best
