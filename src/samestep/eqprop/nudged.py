"""The second phase: relax an estimator with the chosen solver, and read the adjoint from it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.eqprop.anderson import anderson, row_norms
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.estimators import Anchor, Estimator
from samestep.eqprop.free import damping

SNAPSHOT_EVERY = 5

EstimatorType = Callable[[Anchor, EqpropConfig, bool], Estimator]


class Response(NamedTuple):
    adjoint: Tensor  # [rows, length, dim]
    iterations: Tensor  # [rows]
    fell_back: Tensor  # [rows]


def respond(kind: EstimatorType, anchor: Anchor, config: EqpropConfig) -> Response:
    if config.solver == "euler":
        estimator = kind(anchor, config, True)
        steps = torch.full((len(anchor.state),), estimator.steps, device=anchor.state.device)
        return Response(euler_estimate(estimator, config.eps), steps, torch.zeros_like(steps).bool())

    estimator, block = kind(anchor, config, False), anchor.jacobian.block
    push = estimator.first_force()
    small = torch.maximum(config.nudge_tol * row_norms(push), estimator.noise())
    state, _, converged, iterations = anderson(
        estimator, push / block.decay, lambda _, rows: small[rows], config.nudge_iters, damping(block)
    )
    response = Response(estimator.estimate(state), iterations, ~converged)
    if response.fell_back.any():
        rows = response.fell_back.nonzero()[:, 0]
        estimator = kind(anchor.select(rows), config, True)
        response.adjoint[rows] = euler_estimate(estimator, config.eps)
        response.iterations[rows] += estimator.steps
    return response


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
        best, least = torch.where(better[:, None, None], estimate, best), torch.where(better, change, least)
        previous, taken = estimate, taken + stretch
    return best
