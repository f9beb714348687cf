"""`samestep diff`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from samestep.cli import console
from samestep.cli.parse import parse
from samestep.cli.verdict import say_json
from samestep.errors import EXIT_STATUS, flag
from samestep.report.metrics import FINGERPRINTS

if TYPE_CHECKING:
    from samestep.verify.diff import Diff


@dataclass(frozen=True)
class Options:
    """Say where two runs part, and how their recipes and platforms differ.

    Exit status: 0 the same, 1 different, 2 bad usage, 3 cannot tell.
    """

    first: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
    """A run folder."""
    second: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="OTHER_RUN")]
    """The run folder to compare it with."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print the report as JSON."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "diff")

    from samestep.verify.diff import compare

    diff = compare(options.first, options.second)
    if options.json:
        say_json(diff.to_json())
    else:
        _show(diff)
    return EXIT_STATUS[diff.verdict]


def _lines(label: str, texts: list[str]) -> None:
    for index, text in enumerate(texts):
        # Escaped, so that a name from a file cannot pass for a line of the report.
        console.say(f"{'' if index else label:10}" + text.replace("\n", "\\n"))


def _shown(value: object) -> object:
    return "unset" if value is None else value


def _tensors(diff: "Diff") -> list[str]:
    texts = [f"equal at step {', '.join(map(str, diff.equal_checkpoints))}"] if diff.equal_checkpoints else []
    if gap := diff.tensor:
        texts.append(f"at step {gap.step}, the {gap.kind} of {gap.differing} of {gap.tensors} tensors differ")
        if gap.shapes[0] != gap.shapes[1]:
            texts.append(f"first {gap.name}: " + " | ".join(str(shape or "absent") for shape in gap.shapes))
        elif gap.relative is None or gap.largest is None:
            texts.append(f"first {gap.name}")
        else:
            texts.append(f"first {gap.name}: by {gap.relative:.3g} of its norm, {gap.largest:.3g} at most")
    return texts or ["no step has an intact checkpoint in both runs"]


def _show(diff: "Diff") -> None:
    _lines("runs", [" | ".join(diff.runs)])
    _lines("steps", [" | ".join(map(str, diff.steps))])
    recipe = [
        f"another {name}" if name in FINGERPRINTS else f"{flag(name)} {_shown(a)} | {_shown(b)}"
        for name, (a, b) in diff.recipe.items()
    ]
    _lines("recipe", recipe or ["no difference"])
    _lines("platform", [f"{name} {a} | {b}" for name, (a, b) in diff.platform.items()] or ["no difference"])
    _lines("layout", [f"{flag(name)} {a} | {b}" for name, (a, b) in diff.layout.items()])
    if diff.metrics:
        columns = [f"{name} {a!r} | {b!r}" for name, (a, b) in diff.metrics.columns.items()]
        _lines("metrics", [f"first differ at step {diff.metrics.step}", *columns])
    else:
        _lines("metrics", ["equal at every step that both have"])
    _lines("tensors", _tensors(diff))
    _lines("weights", [" | ".join(str(digest or "unknown")[:16] for digest in diff.weights_sha256)])
    _lines("note", diff.notes)
    console.say(f"\n{diff.verdict}: {diff.reason}")
