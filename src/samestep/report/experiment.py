"""Runs as an experiment: which are repeats under other seeds, what tells them apart, and their numbers as CSV."""

import csv
import io
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from samestep.earlier import values_at
from samestep.errors import flag, flag_words
from samestep.report.metrics import FINGERPRINTS

Axis = Literal["step", "tokens", "time"]


def is_number(value: Any) -> bool:
    """False for what cannot be drawn, such as the null that stands for an overflow."""
    return type(value) in (int, float) and abs(value) < 1e300


@dataclass(frozen=True)
class Run:
    name: str
    rows: Sequence[Mapping[str, Any]]
    summary: Mapping[str, Any]  # empty unless it describes the last row
    recipe: Mapping[str, Any]
    branched_at: int = 0  # the step of the checkpoint that --from named

    def places(self, axis: Axis) -> list[float]:
        """Where each row lies on the axis. Time is the seconds spent in steps, without validation or stops."""
        if axis == "step":
            return [row["step"] for row in self.rows]
        places, total, last_step = [], 0.0, 0
        for row in self.rows:
            recipe, rate = values_at(self.recipe, row["step"]), row.get("tokens_per_second")
            sizes = [recipe.get("batch"), recipe.get("seq")]
            tokens = math.prod(sizes) if all(map(is_number, sizes)) else 0  # type: ignore[arg-type]
            if axis == "tokens":
                total += tokens * (row["step"] - last_step)
            elif rate and is_number(rate) and rate > 0:
                total += tokens / rate
            places.append(int(total) if axis == "tokens" else total)
            last_step = row["step"]
        return places

    def loss_at(self, step: int) -> Any:
        return next((row.get("loss") for row in self.rows if row["step"] == step), None)


@dataclass(frozen=True)
class Line:
    """One run, or several that differ only in their seeds."""

    label: str
    runs: list[Run]
    first_step: int  # the steps before it are its parent's, which has a line of its own


def lines(runs: Sequence[Run]) -> list[Line]:
    groups: list[list[Run]] = []
    for run in runs:
        # Runs with one seed and one recipe stay apart: they are there to show that their curves coincide.
        home = next((group for group in groups if all(_differ_in_seed(run, other) for other in group)), None)
        if home is None:
            groups.append(home := [])
        home.append(run)
    names = telling_flags([group[0].recipe for group in groups])
    found = []
    for group in groups:
        first = group[0]
        flags = " ".join(as_flag(name, first.recipe[name]) for name in names if name in first.recipe)
        title = first.name if len(group) == 1 else f"{len(group)} seeds"
        parents = [_parent(run, runs) for run in group]
        if len(group) == 1 and first.branched_at:
            title += f", from step {first.branched_at}" + (f" of {parents[0].name}" if parents[0] else "")
        start = min(run.branched_at for run in group) if all(parents) else 0
        found.append(Line(f"{title}: {flags}" if flags else title, group, start))
    return found


def _differ_in_seed(first: Run, second: Run) -> bool:
    names = first.recipe.keys() | second.recipe.keys()
    return {name for name in names if first.recipe.get(name) != second.recipe.get(name)} == {"seed"}


def _parent(run: Run, runs: Sequence[Run]) -> Run | None:
    """Known by its loss where the branch leaves it, since folders move."""
    step = run.branched_at
    older = (other for other in runs if other.branched_at < step <= len(other.rows))
    return next((other for other in older if other.loss_at(step) == run.loss_at(step)), None)


def telling_flags(recipes: list[Mapping[str, Any]]) -> list[str]:
    """The flags that differ, without those that only follow from others."""
    names = dict.fromkeys(name for recipe in recipes for name in recipe)
    differing = [name for name in names if len({json.dumps(r[name]) for r in recipes if name in r}) > 1]
    implied = {"seed", "earlier", "earlier_corpus"} | ({"val_tokens"} if "corpus" in differing else set())
    rates = [(recipe.get("min_lr", 0), recipe.get("max_lr", 0)) for recipe in recipes]
    if all(is_number(low) and is_number(high) and math.isclose(10 * low, high) for low, high in rates):
        implied.add("min_lr")
    return [name for name in differing if name not in implied]


def as_flag(name: str, value: Any) -> str:
    if name in FINGERPRINTS:
        return f"{name} {str(value)[:8]}"
    return f"no {flag(name)}" if value == [] else " ".join(flag_words(name, value))


def table(runs: Sequence[Run]) -> str:
    """CSV with a row for each run and step, and every number as it was logged."""
    logged = dict.fromkeys(name for run in runs for row in run.rows for name in row)
    names = [name for name in logged if name not in ("step", "format")]
    labels = {run.name: line.label for line in lines(runs) for run in line.runs}
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_cell, ["run", "label", "step", "tokens", "seconds", *names]))
    for run in runs:
        for row, tokens, seconds in zip(run.rows, run.places("tokens"), run.places("time"), strict=True):
            place = [run.name, labels[run.name], row["step"], tokens, round(seconds, 6)]
            writer.writerow(map(_cell, [*place, *map(row.get, names)]))
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )
