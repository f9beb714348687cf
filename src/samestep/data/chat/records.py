"""From a record to a `Conversation`. Each field is used, or is metadata, or is the cause of an error."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from samestep.data.chat.conversation import Conversation, Message
from samestep.data.chat.fields import (
    METADATA,
    PREFERENCES,
    REASONING,
    WHAT_TO_LEARN,
    by_name,
    mapping_remedies,
    renamed,
    shown,
    suggestion,
    suspected_meaning,
)
from samestep.data.chat.messages import MEDIA, ROLES, decoded, parse_message, text, truth_of, weight_of
from samestep.errors import Remedy, UsageError, retry

# Fields with these names hold a part of the conversation, so one that the record's shape does not use is no metadata.
_PARTS = (
    *("messages", "conversations", "prompt", "completion", "instruction", "input", "output", "response"),
    *("context", "history", "system", "system_prompt", "system_message", "tool_calls", *REASONING),
)
# The arguments of `apply_chat_template` itself, which no record may set.
_NOT_OPTIONS = (
    *("messages", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
)


def parse_record(record: Any, mapping: Sequence[tuple[str, str]] = ()) -> Conversation:
    """`mapping` is that of --fields. Each step takes the fields that it uses out of `fields`."""
    fields, aside = named_fields(record, mapping)
    _refuse_preferences(fields)
    wanted = is_wanted(fields)
    messages, raw = _take_messages(fields, list(record))
    if not any(message.role == "assistant" for message in messages):
        raise UsageError("the conversation has no message from the assistant, so nothing to learn")
    return complete(fields, messages, raw=raw, wanted=wanted, aside=aside, mapping=mapping)


def named_fields(record: Any, mapping: Sequence[tuple[str, str]]) -> tuple[dict[str, Any], set[str]]:
    """A record's fields under the names that --fields gives them, and the columns that it sets aside."""
    if not isinstance(record, dict):
        raise UsageError(f"the record is {shown(record)}, not a conversation")
    return renamed(by_name(record), mapping) if mapping else (by_name(record), set())


def complete(
    fields: dict[str, Any],
    messages: list[Message],
    *,
    raw: bool,
    wanted: bool,
    aside: set[str],
    mapping: Sequence[tuple[str, str]],
) -> Conversation:
    """Make a conversation of a record's messages, and account for the rest of its `fields`."""
    _refuse_media(fields)
    _take_reasoning(fields, messages)
    _take_system(fields, messages)
    tools, options = _take_tools(fields), _take_options(fields)
    _refuse_leftovers(fields, messages, aside={column for name, column in mapping if name == METADATA})
    if not wanted:
        messages = [replace(message, counts=False) for message in messages]
    metadata = frozenset(filter(None, {*fields, *aside}))
    return Conversation(tuple(messages), tools, options, raw and len(messages) == 2, metadata)


def _if_metadata(name: str) -> str:
    return f". If it is only metadata, say so with --fields metadata={name}"


def _as_metadata(name: str) -> Remedy:
    return retry("If it is only metadata", fields=[f"metadata={name}"])


def _refuse_preferences(fields: Mapping[str, Any]) -> None:
    if any(fields.get(name) and truth_of(fields[name]) is None for name in PREFERENCES):
        prompt = next((name for name in ("messages", "conversations", "prompt") if name in fields), None)
        line = f"prompt={prompt} completion=chosen" if prompt else "messages=chosen"
        raise UsageError(
            "the record has a chosen or a rejected reply, which --objective dpo uses and supervised fine-tuning "
            f"does not. To learn the chosen replies alone, give --fields {line} metadata=rejected",
            retry("To learn from the preferences", objective="dpo"),
            retry("To learn the chosen replies", fields=[*line.split(), "metadata=rejected"]),
        )


def _refuse_media(fields: Mapping[str, Any]) -> None:
    for name in MEDIA:
        if fields.get(name) and fields[name] != "[]":
            raise UsageError(f"the record has {name}, and samestep trains on text alone{_if_metadata(name)}")


