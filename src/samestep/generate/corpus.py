"""A corpus of prompts, for an objective that writes its own completions. A prompt means what it does to `sample`."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.checkpoint.hf_files import Files
from samestep.data.chat.conversation import Conversation
from samestep.data.chat.corpus import ChatCorpus, ChatStream, Conversations, group_streams
from samestep.data.chat.files import Summary, located, parsed_in
from samestep.data.chat.records import named_fields
from samestep.data.chat.template import ChatTemplate
from samestep.data.config import DataConfig
from samestep.data.folders import listing
from samestep.data.formats import Source
from samestep.data.sources import Selection
from samestep.data.streams import Notify, Text
from samestep.data.tokenizer import Tokenizer
from samestep.data.tokens import Tokens
from samestep.errors import UsageError, count_of, retry
from samestep.generate.prompts import Ending, content_of
from samestep.generate.text import prompt_encoder, stop_ids


@dataclass(frozen=True)
class Example:
    """One prompt, with what a reward is told about it."""

    where: str  # such as "a.jsonl, line 3"
    ids: list[int]
    prompt: str | list[dict[str, str]]  # as the record has it: a text, or messages
    columns: dict[str, Any]  # the record's other fields
    ending: Ending


@dataclass(frozen=True, eq=False)
class PromptStream(ChatStream):
    examples: list[Example]  # one for each row
    columns: list[str]  # that any of them has


class Prompts(Conversations):
    """Each row is a whole prompt."""

    stream: PromptStream
    noun = "prompt"

    def __init__(self, name: str, stream: ChatStream, start: int, stop: int, seq: int, padded: bool) -> None:
        super().__init__(name, stream, start, stop, seq, padded)
        if long := [each for each in self.stream.examples[start:stop] if len(each.ids) >= seq]:
            longest = max(long, key=lambda each: len(each.ids))
            raise UsageError(
                f"{longest.where}: the prompt has {len(longest.ids):,} tokens, which leaves no room for a completion "
                f"in a context of {seq:,}. Shorten or remove {count_of(len(long), 'such prompt')}, or raise --seq"
            )

    def example(self, index: int) -> Example:
        return self.stream.examples[self.numbers[index]]

    def describe(self) -> str:
        return f"{count_of(self.count, 'prompt')} of {listing(self.stream.files, 3)}"

    def sample(self, tokenizer: Tokenizer) -> str:
        return f"{tokenizer.decode(self.example(0).ids)}⟦…⟧"


class PromptCorpus(ChatCorpus):
    Part = Prompts


def prepare_prompts(
    selection: Selection,
    config: DataConfig,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    files: Files,
    notify: Notify,
) -> PromptCorpus:
    """They are not cached, since the rewards need the records themselves."""
    encode, of_text = prompt_encoder(files, tokenizer), Ending(stop_ids(files, tokenizer))
    of_reply = of_text.in_template(template)

    def parse(
        record: Any, mapping: Sequence[tuple[str, str]]
    ) -> tuple[Any, str | Conversation, dict[str, Any]]:
        record = record if isinstance(record, dict) else {"prompt": record}
        fields, _ = named_fields(record, mapping)
        content, given = content_of(fields), fields.get("prompt", fields.get("instruction"))
        if isinstance(content, Conversation) and (not isinstance(given, str) or given.startswith('[{"role"')):
            given = [{"role": each.role, "content": each.content} for each in content.messages]
        return given, content, {name: record[name] for name in record if name.strip().casefold() != "prompt"}

    def example(where: str, given: Any, content: str | Conversation, columns: dict[str, Any]) -> Example:
        if isinstance(content, str):
            return Example(where, encode(content), content, columns, of_text)
        return Example(where, template.reply_prompt(content), given, columns, of_reply)

    def stream(sources: list[Source]) -> PromptStream:
        each_file = []
        for source in sources:
            each_file.append(examples := list[Example]())
            for where, parsed in parsed_in(source, config.fields, parse):
                with located(where):
                    examples.append(example(where, *parsed))
        if not any(each_file):
            raise Text(sources).empty()
        return _stream([str(source.path) for source in sources], each_file, template)

    corpus = PromptCorpus(tokenizer, *group_streams(selection, config, stream))
    if not template.is_raw and all(e.ending is of_text for s in corpus.streams for e in s.examples):
        column = next(
            (pair.partition("=")[2] for pair in config.fields if pair.startswith("prompt=")), "prompt"
        )
        fields = [
            f"instruction={column}",
            *(pair for pair in config.fields if not pair.startswith("prompt=")),
        ]
        if config.chat_template:
            raise UsageError(
                "--chat-template is for prompts that are messages, and these are all text. Make each a user's message",
                retry(fields=fields),
            )
        notify(
            "the prompts are text, so the model continues them without its chat template; "
            f"--fields {fields[0]} makes each a user's message"
        )
    return corpus


def _stream(names: list[str], each_file: list[list[Example]], template: ChatTemplate) -> PromptStream:
    examples = list(itertools.chain(*each_file))
    edges = np.cumsum([0, *(len(each.ids) for each in examples)])
    ids = np.array([token for each in examples for token in each.ids], np.int64)
    starts = edges[np.cumsum([0, *map(len, each_file[:-1])])].tolist()
    records = np.concatenate([np.arange(1, len(each) + 1) for each in each_file])
    digest = hashlib.sha256()
    for each in examples:  # the rewards depend on the columns too
        said = [each.ids, each.prompt, each.columns, sorted(each.ending.stops), each.ending.text]
        digest.update(json.dumps(said, sort_keys=True, default=str).encode())
    added = sorted(set(template.added.values()) & {*np.unique(ids).tolist(), template.end_of_turn_id})
    columns = list(dict.fromkeys(name for each in examples for name in each.columns))
    return PromptStream(
        tokens=Tokens([2 * ids + 1]),
        sha256=digest.hexdigest(),
        files=names,
        starts=starts,
        edges=edges,
        records=records,
        firsts=np.arange(len(examples) + 1),
        summaries=[Summary(0, [], added)],
        examples=examples,
        columns=columns,
    )
