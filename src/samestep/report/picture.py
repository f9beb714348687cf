"""The report's charts, drawn by matplotlib: as SVG for the page, and as PNG."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from samestep.report.charts import Run, charts, colour, dashes

GENERATOR = "samestep report"
LONGEST_LABEL = 60
# Names are text: a $ in one must not start a formula. The salt makes the same runs give the same page.
STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": GENERATOR}


def render(runs: Sequence[Run], form: str) -> bytes:
    """`form` is "svg" or "png"."""
    plotted, patterns = charts(runs), dashes(runs)

    def style(run: int) -> dict[str, Any]:
        return {"color": colour(run), "linestyle": (0, patterns[run]) if patterns[run] else "-"}

    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings(action="ignore"):
        columns = min(3, len(plotted)) or 1
        rows = -(-len(plotted) // columns)
        figure = Figure(figsize=(13.8, 3.1 * rows + 0.25 * len(runs)), layout="constrained")
        for place, chart in enumerate(plotted, 1):
            axes = figure.add_subplot(rows, columns, place, title=chart.title, xlabel="step")
            for curve in chart.curves:
                marks: dict[str, Any] = {"marker": "o", "ms": 2.5 if patterns[curve.run] else 5}
                look = style(curve.run) | (marks if curve.marked else {})
                axes.plot(curve.steps, curve.mean, linewidth=1.3, **look)
                if curve.merged:
                    axes.fill_between(
                        curve.steps, curve.low, curve.high, color=look["color"], alpha=0.2, lw=0
                    )
            if chart.log:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")  # the usual labels are formulas
                axes.yaxis.set_minor_formatter("")
            axes.set_xlim(0, chart.last_step * 1.02)
            axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
            axes.grid(alpha=0.3)
        lines = [Line2D([], [], **style(index)) for index in range(len(runs))]
        legend = figure.legend(lines, ["run"] * len(runs), loc="outside upper left", frameon=False)
        for text, run in zip(legend.get_texts(), runs, strict=True):
            # Set afterwards, since a legend drops labels that begin with an underscore.
            name = run.name if len(run.name) <= LONGEST_LABEL else "…" + run.name[-LONGEST_LABEL:]
            text.set_text(f"{name}  {str(run.summary.get('weights_sha256', ''))[:8]}")
        picture = io.BytesIO()
        blank = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(
            picture, format=form, dpi=120, metadata=blank if form == "svg" else {"Software": GENERATOR}
        )
    return picture.getvalue()
