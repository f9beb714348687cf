"""`samestep export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from samestep.cli import console
from samestep.cli.parse import parse
from samestep.cli.stored_model import StoredModel
from samestep.errors import require


@dataclass(frozen=True)
class Options(StoredModel):
    """Write a model and its tokenizer as a folder that Hugging Face transformers loads."""

    dir: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """A new or empty folder."""
    bf16: bool = False
    """Round the weights to bf16, which halves the files."""
    shard_gb: float = 5.0
    """Split the weights into files of at most this many gigabytes."""
    adapter: bool = False
    """Of a --lora run, write only the adapter, for PEFT. Default: the merged model."""
    trained_only: bool = False
    """Without --model, leave out the buffers and frozen parameters that your module makes itself."""


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "export")
    require(options, ("shard_gb",), lambda value: value > 0, "above 0")
    import torch

    from samestep.hf.export import Form, export

    form = Form(
        torch.bfloat16 if options.bf16 else torch.float32,
        options.shard_gb * 1e9,
        options.adapter,
        options.trained_only,
    )
    what, sha256 = export(options.open(), options.dir, form)
    console.say(f"wrote {options.dir}: {what}, weights sha256 {sha256}")
    return 0
