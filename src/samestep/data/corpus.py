"""A corpus: its tokenizer, its streams of ids, and their division into training and validation windows."""

import bisect
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from samestep.data import cache, token_files, train_tokenizer
from samestep.data.batches import Windows
from samestep.data.config import DataConfig
from samestep.data.folders import listing
from samestep.data.formats import Source
from samestep.data.sources import select
from samestep.data.streams import Notify, Stream, Text, open_stream
from samestep.data.tokenizer import ByteTokenizer, CharTokenizer, Tokenizer, load
from samestep.data.tokens import Tokens
from samestep.errors import UsageError, retry

MOST_HELD_OUT = 1 << 20


class Passage(Windows):
    """The windows of a stretch of a stream, which know the files that they come from."""

    def __init__(self, name: str, stream: Stream, start: int, stop: int, seq: int) -> None:
        super().__init__(Tokens([stream.tokens], start, stop), seq)
        self.name, self.stream, self.start, self.stop = name, stream, start, stop
        self.key = f"{stream.sha256} {start} {len(self)} {seq}"  # equal keys mean equal windows

    def origin(self, index: int) -> str:
        start = self.start + index * self.seq
        return listing([name for name, _ in self._files(start, start + self.seq + 1)])

    def describe(self) -> str:
        """Names the files, so that none is wholly held out in silence."""
        files = self._files(self.start, self.stop)
        whole = [name for name, entire in files if entire]
        parts = [
            f"{'the end' if self.start else 'the start'} of {name}" for name, entire in files if not entire
        ]
        parts += [f"all of {listing(whole, 10 if self.start else 3)}"] if whole else []
        return f"{self.stop - self.start:,} tokens: {' and '.join(parts if self.start else parts[::-1])}"

    def _files(self, start: int, stop: int) -> list[tuple[str, bool]]:
        """The files with ids from `start` to `stop`, each with whether those are all of its ids."""
        stream, found = self.stream, []
        for index in range(max(0, bisect.bisect_right(stream.starts, start) - 1), len(stream.starts)):
            first, end = [*stream.starts[index : index + 2], len(stream.tokens)][:2]
            if first >= stop:
                break
            if first < end:
                found.append((stream.files[index], start <= first and end <= stop))
        return found


