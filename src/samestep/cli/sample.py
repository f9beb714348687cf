"""`samestep sample`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import tyro

from samestep.cli import console
from samestep.cli.parse import parse
from samestep.data.decode import unify_line_ends
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError
from samestep.models.sampling_config import SamplingConfig

PARAMETERS_A_THREAD = 5_000_000  # with fewer, waking a thread costs more than it saves


@dataclass(frozen=True)
class Options:
    """Write text with a model."""

    run: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder, RUN/best, a checkpoint, the path that --ckpt named, or a Hugging Face folder or name."""
    prompt: str = ""
    """The text to continue. Default: the start of a document, or of a line."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    sampling: SamplingConfig = field(default_factory=SamplingConfig)


def _opening(tokenizer: Tokenizer) -> list[int]:
    """What the model follows when there is no prompt."""
    if tokenizer.eos_id is not None:
        return [tokenizer.eos_id]
    try:
        return tokenizer.encode("\n") or [0]
    except UsageError:  # characters, from a corpus of one line
        return [0]


def _write(text: str) -> None:
    sys.stdout.write(console.printable(text))
    sys.stdout.flush()


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "sample")
    import torch

    from samestep.mesh import hardware
    from samestep.models.locate import find_model, tokenizer_of
    from samestep.models.sampling import generate, text_of

    device = torch.device("cuda:0" if hardware.device_type(options.device) == "cuda" else "cpu")
    saved = find_model(options.run, console.note, console.warn)
    console.note(f"loaded {saved.origin}")
    tokenizer, text = tokenizer_of(saved), unify_line_ends(options.prompt)
    prompt = tokenizer.encode(text) or _opening(tokenizer)
    if len(prompt) > saved.config.seq:
        console.warn(
            f"the prompt has {len(prompt):,} tokens, and the model sees the last {saved.config.seq:,}"
        )
    model = saved.build()
    useful = sum(parameter.numel() for parameter in model.parameters()) // PARAMETERS_A_THREAD
    hardware.pin(device, max(1, min(hardware.cores(), useful)))

    ids = generate(model.to(device), prompt, options.sampling, tokenizer.vocab_size, tokenizer.eos_id)
    _write(text)
    try:
        for piece in text_of(ids, prompt, tokenizer.decode):
            _write(piece)
    finally:
        _write("\n")
    return 0
