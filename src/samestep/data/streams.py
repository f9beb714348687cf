"""From files to one stream of ids. Text is tokenized once, into the cache; token files are read where they lie."""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samestep.data import cache, chunks, token_files
from samestep.data.config import DataConfig
from samestep.data.folders import listing
from samestep.data.formats import Source
from samestep.data.tokenizer import LibraryTokenizer, Tokenizer
from samestep.data.tokens import IdFile, Ids, Tokens, blocks, stamp_of
from samestep.errors import UsageError
from samestep.files import sha256_of

Notify = Callable[[str], None]

BUILT_IN = "the built-in text"
JOINING = 2  # the version of the rules that join documents, in the keys of the cache
_WORTH_A_REMARK_BYTES = 10_000_000


@dataclass(frozen=True, eq=False)
class Stream:
    tokens: Tokens
    sha256: str  # of the ids, however the files were saved
    files: list[str]
    starts: list[int]  # where each file's ids begin


class Text:
    """Some files of text as they were when first seen; with none, the built-in text."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.names = [str(source.path) for source in sources] or [BUILT_IN]
        self._stamps = [stamp_of(source.path) for source in sources]
        self.bytes = sum(stamp[0] for stamp in self._stamps)

    @cached_property
    def key(self) -> object:
        """By contents, since a file can change and keep its size and time."""
        files = [(s.kind, s.encoding, s.field, sha256_of(s.path)) for s in self.sources]
        return files or hashlib.sha256(_built_in_text().encode()).hexdigest()

    def by_file(self) -> Iterator[Iterable[Iterable[str]]]:
        return (
            (source.documents() for source in self.sources) if self.sources else iter([[[_built_in_text()]]])
        )

    def documents(self) -> Iterator[Iterable[str]]:
        return itertools.chain.from_iterable(self.by_file())

    def check_unchanged(self) -> None:
        """Else the new text's ids would be kept under the old text's key."""
        for source, stamp in zip(self.sources, self._stamps, strict=True):
            if not source.path.exists() or stamp_of(source.path) != stamp:
                raise UsageError(
                    f"{source.path} changed while it was being read. Run again once it is whole."
                )

    def empty(self) -> UsageError:
        return UsageError(
            f"the corpus is empty: no tokens in {listing(self.names)}. Give a file that has text in it."
        )


def _built_in_text() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UsageError("no corpus given, and this Python has no built-in text. Give a text file.") from None
    return "\n".join(topics[name] for name in sorted(topics))


def open_stream(
    text: Text, tokenizer: Tokenizer, config: DataConfig, notify: Notify, start: Sequence[int] = ()
) -> Stream:
    """The files' ids in order, with the end-of-text token between documents and `start` before each."""
    dtype, eos = cache.dtype_for(tokenizer.vocab_size), tokenizer.eos_id
    groups = [
        list(group) for _, group in itertools.groupby(text.sources, lambda source: source.kind == "tokens")
    ]
    parts: list[Ids] = []
    files, starts, count = [], [], 0
    for group in groups or [[]]:
        if group and group[0].kind == "tokens":  # shards of one stream, which has its separators already
            shards = token_files.open_all(
                [source.path for source in group], tokenizer.vocab_size, config, notify
            )
            found = [(shard, [str(source.path)], [0]) for shard, source in zip(shards, group, strict=True)]
        else:
            found = [_tokenized(Text(group) if len(groups) > 1 else text, tokenizer, start, notify)]
        for place, (ids, names, offsets) in enumerate(each for each in found if len(each[0])):
            if place == 0 and parts and eos is not None:
                own = eos in (*parts[-1][-1:], *ids[:1])
                parts.append(np.array([] if own else [eos], dtype))
                count += len(parts[-1])
            parts.append(ids)
            files += names
            starts += [count + offset for offset in offsets]
            count += len(ids)
    if not parts:
        raise text.empty()
    return Stream(Tokens(parts), _sha256(parts, dtype, tokenizer.vocab_size), files, starts)


