"""A corpus of conversations, as rows. No row attends to another, and only replies are targets."""

import bisect
import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from samestep.data import train_tokenizer
from samestep.data.chat.fields import RepeatedName, folded, is_conversation
from samestep.data.chat.files import ChatFile, Summary, conversations_in, tokenized
from samestep.data.chat.template import ChatTemplate
from samestep.data.config import DataConfig
from samestep.data.corpus import MOST_HELD_OUT, Corpus, short_names, tokenizer_for
from samestep.data.folders import listing
from samestep.data.formats import Source
from samestep.data.sources import Selection
from samestep.data.streams import Notify, Stream, Text
from samestep.data.tokenizer import Tokenizer
from samestep.data.tokens import Tokens, blocks
from samestep.errors import UsageError, count_of, retry

# Rows are padded to a multiple of this, since a CPU keeps a kernel for each shape that it has multiplied.
PADDED_TO = 8


def holds_conversations(selection: Selection, text_field: str | None) -> bool:
    """By the first record. One that has `text_field` too is text."""
    source = next(itertools.chain(*selection.training), None)
    if source is None or source.kind in ("text", "tokens"):
        return False
    try:
        _, record = next(source.records(), ("", ""))
    except RepeatedName:  # which is no matter beside a text
        with contextlib.suppress(UsageError):
            next(source.documents(), None)
            return False
        raise
    if not is_conversation(record):
        return False
    return text_field is None or folded(text_field.split(".")[0]) not in map(folded, record)


def learn_tokenizer(selection: Selection, config: DataConfig, notify: Notify) -> Tokenizer:
    """For a model that has none. bpe:N learns from the messages."""
    if config.tokenizer == "char":
        raise UsageError(
            "--tokenizer char would lack the template's characters; use byte or bpe:N for conversations",
            retry(tokenizer="byte"),
        )
    messages = _Messages(list(itertools.chain(*selection.training)), config.fields)
    return tokenizer_for(config, messages, [], train_tokenizer.bpe_size(config.tokenizer), notify)


class _Messages(Text):
    def __init__(self, sources: list[Source], fields: Sequence[str]) -> None:
        super().__init__(sources)
        self.fields = fields
        self.key = ["messages", self.key, fields]

    def documents(self) -> Iterator[Iterable[str]]:
        for source in self.sources:
            for _, conversation in conversations_in(source, self.fields):
                for message in conversation.messages:
                    yield from ([text] for text in (message.reasoning, message.content) if text)


@dataclass(frozen=True, eq=False)
class ChatStream(Stream):
    """Its tokens are 2 × id + 1 for a target, and 2 × id for the rest."""

    edges: np.ndarray  # row i is tokens[edges[i] : edges[i + 1]]
    records: np.ndarray  # for each row, the number of its record in its file
    firsts: np.ndarray  # each conversation's first row, and then the number of rows
    summaries: list[Summary]  # for each file

    @property
    def conversation_edges(self) -> np.ndarray:
        return self.edges[self.firsts]