@dataclass(frozen=True, eq=False)
class Corpus:
    tokenizer: Tokenizer
    training: dict[str, Stream]  # one, or under --weights one for each argument
    validation: dict[str, Stream]  # from --val or named splits; with none, the training streams' ends serve

    @property
    def tokens(self) -> Tokens:
        return Tokens([stream.tokens for stream in (*self.training.values(), *self.validation.values())])

    @property
    def fingerprint(self) -> str:
        """Covers the ids and the tokenizer, and not how or where the text was saved."""
        words = [self.tokenizer.fingerprint, *(stream.sha256 for stream in self.training.values())]
        words += [f"validation {stream.sha256}" for stream in self.validation.values()]
        return hashlib.sha256(" ".join(words).encode()).hexdigest()

    def default_val_tokens(self, seq: int) -> int:
        if self.validation:
            return max(len(stream.tokens) for stream in self.validation.values())
        return max(_tenth(stream, seq) for stream in self.training.values())

    def split(self, seq: int, val_tokens: int | None) -> tuple[list[Passage], list[Passage]]:
        """Training and validation windows. `val_tokens` is the most that each stream gives to validation."""
        window, most = seq + 1, self.default_val_tokens(seq) if val_tokens is None else val_tokens
        for name, stream in self.validation.items():
            if len(stream.tokens) < window:
                raise UsageError(
                    f"{listing(stream.files)} is too short to validate on: it has {len(stream.tokens):,} tokens, "
                    f"and --seq {seq} needs {window:,}. Add text, lower --seq, or do without validation from {name}",
                    retry("To train without validation", val=None, val_tokens=0),
                )
        if 0 < most < window:
            raise UsageError(
                f"--val-tokens {most} holds no validation window: --seq {seq} needs {window}. "
                "Raise it, or give 0 to train without validation",
                retry(val_tokens=window),
            )
        training, ends = [], {name: (stream, most) for name, stream in self.validation.items()}
        for name, stream in self.training.items():
            count, held_out = len(stream.tokens), 0 if self.validation else most
            if len(self.training) > 1:  # a small source of a mixture keeps most of itself, or all
                held_out = min(held_out, _tenth(stream, seq)) if count >= 2 * window else 0
            if count - held_out < window:
                raise UsageError(
                    f"{name if len(self.training) > 1 else 'the corpus'} is too short: its {count:,} tokens, less "
                    f"{held_out:,} for validation, leave no training window of {window:,}. "
                    "Add text, or lower --seq or --val-tokens",
                    *([retry(seq=count // 4, val_tokens=0)] if count >= 8 and not self.validation else []),
                )
            training.append(Passage(name, stream, 0, count - held_out, seq))
            if held_out:
                ends[name] = stream, held_out
        return training, [
            Passage(name, stream, max(0, len(stream.tokens) - count), len(stream.tokens), seq)
            for name, (stream, count) in ends.items()
        ]


def _tenth(stream: Stream, seq: int) -> int:
    return max(seq + 1, min(-(-len(stream.tokens) // 10), MOST_HELD_OUT))


def prepare(
    config: DataConfig,
    notify: Notify = lambda remark: None,
    tokenizer: Tokenizer | None = None,
    measuring: bool = False,
    start: Sequence[int] = (),
) -> Corpus:
    """Tokenize the corpus, or find it in the cache. A given `tokenizer` overrides the config's.

    With `measuring`, the corpus is to be scored, so a folder of splits gives its validation split.
    `start` goes before each document, for a model that was trained so.
    """
    bpe_size = train_tokenizer.bpe_size(config.tokenizer) if tokenizer is None else None
    selection = select(config, notify, measuring)
    if not config.corpus:
        notify("no corpus given: using Python's own reference text (pydoc_data.topics)")
    text = Text([source for sources in selection.training for source in sources])
    held_out = [source for sources in selection.validation.values() for source in sources]
    tokenizer = tokenizer or tokenizer_for(config, text, held_out, bpe_size, notify)
    kinds = [source.kind for source in text.sources]
    if "tokens" in kinds and isinstance(tokenizer, ByteTokenizer):
        notify(
            "the ids in .bin files are taken as bytes; if they are not, give the --tokenizer that made them"
        )
    if tokenizer.eos_id is None and [kind for kind in kinds if kind != "tokens"] not in ([], ["text"]):
        notify("this tokenizer has no end-of-text token, so documents are joined as they are; bpe:N has one")

    def streams(arguments: Sequence[str], texts: Sequence[Text]) -> dict[str, Stream]:
        pairs = zip(short_names(arguments), texts, strict=True)
        return {name: open_stream(each, tokenizer, config, notify, start) for name, each in pairs}

    mixed = len(config.weights) > 1
    return Corpus(
        tokenizer,
        streams(config.corpus, list(map(Text, selection.training))) if mixed else streams(["corpus"], [text]),
        streams(list(selection.validation), list(map(Text, selection.validation.values()))),
    )


def short_names(arguments: Sequence[str]) -> list[str]:
    """As many last parts of the paths as tell them apart, so that a log reads the same from any folder."""
    paths = [Path(argument).parts for argument in arguments]
    for count in range(1, max(map(len, paths), default=0) + 1):
        if len(set(names := [str(Path(*parts[-count:])) for parts in paths])) == len(names):
            return names
    return list(arguments)


def tokenizer_for(
    config: DataConfig, text: Text, held_out: list[Source], bpe_size: int | None, notify: Notify
) -> Tokenizer:
    """Load it, or make bpe:N or char. Those have cache entries of their own, so they are made once."""
    ready = [source.path for source in (*text.sources, *held_out) if source.kind == "tokens"]
    table = ready[0].with_name("meta.pkl") if ready else None
    if table and table.is_file() and config.tokenizer in ("char", "byte"):
        notify(f"the vocabulary is that of {table}")
        return CharTokenizer(token_files.read_alphabet(table))
    if config.tokenizer != "char" and bpe_size is None:
        return load(config.tokenizer)
    if ready:
        raise UsageError(
            f"{ready[0]} holds ids, not text to make a tokenizer from. Give the --tokenizer that "
            "made it; for nanoGPT's files that is openai-community/gpt2, or char beside a meta.pkl."
        )
    # char must know the validation files' characters too. BPE takes any text, and learns nothing from them.
    texts = [text, Text(held_out)] if held_out and bpe_size is None else [text]
    path = cache.path_for("tokenizer", *(each.key for each in texts), bpe_size)

    def build() -> cache.Entry:
        made: Tokenizer | None
        if bpe_size is None:
            made = train_tokenizer.characters(document for each in texts for document in each.documents())
        else:
            notify(f"training a BPE tokenizer of {bpe_size:,} ids")
            made = train_tokenizer.bpe(text.documents, bpe_size)
        if made is None:
            raise text.empty()
        for each in texts:
            each.check_unchanged()
        return cache.write(path, [], made.vocab_size, made.to_json())

    tokenizer = Tokenizer.from_json(cache.fetch(path, listing(text.names), build, notify).tokenizer)
    if bpe_size is not None and tokenizer.vocab_size < bpe_size:
        notify(f"the corpus has enough text for only {tokenizer.vocab_size:,} of bpe:{bpe_size}'s ids")
    return tokenizer
