"""A corpus of conversations. Each is a row of its own, so none attends to another, and only replies are targets."""

import bisect
import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.data import cache, train_tokenizer
from samestep.data.chat_records import conversation_of, is_conversation
from samestep.data.chat_template import ChatTemplate
from samestep.data.config import DataConfig
from samestep.data.corpus import MOST_HELD_OUT, Corpus, short_names, tokenizer_for
from samestep.data.folders import listing
from samestep.data.formats import Source
from samestep.data.records import Records
from samestep.data.sources import Selection
from samestep.data.streams import Notify, Stream, Text
from samestep.data.tokenizer import Tokenizer
from samestep.data.tokens import Tokens, blocks
from samestep.errors import UsageError

RULES = 1  # raise this whenever the same records and template would give other ids or targets
# Rows are padded to a multiple of this, since a CPU keeps a kernel for each shape that it has multiplied.
PADDED_TO = 8


def holds_conversations(selection: Selection, text_field: str) -> bool:
    """By the first record. One that has the text field too is text."""
    source = next(itertools.chain(*selection.training), None)
    if source is None or source.kind in ("text", "tokens"):
        return False
    _, record = next(source.records(), ("", ""))
    return is_conversation(record) and text_field.split(".")[0] not in record


def learn_tokenizer(selection: Selection, config: DataConfig, notify: Notify) -> Tokenizer:
    """For a model that has none. bpe:N learns from the messages."""
    if config.tokenizer == "char":
        raise UsageError(
            "--tokenizer char would lack the template's characters; use byte or bpe:N for conversations"
        )
    messages = _Messages(list(itertools.chain(*selection.training)))
    return tokenizer_for(config, messages, [], train_tokenizer.bpe_size(config.tokenizer), notify)


class _Messages(Text):
    def documents(self) -> Iterator[Iterable[str]]:
        for where, record in itertools.chain.from_iterable(map(_records, self.sources)):
            with _at(where):
                messages = conversation_of(record).messages
            yield from ([message["content"]] for message in messages)


def _records(source: Source) -> Records:
    if source.kind in ("text", "tokens"):
        raise UsageError(
            f"{source.path} holds no records, and a run trains on conversations or on text, not both"
        )
    return source.records()


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


@dataclass(frozen=True, eq=False)
class ChatStream(Stream):
    """Its tokens are 2 × id + 1 for a target, and 2 × id for the rest."""

    edges: np.ndarray  # conversation i is tokens[edges[i] : edges[i + 1]]


