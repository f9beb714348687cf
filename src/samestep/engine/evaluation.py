"""Evaluation for every door: shared over the ranks with no padding, and the same bits on any layout."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import nn

from samestep.engine.buffers import Buffers
from samestep.engine.objective import Sums
from samestep.mesh.mesh import Mesh
from samestep.mesh.tree import split_evenly

EachPass = Callable[[], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards give each of its modules the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def evaluate(
    mesh: Mesh,
    model: nn.Module,
    passes: int,
    compute: Callable[[int], Sums],
    each_pass: EachPass = contextlib.nullcontext,
) -> dict[str, float]:
    """Collective: add up `compute(index)` over all passes, in eval mode and without gradients.

    The model's modes and buffers are left as they were. A name that no pass returned has a total of zero.
    """
    shares = [range(*run) for run in split_evenly(passes, mesh.dp.size)]
    mine, buffers, results = shares[mesh.dp.index], Buffers(model), []
    buffers.begin()
    with eval_mode(model), torch.no_grad():
        for place in range(max(map(len, shares))):
            # Under ZeRO-3, a rank that has finished still lends its weights.
            with each_pass(), buffers.rewound():
                if place < len(mine):
                    results.append(compute(mine[place]))

    terms = defaultdict(list)
    # Read only now, so that a GPU is never waited for between passes.
    for theirs in mesh.dp.gather_json([{name: float(sums[name]) for name in sums} for sums in results]):
        for sums in theirs:
            for name, value in sums.items():
                terms[name].append(value)
    return defaultdict(float, {name: _exact_sum(values) for name, values in terms.items()})


def _exact_sum(values: list[float]) -> float:
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
