"""Means of a user's sums, with every sample counted once and the same bits on any layout."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from samestep.engine import noise
from samestep.engine.evaluation import EachPass, run_passes
from samestep.errors import UsageError
from samestep.mesh.axis import Axis
from samestep.mesh.mesh import Mesh
from samestep.mesh.tree import tree_sum
from samestep.stepper import checks
from samestep.stepper.buffers import Buffers
from samestep.stepper.feed import Feed, fetch, to_device

Sums = float | dict[str, float]
Row = tuple[int, Sums, float]  # a micro-batch's index, its sum or sums, and its count


def evaluate(
    mesh: Mesh, model: nn.Module, function: Callable[[Any], Any], data: Any, like: Feed, each_pass: EachPass
) -> Sums:
    """Collective: the mean over `data`. Modes, buffers and generators are left as they were."""
    rows, seed, buffers = like.order.micro_batch, like.source.seed, Buffers(model)

    def compute(index: int) -> Row:
        indices = list(range(len(data))[index * rows :][:rows])
        batch = fetch(data, indices, like.source.collate, seed, "evaluation data", index)
        noise.seed(mesh.device, seed, "evaluation noise", index)
        sums, count, _ = checks.unpack(function(to_device(batch, mesh.device)))
        buffers.rewind()
        return index, checks.numbers_in(sums) if count else 0.0, count

    with noise.undisturbed(mesh.device):
        mine = run_passes(mesh, model, -(-len(data) // rows), compute, each_pass)
    totals, count = totals_of(mesh.world, [row for row in mine if row[2]])
    if not count:
        raise UsageError("there is nothing to take a mean of: the function's count was 0 for all of the data")
    return (
        {name: total / count for name, total in totals.items()}
        if isinstance(totals, dict)
        else totals / count
    )


def totals_of(world: Axis, mine: list[Row]) -> tuple[Sums, float]:
    """Collective: all ranks' sums, added along the tree, and their count."""
    rows = sorted((row for theirs in world.gather_json(mine) for row in theirs), key=lambda row: row[0])
    if not rows:
        return 0.0, 0.0
    _, sums, counts = zip(*rows, strict=True)

    def total(values: Any) -> float:
        return tree_sum({(place, place + 1): value for place, value in enumerate(values)}, (0, len(rows)))

    if not isinstance(sums[0], dict):
        return total(sums), math.fsum(counts)
    names = dict.fromkeys(name for each in sums for name in each)
    return {name: total(each.get(name, 0.0) for each in sums) for name in names}, math.fsum(counts)
