"""`samestep sample`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from samestep.cli import console
from samestep.cli.parse import parse
from samestep.cli.stored_model import StoredModel
from samestep.data.decode import unify_line_ends
from samestep.generate.config import SamplingConfig


@dataclass(frozen=True)
class Options(StoredModel):
    """Write text with a model."""

    prompt: str = ""
    """The text to continue. Default: the start of a document, or of a line."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    sampling: SamplingConfig = field(default_factory=SamplingConfig)


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "sample")
    from samestep.generate.text import TextGenerator

    writer, text = (
        TextGenerator(options.open(), options.device, console.warn),
        unify_line_ends(options.prompt),
    )
    writer.claim_process()
    prompt = writer.prompt_ids(text)
    if len(prompt) > writer.spec.seq:
        console.warn(
            f"the prompt has {len(prompt):,} tokens, and the model sees the last {writer.spec.seq:,}"
        )
    console.stream(writer.write(prompt, options.sampling), opening=text)
    return 0
