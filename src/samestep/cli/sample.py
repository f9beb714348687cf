"""`samestep sample`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from samestep.cli import console
from samestep.cli.parse import parse
from samestep.cli.stored_model import StoredModel
from samestep.data.decode import unify_line_ends
from samestep.errors import UsageError, instead, retry
from samestep.generate.config import SamplingConfig


@dataclass(frozen=True)
class Options(StoredModel):
    """Write text with a model."""

    prompt: str = ""
    """The text to continue. Default: the start of a document, or of a line."""
    prompts: Path | None = None
    """A file of records, each with a `prompt`: a text to continue, or a list of messages to reply to."""
    json: bool = False
    """Print a line for each prompt, with its completion and each token's log-prob."""
    chat_template: str | None = None
    """For messages: chatml, plain, a .jinja file, or a model to take it from. Default: the model's own."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    ops: Literal["tuned", "reference", "portable"] | None = None
    """The kernels. Default: those that trained the model, or tuned."""
    sampling: SamplingConfig = field(default_factory=SamplingConfig)

    def __post_init__(self) -> None:
        if self.prompt and self.prompts:
            raise UsageError("give --prompt or --prompts, not both", retry(prompt=None), retry(prompts=None))
        if self.chat_template and not self.prompts:
            raise UsageError(
                "--chat-template is for the messages in --prompts; to talk, use samestep chat",
                instead("To talk", "chat", self.run, "--chat-template", self.chat_template),
            )


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "sample")
    from samestep.generate.prompts import Prompt, complete, read_prompts
    from samestep.generate.text import TextGenerator

    console.require_text(options.prompt, "--prompt")
    text = unify_line_ends(options.prompt)
    prompts = (
        read_prompts(options.prompts) if options.prompts else [Prompt("--prompt", {"prompt": text}, text)]
    )
    generator = TextGenerator(options.open(), options.device, console.warn, options.ops)
    generator.claim_process()

    if not options.prompts and not options.json:  # shown as it is drawn
        ids, seq = generator.prompt_ids(text), generator.spec.seq
        if len(ids) > seq:
            console.warn(f"the prompt has {len(ids):,} tokens, and the model sees the last {seq:,}")
        console.stream(generator.write(ids, options.sampling), opening=text)
        return 0

    records = complete(generator, prompts, options.sampling, options.chat_template, console.warn)
    for prompt, record in zip(prompts, records, strict=True):
        if options.json:
            console.say(json.dumps(record, default=str))
        else:
            opening = prompt.content if isinstance(prompt.content, str) else ""
            console.say(f"--- {prompt.where}\n{opening}{record['completion']}")
    return 0
