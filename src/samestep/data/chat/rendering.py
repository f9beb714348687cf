"""From a conversation to rows: its text, and the spans of it that are targets. Every row is checked:

1. all that a counted reply says is among its targets, and they end with a token at which the model stops;
2. nothing that another speaker said is a target;
3. the tools, and all that was said before the reply, come before it.

The replies that pass in the rendering of the whole conversation share that row. Any other is rendered as the last
turn, in a row of its own. If it fails there too, the template cannot teach it, and the record is refused.
"""

import bisect
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.data.chat.conversation import Conversation, Message
from samestep.data.chat.parts import Part, Parts, locate, unmarked
from samestep.data.chat.template import BREAK, NO_TEMPLATE, ChatTemplate, Span, common_start
from samestep.errors import UsageError

MOST_CHARACTERS = 1 << 22  # in a conversation; the tokenizer needs some hundred bytes for each
MOST_ROWS = 256  # for a conversation; each repeats the turns before it, so their cost is quadratic
_OTHER_TEMPLATE = "Give --chat-template one that does, or take it out of the record"


@dataclass(frozen=True)
class Row:
    text: str
    targets: list[Span]  # in order


def rows_of(template: ChatTemplate, conversation: Conversation) -> list[Row]:
    """Rows in which each counted reply is a target exactly once, in the order of their last replies."""
    renderer = _Renderer(template, conversation)
    rows, pending = [], conversation.replies
    while pending:
        row, pending = renderer.row(pending)
        rows.append(row)
        if len(pending) >= MOST_ROWS or sum(len(each.text) for each in rows) > 4 * MOST_CHARACTERS:
            raise UsageError(
                f"the chat template writes a reply in full only as the last turn, so {len(pending):,} more replies "
                "each need a row that repeats the turns before them, which is too much. Split the conversation"
            )
    return rows[::-1]


def target_mask(row: Row, encoding: Any) -> np.ndarray:
    """Which tokens of the row's `tokenizers.Encoding` are targets."""
    starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    mask = np.zeros(len(starts), bool)
    for start, end in row.targets:
        # A space's token may have an empty range, at the end of that space.
        last = max(starts.searchsorted(end), stops.searchsorted(end, "right"))
        mask[stops.searchsorted(start, "right") : last] = True
    mask[:1] = False  # nothing comes before it to predict it from
    return mask


class _Rendering:
    """The text of a conversation's first turns, with the places of its parts and of its {% generation %} blocks."""

    def __init__(self, text: str, blocks: list[Span], parts: Parts, places: dict[int, Span]) -> None:
        self.text, self.blocks, self.places = text, [each for each in blocks if each[0] < each[1]], places
        self.order = sorted((parts[number] for number in places), key=self.place)
        self.starts = [self.place(part)[0] for part in self.order]
        self.rank = {part.number: rank for rank, part in enumerate(self.order)}

    def place(self, part: Part) -> Span:
        return self.places[part.number]

    def has_whole(self, part: Part) -> bool:
        """Templates change white space and escape characters, but that loses no other character."""
        if part.number not in self.places:
            return False
        written = self.text[slice(*self.place(part))]
        return written == part.text or len("".join(written.split())) >= len("".join(part.text.split()))


