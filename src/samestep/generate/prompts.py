"""`samestep sample --prompts` and `samestep.sample`: from records with a prompt to records with its completion."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samestep.checkpoint import hf_files
from samestep.data import decode, formats
from samestep.data.chat.conversation import Conversation
from samestep.data.chat.fields import by_name, prompt_column, shown
from samestep.data.chat.files import located
from samestep.data.chat.messages import text
from samestep.data.chat.records import parse_record
from samestep.data.chat.rendering import MOST_CHARACTERS
from samestep.data.chat.template import ChatTemplate
from samestep.data.config import DataConfig
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError, retry
from samestep.generate.batch import completions, generate
from samestep.generate.config import SamplingConfig
from samestep.generate.text import TextGenerator, text_of, until

# The fields that, beside its messages, go into a chat template. Any others are only passed on.
_FOR_THE_TEMPLATE = ("system", "tools", "documents", "chat_template_kwargs")
_OF_AN_INSTRUCTION = ("instruction", "input", "context", "history")


@dataclass(frozen=True)
class Prompt:
    where: str  # such as "a.jsonl, line 3"
    record: dict[str, Any]
    content: str | Conversation  # text to continue, or messages to reply to


@dataclass(frozen=True)
class Ending:
    """Where a completion ends."""

    stops: frozenset[int]
    text: str = ""  # a template with no token for it closes a reply with plain text

    def in_template(self, template: ChatTemplate) -> "Ending":
        """The same for a reply to messages."""
        closing = () if template.end_of_turn_id is None else [template.end_of_turn_id]
        return Ending(self.stops.union(closing), template.end_of_turn)

    def is_reached(self, ids: Sequence[int], tokenizer: Tokenizer) -> bool:
        tail = list(ids[-len(self.text.encode()) - 1 :])
        return ids[-1] in self.stops or (bool(self.text) and self.text in tokenizer.decode(tail))

    def text_before(self, ids: Sequence[int], prompt: Sequence[int], tokenizer: Tokenizer) -> str:
        """What a completion says."""
        said = [token for token in ids if token not in self.stops]
        return "".join(until(text_of(said, prompt, tokenizer.decode), self.text))


def read_prompts(path: Path) -> list[Prompt]:
    """Read a file of records, in any format that training reads."""
    if path.exists() and not path.is_file():
        raise UsageError(f"--prompts takes one file, and {path} is a folder or a pipe")
    config = DataConfig(text_field="prompt")
    source = formats.classify(path, decode.read_head(path), config, named=True, only_bin=False)
    if source is None or source.kind in ("text", "tokens"):
        raise UsageError(
            f"{path} is no file of records. --prompts takes .jsonl, .json, .csv or .parquet, "
            'such as a .jsonl file with lines like {"prompt": "Once upon a time"}'
        )
    if prompts := parse_prompts(source.records()):
        return prompts
    raise UsageError(f"{path} has no records")


def parse_prompts(records: Iterable[tuple[str, Any]]) -> list[Prompt]:
    """Each record comes with its place. It has a `prompt`, or is one: a text or a list of messages."""
    prompts = []
    for where, given in records:
        record = given if isinstance(given, dict) else {"prompt": given}
        with located(where):
            prompts.append(Prompt(where, record, content_of(by_name(record))))
    return prompts


def content_of(fields: dict[str, Any]) -> str | Conversation:
    """A record's prompt: a text to continue, or messages to reply to. An `instruction` is a user's message."""
    if "prompt" in fields:
        shape = {"prompt": fields["prompt"], "completion": "."}
    elif "instruction" in fields:
        shape = {name: fields[name] for name in _OF_AN_INSTRUCTION if name in fields} | {"output": "."}
    else:
        column = prompt_column(fields)
        raise UsageError(
            f"the record needs a field `prompt`, with a text or a list of messages, and it has {shown(list(fields))}",
            *([retry(fields=[f"prompt={column}"])] if column else []),
        )
    beside = {name: fields[name] for name in _FOR_THE_TEMPLATE if fields.get(name)}
    if len(str(shape)) > MOST_CHARACTERS:
        raise UsageError(f"the prompt has over {MOST_CHARACTERS:,} characters; shorten it")
    # The parser of training's records wants a reply, so it gets one that is dropped again.
    parsed = parse_record(beside | shape)
    if parsed.raw and not beside:
        return text(fields["prompt"], "prompt")
    if len(parsed.messages) == 1 or parsed.messages[-2].role == "assistant":
        raise UsageError("the prompt's messages must end with one for the assistant to reply to")
    return replace(parsed, messages=parsed.messages[:-1])


def complete(
    generator: TextGenerator,
    prompts: Sequence[Prompt],
    config: SamplingConfig,
    chat_template: str | None,
    warn: Callable[[str], None],
) -> Iterator[dict[str, Any]]:
    """Yield each record in order, with `completion`, `token_ids`, `logprobs` and `finish_reason` added."""
    tokenizer, seq = generator.tokenizer, generator.spec.seq
    if chat_template and all(isinstance(prompt.content, str) for prompt in prompts):
        raise UsageError("--chat-template is for prompts that are lists of messages, and these are all text")
    template = functools.cache(
        lambda: hf_files.chat_template(generator.files, chat_template, tokenizer, seq)[0]
    )

    def encode(prompt: Prompt) -> tuple[list[int], Ending]:
        with located(prompt.where):
            if isinstance(prompt.content, str):
                return generator.prompt_ids(prompt.content), Ending(generator.stops)
            return template().reply_prompt(prompt.content), Ending(generator.stops).in_template(template())

    encoded = [encode(prompt) for prompt in prompts]
    rows, endings = [ids for ids, _ in encoded], [ending for _, ending in encoded]
    if long := [(prompt, ids) for prompt, ids in zip(prompts, rows, strict=True) if len(ids) > seq]:
        (first, ids), more = long[0], f" The same goes for {len(long) - 1:,} more." if len(long) > 1 else ""
        warn(f"{first.where}: the prompt has {len(ids):,} tokens, and the model sees the last {seq:,}.{more}")

    def ends(row: int, ids: Sequence[int]) -> bool:
        return endings[row].is_reached(ids, tokenizer)

    tokens = generate(generator.spec, generator.model, rows, config, tokenizer.vocab_size, ends=ends)
    for row, completion in enumerate(completions(tokens, len(rows))):
        yield prompts[row].record | {
            "completion": endings[row].text_before(completion.ids, rows[row], tokenizer),
            "token_ids": completion.ids,
            "logprobs": completion.log_probs,
            "finish_reason": "stop" if completion.ids and ends(row, completion.ids) else "length",
        }
