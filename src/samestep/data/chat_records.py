"""The four common shapes of a conversation's record, each read into messages."""

import json
from typing import Any

from samestep.data.chat_template import Conversation, Message
from samestep.data.decode import unify_line_ends
from samestep.errors import UsageError

SHAPES = "messages; conversations; instruction and output; or prompt and completion"
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"},
}


def is_conversation(record: Any) -> bool:
    shapes = ({"messages"}, {"conversations"}, {"instruction", "output"}, {"prompt", "completion"})
    return isinstance(record, dict) and any(shape <= record.keys() for shape in shapes)


def conversation_of(record: Any) -> Conversation:
    if not isinstance(record, dict):
        raise UsageError(f"the record is {_shown(record)}, not a conversation")
    fields = {key: value for key, value in record.items() if value is not None}  # tables fill gaps with nulls
    prompt_turns = 0
    if "messages" in fields or "conversations" in fields:
        key = "messages" if "messages" in fields else "conversations"
        messages = _messages(fields[key], key)
    elif "instruction" in fields and "output" in fields:
        parts = [_text(fields.get(key, ""), key) for key in ("instruction", "input")]
        history = _decoded(fields.get("history") or [], "history")
        if not isinstance(history, list) or not all(
            isinstance(each, list) and len(each) == 2 for each in history
        ):
            raise UsageError(f"history is {_shown(history)}, not a list of pairs")
        pairs = [*history, ["\n\n".join(filter(None, parts)), _text(fields["output"], "output")]]
        messages = [
            {"role": role, "content": _text(text, "history")}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    elif "prompt" in fields and "completion" in fields:
        messages = _messages(fields["prompt"], "prompt", "user")
        prompt_turns = len(messages)
        messages += _messages(fields["completion"], "completion", "assistant")
    else:
        raise UsageError(
            f"the record has {', '.join(fields) or 'no fields'}, and a conversation needs {SHAPES}"
        )
    if fields.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": _text(fields["system"], "system")})
        prompt_turns += bool(prompt_turns)
    if not any(message["role"] == "assistant" for message in messages[prompt_turns:]):
        raise UsageError("the conversation has no message from the assistant, so nothing to learn")
    return Conversation(messages, _decoded(fields.get("tools") or None, "tools"), prompt_turns)


def _messages(value: Any, key: str, role_of_text: str | None = None) -> list[Message]:
    if role_of_text and not isinstance(value, list):
        return [{"role": role_of_text, "content": _text(value, key)}]
    if not isinstance(value := _decoded(value, key), list):
        raise UsageError(f"{key} is {_shown(value)}, not a list of messages")
    return [_message(each, f"message {number}") for number, each in enumerate(value, 1)]


def _message(value: Any, name: str) -> Message:
    if not isinstance(value, dict):
        raise UsageError(f"{name} is {_shown(value)}, not an object with a role and a content")
    fields = {key: each for key, each in value.items() if each is not None}
    role = fields.pop("role", None) or fields.pop("from", None)
    if (spelled := str(role).strip().lower()) not in ROLES:
        raise UsageError(f"the role of {name} is {_shown(role)}; use system, user, assistant or tool")
    content = fields.pop("content", fields.pop("value", "" if fields.get("tool_calls") else None))
    if isinstance(content, list) and all(
        isinstance(each, dict) and each.get("type") == "text" for each in content
    ):
        content = "".join(_text(each.get("text"), f"a part of {name}") for each in content)
    return {"role": ROLES[spelled], "content": _text(content, f"the content of {name}"), **fields}


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{name} is {_shown(value)}, not text")
    try:
        value.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair
        raise UsageError(f"{name} is not valid Unicode") from None
    return unify_line_ends(value)


def _decoded(value: Any, name: str) -> Any:
    """A table's cell holds a list as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UsageError(f"{name} is {_shown(value)}, not a list") from None


def _shown(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)[:40]