class Conversations:
    """Conversations start..stop-1 of a stream, cut to `seq` inputs, without those that the cut leaves no target."""

    def __init__(
        self, name: str, stream: ChatStream, start: int, stop: int, seq: int, padded_to: int
    ) -> None:
        self.name, self.stream, self.seq, self.padded_to = name, stream, seq, padded_to
        self.key = f"{stream.sha256} {start} {stop} {seq}"
        numbers = np.arange(start, stop)
        long = numbers[np.diff(stream.edges[start : stop + 1]) > seq + 1]
        emptied = [number for number in long if not (self._marked(number) & 1).any()]
        self.numbers, self.cut, self.dropped = np.setdiff1d(numbers, emptied), len(long), len(emptied)

    def __len__(self) -> int:
        return len(self.numbers)

    def _marked(self, number: int) -> np.ndarray:
        start, stop = map(int, self.stream.edges[number : number + 2])
        return self.stream.tokens[start : min(stop, start + self.seq + 1)].astype(np.int64)

    def row(self, index: int) -> np.ndarray:
        """The ids up to the last target, with `~id` for each that is no target."""
        marked = self._marked(self.numbers[index])
        marked = marked[: np.flatnonzero(marked & 1)[-1] + 1]
        return np.where(marked & 1, marked >> 1, ~(marked >> 1))

    def rows(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """[len(indices), inputs + 1] int64, as long as the longest needs. Padding is on the right."""
        rows = [self.row(index) for index in indices]
        inputs = min(self.seq, -(-(max(map(len, rows)) - 1) // self.padded_to) * self.padded_to)
        return np.stack([np.pad(row, (0, inputs + 1 - len(row)), constant_values=~0) for row in rows])

    def targets(self, index: int) -> np.ndarray:
        return (row := self.row(index))[row >= 0]

    def origin(self, index: int) -> str:
        stream, number = self.stream, self.numbers[index]
        file = bisect.bisect_right(stream.starts, stream.edges[number]) - 1
        first = np.searchsorted(stream.edges, stream.starts[file])
        return f"{stream.files[file]}, conversation {number - first + 1:,}"

    def describe(self) -> str:
        total = len(self) + self.dropped
        text = f"{total:,} conversation{'s' * (total != 1)} of {listing(self.stream.files, 3)}; "
        text += f"{self.cut:,} cut at --seq {self.seq}"
        return text + f", of which {self.dropped:,} left out for having no target before that" * bool(
            self.dropped
        )

    def sample(self, tokenizer: Tokenizer) -> str:
        """The first conversation as the model sees it, with its targets in ⟦ and ⟧."""
        runs = [
            (counts, list(ids)) for counts, ids in itertools.groupby(self.row(0).tolist(), lambda id: id >= 0)
        ]
        return "".join(
            f"⟦{tokenizer.decode(ids)}⟧" if counts else tokenizer.decode(~each for each in ids)
            for counts, ids in runs
        )


@dataclass(frozen=True, eq=False)
class ChatCorpus(Corpus):
    padded_to: int = PADDED_TO

    def default_val_tokens(self, seq: int) -> int:
        if self.validation:
            return super().default_val_tokens(seq)
        return max(_tenth(stream) for stream in self.training.values())

    def split(self, seq: int, val_tokens: int | None) -> tuple[list[Any], list[Any]]:
        """Validation takes the fewest whole conversations from the end that have `val_tokens`."""
        most = self.default_val_tokens(seq) if val_tokens is None else val_tokens

        def part(name: str, stream: Any, start: int, stop: int) -> Conversations:
            return Conversations(name, stream, start, stop, seq, self.padded_to)

        def ending(name: str, stream: Any, tokens: int) -> tuple[Conversations, Conversations]:
            count = len(stream.edges) - 1
            edge = max(0, int(np.searchsorted(stream.edges, stream.edges[-1] - tokens, "right")) - 1)
            return part(name, stream, 0, edge), part(name, stream, edge, count)

        training, validation = [], [ending(name, stream, most)[1] for name, stream in self.validation.items()]
        for name, stream in self.training.items():
            held_out = 0 if self.validation else min(most, _tenth(stream)) if len(self.training) > 1 else most
            trained, rest = ending(name, stream, held_out)
            if not len(trained):
                raise UsageError(
                    f"{listing(stream.files)} leaves no conversation to train on: {len(rest) + rest.dropped:,} are "
                    f"held out, and {trained.dropped:,} have no reply within --seq {seq}. "
                    "Raise --seq, or lower --val-tokens"
                )
            training.append(trained)
            validation.append(rest)
        return training, [each for each in validation if len(each)]


def _tenth(stream: Any) -> int:
    """The tokens of the last tenth of the conversations, rounded down, so that a handful is all trained on."""
    count = len(stream.edges) - 1
    return min(int(stream.edges[-1] - stream.edges[count - count // 10]), MOST_HELD_OUT)


def prepare_conversations(
    selection: Selection, config: DataConfig, tokenizer: Tokenizer, template: ChatTemplate, notify: Notify
) -> ChatCorpus:
    """Render and tokenize the conversations, or find them in the cache."""

    def streams(arguments: Sequence[str], groups: Sequence[list[Source]]) -> dict[str, Stream]:
        pairs = zip(short_names(arguments), groups, strict=True)
        return {name: _stream(sources, tokenizer, template, notify) for name, sources in pairs}

    if not selection.training:
        raise UsageError("--chat needs a corpus; name a file of conversations")
    mixed, everything = len(config.weights) > 1, list(itertools.chain(*selection.training))
    return ChatCorpus(
        tokenizer,
        streams(config.corpus, selection.training) if mixed else streams(["corpus"], [everything]),
        streams(list(selection.validation), list(selection.validation.values())),
    )


def _stream(
    sources: list[Source], tokenizer: Tokenizer, template: ChatTemplate, notify: Notify
) -> ChatStream:
    entries = [_entry(source, tokenizer, template, notify) for source in sources]
    starts = [0, *itertools.accumulate(len(entry.ids) for entry in entries)]
    if not starts[-1]:
        raise Text(sources).empty()
    edges = np.concatenate(
        [
            *(
                np.array(entry.starts, np.int64) + start
                for entry, start in zip(entries, starts, strict=False)
            ),
            starts[-1:],
        ]
    )
    tokens, digest = Tokens([entry.ids for entry in entries]), hashlib.sha256(edges.astype("<i8").data)
    for block in blocks(tokens):
        digest.update(block.data)
    return ChatStream(
        tokens, digest.hexdigest(), [str(source.path) for source in sources], starts[:-1], edges
    )


def _entry(source: Source, tokenizer: Tokenizer, template: ChatTemplate, notify: Notify) -> cache.Entry:
    text = Text([source])
    path = cache.path_for("conversations", RULES, text.key, tokenizer.fingerprint, template.key)
    starts: list[int] = []

    def marked() -> Iterator[np.ndarray]:
        count = 0
        for where, record in _records(source):
            with _at(where):
                ids, targets = template.encode(conversation_of(record))
                if not targets.any():
                    raise UsageError("the assistant's messages have no tokens, so there is nothing to learn")
                if ids.max() >= tokenizer.vocab_size:
                    raise UsageError(
                        f"the token {template.tokenizer.decode(ids.max())} is not in tokenizer.json"
                    )
            starts.append(count)
            count += len(ids)
            yield 2 * ids + targets
        text.check_unchanged()

    return cache.fetch(
        path, lambda: cache.write(path, marked(), 2 * tokenizer.vocab_size, "", starts), notify
    )
