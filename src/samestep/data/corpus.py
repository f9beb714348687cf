"""From the user's files to one stream of ids, made once and kept in the cache."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data import cache, chunks, token_files, train_tokenizer
from samestep.data.config import DataConfig
from samestep.data.sources import Source, find, listing
from samestep.data.tokenizer import ByteTokenizer, CharTokenizer, LibraryTokenizer, Tokenizer, load
from samestep.errors import RunError, UsageError
from samestep.files import sha256_of

Notify = Callable[[str], None]

_WORTH_A_REMARK_BYTES = 10_000_000


@dataclass(frozen=True, eq=False)
class Corpus:
    path: Path
    """The cache file."""
    tokens: np.ndarray
    """(tokens,) uint16 or uint32, mapped read-only from `path`."""
    tokenizer: Tokenizer
    fingerprint: str
    """Covers the ids and the tokenizer, and not how or where the text was saved."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path,)


def prepare(
    config: DataConfig, notify: Notify = lambda remark: None, tokenizer: Tokenizer | None = None
) -> Corpus:
    """Tokenize the corpus, or find it in the cache. A given `tokenizer` overrides the config's."""
    bpe_size = train_tokenizer.bpe_size(config.tokenizer) if tokenizer is None else None
    text = _Text(config, notify)
    if tokenizer is None:
        learned = config.tokenizer == "char" or bpe_size is not None
        tokenizer = _learn(text, bpe_size, notify) if learned else load(config.tokenizer)
    if text.token_files and isinstance(tokenizer, ByteTokenizer):
        notify(
            "the ids in .bin files are taken as bytes; if they are not, give the --tokenizer that made them"
        )
    if tokenizer.eos_id is None and text.has_many_documents():
        notify("this tokenizer has no end-of-text token, so documents are joined as they are; bpe:N has one")
    path = cache.path_for("ids", text.key, tokenizer.fingerprint)

    def build() -> cache.Entry:
        if text.bytes >= _WORTH_A_REMARK_BYTES:
            notify(f"tokenizing {text.bytes / 1e6:,.0f} MB into {path.parent}; later runs start from there")
        return cache.write(path, _ids(text, tokenizer), tokenizer.vocab_size, tokenizer.to_json())

    return _open(path, cache.fetch(path, build, notify), tokenizer)


def _open(path: Path, entry: cache.Entry, tokenizer: Tokenizer) -> Corpus:
    tokens = np.memmap(path, entry.dtype, mode="r", shape=(entry.count,))
    fingerprint = hashlib.sha256(f"{tokenizer.fingerprint} {entry.ids_sha256}".encode()).hexdigest()
    return Corpus(path, tokens, tokenizer, fingerprint)


def _reopen(path: Path) -> Corpus:
    entry = cache.read(path, check_ids=False)
    if entry is None:
        raise RunError(f"the cache entry {path} was removed or damaged while in use. Run the command again.")
    return _open(path, entry, Tokenizer.from_json(entry.tokenizer))


