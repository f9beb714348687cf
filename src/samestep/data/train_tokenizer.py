"""Tokenizers made from the corpus itself: char and bpe:N."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from samestep.data.tokenizer import CharTokenizer, LibraryTokenizer, code_points
from samestep.errors import UsageError, retry

EOS = "<|endoftext|>"
MIN_BPE, MAX_BPE = 257, 1 << 20
# The trainer keeps every distinct word in memory, and more text than this hardly changes the merges.
BPE_SAMPLE_BYTES = 1 << 26
_SPAN_CHARS = 1 << 12


def bpe_size(spec: str) -> int | None:
    """N for bpe:N, or None for another kind of tokenizer."""
    if spec != "bpe" and not spec.startswith("bpe:"):
        return None
    match = re.fullmatch(r"bpe:([0-9]{1,9})", spec)
    if not match or not MIN_BPE <= int(match[1]) <= MAX_BPE:
        raise UsageError(
            f"--tokenizer {spec} needs a vocabulary size from {MIN_BPE} (the bytes and an end-of-text "
            f"token) to {MAX_BPE}, as in bpe:4096.",
            retry(tokenizer="bpe:4096"),
        )
    return int(match[1])


def characters(documents: Iterable[Iterable[str]]) -> CharTokenizer | None:
    """The corpus's characters in sorted order, or None if it has none."""
    seen = np.zeros(sys.maxunicode + 1, bool)
    for document in documents:
        for block in document:
            seen[code_points(block)] = True
    alphabet = "".join(map(chr, np.flatnonzero(seen).tolist()))
    return CharTokenizer(alphabet) if alphabet else None


def bpe(documents: Callable[[], Iterable[Iterable[str]]], size: int) -> LibraryTokenizer | None:
    """Byte-level BPE of at most `size` ids, from spans spread evenly over the corpus; None if it is empty."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    total = sum(map(_cost, _spans(documents())))
    if not total:
        return None
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )

    def sample() -> Iterator[str]:
        read = taken = 0
        for span in _spans(documents()):
            cost = _cost(span)
            read += cost
            if taken * total < read * BPE_SAMPLE_BYTES:
                taken += cost
                yield from span.split(EOS)

    tokenizer.train_from_iterator(sample(), trainer)
    return LibraryTokenizer(json.loads(tokenizer.to_str()), f"bpe:{size}")


def _cost(span: str) -> int:
    """Without spaces, as in Chinese, a word is a whole phrase and seldom repeats: far more to keep."""
    size = len(span.encode())
    return 16 * size if size > 32 * (1 + span.count(" ")) else size


def _spans(documents: Iterable[Iterable[str]]) -> Iterator[str]:
    """Cuts that depend on the text alone: blocks end elsewhere when a file is saved another way."""
    for document in documents:
        text = ""
        for block in document:
            text += block
            start = 0
            while len(text) - start > _SPAN_CHARS:
                space = text.rfind(" ", start + 1, start + _SPAN_CHARS)
                end = space if space > 0 else start + _SPAN_CHARS
                yield text[start:end]
                start = end
            text = text[start:]
        if text:
            yield text
