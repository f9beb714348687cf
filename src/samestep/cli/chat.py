"""`samestep chat`."""

import contextlib
import io
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from samestep.cli import console
from samestep.cli.parse import parse
from samestep.cli.stored_model import StoredModel
from samestep.data.chat.rendering import MOST_CHARACTERS
from samestep.errors import UsageError
from samestep.generate.config import SamplingConfig


@dataclass(frozen=True)
class Options(StoredModel):
    """Talk to a model. Each line of standard input is a message; /new starts afresh, and Ctrl-D ends."""

    system: str | None = None
    """A system prompt. Default: the template's own, if it has one."""
    chat_template: str | None = None
    """chatml, plain, a .jinja file, or a model to take it from. Default: the model's own."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    ops: Literal["tuned", "reference", "portable"] | None = None
    """The kernels. Default: those that trained the model, or tuned."""
    sampling: SamplingConfig = field(default_factory=SamplingConfig)


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that `require_text` can name the line
    if not sys.stdin.isatty():
        yield from iter(lambda: sys.stdin.readline(MOST_CHARACTERS + 1), "")
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing)
    with contextlib.suppress(EOFError):
        while True:
            yield input("\n> ")
    console.say()


def _messages() -> Iterator[str]:
    for number, line in enumerate(_lines(), 1):
        if len(line) > MOST_CHARACTERS:
            raise UsageError(
                f"line {number} of the input has over {MOST_CHARACTERS:,} characters; shorten it"
            )
        console.require_text(line.strip(), f"line {number} of the input")
        if line.strip():
            yield line.strip()


def main(argv: Sequence[str]) -> int:
    options = parse(Options, argv, "chat")
    console.require_text(options.system or "", "--system")
    from samestep.checkpoint import hf_files
    from samestep.generate.prompts import Ending
    from samestep.generate.text import TextGenerator, until
    from samestep.hf.locate import tokenizer_of

    saved = options.open()
    template, _ = hf_files.chat_template(
        saved.hf_files, options.chat_template, tokenizer_of(saved), saved.spec.seq
    )
    writer = TextGenerator(saved, options.device, console.warn, options.ops)
    writer.claim_process()
    writer.stops = Ending(writer.stops).in_template(template).stops
    system = [{"role": "system", "content": options.system}] if options.system else []
    room = writer.spec.seq - min(options.sampling.tokens, writer.spec.seq // 2)
    history: list[dict[str, str]] = []
    for turn, text in enumerate(_messages()):
        if text == "/new":
            history.clear()
            continue
        history.append({"role": "user", "content": text})
        while len(prompt := template.prompt_ids(system + history)) > room and len(history) > 1:
            console.note("the context is full, so the oldest exchange is forgotten")
            del history[:2]
        if len(prompt) > (seq := writer.spec.seq):
            console.warn(f"the prompt has {len(prompt):,} tokens, and the model sees the last {seq:,}")
        pieces = writer.write(
            prompt, replace(options.sampling, seed=(options.sampling.seed + turn) % (1 << 63))
        )
        history.append({"role": "assistant", "content": console.stream(until(pieces, template.end_of_turn))})
    return 0
