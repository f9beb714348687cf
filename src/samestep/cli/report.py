"""`samestep report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from samestep import files
from samestep.cli import console
from samestep.cli.parse import parse
from samestep.errors import UsageError
from samestep.report import page, picture
from samestep.run.history import read_run

HEAD_BYTES = 512  # both kinds of file name their maker this early


@dataclass(frozen=True)
class Options:
    """Plot runs, finished or not, on one self-contained HTML page, with the differences of their recipes."""

    runs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="RUN ...")]
    """Run folders."""
    out: Path = Path("report.html")
    """The page. It may replace an earlier report, but no other file."""
    png: Path | None = None
    """Also draw the curves in this file."""


def _check_free(path: Path, flag: str) -> None:
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
        marks = (f'name="generator" content="{picture.GENERATOR}"', f"Software\0{picture.GENERATOR}")
        if not head or any(mark.encode() in head for mark in marks):
            return
    if path.exists():
        raise UsageError(f"{path} exists and is not a report; name another file with {flag}")


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "report")
    if not options.runs:
        raise UsageError("name at least one run folder")
    _check_free(options.out, "--out")
    if options.png:
        _check_free(options.png, "--png")
        if options.png.resolve() == options.out.resolve():
            raise UsageError(f"--out and --png both name {options.out}; give each its own file")
    runs = [read_run(folder, console.printable(str(folder))) for folder in dict.fromkeys(options.runs)]
    outputs = {options.out: page.render(runs).encode(errors="replace")}
    if options.png:
        outputs[options.png] = picture.render(runs, "png")
    for path, contents in outputs.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as draft:
                draft.write_bytes(contents)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}; name another file") from error
        console.say(f"wrote {path}")
    return 0
