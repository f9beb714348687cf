"""Where a template has put each part of a conversation.

A template is any program, so its text cannot be parsed. It is run twice instead: as it is, and with a numbered mark
at both ends of each content, reasoning and tool's name. The marks show which parts it wrote, and where.
"""

import bisect
import difflib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

from samestep.data.chat.template import Span, common_start

# A template may write a mark through `tojson` or `repr`, which spell it out.
_MARK = re.compile(r"(?:\ufdd1|\\ufdd1)(\d+)(?:\ufdd2|\\ufdd2)")


@dataclass(frozen=True)
class Part:
    number: int
    turn: int  # the index of its message, or -1 for a tool that the conversation offers
    kind: str  # content, reasoning, tool call or tool
    text: str  # without white space at its ends, which templates trim


class Parts(list[Part]):
    """The parts that have been marked so far."""

    def mark(self, turn: int, kind: str, text: str) -> str:
        part = Part(len(self), turn, kind, text.strip())
        self.append(part)
        start = len(text) - len(text.lstrip())
        opening, closing = (f"\ufdd1{2 * part.number + end}\ufdd2" for end in (0, 1))
        return text[:start] + opening + part.text + closing + text[start + len(part.text) :]


def unmarked(marked: str) -> tuple[str, dict[int, Span]]:
    """The text without its marks, and the place of each part in it, by number. A repeated part counts once."""
    pieces = _MARK.split(marked)
    offsets: dict[int, int] = {}
    for mark, offset in zip(pieces[1::2], itertools.accumulate(map(len, pieces[::2])), strict=False):
        offsets.setdefault(int(mark), offset)
    places = {}
    for mark, offset in offsets.items():  # one mark alone is left where the template has cut the part
        other = offsets.get(mark ^ 1, offset)
        places[mark // 2] = min(offset, other), max(offset, other)
    return "".join(pieces[::2]), places


def locate(text: str, marked: str) -> dict[int, Span]:
    """The place of each part in `text`, given the rendering that had marks."""
    stripped, places = unmarked(marked)
    if stripped == text:
        return places
    moved = _alignment(stripped, text)
    return {number: (moved(start), moved(end)) for number, (start, end) in places.items()}


def _alignment(old: str, new: str) -> Callable[[int], int]:
    """From offsets in one text to those in a nearly equal one.

    Marks change a rendering if the template looks at a content, as to see whether it is empty or ends in /think.
    """
    head = len(common_start(old, new))
    tail = len(common_start(old[head:][::-1], new[head:][::-1]))
    words = [re.findall(r"\w+|\W", text[head : len(text) - tail]) for text in (old, new)]
    before, after = (list(itertools.accumulate(map(len, each), initial=head)) for each in words)
    equal = [(0, 0, head)]  # offset in the old text, offset in the new, length
    for first, second, count in difflib.SequenceMatcher(None, words[0], words[1]).get_matching_blocks()[:-1]:
        equal.append((before[first], after[second], before[first + count] - before[first]))
    equal.append((len(old) - tail, len(new) - tail, tail))

    def moved(offset: int) -> int:
        start, new_start, length = equal[bisect.bisect_right(equal, offset, key=lambda run: run[0]) - 1]
        return new_start + min(offset - start, length)

    return moved