def _sha256(parts: list[Ids], dtype: np.dtype, vocab_size: int) -> str:
    """Of all ids as `dtype`. This is the one pass over token files, so it also checks their ids."""
    first = parts[0]
    alone = len(parts) == 1 and isinstance(first, IdFile) and first.dtype == dtype
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, IdFile) and not part.sha256:
            contents = token_files.checked_blocks(part, vocab_size)
        else:
            contents = iter(()) if alone else blocks(part)
        for block in contents:
            if not alone:
                digest.update(block.astype(dtype, copy=False).data)
    return first.sha256 if alone and isinstance(first, IdFile) else digest.hexdigest()


def _tokenized(
    text: Text, tokenizer: Tokenizer, start: Sequence[int], notify: Notify
) -> tuple[IdFile, list[str], list[int]]:
    """The text's cache entry, and the names and starts of its files."""
    is_one_text = [source.kind for source in text.sources] in ([], ["text"])
    rules = [] if is_one_text else [JOINING]
    path = cache.path_for("ids", text.key, tokenizer.fingerprint, *rules, *start)

    def build() -> cache.Entry:
        if text.bytes >= _WORTH_A_REMARK_BYTES:
            notify(f"tokenizing {text.bytes / 1e6:,.0f} MB into {path.parent}; later runs start from there")
        starts: list[int] = []
        ids = _separated(text, tokenizer, start, starts)
        return cache.write(
            path, ids, tokenizer.vocab_size, tokenizer.to_json(), None if is_one_text else starts
        )

    entry = cache.fetch(path, listing(text.names), build, notify)
    if entry.starts is None:
        return entry.ids, [listing(text.names)], [0]
    return entry.ids, text.names[: len(entry.starts)], entry.starts


def _separated(
    text: Text, tokenizer: Tokenizer, start: Sequence[int], starts: list[int]
) -> Iterator[np.ndarray]:
    """The ids with one end-of-text token between documents. Fills `starts` on the way."""
    eos, count, last_id, between = tokenizer.eos_id, 0, -1, False
    for file, ids, ends in _encoded(text, tokenizer):
        if len(ids):
            if start and (between or not count) and ids[: len(start)].tolist() != list(start):
                ids = np.concatenate([np.array(start, ids.dtype), ids])
            if between and count and eos is not None:
                # A document may bring its own, at its end or at its start.
                own = [last_id, int(ids[0])].count(eos)
                if not own:
                    count += 1
                    yield np.array([eos], np.uint32)
                last_id, ids = int(ids[-1]), ids[1:] if own == 2 else ids
            else:
                last_id = int(ids[-1])
            starts += [count] * (file + 1 - len(starts))
            count, between = count + len(ids), False
            yield ids
        between = between or ends
    text.check_unchanged()


def _encoded(text: Text, tokenizer: Tokenizer) -> Iterator[tuple[int, np.ndarray, bool]]:
    """Runs of ids, each with the index of its file and whether a document ends after it."""
    if not isinstance(tokenizer, LibraryTokenizer):
        # Bytes and characters can be cut anywhere, and have no separator.
        for file, documents in enumerate(text.by_file()):
            for block in itertools.chain.from_iterable(documents):
                try:
                    yield file, tokenizer.encode_array(block), False
                except UsageError as error:
                    raise UsageError(f"{text.names[file]}: {error}") from None
        return

    owners: deque[int] = deque()  # the files of the documents under way, since the encoder reads ahead

    def not_empty() -> Iterator[Iterable[str]]:
        for file, documents in enumerate(text.by_file()):
            for document in documents:
                rest = filter(None, document)
                if first := next(rest, ""):
                    owners.append(file)
                    yield itertools.chain([first], rest)

    for ids, ends in chunks.encode(tokenizer, not_empty()):
        yield owners.popleft() if ends else owners[0], ids, ends
