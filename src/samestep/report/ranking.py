"""Runs side by side, the best first: the table of `samestep report`."""

import json
import math
from collections.abc import Sequence
from typing import Any

from samestep.report.experiment import Run, as_flag, is_number, telling_flags

UNKNOWN = "–"
IN_TEXT = ("Run", "State", "Step", "Loss", "Val loss", "Best val loss", "Val reward")
# Losses compare only between runs that agree in these.
MEASURE = ("corpus", "tokenizer", "val_tokens", "objective", "dpo_beta", "reward")


def _latest(run: Run, name: str, logged: str) -> Any:
    """A figure of the summary, or for a run under way, the last one logged."""
    found = (row[logged] for row in reversed(run.rows) if is_number(row.get(logged)))
    return next(found, None) if run.summary.get(name) is None else run.summary[name]


def _loss(run: Run, validated: bool) -> float:
    loss = _latest(run, "val_loss", "val_loss") if validated else _latest(run, "train_loss", "loss")
    return loss if is_number(loss) and not _has_diverged(run) else math.inf


def _has_diverged(run: Run) -> bool:
    """Its last step overflowed, so its last finite loss says nothing of it. A step of --skip-steps has no speed."""
    return bool(run.rows and run.rows[-1].get("skipped") and "tokens_per_second" in run.rows[-1])


def ranked(runs: Sequence[Run]) -> list[Run]:
    """By the last validation loss. Runs with none come after, by their training loss."""
    return sorted(runs, key=lambda run: (_loss(run, validated=True), _loss(run, validated=False)))


def _state(run: Run) -> str:
    if not run.summary:
        state = "running or killed"
    elif run.summary["step"] == run.summary.get("steps"):
        state = "finished"
    else:
        state = f"stopped by {run.summary['stopped_by']}" if run.summary.get("stopped_by") else "stopped"
    skipped = sum(bool(row.get("skipped")) for row in run.rows)
    return f"{state}, {skipped:,} skipped" if skipped else state


def _number(value: Any, spec: str) -> str:
    return format(value, spec) if is_number(value) else UNKNOWN


def headings(runs: Sequence[Run]) -> list[str]:
    """Of the columns that apply: only GRPO has a reward."""
    rewarded = any(is_number(_latest(run, "val_reward", "val_reward")) for run in runs)
    return [name for name in figures(runs[0]) if rewarded or name != "Val reward"]


def figures(run: Run) -> dict[str, str]:
    """One run's cells, by their headings."""
    measured = [(row["val_loss"], row["step"]) for row in run.rows if is_number(row.get("val_loss"))]
    return {
        "Run": run.name,
        "State": _state(run),
        "Step": f"{run.rows[-1]['step'] if run.rows else 0:,} of {_number(run.recipe.get('steps'), ',')}",
        "Loss": _number(_latest(run, "train_loss", "loss"), ".4f"),
        "Val loss": _number(_latest(run, "val_loss", "val_loss"), ".4f"),
        "Best val loss": "{:.4f} at {:,}".format(*min(measured)) if measured else UNKNOWN,
        "Val reward": _number(_latest(run, "val_reward", "val_reward"), ".4f"),
        "Parameters": _number(run.summary.get("parameters"), ","),
        "Ranks": _number(run.summary.get("ranks"), ","),
        "Tokens/s": _number(_latest(run, "tokens_per_second", "tokens_per_second"), ",.0f"),
    }


def as_text(runs: Sequence[Run]) -> list[str]:
    """The table's lines, with the flags that tell the runs apart."""
    differing = telling_flags([run.recipe for run in runs]) + _differing(runs, ["seed"])
    columns = [name for name in headings(runs) if name in IN_TEXT]
    rows = [[*map(str.lower, columns), "differs in" if differing else ""]]
    for run in ranked(runs):
        cells = figures(run)
        flags = " ".join(as_flag(name, run.recipe[name]) for name in differing if name in run.recipe)
        # Escaped, so that a name from a file cannot pass for a row.
        rows.append([text.replace("\n", "\\n") for text in (*(cells[name] for name in columns), flags)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if unlike := _differing(runs, MEASURE):
        lines.append(f"these runs differ in their {', '.join(unlike)}, so their losses may not be comparable")
    return lines


def _differing(runs: Sequence[Run], names: Sequence[str]) -> list[str]:
    recipes = [run.recipe for run in runs if run.recipe]
    return [name for name in names if len({json.dumps(recipe.get(name)) for recipe in recipes}) > 1]
