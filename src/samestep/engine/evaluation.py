"""Validation, shared over the ranks with no padding, and the same bits on any layout."""

import math
from typing import Protocol

import numpy as np
import torch

from samestep.engine.objective import MicroBatch, Objective
from samestep.mesh.mesh import Mesh
from samestep.mesh.tree import split_evenly

EVAL_TOKENS = 1024  # in one forward pass, at least


class Windows(Protocol):
    """Validation rows, by index."""

    seq: int

    def __len__(self) -> int: ...

    def rows(self, windows: np.ndarray) -> np.ndarray: ...


def to_micro_batch(rows: np.ndarray, device: torch.device, **position: int) -> MicroBatch:
    """From [rows, seq + 1] tokens."""
    tokens = torch.from_numpy(rows)
    if device.type == "cuda":  # pinned, so that the copy waits for neither side
        tokens = tokens.pin_memory().to(device, non_blocking=True)
    return MicroBatch(tokens[:, :-1], tokens[:, 1:], **position)


def rows_in_a_pass(micro_batch_tokens: int, seq: int) -> int:
    """The micro-batch is known to fit, and small ones are slow."""
    return max(1, max(micro_batch_tokens, EVAL_TOKENS) // seq)


def validation_loss(rule: Objective, windows: Windows, mesh: Mesh, rows: int, limit: int = 0) -> float:
    """Mean loss over all windows, or over `limit` evenly spaced ones, `rows` at a time."""
    count = min(limit or len(windows), len(windows))
    chosen = np.arange(count) * len(windows) // count
    runs = split_evenly(-(-count // rows), mesh.dp.size)
    sums = torch.zeros(max(stop - start for start, stop in runs), dtype=torch.float64, device=mesh.device)
    rule.model.eval()
    with torch.no_grad():
        for place, index in enumerate(range(*runs[mesh.dp.index])):
            batch = to_micro_batch(windows.rows(chosen[index * rows : (index + 1) * rows]), mesh.device)
            sums[place] = rule.loss(batch)
    rule.model.train()
    everyone = mesh.dp.all_gather(sums.cpu()).flatten().tolist()
    # fsum is exact, so neither the order nor the zeros of idle ranks matter.
    return math.fsum(everyone) / (count * windows.seq) if all(map(math.isfinite, everyone)) else math.nan