class _Text:
    """The corpus's files as they were when first seen, or the built-in text."""

    def __init__(self, config: DataConfig, notify: Notify) -> None:
        self.sources: list[Source] = find(config, notify) if config.corpus else []
        self.token_files = [source.path for source in self.sources if source.kind == "tokens"]
        self.reading = "the built-in text"
        self._builtin = "" if config.corpus else _builtin_text(notify)
        self._stamps = [_stamp(source.path) for source in self.sources]
        self.bytes = sum(stamp[0] for stamp in self._stamps if stamp)

    @cached_property
    def key(self) -> object:
        """By contents, since a file can change and keep its size and time."""
        try:
            files = [(s.kind, s.encoding, s.field, sha256_of(s.path)) for s in self.sources]
        except OSError as error:
            raise UsageError(f"cannot read the corpus: {error}. Check its files.") from None
        return files or hashlib.sha256(self._builtin.encode()).hexdigest()

    def documents(self, sources: Iterable[Source] | None = None) -> Iterator[Iterable[str]]:
        if self._builtin:
            yield [self._builtin]
        for source in self.sources if sources is None else sources:
            self.reading = str(source.path)
            yield from source.documents()

    def has_many_documents(self) -> bool:
        kinds = [source.kind for source in self.sources if source.kind != "tokens"]
        return kinds not in ([], ["text"])

    def check_unchanged(self) -> None:
        """Else the new text's ids would be kept under the old text's key."""
        for source, stamp in zip(self.sources, self._stamps, strict=True):
            if _stamp(source.path) != stamp:
                raise UsageError(
                    f"{source.path} changed while it was being read. Run again once it is whole."
                )

    def empty(self) -> UsageError:
        names = listing([source.path for source in self.sources]) or "the built-in text"
        return UsageError(f"the corpus is empty: no tokens in {names}. Give a file that has text in it.")


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _builtin_text(notify: Notify) -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UsageError("no corpus given, and this Python has no built-in text. Give a text file.") from None
    notify("no corpus given: using Python's own reference text (pydoc_data.topics)")
    return "\n".join(topics[name] for name in sorted(topics))


def _learn(text: _Text, bpe_size: int | None, notify: Notify) -> Tokenizer:
    """Make bpe:N or char. It has its own cache entry, so that a resumed run finds the same ids' entry."""
    if text.token_files:
        table = text.token_files[0].with_name("meta.pkl")
        if bpe_size is None and table.is_file():
            return CharTokenizer(token_files.read_alphabet(table))
        raise UsageError(
            f"{text.token_files[0]} holds ids, not text to make a tokenizer from. Give the --tokenizer that "
            "made it; for nanoGPT's files that is openai-community/gpt2, or char beside a meta.pkl."
        )
    path = cache.path_for("tokenizer", text.key, bpe_size)

    def build() -> cache.Entry:
        made: Tokenizer | None
        if bpe_size is None:
            made = train_tokenizer.characters(text.documents())
        else:
            notify(f"training a BPE tokenizer of {bpe_size:,} ids")
            made = train_tokenizer.bpe(text.documents, bpe_size)
        if made is None:
            raise text.empty()
        text.check_unchanged()
        return cache.write(path, [], made.vocab_size, made.to_json())

    tokenizer = Tokenizer.from_json(cache.fetch(path, build, notify).tokenizer)
    if bpe_size is not None and tokenizer.vocab_size < bpe_size:
        notify(f"the corpus has enough text for only {tokenizer.vocab_size:,} of bpe:{bpe_size}'s ids")
    return tokenizer


def _ids(text: _Text, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The whole stream, with the end-of-text token between documents."""
    separator = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.uint32)
    started = ended = False
    for ids, last in _runs(text, tokenizer):
        if len(ids):
            if started and ended:
                yield separator
            yield ids
            started, ended = True, False
        ended = ended or last
    if not started:
        raise text.empty()
    text.check_unchanged()


def _runs(text: _Text, tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, bool]]:
    """Runs of ids, each with whether a document ends after it."""
    groups = itertools.groupby(text.sources, lambda source: source.kind == "tokens")
    for ready, sources in groups if text.sources else [(False, iter(()))]:
        if ready:
            # Token files are shards of one stream that has its separators already.
            for source in sources:
                yield from ((ids, False) for ids in token_files.read_ids(source.path, tokenizer.vocab_size))
            yield np.empty(0, np.uint32), True
        elif isinstance(tokenizer, LibraryTokenizer):
            yield from chunks.encode(tokenizer, text.documents(sources))
        else:
            # Bytes and characters can be cut anywhere, and have no separator.
            for document in text.documents(sources):
                for block in document:
                    try:
                        yield tokenizer.encode_array(block), False
                    except UsageError as error:
                        raise UsageError(f"{text.reading}: {error}") from None
