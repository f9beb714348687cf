"""Validation, shared over the ranks with no padding, and the same bits on any layout."""

import contextlib
import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from samestep.engine.objective import IGNORE, MicroBatch, Objective
from samestep.mesh.mesh import Mesh
from samestep.mesh.tree import split_evenly

EVAL_TOKENS = 1024  # in one forward pass, at least


class Windows(Protocol):
    """Validation rows, by index."""

    seq: int

    def __len__(self) -> int: ...

    def rows(self, windows: np.ndarray) -> np.ndarray: ...


def rows_in_a_pass(micro_batch_tokens: int, seq: int) -> int:
    """The micro-batch is known to fit, and small ones are slow."""
    return max(1, max(micro_batch_tokens, EVAL_TOKENS) // seq)


def validation_loss(
    objective: Objective,
    windows: Windows,
    mesh: Mesh,
    rows: int,
    limit: int = 0,
    each_pass: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> float:
    """Collective: the mean loss over all windows, or over `limit` evenly spaced ones, `rows` at a time."""
    count = min(limit or len(windows), len(windows))
    chosen = np.arange(count) * len(windows) // count
    runs = [range(*run) for run in split_evenly(-(-count // rows), mesh.dp.size)]
    mine, targets = runs[mesh.dp.index], 0
    sums = torch.zeros(max(map(len, runs)), dtype=torch.float64, device=mesh.device)
    objective.model.eval()
    with torch.no_grad():
        for place in range(len(sums)):
            with each_pass():  # under ZeRO-3, a rank that has finished still lends its weights
                if place < len(mine):
                    batch = MicroBatch.of(windows.rows(chosen[mine[place] * rows :][:rows]))
                    targets += int((batch.targets != IGNORE).sum())
                    sums[place] = objective.loss(batch.to(mesh.device))
    objective.model.train()
    everyone = mesh.dp.all_gather(torch.cat([sums.cpu(), torch.tensor([targets], dtype=torch.float64)]))
    losses, counted = everyone[:, :-1].flatten().tolist(), everyone[:, -1].sum().item()
    # fsum is exact, so neither the order nor the zeros of idle ranks matter.
    return math.fsum(losses) / counted if counted and all(map(math.isfinite, losses)) else math.nan
