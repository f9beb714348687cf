"""Records of a prompt with a chosen and a rejected reply, in the shapes that TRL and LLaMA-Factory take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from samestep.data.chat.conversation import Conversation, Message
from samestep.data.chat.fields import PREFERENCE, PREFERENCES, prompt_column, suspected_meaning
from samestep.data.chat.records import complete, is_wanted, named_fields, side_of, take_prompt
from samestep.data.chat.rendering import Row, rows_of
from samestep.data.chat.template import ChatTemplate, common_start
from samestep.errors import UsageError, retry


@dataclass(frozen=True)
class Pair:
    chosen: Conversation
    rejected: Conversation
    only_raw: bool = False  # it was two whole texts, which part wherever they happen to


def parse_pair(record: Any, mapping: Sequence[tuple[str, str]] = ()) -> Pair:
    """`mapping` is that of --fields. In both conversations, only what follows the prompt counts."""
    fields, aside = named_fields(record, mapping)
    if missing := [name for name in PREFERENCES if name not in fields]:
        raise UsageError(
            f"--objective dpo needs a chosen and a rejected reply, and the record has no {missing[0]}. If one of "
            f"{', '.join(name[:40] for name in list(record)[:12])} is that, give --fields {missing[0]}=COLUMN"
        )
    values = [fields.pop(name) for name in PREFERENCES]
    # Such as score_chosen. Without DPO they would be a sign of the wrong objective.
    scores = {name for name in fields if suspected_meaning(name) == PREFERENCE}
    fields, aside = {name: fields[name] for name in fields if name not in scores}, aside | scores
    wanted, are_texts = is_wanted(fields), all(isinstance(value, str) for value in values)
    sides = [side_of(value, name, "assistant") for value, name in zip(values, PREFERENCES, strict=True)]

    only_raw = False
    if prompt := _shared_messages(*sides):  # each side is the whole conversation, and a `prompt` is a copy
        sides, raw = [side[len(prompt) :] for side in sides], False
    elif found := take_prompt(fields):
        prompt, raw = found[0], found[1] and are_texts
    elif are_texts and (text := _shared_text(*values)) and not prompt_column(record):
        prompt, raw, only_raw = [Message("user", text)], True, True
        sides = [side_of(value[len(text) :], "a reply", "assistant") for value in values]
    else:
        raise UsageError(
            "the record has no prompt, and its chosen and rejected do not both begin with one. "
            f"Name its column: --fields prompt={prompt_column(fields) or 'COLUMN'}"
        )

    for name, side in zip(PREFERENCES, sides, strict=True):
        if not any(message.counts for message in side):
            raise UsageError(f"{name} has no message from the assistant after the prompt; add one")
    context = [replace(message, counts=False) for message in prompt]
    if "messages" in fields and side_of(fields["messages"], "messages", "user") == [*prompt, *sides[0]]:
        del fields["messages"]  # a copy of the chosen conversation
    chosen, rejected = (
        complete(dict(fields), [*context, *side], raw=raw, wanted=wanted, aside=aside, mapping=mapping)
        for side in sides
    )
    return Pair(chosen, rejected, only_raw)


def _shared_messages(chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """The messages with which both begin, short of the last of either."""
    most = min(len(chosen), len(rejected)) - 1
    return chosen[: next((turn for turn in range(most) if chosen[turn] != rejected[turn]), max(most, 0))]


def _shared_text(chosen: str, rejected: str) -> str:
    """As in TRL, a space before the first difference belongs to the replies."""
    return common_start(chosen, rejected).removesuffix(" ")


def rows_of_pair(template: ChatTemplate, pair: Pair) -> list[Row]:
    """The chosen row and the rejected one."""
    if pair.only_raw and not template.is_raw:
        raise UsageError(
            "chosen and rejected are whole texts with no prompt, so they cannot go through the chat template. "
            "Give each record a prompt, or learn them as they are",
            retry(chat_template="none"),
        )
    rows = [*rows_of(template, pair.chosen), *rows_of(template, pair.rejected)]
    if len(rows) > 2:
        raise UsageError(
            "the chat template writes a reply in full only as the last turn, and chosen or rejected has several "
            "replies. Keep one in each, and move the turns that they share into the prompt"
        )
    return rows
