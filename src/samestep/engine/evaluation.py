"""Validation, shared over the ranks with no padding, and the same bits on any layout."""

import contextlib
import math
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from samestep.engine.objective import IGNORE, MicroBatch, Objective
from samestep.mesh.mesh import Mesh
from samestep.mesh.tree import split_evenly

T = TypeVar("T")
EachPass = Callable[[], contextlib.AbstractContextManager[None]]

EVAL_TOKENS = 1024  # in one forward pass, at least


class Windows(Protocol):
    """Validation rows, by index."""

    seq: int

    def __len__(self) -> int: ...

    def rows(self, windows: np.ndarray) -> np.ndarray: ...


def rows_in_a_pass(micro_batch_tokens: int, seq: int) -> int:
    """The micro-batch is known to fit, and small ones are slow."""
    return max(1, max(micro_batch_tokens, EVAL_TOKENS) // seq)


def run_passes(
    mesh: Mesh, model: nn.Module, count: int, compute: Callable[[int], T], each_pass: EachPass
) -> list[T]:
    """Collective: `compute(index)` for this rank's share of `count` passes, in eval mode and without gradients."""
    runs = [range(*run) for run in split_evenly(count, mesh.dp.size)]
    modes, results = {module: module.training for module in model.modules()}, []
    try:
        model.eval()
        with torch.no_grad():
            for place in range(max(map(len, runs))):
                with each_pass():  # under ZeRO-3, a rank that has finished still lends its weights
                    results += [compute(index) for index in runs[mesh.dp.index][place : place + 1]]
    finally:
        for module, training in modes.items():
            module.training = training
    return results


def validation_loss(
    objective: Objective,
    windows: Windows,
    mesh: Mesh,
    rows: int,
    limit: int = 0,
    each_pass: EachPass = contextlib.nullcontext,
) -> float:
    """Collective: the mean loss over all windows, or over `limit` evenly spaced ones, `rows` at a time."""
    count = min(limit or len(windows), len(windows))
    chosen = np.arange(count) * len(windows) // count

    def compute(index: int) -> tuple[Tensor, int]:
        batch = MicroBatch.of(windows.rows(chosen[index * rows :][:rows]))
        return objective.loss(batch.to(mesh.device)).double(), int((batch.targets != IGNORE).sum())

    mine = run_passes(mesh, objective.model, -(-count // rows), compute, each_pass)
    # Read only now, so that a GPU is never waited for between passes.
    passes = [each for theirs in mesh.dp.gather_json([(float(a), b) for a, b in mine]) for each in theirs]
    losses, counted = [loss for loss, _ in passes], sum(targets for _, targets in passes)
    # fsum is exact, so the order does not matter.
    return math.fsum(losses) / counted if counted and all(map(math.isfinite, losses)) else math.nan
