"""Runs as one HTML page that loads nothing and runs nothing."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from samestep.errors import flag
from samestep.report import charts
from samestep.report.experiment import Axis, Run
from samestep.report.metrics import FINGERPRINTS
from samestep.report.ranking import UNKNOWN, figures, headings, ranked

HASH_DIGITS = 16
STYLE = """
:root { color-scheme: light dark; --faint: #8884; --quiet: color-mix(in srgb, CanvasText 65%, Canvas) }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1200px; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 1.8rem } p { color: var(--quiet) }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1.1rem .3rem 0; border-bottom: 1px solid var(--faint) }
td { white-space: nowrap } th { font-weight: 600 } tbody th { min-width: 9rem; overflow-wrap: anywhere }
svg { width: 100%; height: auto; background: white } summary { cursor: pointer; margin: 1rem 0 }
"""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Of cells that are HTML already."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "\n".join(
        f"<tr><th>{first}</th>{''.join(f'<td>{cell}</td>' for cell in rest)}</tr>" for first, *rest in rows
    )
    return f'<div class="table"><table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table></div>'


def _hash(value: Any) -> str:
    text = str(value)
    return f'<code title="{escape(text)}">{escape(text[:HASH_DIGITS])}</code>' if value else UNKNOWN


def _same_weights(runs: Sequence[Run]) -> str:
    groups: dict[str, list[str]] = {}
    for run in runs:
        if run.summary.get("weights_sha256"):
            groups.setdefault(str(run.summary["weights_sha256"]), []).append(escape(run.name))
    same = [", ".join(names) for names in groups.values() if len(names) > 1]
    return "".join(f"<p>The same weights, bit for bit: {names}.</p>" for names in same)


def _settings(runs: Sequence[Run]) -> tuple[list[list[str]], list[list[str]]]:
    """Rows for what differs between the runs, and for what they share."""
    every = []
    for run in runs:
        platform = run.summary.get("platform")
        facts = {f"platform: {k}": v for k, v in platform.items()} if isinstance(platform, dict) else {}
        every.append({**run.recipe, **facts})
    differing, shared = [], []
    for name in dict.fromkeys(name for settings in every for name in settings):
        is_flag = name not in FINGERPRINTS and not name.startswith("platform: ")
        cells = [_setting(name, settings[name]) if name in settings else UNKNOWN for settings in every]
        # A flag that is missing does not apply to that run; a fact that is missing is not known yet.
        compared = {cell for cell in cells if is_flag or cell != UNKNOWN}
        label = escape(flag(name) if is_flag else name)
        if len(compared) > 1:
            differing.append([label, *cells])
        else:
            shared.append([label, *compared])
    return differing, shared


def _setting(name: str, value: Any) -> str:
    if name in FINGERPRINTS:
        return _hash(value)
    return escape(value if isinstance(value, str) else json.dumps(value))


def render(runs: Sequence[Run], axis: Axis = "step") -> str:
    names = [escape(run.name) for run in runs]
    columns, rows = headings(runs), []
    for run in ranked(runs):
        cells = figures(run)
        rows.append([*(escape(cells[name]) for name in columns), _hash(run.summary.get("weights_sha256"))])
    parts = [_table([*columns, "Weights SHA-256"], rows)]
    parts.append(_same_weights(runs))

    drawing = charts.render(runs, "svg", axis).decode() if any(run.rows for run in runs) else ""
    parts.append("<h2>Curves</h2>" + (drawing[drawing.find("<svg") :] or "<p>No steps yet.</p>"))
    parts.append(
        f"<p>A band is the range, and its line the mean, over the seeds of one recipe and, past {charts.MOST_POINTS} "
        "steps, over nearby steps.</p>"
    )

    differing, shared = _settings(runs)
    if len(runs) == 1:
        parts.append(f"<h2>Recipe</h2>{_table(('Setting', 'Value'), shared)}")
    else:
        parts.append("<h2>Differences</h2>")
        parts.append(
            _table(("Setting", *names), differing) if differing else "<p>The recipes are the same.</p>"
        )
        parts.append(
            f"<details><summary>What all share</summary>{_table(('Setting', 'Value'), shared)}</details>"
        )
    title = escape(runs[0].name) if len(runs) == 1 else f"{len(runs)} runs"
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="generator" content="{charts.GENERATOR}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>samestep: {title}</title>
<style>{STYLE}</style>
</head>
<body>
<h1>samestep: {title}</h1>
{body}
</body>
</html>
"""
