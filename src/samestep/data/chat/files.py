"""One file of conversations: its records parsed, rendered and tokenized, once, into the cache."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from samestep.data import cache
from samestep.data.chat.conversation import Conversation
from samestep.data.chat.fields import METADATA, by_name, column_of, parse_mapping
from samestep.data.chat.preferences import Pair, parse_pair, rows_of_pair
from samestep.data.chat.records import parse_record
from samestep.data.chat.rendering import Row, rows_of, target_mask
from samestep.data.chat.template import ChatTemplate
from samestep.data.folders import listing
from samestep.data.formats import Source
from samestep.data.streams import Notify, Text
from samestep.data.tokenizer import Tokenizer
from samestep.data.tokens import IdFile
from samestep.errors import UsageError

T = TypeVar("T")
VERSION = 2  # of a cache entry; raise it whenever the same records and template would give other rows
BATCH_CHARACTERS = 1 << 18  # tokenized together


@dataclass(frozen=True)
class Summary:
    unwanted: int  # records that are marked as not to be learnt
    unused: list[str]  # the names of the fields that play no part
    added_tokens: list[int]  # those of the tokenizer's added tokens that the rows have

    def remarks(self) -> Iterator[str]:
        if self.unwanted:
            yield f"records left out, as labelled false or of weight 0: {self.unwanted:,}"
        if self.unused:
            yield f"fields not used: {listing([name[:40] for name in self.unused], 20)}"


@dataclass(frozen=True)
class ChatFile:
    ids: IdFile  # 2 × id + 1 for a target, and 2 × id for the rest
    starts: np.ndarray  # of each row
    records: np.ndarray  # for each row, the number of its record, from 1
    summary: Summary


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Say in which record an error lies."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}", *error.remedies) from None
    except RecursionError:
        raise UsageError(f"{where}: the record is nested too deeply") from None


def conversations_in(source: Source, fields: Sequence[str]) -> Iterator[tuple[str, Conversation]]:
    return parsed_in(source, fields, parse_record)


def parsed_in(
    source: Source, fields: Sequence[str], parse: Callable[[Any, Sequence[tuple[str, str]]], T]
) -> Iterator[tuple[str, T]]:
    """Each record's place, and what `parse` makes of it. `fields` is --fields."""
    if source.kind in ("text", "tokens"):
        raise UsageError(
            f"{source.path} holds no records, as a .jsonl or .csv file does, "
            "and a run trains on conversations or on text, not both"
        )
    mapping = parse_mapping(fields)
    unseen, record = {column for name, column in mapping if name != METADATA}, None
    for where, record in source.records():
        with located(where):
            parsed = parse(record, mapping)
        if unseen and isinstance(record, dict):
            unseen = {column for column in unseen if column_of(by_name(record), column) is None}
        yield where, parsed
    if unseen and record:
        raise UsageError(
            f"--fields names the column {min(unseen)!r}, which {source.path} lacks; it has {', '.join(record)}"
        )


def tokenized(
    source: Source,
    fields: Sequence[str],
    tokenizer: Tokenizer,
    template: ChatTemplate,
    notify: Notify,
    paired: bool = False,
) -> ChatFile:
    """If the records are `paired`, each has two rows: the chosen reply's, and then the rejected one's."""
    text, kind = Text([source]), "pairs" if paired else "conversations"
    path = cache.path_for(kind, VERSION, text.key, fields, tokenizer.fingerprint, template.key)

    def build() -> cache.Entry:
        reader = _Reader(tokenizer, template, paired)

        def runs() -> Iterator[np.ndarray]:
            yield from reader.ids(parsed_in(source, fields, parse_pair if paired else parse_record))
            text.check_unchanged()

        return cache.write(path, runs(), 2 * tokenizer.vocab_size, "", reader.starts, reader.notes)

    entry = cache.fetch(path, str(source.path), build, notify)
    notes = dict(entry.notes)
    records = np.array(notes.pop("records"), np.int64)
    return ChatFile(entry.ids, np.array(entry.starts, np.int64), records, Summary(**notes))


class _Reader:
    """Turns conversations into ids, and keeps the account that goes into the cache entry beside them."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, paired: bool) -> None:
        self.vocab_size, self.template, self.paired = tokenizer.vocab_size, template, paired
        self.starts: list[int] = []
        self.records: list[int] = []
        self.count = self.unwanted = 0
        self.unused: set[str] = set()
        self.seen = np.zeros(self.vocab_size, bool)
        self.stops = {template.added[token] for token in template.stops}

    def notes(self) -> dict[str, object]:
        added = [
            index for index in self.template.added.values() if index < self.vocab_size and self.seen[index]
        ]
        summary = Summary(self.unwanted, sorted(self.unused), added)
        return {"records": self.records, **vars(summary)}

    def ids(self, records: Iterator[tuple[str, Conversation | Pair]]) -> Iterator[np.ndarray]:
        batch: list[tuple[str, Row]] = []
        characters = 0
        for number, (where, record) in enumerate(records, 1):
            conversation = record.chosen if isinstance(record, Pair) else record
            self._note_unused(conversation)
            if not conversation.replies:
                self.unwanted += 1
                continue
            with located(where):
                rows = (
                    rows_of_pair(self.template, record)
                    if isinstance(record, Pair)
                    else rows_of(self.template, record)
                )
            for row in rows:
                batch.append((where, row))
                self.records.append(number)
                if (characters := characters + len(row.text)) >= BATCH_CHARACTERS:
                    yield from self._encode(batch)
                    batch, characters = [], 0
        yield from self._encode(batch)

    def _note_unused(self, conversation: Conversation) -> None:
        offered = {
            *conversation.options,
            *(name for message in conversation.messages for name in message.extra),
        }
        self.unused |= conversation.metadata | {name for name in offered if not self.template.reads(name)}

    def _encode(self, batch: list[tuple[str, Row]]) -> Iterator[np.ndarray]:
        encodings = self.template.encode([row.text for _, row in batch])
        for (where, row), encoding in zip(batch, encodings, strict=True):
            ids, targets = np.array(encoding.ids, np.int64), target_mask(row, encoding)
            if problem := self._problem(ids, targets):
                raise UsageError(f"{where}: {problem}")
            if self.paired:  # as in TRL, what the template writes after the stop token counts too
                targets[np.flatnonzero(targets)[-1] :] = True
            self.seen[ids] = True
            self.starts.append(self.count)
            self.count += len(ids)
            yield 2 * ids + targets

    def _problem(self, ids: np.ndarray, targets: np.ndarray) -> str | None:
        if not targets.any():
            return "the assistant's messages have no tokens, so there is nothing to learn"
        if ids.max() >= self.vocab_size:
            return f"the token {self.template.tokenizer.decode(ids.max())} is not in tokenizer.json"
        if self.stops and ids[targets][-1] not in self.stops:
            return (
                f"the tokenizer does not read {self.template.end_of_turn} after the reply as one token, so the model "
                "would never stop. Name another --chat-template"
            )
        return None
