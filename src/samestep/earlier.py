"""How a history is stored: the last values in full, and under `earlier` what was otherwise before.

    {"steps": 10, "clip": 1.0, "earlier": [{"until": 6, "steps": 6}]}

Each entry holds from the end of the one before it up to step `until`. Recipes, platforms and config.toml all do so.
"""

from collections.abc import Iterable, Mapping
from typing import Any

Values = dict[str, Any]


def values_at(stored: Mapping[str, Any], step: int) -> Values:
    """Return the values under which this step was taken."""
    entry: Values = next((entry for entry in stored.get("earlier", ()) if step <= entry["until"]), {})
    return {name: value for name, value in {**stored, **entry}.items() if name not in ("until", "earlier")}


def as_earlier(stretches: Iterable[tuple[int, Mapping[str, Any]]], last: Mapping[str, Any]) -> list[Values]:
    """Return the `earlier` of `last`, given the final step and the values of each stretch before it."""
    entries: list[Values] = []
    for until, values in stretches:
        other = {name: value for name, value in values.items() if name not in last or last[name] != value}
        entry = {"until": until, **other}
        if entries and entries[-1] | {"until": until} == entry:
            entries.pop()
        entries.append(entry)
    if entries and len(entries[-1]) == 1:
        entries.pop()
    return entries
