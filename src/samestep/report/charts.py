"""The report's charts, drawn by matplotlib: as SVG for the page, and as PNG."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from samestep.report.experiment import Axis, Line, Run, is_number, lines

GENERATOR = "samestep report"
MOST_POINTS = 250  # in one curve, so that a page's size does not grow with a run's length
FEW_POINTS = 40  # a curve with no more has them marked
MOST_SOURCES = 9  # with a chart of their own validation loss
TITLES = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "reward": "Reward",
    "val_reward": "Validation reward",
    "completion_length": "Tokens in a completion",
    "margin": "Margin of the chosen reply",
    "accuracy": "Share of pairs in the right order",
    "val_accuracy": "The same in validation",
    "kl": "Divergence from the first weights",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Throughput, tokens a second",
    "residual": "Residual at the fixed point",
    "residual_t1": "Residual after --t1 iterations",
    "free_iterations": "Iterations of the free phase",
    "nudged_iterations": "Iterations of the nudged phase",
    "jacreg": "Weight of the Jacobian penalty",
    "cosine": "Cosine with the exact gradient",
}
ALWAYS_LINEAR = ("tokens_per_second", "cosine")
WIDE_RANGE = 30  # a ratio of values beyond which the other axes are logarithmic
WIDE_RATES = 5  # and the same for the peaks of the learning rates, whose schedules may end at 0
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#777777")
DASHES = ((3, 3), (1, 2), (5, 2, 1, 2))
# Names are text: a $ in one must not start a formula. The salt makes the same runs give the same page.
STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": GENERATOR}


def curve(line: Line, metric: str, axis: Axis, width: int) -> np.ndarray:
    """[4, points]: the place, the mean, the least and the most over the line's runs and `width` steps."""
    logs = [
        {
            row["step"]: (place, row[metric])
            for row, place in zip(run.rows, run.places(axis), strict=True)
            if is_number(row.get(metric)) and row["step"] >= line.first_step
        }
        for run in line.runs
    ]
    # Only the steps that all have, or a seed that stops early would bend the mean.
    steps = sorted(set.intersection(*(set(log) for log in logs if log), set().union(*logs)))
    if not steps:
        return np.empty((4, 0))
    points = np.array([[log[step] for step in steps] for log in logs if log], np.float64)
    bins = np.split(points, np.flatnonzero(np.diff((np.array(steps) - 1) // width)) + 1, axis=1)
    return np.array([(*each.mean((0, 1)), each[..., 1].min(), each[..., 1].max()) for each in bins]).T


def _looks(drawn: Sequence[Line]) -> list[dict[str, Any]]:
    """A line is dashed if it would hide an earlier one, as runs with the same bits do, or shares its colour."""
    losses = [{row["step"]: row.get("loss") for row in line.runs[0].rows} for line in drawn]
    looks = []
    for index, mine in enumerate(losses):
        hidden = sum(
            all(mine.get(step, loss) == loss for step, loss in other.items())
            for other in losses[:index]
            if other
        )
        turn = hidden + index // len(COLOURS)
        dashes = (0, DASHES[(turn - 1) % len(DASHES)]) if turn else "-"
        # Smaller, so that the mark underneath shows as a ring.
        looks.append(
            {"color": COLOURS[index % len(COLOURS)], "linestyle": dashes, "ms": 2.5 if turn else 4.5}
        )
    return looks


def _plot(axes: Axes, name: str, curves: list[np.ndarray], looks: list[dict[str, Any]]) -> None:
    for (places, mean, low, high), look in zip(curves, looks, strict=True):
        axes.plot(places, mean, linewidth=1.3, marker="o" if len(places) <= FEW_POINTS else "", **look)
        if (low < high).any():
            axes.fill_between(places, low, high, color=look["color"], alpha=0.2, linewidth=0)
    everything = np.concatenate(curves, axis=1)
    if name == "lr":
        peaks = [peak for each in curves if (peak := each[3].max(initial=0)) > 0]
        if peaks and WIDE_RATES * min(peaks) <= max(peaks):
            _make_logarithmic(axes)
            axes.set_ylim(min(peaks) / 20, max(peaks) * 1.5)
    elif name not in ALWAYS_LINEAR and 0 < WIDE_RANGE * everything[2].min() < everything[3].max():
        _make_logarithmic(axes)
    axes.grid(alpha=0.3)


def _make_logarithmic(axes: Axes) -> None:
    axes.set(yscale="log", title=f"{axes.get_title()} (log scale)")
    axes.yaxis.set_major_formatter("{x:g}")  # the usual labels are formulas
    axes.yaxis.set_minor_formatter("")


def render(runs: Sequence[Run], form: str, axis: Axis = "step") -> bytes:
    """A chart for each metric that any run has. `form` is "svg" or "png"."""
    drawn = lines(runs)
    looks = _looks(drawn)
    width = math.ceil(max([1, *(run.rows[-1]["step"] for run in runs if run.rows)]) / MOST_POINTS)
    logged = dict.fromkeys(name for run in runs for row in run.rows for name in row)
    sources = [name for name in logged if name.startswith("val_loss/")][:MOST_SOURCES]
    titles = TITLES | {name: f"Validation loss on {name.partition('/')[2][-28:]}" for name in sources}
    charts = {name: [curve(line, name, axis, width) for line in drawn] for name in titles if name in logged}
    charts = {name: curves for name, curves in charts.items() if any(each.size for each in curves)}
    end = max((place for run in runs for place in run.places(axis)[-1:]), default=0) or 1
    labels = [textwrap.fill(line.label, 150, max_lines=2) for line in drawn]

    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings(action="ignore"):
        rows = -(-len(charts) // 3)
        figure = Figure(
            figsize=(13.8, 3.1 * rows + 0.25 * len("\n".join(labels).split("\n"))), layout="constrained"
        )
        for place, (name, curves) in enumerate(charts.items(), 1):
            axes = figure.add_subplot(rows, 3, place, title=titles[name], xlim=(0, end * 1.02))
            axes.set_xlabel("seconds of training" if axis == "time" else axis)
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=axis != "time"))
            if end >= 10_000:
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            _plot(axes, name, curves, looks)
        keys = [Line2D([], [], **look) for look in looks]
        legend = figure.legend(keys, ["run"] * len(keys), loc="outside upper left", frameon=False)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)  # afterwards, since a legend drops labels that begin with an underscore
        facts = (
            dict.fromkeys(("Date", "Creator", "Format", "Type")) if form == "svg" else {"Software": GENERATOR}
        )
        figure.savefig(picture := io.BytesIO(), format=form, dpi=120, metadata=facts)
    return picture.getvalue()