class _Renderer:
    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self.template, self.conversation = template, conversation
        self._refuse_at_once()
        self.plain = template.defused(template.inputs(conversation))
        self.parts = Parts()
        self.marked = template.defused(template.inputs(conversation, self.parts.mark), marked=True)
        self.by_turn: dict[int, list[Part]] = defaultdict(list)
        for part in self.parts:
            self.by_turn[part.turn].append(part)
        self._openings: dict[tuple[str, str], str] = {}

    def _refuse_at_once(self) -> None:
        template, conversation = self.template, self.conversation
        messages = conversation.messages
        if template.is_raw and not conversation.raw:
            raise UsageError(NO_TEMPLATE)
        _refuse_if_long(sum(len(message.content) + len(message.reasoning) for message in messages))
        if "documents" in conversation.options and not template.reads("documents"):
            raise UsageError(f"the chat template does not write the record's documents. {_OTHER_TEMPLATE}")
        said = messages[: conversation.replies[-1] + 1]
        calling = [turn for turn, each in enumerate(said) if any(call.arguments for call in each.calls)]
        # Where the template marks what the model writes, that says how much of a call it is to learn.
        if calling and not template.writes_arguments and not template.has_marks:
            raise UsageError(
                f"the chat template does not write the tool call of message {calling[0] + 1}. {_OTHER_TEMPLATE}"
            )

    def row(self, replies: list[int]) -> tuple[Row, list[int]]:
        """The row that ends with the last of these replies, and those of them that it cannot teach."""
        template, last = self.template, replies[-1]
        text, blocks = template.render(self.plain, last + 1, marks=template.has_marks)
        _refuse_if_long(len(text))
        places = locate(text, template.render(self.marked, last + 1)[0])
        rendering = _Rendering(text, blocks, self.parts, places)
        self._require_parts(rendering, last)
        marked = self._blocks_by_turn(rendering)
        context_ends = self._context_ends(rendering, last)

        targets, left = [], []
        for turn in replies:
            spans = self._targets(rendering, turn, marked.get(turn, []), is_last=turn == last)
            if spans and context_ends[turn] <= spans[0][0]:
                targets += spans
            elif turn < last:
                left.append(turn)
            else:
                raise UsageError(
                    f"the chat template mixes message {turn + 1} with the words of others, or writes it before them. "
                    "Give --chat-template a copy of it that has {% generation %} around the assistant's text"
                )
        return _tokenizable(rendering, sorted(targets)), left

    def _is_context(self, part: Part) -> bool:
        """Whether later replies need it. Templates drop earlier reasoning on purpose, and remarks beside a call."""
        if part.kind == "content":
            return bool(part.text) and not self.conversation.messages[part.turn].calls
        return part.kind != "reasoning"

    def _require_parts(self, rendering: _Rendering, last: int) -> None:
        for part in self.parts:
            if part.turn == last:
                written = rendering.has_whole(part)
            else:
                written = part.turn > last or part.number in rendering.places or not self._is_context(part)
            if not written:
                role = self.conversation.messages[part.turn].role
                what = (
                    "the record's tools"
                    if part.turn < 0
                    else f"the {part.kind} of message {part.turn + 1} ({role})"
                )
                raise UsageError(f"the chat template does not write {what}. {_OTHER_TEMPLATE}")

    def _context_ends(self, rendering: _Rendering, last: int) -> list[int]:
        """For each turn, the offset by which all that came before it has been written."""
        ends, end = [], 0
        for turn in range(-1, last):
            needed = filter(self._is_context, self.by_turn[turn])
            end = max([end, *(rendering.place(part)[1] for part in needed)])
            ends.append(end)
        return ends

    def _blocks_by_turn(self, rendering: _Rendering) -> dict[int, list[Span]]:
        """The {% generation %} blocks that hold the words of one message alone, or only open or close it."""
        found: dict[int, list[Span]] = defaultdict(list)
        order = rendering.order
        for start, end in rendering.blocks:
            first, stop = (bisect.bisect_left(rendering.starts, offset) for offset in (start, end))
            turns = {part.turn for part in order[first:stop]}
            if not turns and first:
                before = order[first - 1]
                is_open = not self.template.ending.search(rendering.text, rendering.place(before)[1], start)
                if is_open and self.conversation.messages[before.turn].role == "assistant":
                    turns = {before.turn}
            turns = turns or {part.turn for part in order[first : first + 1]}
            if len(turns) == 1:
                found[turns.pop()].append((start, end))
        return found

    def _targets(self, rendering: _Rendering, turn: int, blocks: list[Span], is_last: bool) -> list[Span]:
        """A reply's spans, or none if this rendering cannot teach it. It may add a stop token to the rendering."""
        parts = self.by_turn[turn]
        if not all(map(rendering.has_whole, parts)):
            return []
        ranks = sorted(rendering.rank[part.number] for part in parts)
        places = [rendering.place(rendering.order[rank]) for rank in ranks]
        if not all(any(start <= first and last <= end for start, end in blocks) for first, last in places):
            if ranks[-1] - ranks[0] >= len(ranks):  # another's words stand between its parts
                return []
            blocks = [(self._start(rendering, turn, ranks[0]), places[-1][1])]

        following = rendering.starts[ranks[-1] + 1 : ranks[-1] + 2] or [len(rendering.text)]
        if stop := self.template.ending.search(rendering.text, places[-1][1], following[0]):
            end = stop.end()
        elif is_last and ranks[-1] == len(rendering.order) - 1:
            if self.template.stops:
                calls = self.conversation.messages[turn].calls
                rendering.text += self.template.end_of_call if calls else self.template.end_of_turn
            end = len(rendering.text)
        else:
            return []
        blocks = [block for block in blocks if block[0] < end] or [(end, end)]
        return [*blocks[:-1], (blocks[-1][0], end)]

    def _start(self, rendering: _Rendering, turn: int, rank: int) -> int:
        """Where the model takes over from the generation prompt, in the template's text before the reply's first part.

        That text is the same for most turns, so one rendering of a prompt serves them all and the time stays linear.
        """
        before = rendering.order[rank - 1] if rank else None
        first = rendering.starts[rank]
        gap = rendering.text[rendering.place(before)[1] if before else 0 : first]
        key = (
            self.conversation.messages[turn - 1].role,
            re.sub(r"\d+", "", gap),
        )  # some templates number the turns
        if key not in self._openings or not gap.endswith(self._openings[key]):
            self._openings[key] = gap[self._prompt_end(gap, turn, before) :]
        return first - len(self._openings[key])

    def _prompt_end(self, gap: str, turn: int, before: Part | None) -> int:
        shared = 0
        if before and turn:
            prompt, places = unmarked(self.template.render(self.marked, turn, prompt=True)[0])
            if before.number in places:
                tail = prompt[places[before.number][1] :]
                if gap.startswith(tail):
                    return len(tail)
                shared = len(common_start(tail, gap))
        # The prompt and the rendering part ways, as when only one of them opens a thought. Look for the header.
        asked = self.template.inputs(Conversation((Message("user", "?"),), options=self.conversation.options))
        without, prompt = (self.template.render(asked, prompt=each)[0] for each in (False, True))
        header = prompt[_outside_tag(prompt, len(common_start(without, prompt))) :]
        first_word = re.match(r"\s*(<[^>]*>|\S+)", header)
        for length in range(len(header), first_word.end() - 1 if first_word else len(header), -1):
            if (found := gap.rfind(header[:length])) >= 0:
                shared = max(shared, found + length)
                break
        return _outside_tag(gap, shared) if shared else len(gap)


