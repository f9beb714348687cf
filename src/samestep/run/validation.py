"""The loss on rows of tokens from one or more sources, for training's validation, `eval` and `inspect`."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from samestep.data.micro_batches import MicroBatch
from samestep.engine.evaluation import EachPass, evaluate
from samestep.engine.objective import Objective, Sums
from samestep.engine.tensors import to_device
from samestep.mesh.mesh import Mesh

EVAL_TOKENS = 1024  # in one forward pass, at least


class Rows(Protocol):
    seq: int

    def __len__(self) -> int: ...

    def rows(self, indices: np.ndarray, /) -> np.ndarray: ...


def rows_in_a_pass(micro_batch_tokens: int, seq: int) -> int:
    """The micro-batch is known to fit, and small ones are slow."""
    return max(1, max(micro_batch_tokens, EVAL_TOKENS) // seq)


def mean_loss(
    objective: Objective[MicroBatch],
    mesh: Mesh,
    sources: Sequence[Rows],
    rows: int,
    limit: int = 0,
    each_pass: EachPass = contextlib.nullcontext,
) -> tuple[float, list[float]]:
    """Collective: the summed loss over the count of targets, for all sources together and for each.

    A pass has `rows` rows. With a `limit`, that many evenly spaced rows of each source stand for all of it.
    """

    def compute(source: Rows, chosen: np.ndarray, index: int) -> Sums:
        batch = MicroBatch.of(source.rows(chosen[index * rows :][:rows]))
        return objective.evaluate(to_device(batch, mesh.device))

    means, targets = [], []
    for source in sources:
        count = min(limit or len(source), len(source))
        one_pass = functools.partial(compute, source, np.arange(count) * len(source) // count)
        totals = evaluate(mesh, objective.model, -(-count // rows), one_pass, each_pass)
        measured = totals["targets"] and math.isfinite(totals["loss"])
        means.append(totals["loss"] / totals["targets"] if measured else math.nan)
        targets.append(totals["targets"] * len(source) / count)
    # By shares, so that a lone source's mean keeps its bits.
    weighted = [mean * (own / math.fsum(targets)) for mean, own in zip(means, targets, strict=True) if own]
    return math.fsum(weighted) if weighted else math.nan, means
