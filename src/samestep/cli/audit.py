"""`samestep audit`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from samestep.cli import console
from samestep.cli.imports import permanent_imports
from samestep.cli.parse import parse
from samestep.cli.verdict import say_json
from samestep.errors import EXIT_STATUS

if TYPE_CHECKING:
    from samestep.verify.stretch import Stretch


@dataclass(frozen=True)
class Options:
    """Replay the stretches between a run's checkpoints, and compare every step. The run is only read.

    Exit status: 0 the same, 1 different, 2 bad usage, 3 cannot tell.
    """

    run: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
    """A run folder."""
    step: tuple[int, ...] = ()
    """Replay only the stretches that hold these steps. Default: all."""
    corpus: tuple[str, ...] | None = None
    """Where the corpus is on this machine. Default: where the run had it."""
    val: tuple[str, ...] | None = None
    """Where the files of --val are on this machine."""
    init: str | None = None
    """Where the run's first weights are on this machine."""
    model: str | None = None
    """FILE.py:NAME, for a run that was trained with --model. A stored run never runs code by itself."""
    reward: tuple[str, ...] | None = None
    """FILE.py:NAME, for a run that was trained with --reward."""
    ranks: int | None = None
    """Processes in all. Default: one for each GPU or core that a step can keep busy."""
    tp: int | None = None
    """Ranks that share out the slices of one model. Default: 1."""
    zero: Literal[0, 1, 2, 3] | None = None
    """The stage of ZeRO. Default: the run's."""
    recompute: bool | None = None
    """Recompute each block in the backward pass. Default: the run's."""
    device: Literal["auto", "cpu", "cuda"] | None = None
    """Default: the run's, or under --ops portable the GPUs if there are any."""
    threads: int | None = None
    """Threads in each rank. Default: the run's, or under --ops portable 1."""
    compile: bool | None = None
    """For a run with --ops portable, whether to compile. Default: on a GPU."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print the report as JSON."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "audit")
    given = {name: value for name, value in asdict(options).items() if value is not None}
    flags = {name: value for name, value in given.items() if name not in ("run", "step", "json")}

    with permanent_imports():
        from samestep.verify.audit import audit

    report = audit(
        options.run, flags, options.step, console.note, console.warn, _note if options.json else _say
    )
    if options.json:
        say_json(report.to_json())
    else:
        # Escaped, so that a name from a file cannot pass for a line of the report.
        console.say(f"\n{report.verdict}: " + report.reason.replace("\n", "\\n"))
    return EXIT_STATUS[report.verdict]


def _say(stretch: "Stretch") -> None:
    console.say(f"{stretch.name:24}{stretch.verdict}")


def _note(stretch: "Stretch") -> None:
    console.note(f"{stretch.name:24}{stretch.verdict}")