def _outside_tag(text: str, offset: int) -> int:
    """`offset`, or the start of the tag that it lies in: <think> and <tool_call> agree only by chance."""
    opened = text.rfind("<", 0, offset)
    return opened if opened > text.rfind(">", 0, offset) and ">" in text[offset:] else offset


def _refuse_if_long(characters: int) -> None:
    if characters > MOST_CHARACTERS:
        raise UsageError(f"the conversation has over {MOST_CHARACTERS:,} characters. Shorten or remove it")


def _tokenizable(rendering: _Rendering, targets: list[Span]) -> Row:
    """The row with a BREAK wherever no token may span a place.

    That is where `tojson` has spelled one out, and where a reply goes straight on from another's last word.
    """
    text, ends = rendering.text, {end for _, end in rendering.places.values()}
    edits = [(found.start(), len(found[0])) for found in re.finditer(r"(?<=[^\w\s])\\ufdd0", text)]
    seams = (start for start, end in targets if start in ends and 0 < start < end)
    edits += [(start, 0) for start in seams if not text[start - 1].isspace() and not text[start].isspace()]
    for offset, length in sorted(edits, reverse=True):
        text = text[:offset] + BREAK + text[offset + length :]
        targets = [
            (
                start + (1 - length if start >= offset + length else 0),
                end + (1 - length if end > offset else 0),
            )
            for start, end in targets
        ]
    return Row(text, targets)