class Conversations:
    """The rows of conversations start..stop-1 of a stream, cut to `seq` inputs, but those then left with no target."""

    noun = "conversation"

    def __init__(self, name: str, stream: ChatStream, start: int, stop: int, seq: int, padded: bool) -> None:
        self.name, self.stream, self.seq, self.count = name, stream, seq, stop - start
        self.padded_to = seq if padded else PADDED_TO
        start, stop = int(stream.firsts[start]), int(stream.firsts[stop])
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
        return self._row(self.numbers[index])

    def _row(self, number: int) -> np.ndarray:
        marked = self._marked(number)
        marked = marked[: np.flatnonzero(marked & 1)[-1] + 1]
        return np.where(marked & 1, marked >> 1, ~(marked >> 1))

    def rows(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """[len(indices), inputs + 1] int64, as long as the longest needs. Padding is on the right."""
        return self._padded([self.row(index) for index in indices])

    def _padded(self, rows: list[np.ndarray]) -> np.ndarray:
        inputs = min(self.seq, -(-(max(map(len, rows)) - 1) // self.padded_to) * self.padded_to)
        return np.stack([np.pad(row, (0, inputs + 1 - len(row)), constant_values=~0) for row in rows])

    def targets(self, index: int) -> np.ndarray:
        return (row := self.row(index))[row >= 0]

    def origin(self, index: int) -> str:
        stream, number = self.stream, self.numbers[index]
        file = bisect.bisect_right(stream.starts, stream.edges[number]) - 1
        return f"{stream.files[file]}, {self.noun} {stream.records[number]:,}"

    def describe(self) -> str:
        text = f"{count_of(self.count, self.noun)} of {listing(self.stream.files, 3)}"
        if (rows := len(self) + self.dropped) > self.count:
            text += f", as {rows:,} rows"
        text += f"; {self.cut:,} cut at --seq {self.seq}"
        if self.dropped:
            text += f", of which {self.dropped:,} left out for having no target before that"
        return text

    def sample(self, tokenizer: Tokenizer) -> str:
        """The first conversation as the model sees it, with its targets in ⟦ and ⟧."""
        return with_targets_marked(self.row(0), tokenizer)


def with_targets_marked(row: np.ndarray, tokenizer: Tokenizer) -> str:
    runs = [(counts, list(ids)) for counts, ids in itertools.groupby(row.tolist(), lambda id: id >= 0)]
    return "".join(
        f"⟦{tokenizer.decode(ids)}⟧" if counts else tokenizer.decode(~each for each in ids)
        for counts, ids in runs
    )


class Pairs(Conversations):
    """Each index stands for two rows, the chosen reply's and the rejected one's. `numbers` has the first's."""

    noun = "pair"

    def __init__(self, name: str, stream: ChatStream, start: int, stop: int, seq: int, padded: bool) -> None:
        super().__init__(name, stream, start, stop, seq, padded)
        self.numbers = self.numbers[(self.numbers % 2 == 0) & np.isin(self.numbers + 1, self.numbers)]
        lengths = np.diff(stream.edges[2 * start : 2 * stop + 1]).reshape(-1, 2)
        self.cut, self.dropped = int((lengths.max(1) > seq + 1).sum()), self.count - len(self.numbers)

    def sides(self, index: int) -> list[np.ndarray]:
        return [self._row(self.numbers[index] + side) for side in (0, 1)]

    def row(self, index: int) -> np.ndarray:
        """Both, end to end."""
        return np.concatenate(self.sides(index))

    def rows(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        return self._padded([side for index in indices for side in self.sides(index)])

    def sample(self, tokenizer: Tokenizer) -> str:
        chosen, rejected = self.sides(0)
        reply = rejected[np.argmax(rejected >= 0) :]
        return f"{with_targets_marked(chosen, tokenizer)}\nand not {with_targets_marked(reply, tokenizer)}"


@dataclass(frozen=True, eq=False)
class ChatCorpus(Corpus):
    padded: bool = False  # every row to --seq

    Part: ClassVar[type[Conversations]] = Conversations

    @property
    def streams(self) -> list[Any]:
        return [*self.training.values(), *self.validation.values()]

    @property
    def lengths(self) -> np.ndarray:
        """The number of inputs in each row."""
        return np.concatenate([np.diff(stream.edges) - 1 for stream in self.streams])

    @property
    def summary(self) -> Summary:
        """Of all files."""
        each = [summary for stream in self.streams for summary in stream.summaries]
        return Summary(
            sum(summary.unwanted for summary in each),
            sorted({name for summary in each for name in summary.unused}),
            sorted({token for summary in each for token in summary.added_tokens}),
        )

    def default_val_tokens(self, seq: int) -> int:
        if self.validation:
            return super().default_val_tokens(seq)
        return max(_tenth(stream) for stream in self.training.values())

    def split(self, seq: int, val_tokens: int | None) -> tuple[list[Any], list[Any]]:
        """Validation takes the fewest whole conversations from the end that have `val_tokens`."""
        most = self.default_val_tokens(seq) if val_tokens is None else val_tokens

        def part(name: str, stream: Any, start: int, stop: int) -> Conversations:
            return self.Part(name, stream, start, stop, seq, self.padded)

        def ending(name: str, stream: Any, tokens: int) -> tuple[Conversations, Conversations]:
            edges = stream.conversation_edges
            edge = max(0, int(np.searchsorted(edges, edges[-1] - tokens, "right")) - 1)
            return part(name, stream, 0, edge), part(name, stream, edge, len(edges) - 1)

        training, validation = [], [ending(name, stream, most)[1] for name, stream in self.validation.items()]
        for name, stream in self.training.items():
            held_out = 0 if self.validation else min(most, _tenth(stream)) if len(self.training) > 1 else most
            trained, rest = ending(name, stream, held_out)
            if not len(trained):
                raise UsageError(
                    f"{listing(stream.files)} leaves no {trained.noun} to train on: {rest.count:,} are "
                    f"held out, and {trained.dropped:,} have no reply within --seq {seq}. "
                    "Raise --seq, or lower --val-tokens"
                )
            training.append(trained)
            validation.append(rest)
        return training, [each for each in validation if len(each)]


class PairCorpus(ChatCorpus):
    Part = Pairs


def _tenth(stream: Any) -> int:
    """The tokens of the last tenth of the conversations, rounded down, so that a handful is all trained on."""
    edges = stream.conversation_edges
    count = len(edges) - 1
    return min(int(edges[-1] - edges[count - count // 10]), MOST_HELD_OUT)


def prepare_conversations(
    selection: Selection,
    config: DataConfig,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    notify: Notify,
    paired: bool = False,
) -> ChatCorpus:
    """Render and tokenize the conversations, or the pairs of them, or find them in the cache."""

    def stream(sources: list[Source]) -> ChatStream:
        return _stream(
            sources, [tokenized(each, config.fields, tokenizer, template, notify, paired) for each in sources]
        )

    return (PairCorpus if paired else ChatCorpus)(tokenizer, *group_streams(selection, config, stream))


def group_streams(
    selection: Selection, config: DataConfig, stream: Callable[[list[Source]], Stream]
) -> tuple[dict[str, Stream], dict[str, Stream]]:
    """Make the streams to train on and those to validate on, by name."""

    def streams(arguments: Sequence[str], groups: Sequence[list[Source]]) -> dict[str, Stream]:
        return dict(zip(short_names(arguments), map(stream, groups), strict=True))

    if not selection.training:
        raise UsageError("this run needs a corpus of records, such as conversations; name its file")
    mixed, everything = len(config.weights) > 1, list(itertools.chain(*selection.training))
    return (
        streams(config.corpus, selection.training) if mixed else streams(["corpus"], [everything]),
        streams(list(selection.validation), list(selection.validation.values())),
    )


def _stream(sources: list[Source], files: list[ChatFile]) -> ChatStream:
    names, summaries = [str(source.path) for source in sources], [file.summary for file in files]
    starts = [0, *itertools.accumulate(len(file.ids) for file in files)]
    if not starts[-1]:
        if any(summary.unwanted for summary in summaries):
            raise UsageError(
                f"every record of {listing(names)} is marked as not to be learnt; add some that are"
            )
        raise Text(sources).empty()
    edges = np.concatenate(
        [*(file.starts + start for file, start in zip(files, starts, strict=False)), starts[-1:]]
    )
    begins = np.concatenate([*(np.diff(file.records, prepend=0) > 0 for file in files), [True]])
    records = np.concatenate([file.records for file in files])
    tokens, digest = Tokens([file.ids for file in files]), hashlib.sha256(edges.astype("<i8").data)
    for block in blocks(tokens):
        digest.update(block.data)
    return ChatStream(
        tokens, digest.hexdigest(), names, starts[:-1], edges, records, np.flatnonzero(begins), summaries
    )