def is_wanted(fields: dict[str, Any]) -> bool:
    """False for a record that is marked as a bad example, as KTO's are, or has no weight."""
    wanted = weight_of(fields, "the record", ". If it is only metadata, say so with --fields metadata=NAME")
    for name in ("label", "kto_tag"):
        label = fields.get(name)
        if truth_of(label) is None:
            continue
        if name == "label" and str(label).strip() in ("0", "0.0"):
            raise UsageError(
                "the record's label is 0, which may be a class or may mark a bad example. "
                "Give --fields metadata=label to learn such records, or --fields weight=label to leave them out",
                retry("To learn them", fields=["metadata=label"]),
                retry("To leave them out", fields=["weight=label"]),
            )
        if name == "kto_tag" or not str(label).strip()[0].isdigit():
            wanted = truth_of(fields.pop(name)) and wanted is not False
    return wanted is not False


def _take_messages(fields: dict[str, Any], columns: list[str]) -> tuple[list[Message], bool]:
    """The messages, and whether they were the plain texts of a prompt and its completion."""
    for name in ("messages", "conversations"):
        if name in fields:
            return _listed(fields.pop(name), name), False
    if "instruction" in fields and fields.keys() & {"output", "response"}:
        answer = "output" if "output" in fields else "response"
        reply = {"role": "assistant", "content": text(fields.pop(answer), answer)}
        return [*_take_instruction(fields), parse_message(reply, answer)], False
    if "prompt" in fields and "completion" in fields:
        prompt, completion = fields.pop("prompt"), fields.pop("completion")
        context = [replace(each, counts=False) for each in side_of(prompt, "prompt", "user")]
        replies = side_of(completion, "completion", "assistant")
        if [replace(each, counts=False) for each in replies[: len(context)]] == context:
            replies = replies[len(context) :]  # the completion repeats the prompt
        if not any(each.role == "assistant" for each in replies):
            raise UsageError("the completion has no message from the assistant, so nothing to learn")
        return context + replies, isinstance(prompt, str) and isinstance(completion, str)
    raise UsageError(
        f"the record has {', '.join(name[:40] for name in list(fields)[:12]) or 'no fields'}, and a conversation needs "
        f"messages, or instruction and output, or prompt and completion. Name its columns: {suggestion(columns)}",
        *mapping_remedies(columns),
    )


def take_prompt(fields: dict[str, Any]) -> tuple[list[Message], bool] | None:
    """The messages before a reply that stands in another field, and whether they were one plain text."""
    if "prompt" in fields:
        prompt = fields.pop("prompt")
        return side_of(prompt, "prompt", "user"), isinstance(prompt, str)
    for name in ("messages", "conversations"):
        if name in fields:
            return _listed(fields.pop(name), name), False
    return (_take_instruction(fields), False) if "instruction" in fields else None


def _listed(value: Any, name: str) -> list[Message]:
    if not isinstance(value := decoded(value, name), list):
        raise UsageError(f"{name} is {shown(value)}, not a list of messages")
    return [parse_message(each, f"message {number}") for number, each in enumerate(value, 1)]


def side_of(value: Any, name: str, role: str) -> list[Message]:
    """A prompt or a completion: text, one message or a list of them."""
    if isinstance(value, str) and value.startswith('[{"role"'):  # a list, in a table's cell
        return _listed(value, name)
    if isinstance(value, list | dict):
        return _listed(value if isinstance(value, list) else [value], name)
    return [parse_message({"role": role, "content": text(value, name)}, name)]


def _take_instruction(fields: dict[str, Any]) -> list[Message]:
    """Alpaca's messages before the last reply. Dolly's records have `context` for `input`."""
    given = "input" if "input" in fields else "context"
    prompt = "\n\n".join(filter(None, (text(fields.pop(name, ""), name) for name in ("instruction", given))))
    history = decoded(fields.pop("history", None) or [], "history")
    if not isinstance(history, list) or not all(
        isinstance(each, list) and len(each) == 2 for each in history
    ):
        raise UsageError(f"history is {shown(history)}, not a list of pairs")
    return [
        parse_message({"role": role, "content": said}, "history")
        for pair in [*history, [prompt]]
        for role, said in zip(("user", "assistant"), pair, strict=False)
    ]


