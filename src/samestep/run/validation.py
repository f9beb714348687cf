"""The loss on rows of tokens from one or more sources, for training's validation, `eval` and `inspect`."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from samestep.data.micro_batches import MicroBatch
from samestep.engine.evaluation import EachPass, evaluate
from samestep.engine.objective import Objective, Sums
from samestep.engine.tensors import to_device
from samestep.mesh.mesh import Mesh
from samestep.objectives.policy import PolicyObjective, Totals

EVAL_TOKENS = 1024  # in one forward pass, at least
Measure = Callable[[Any, np.ndarray], Totals]  # collective: from a source and some of its indices


class Measured(NamedTuple):
    loss: float
    by_source: list[float]
    others: dict[str, float]  # the objective's own figures, such as the reward


def losses_by_source(figures: Mapping[str, float]) -> dict[str, float]:
    """Each source's loss, from figures under their names in metrics.jsonl. A lone source has none."""
    return {name.partition("/")[2]: figures[name] for name in figures if name.startswith("val_loss/")}


def rows_in_a_pass(micro_batch_tokens: int, seq: int) -> int:
    """The micro-batch is known to fit, and small ones are slow."""
    return max(1, max(micro_batch_tokens, EVAL_TOKENS) // seq)


def measure_by(
    objective: Objective[MicroBatch], mesh: Mesh, rows: int, each_pass: EachPass = contextlib.nullcontext
) -> Measure:
    """The objective's summed loss and its count of targets, in passes of `rows` rows."""
    if isinstance(objective, PolicyObjective):
        return objective.measure

    def measure(source: Any, chosen: np.ndarray) -> Totals:
        def compute(index: int) -> Sums:
            batch = MicroBatch.of(source.rows(chosen[index * rows :][:rows]))
            return objective.evaluate(to_device(batch, mesh.device))

        totals = evaluate(mesh, objective.model, -(-len(chosen) // rows), compute, each_pass)
        return {"loss": (totals["loss"], totals["targets"])}

    return measure


def means(measure: Measure, sources: Sequence[Sized], limit: int = 0) -> Measured:
    """Collective: each figure's mean over all sources together, and each source's loss.

    With a `limit`, that many evenly spaced rows of each source stand for all of it.
    """
    # For each source, its mean and the count that it stands for.
    found: dict[str, list[tuple[float, float]]] = {}
    for source in sources:
        rows = min(limit or len(source), len(source))
        for name, (total, count) in measure(source, np.arange(rows) * len(source) // rows).items():
            mean = total / count if count and math.isfinite(total) else math.nan
            found.setdefault(name, []).append((mean, count * len(source) / rows))

    def overall(each: list[tuple[float, float]]) -> float:
        whole = math.fsum(count for _, count in each)
        # By shares, so that a lone source's mean keeps its bits.
        weighted = [mean * (count / whole) for mean, count in each if count]
        return math.fsum(weighted) if weighted else math.nan

    losses = found.pop("loss")
    return Measured(
        overall(losses), [mean for mean, _ in losses], {name: overall(found[name]) for name in found}
    )
