"""Where to cut a long document, found by trying the tokenizer on a small window of it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from samestep.data.tokenizer import LibraryTokenizer
from samestep.errors import UsageError

PIECE_CHARS = 1 << 14
CONTEXT_CHARS = 128
MAX_UNCUT_CHARS = 1 << 25


@dataclass
class Piece:
    context: str
    """The text just before this piece; empty at the start of a document."""
    text: str
    last: bool


def split(tokenizer: LibraryTokenizer, documents: Iterable[Iterable[str]]) -> Iterator[Piece]:
    cutter = _Cutter(tokenizer)
    reach = cutter.reach
    step = max(PIECE_CHARS, 3 * reach)
    for document in documents:
        context, text = "", ""
        passed: list[str] = []  # the start of the present piece, which had no place to cut
        for block in document:
            text += block
            start = 0
            while len(text) - start >= step + reach:
                target = start + step
                left, right = (_word_edge(text, target + side * reach // 2, reach) for side in (-1, 1))
                cut = cutter.find(text[left:right])
                if cut is None:
                    passed.append(text[start:target])
                    check_uncut(len(passed) * step)
                    start = target
                    continue
                cut += left
                yield Piece(context, "".join([*passed, text[start:cut]]), last=False)
                context, passed, start = text[min(left, _word_edge(text, cut - reach, reach)) : cut], [], cut
            text = text[start:]
        if text:
            yield Piece(context, "".join([*passed, text]), last=True)


def check_uncut(size: int) -> None:
    if size > MAX_UNCUT_CHARS:
        raise UsageError(
            f"the tokenizer finds no place to cut over {MAX_UNCUT_CHARS:,} characters in a row, which is "
            "the limit. Split the text into shorter documents, or use --tokenizer byte."
        )


def _word_edge(text: str, position: int, reach: int) -> int:
    """The space just before `position`, if any: a tokenizer with no unknown token fails on half a word."""
    space = max(text.rfind(blank, position - reach // 4, position + 1) for blank in " \n")
    return position if space < 0 else space


class _Cutter:
    """A "word" here is what the tokenizer's pre-tokenizer hands to its model."""

    def __init__(self, tokenizer: LibraryTokenizer) -> None:
        from tokenizers.models import BPE

        self._backend = backend = tokenizer.backend
        # An added token must be seen whole from either side of a cut.
        longest = max((len(t.content) for t in backend.get_added_tokens_decoder().values()), default=0)
        self.reach = max(CONTEXT_CHARS, 2 * longest)
        # A rule of the tokenizer's own may count, as in "digits in threes". Its words then depend on where
        # the input starts, which equal ids at a seam need not reveal.
        rules = json.dumps(tokenizer.pre_tokenizer)
        self._may_count = '"Regex"' in rules or '"FixedLength"' in rules
        # BPE's merges are local, so a seam's checks cover a cut inside a word. Others weigh a whole word.
        self._inside_words = isinstance(backend.model, BPE) and not self._may_count

    def find(self, window: str) -> int | None:
        """The word's end nearest to the middle of `window`, or else a token's where that is safe."""
        word_ends, token_ends = self._ends(window, 0)
        if self._may_count:
            # Keep the ends that stay put when the window's edges move.
            for trim in (1, 2):
                word_ends &= self._ends(window, trim)[0]
        ends = word_ends or (token_ends if self._inside_words else set())
        # How white space is grouped depends on what follows it, so never cut after any.
        places = [end for end in sorted(ends) if not window[end - 1].isspace()]
        return min(places, key=lambda end: abs(2 * end - len(window)), default=None)

    def _ends(self, window: str, trim: int) -> tuple[set[int], set[int]]:
        """Where words end and where tokens end, with `trim` characters off each side of the window."""
        try:
            encoding = self._backend.encode(window[trim : len(window) - trim], add_special_tokens=False)
        except Exception:  # if the text itself is at fault, encoding its piece will say so
            return set(), set()
        offsets, words = encoding.offsets, encoding.word_ids
        # Tokens that share a character overlap, and there is no cut between them.
        apart = [i for i in range(len(offsets) - 1) if 0 < offsets[i][1] <= offsets[i + 1][0]]
        word_ends = {trim + offsets[i][1] for i in apart if words[i] != words[i + 1]}
        return word_ends, {trim + offsets[i][1] for i in apart}
