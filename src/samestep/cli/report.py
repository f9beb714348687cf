"""`samestep report`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from samestep import files
from samestep.cli import console
from samestep.cli.parse import parse
from samestep.data.formats import is_report
from samestep.errors import UsageError, instead, retry
from samestep.report import charts, experiment, page, ranking
from samestep.report.metrics import METRICS

DEPTH = 3  # of the search for runs, as in sweep/lr-0.01/seed-1


@dataclass(frozen=True)
class Options:
    """Print a table of runs, finished or not, the best first. Plot them on one self-contained HTML page."""

    runs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="RUN ...")]
    """Run folders, or folders of runs."""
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
        free = files.free_name(path.parent / f"report-{path.name}")
        raise UsageError(
            f"{path} exists and is not a report; name another file with {flag}", retry(**{flag[2:]: free})
        )


def _runs_in(folder: Path, depth: int = DEPTH) -> list[Path]:
    """The folder if it is a run, or else the runs below it, with runs/2 before runs/10."""
    from samestep.run.run_folder import holds_run  # late, since it loads torch

    if holds_run(folder) or os.path.exists(folder / METRICS):
        return [folder]
    inside = sorted(folder.glob("[!.]*/"), key=_by_number) if depth and folder.is_dir() else []
    return [run for each in inside for run in _runs_in(each, depth - 1)]


def _by_number(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _read_run(folder: Path) -> experiment.Run:
    from samestep.run.stored import StoredRun  # late, since it loads torch

    run = StoredRun(folder, console.warn)
    name = console.printable(str(folder))
    return experiment.Run(name, run.rows, run.final_summary, run.recipe, run.config_if_any.record.branched_at)


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "report")
    if not options.runs:
        raise UsageError("name at least one run folder, or a folder of runs", instead("", "report", "runs"))
    flags: dict[Path, str] = {}
    for flag, path in (("--out", options.out), ("--png", options.png), ("--csv", options.csv)):
        if path:
            _check_free(path, flag)
            if (first := flags.setdefault(path.resolve(), flag)) != flag:
                raise UsageError(f"{first} and {flag} both name {path}; give each its own file")
    # A folder with no run in it is read as one, which says what it lacks.
    folders = dict.fromkeys(run for folder in options.runs for run in _runs_in(folder) or [folder])
    runs = [_read_run(folder) for folder in folders]
    outputs = {options.out: page.render(runs, options.x).encode(errors="replace")}
    if options.png and not any(run.rows for run in runs):
        raise UsageError(
            "no step has been logged yet, so --png has nothing to draw; try again later", retry(png=None)
        )
    if options.png:
        outputs[options.png] = charts.render(runs, "png", options.x)
    if options.csv:
        outputs[options.csv] = experiment.table(runs).encode(errors="replace")
    console.say("\n".join([*ranking.as_text(runs), ""]))
    for path, contents in outputs.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as draft:
                draft.write_bytes(contents)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}; name another file") from error
        console.say(f"wrote {path}")
    return 0
