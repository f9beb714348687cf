"""`samestep export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from samestep.cli import console
from samestep.cli.parse import parse


@dataclass(frozen=True)
class Options:
    """Write a model and its tokenizer as a folder that Hugging Face transformers loads."""

    run: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder for its last checkpoint, RUN/best, a checkpoint, or the path that --ckpt named."""
    dir: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """A new or empty folder."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "export")
    from samestep.models.hf_export import export
    from samestep.models.locate import find_model

    saved = find_model(options.run, console.note, console.warn)
    console.note(f"loaded {saved.origin}")
    architecture, sha256 = export(saved, options.dir)
    console.say(f"wrote {options.dir}: {architecture}, weights sha256 {sha256}")
    return 0
