"""Means over a whole dataset, with every sample counted once and the same bits on any layout."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.mesh.tree import split_evenly, tree_sum
from samestep.stepper import checks, noise
from samestep.stepper.buffers import Buffers
from samestep.stepper.feed import MicroBatches, fetch, to_device

Row = tuple[float | dict[str, float], float]  # a micro-batch's sum or sums, and its count


def evaluate(
    mesh: Mesh, model: nn.Module, function: Callable[[Any], Any], data: Any, like: MicroBatches, rows: int
) -> float | dict[str, float]:
    """Collective: the mean over `data`, `rows` at a time. Modes, buffers and generators are left as they were."""
    starts = range(0, len(data), rows)
    modes, buffers = {module: module.training for module in model.modules()}, Buffers(model)
    mine = []
    try:
        model.eval()
        with torch.no_grad(), noise.undisturbed(mesh.device):
            for index in range(*split_evenly(len(starts), mesh.size)[mesh.rank]):
                indices = list(range(len(data))[starts[index] :][:rows])
                batch = fetch(data, indices, like.collate, like.seed, "evaluation data", index)
                noise.seed(mesh.device, like.seed, "evaluation noise", index)
                sums, count, _ = checks.unpack(function(to_device(batch, mesh.device)))
                if count:
                    mine.append((checks.numbers_in(sums), count))
                buffers.rewind()
    finally:
        for module, training in modes.items():
            module.training = training

    if (result := means(mesh, mine)) is None:
        raise UsageError("there is nothing to take a mean of: the function's count was 0 for all of the data")
    return result


def means(mesh: Mesh, mine: list[Row]) -> float | dict[str, float] | None:
    """Collective: all ranks' sums, added along the tree and divided by their count."""
    rows = [row for theirs in mesh.world.gather_json(mine) for row in theirs]
    if not rows:
        return None
    total = math.fsum(count for _, count in rows) or 1

    def mean(values: list[float]) -> float:
        leaves = {(index, index + 1): value for index, value in enumerate(values)}
        return tree_sum(leaves, (0, len(values))) / total

    if not isinstance(rows[0][0], dict):
        return mean([sums for sums, _ in rows])
    names = dict.fromkeys(name for sums, _ in rows for name in sums)
    return {name: mean([sums.get(name, 0.0) for sums, _ in rows]) for name in names}
