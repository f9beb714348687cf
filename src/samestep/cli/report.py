"""`samestep report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from samestep import files
from samestep.cli import console
from samestep.cli.parse import parse
from samestep.data.formats import is_report
from samestep.errors import UsageError
from samestep.report import charts, experiment, page


@dataclass(frozen=True)
class Options:
    """Plot runs, finished or not, on one self-contained HTML page, with the differences of their recipes."""

    runs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="RUN ...")]
    """Run folders."""
    out: Path = Path("report.html")
    """The page. It may replace an earlier report, but no other file."""
    png: Path | None = None
    """Also draw the curves in this file."""
    csv: Path | None = None
    """Also write every logged number to this file, a row for each run and step."""
    x: experiment.Axis = "step"
    """What the curves are drawn against."""


def _check_free(path: Path, flag: str) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if not (head := file.read(512)) or is_report(head):
                return
    if path.exists():
        raise UsageError(f"{path} exists and is not a report; name another file with {flag}")


def _read_run(folder: Path) -> experiment.Run:
    from samestep.run.stored import StoredRun  # late, since it loads torch

    run = StoredRun(folder, console.warn)
    name = console.printable(str(folder))
    return experiment.Run(name, run.rows, run.final_summary, run.recipe, run.config_if_any.record.branched_at)


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "report")
    if not options.runs:
        raise UsageError("name at least one run folder")
    flags: dict[Path, str] = {}
    for flag, path in (("--out", options.out), ("--png", options.png), ("--csv", options.csv)):
        if path:
            _check_free(path, flag)
            if (first := flags.setdefault(path.resolve(), flag)) != flag:
                raise UsageError(f"{first} and {flag} both name {path}; give each its own file")
    runs = [_read_run(folder) for folder in dict.fromkeys(options.runs)]
    outputs = {options.out: page.render(runs, options.x).encode(errors="replace")}
    if options.png and not any(run.rows for run in runs):
        raise UsageError("no step has been logged yet, so --png has nothing to draw; try again later")
    if options.png:
        outputs[options.png] = charts.render(runs, "png", options.x)
    if options.csv:
        outputs[options.csv] = experiment.table(runs).encode(errors="replace")
    for path, contents in outputs.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as draft:
                draft.write_bytes(contents)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}; name another file") from error
        console.say(f"wrote {path}")
    return 0