def _take_reasoning(fields: dict[str, Any], messages: list[Message]) -> None:
    """A column of reasoning belongs to the one reply, if there is only one."""
    replies = [turn for turn, message in enumerate(messages) if message.counts]
    name = next((name for name in REASONING if _says_something(fields.get(name))), None)
    if name and len(replies) == 1 and not messages[replies[0]].reasoning and isinstance(fields[name], str):
        messages[replies[0]] = replace(messages[replies[0]], reasoning=text(fields.pop(name), name))


def _take_system(fields: dict[str, Any], messages: list[Message]) -> None:
    for name in ("system", "system_prompt", "system_message"):
        if name in fields and not fields[name]:
            del fields[name]
        elif name in fields and not any(message.role == "system" for message in messages):
            messages.insert(0, Message("system", text(fields.pop(name), name)))


def _take_tools(fields: dict[str, Any]) -> tuple[Mapping[str, Any], ...]:
    name = "tools" if "tools" in fields else "functions"
    listed = decoded(fields.pop(name, None) or [], name)
    tools = []
    for each in listed if isinstance(listed, list) else [listed]:
        tool = decoded(each, f"one of {name}")
        if isinstance(tool, dict) and "function" not in tool:  # ShareGPT lists the bare functions
            tool = {"type": "function", "function": tool}
        function = tool["function"] if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UsageError(
                f"one of {name} is {shown(each)}, not a function with a name{_if_metadata(name)}"
            )
        tools.append(tool)
    return tuple(tools)


def _take_options(fields: dict[str, Any]) -> Mapping[str, Any]:
    options = decoded(fields.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs")
    if not isinstance(options, dict):
        raise UsageError(f"chat_template_kwargs is {shown(options)}, not an object")
    if reserved := options.keys() & set(_NOT_OPTIONS):
        raise UsageError(
            f"chat_template_kwargs sets {min(reserved)}, which is not a template's option; remove it"
        )
    if documents := fields.pop("documents", None):
        options = options | {"documents": decoded(documents, "documents")}
    return options


def _refuse_leftovers(fields: Mapping[str, Any], messages: Sequence[Message], aside: Container[str]) -> None:
    """Refuse the unused fields of a record and of its messages, unless they are plain metadata."""
    for name in filter(fields.__contains__, _PARTS):
        if _adds_words(fields[name], name, messages):
            raise UsageError(
                f"the record's {name} would not reach the model, since its shape has no place for it. Move it into "
                f"a message, or name the columns with --fields instruction=A input=B output=C{_if_metadata(name)}",
                _as_metadata(name),
            )
    for number, unused in enumerate([fields, *(message.extra for message in messages)]):
        owner = f"message {number}" if number else "the record"
        for name, value in unused.items():
            if name not in aside and (meaning := _meaning(name, value, messages)):
                raise UsageError(
                    f"the {name} of {owner} seems to give {meaning}, but samestep reads no field of that name. "
                    "Rename it to weight, reasoning or tool_calls, or move it into chat_template_kwargs"
                    f"{_if_metadata(name)}",
                    _as_metadata(name),
                )


def _meaning(name: str, value: Any, messages: Sequence[Message]) -> str | None:
    """How an unused field would probably have changed the training, if at all."""
    if name == "label":  # of a message; a record's own has been read
        return WHAT_TO_LEARN if truth_of(value) is False else None
    meaning = suspected_meaning(name)
    if meaning == WHAT_TO_LEARN:
        marks = [truth_of(each) for each in (value if isinstance(value, list) else [value])]
        return meaning if False in marks or (True in marks and "mask" in name) else None
    if meaning and name == "enable_thinking":
        return "an option of the template"
    return meaning if meaning and _adds_words(value, name, messages) else None


def _adds_words(value: Any, name: str, messages: Sequence[Message]) -> bool:
    """Many data sets repeat a message in a column of its own, and such a copy is metadata."""
    said = [each for message in messages for each in (message.content, message.reasoning)]
    for words in filter(_says_something, _strings(value)):
        pieces = text(words, name).replace("<think>", "").split("</think>")
        if words not in ROLES and not all(any(piece.strip() in each for each in said) for piece in pieces):
            return True
    return False


def _says_something(value: Any) -> bool:
    """Whether it is more than a blank or a switch."""
    return bool(value) and truth_of(value) is None and str(value).strip() not in ("", "[]", "on", "off")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
