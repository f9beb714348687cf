"""What a report plots, apart from how it is drawn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MOST_POINTS = 250  # in one curve, so that a page's size does not grow with a run's length
FEW_POINTS = 40  # points as far apart as this many would be are marked
# Metric, title, and whether a wide range is better seen on a logarithmic axis.
PLOTTED = (
    ("loss", "Training loss", True),
    ("val_loss", "Validation loss", True),
    ("lr", "Learning rate", False),
    ("grad_norm", "Gradient norm", True),
    ("tokens_per_second", "Throughput, tokens a second", False),
    ("residual", "Residual at the fixed point", True),
)
WIDE_RANGE = 30
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#777777")
DASHES = ((3, 3), (1, 2), (5, 2, 1, 2))


@dataclass(frozen=True)
class Run:
    name: str
    rows: Sequence[Mapping[str, Any]]
    summary: Mapping[str, Any]  # empty unless it describes the last row
    recipe: Mapping[str, Any]


@dataclass(frozen=True)
class Curve:
    """Each point is a step or, in a long run, the mean and the range of neighbouring steps."""

    run: int
    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    merged: bool
    marked: bool


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    log: bool
    last_step: int


def colour(run: int) -> str:
    return COLOURS[run % len(COLOURS)]


def dashes(runs: Sequence[Run]) -> list[tuple[int, ...]]:
    """A run is dashed if it would hide an earlier one, as runs with the same bits do, or shares its colour."""
    losses = [[row.get("loss") for row in run.rows[:MOST_POINTS]] for run in runs]
    patterns: list[tuple[int, ...]] = []
    for index, mine in enumerate(losses):
        hidden = sum(
            all(a == b for a, b in zip(mine, theirs, strict=False)) for theirs in losses[:index] if theirs
        )
        turn = hidden + index // len(COLOURS)
        patterns.append(DASHES[(turn - 1) % len(DASHES)] if turn else ())
    return patterns


def is_number(value: Any) -> bool:
    """False for what cannot be drawn, such as the null that stands for an overflow."""
    return type(value) in (int, float) and abs(value) < 1e300


def _curve(index: int, run: Run, metric: str, last_step: int) -> Curve | None:
    points = [(row["step"], row[metric]) for row in run.rows if is_number(row.get(metric))]
    if not points:
        return None
    steps, values = np.array(points, dtype=np.float64).T
    # The same bins for every run, so that all are smoothed alike.
    bins = (steps - 1) // math.ceil(last_step / MOST_POINTS)
    starts = np.flatnonzero(np.diff(bins, prepend=-np.inf))
    counts = np.diff(starts, append=len(steps))
    return Curve(
        index,
        np.add.reduceat(steps, starts) / counts,
        np.add.reduceat(values, starts) / counts,
        np.minimum.reduceat(values, starts),
        np.maximum.reduceat(values, starts),
        merged=len(starts) < len(steps),
        marked=bool((len(starts) - 1) * last_step <= FEW_POINTS * (steps[-1] - steps[0])),
    )


def charts(runs: Sequence[Run]) -> list[Chart]:
    """One for each metric that any run has."""
    last_step = max([1, *(run.rows[-1]["step"] for run in runs if run.rows)])
    found = []
    for metric, title, may_log in PLOTTED:
        if curves := [
            curve for index, run in enumerate(runs) if (curve := _curve(index, run, metric, last_step))
        ]:
            low, high = min(curve.low.min() for curve in curves), max(curve.high.max() for curve in curves)
            log = bool(may_log and low > 0 and high > WIDE_RANGE * low)
            found.append(Chart(title + " (log scale)" * log, curves, log, last_step))
    return found
