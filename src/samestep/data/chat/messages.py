"""One message of a record, in any tool's spelling: its role, text, reasoning, tool calls and weight."""

import json
import re
from typing import Any

from samestep.data.chat.conversation import Message, Role, ToolCall
from samestep.data.chat.fields import REASONING, by_name, folded, shown
from samestep.data.decode import unify_line_ends
from samestep.data.records import without_repeats
from samestep.errors import UsageError

ROLES: dict[str, Role] = {
    **{"system": "system", "developer": "developer", "user": "user", "human": "user"},
    **dict.fromkeys(("assistant", "gpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "ipython", "observation", "function", "tool_response"), "tool"),
}
WEIGHTS = ("weight", "loss_weight", "train", "training", "loss", "loss_mask")
MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
# They say that only some characters count, or put a tool's words inside a reply.
_NOT_HONOURED = ("train_detail", "train_details", "tool_responses")
_INLINE_REASONING = re.compile(r"(\s*<think>\s*+)(.*?\S)(\s*</think>\s*)(.*)", re.DOTALL)


def parse_message(value: Any, name: str) -> Message:
    """`name` is what errors call it, such as "message 2"."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = decoded(value, name)
    if not isinstance(value, dict):
        raise UsageError(f"{name} is {shown(value)}, not an object with a role and a content")
    fields = by_name(value)
    speaker = _one_of(fields, ("role", "from"), name)
    if (role := ROLES.get(folded(str(speaker)))) is None:
        raise UsageError(f"the role of {name} is {shown(speaker)}; use system, user, assistant or tool")
    for key in fields.keys() & (*MEDIA, *_NOT_HONOURED):
        if fields.pop(key):
            raise UsageError(f"{name} has {key}, which samestep cannot train on; remove it, or the record")

    said = _one_of(fields, ("content", "value", "refusal"), name)
    listed = _one_of(fields, ("tool_calls", "function_call"), name)
    if folded(speaker) in ("function_call", "tool_call"):  # ShareGPT's: the text is the call
        said, listed = "", listed or said
    calls = _calls(listed, name)
    reasoning = text(_one_of(fields, REASONING, name) or "", f"the reasoning of {name}")
    if role == "tool" and said is not None and not isinstance(said, str) and not _are_parts(said):
        said = json.dumps(said, ensure_ascii=False, default=str)
    if _are_parts(said):
        said, thought = _joined_parts(said, name)
        reasoning += thought
    content = text("" if said is None and (calls or reasoning) else said, f"the content of {name}")

    counts = weight_of(fields, name)
    if role != "assistant":
        if calls or reasoning.strip() or counts:
            problem = "tool calls" if calls else "a weight of 1" if counts else "reasoning"
            raise UsageError(
                f"{name} has {problem}, which only the assistant's messages can; change one or the other"
            )
        return Message(role, content, extra=fields)
    tags = None
    if "</think>" in content and (inline := _INLINE_REASONING.fullmatch(content)):
        if reasoning.strip() not in ("", inline[2]):
            raise UsageError(f"{name} has reasoning in a field and other reasoning in <think> tags; keep one")
        tags, reasoning, content = (inline[1], inline[3]), inline[2], inline[4]
    return Message(
        role, content, reasoning if reasoning.strip() else "", calls, counts is not False, tags, fields
    )


def _one_of(fields: dict[str, Any], spellings: tuple[str, ...], name: str) -> Any:
    """Take out a field that has several names. Only one of them may say anything."""
    values = [fields.pop(key) for key in spellings if key in fields]
    filled = [value for value in values if value]
    if any(value != filled[0] for value in filled):
        raise UsageError(f"{name} has more than one of {', '.join(spellings)}, and they differ; keep one")
    return next(iter(filled or values), None)


def weight_of(fields: dict[str, Any], name: str, remedy: str = "") -> bool | None:
    """Take out the fields that say whether to learn something, and return what they say, if anything."""
    found = set()
    for key in sorted(fields.keys() & (*WEIGHTS, "masked")):
        if (value := fields.pop(key)) == "":
            continue
        if (truth := truth_of(value)) is None:
            raise UsageError(
                f"the {key} of {name} is {shown(value)}, and a reply is either learnt or not; make it 1 or 0{remedy}"
            )
        found.add(not truth if key == "masked" else truth)
    if len(found) > 1:
        raise UsageError(f"{name} says both that it is to be learnt and that it is not; keep one")
    return found.pop() if found else None


def truth_of(value: Any) -> bool | None:
    """True and false, or 1 and 0, as JSON or a table's cell has them. None for anything else."""
    words = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return words.get(folded(str(value)))


def _are_parts(value: Any) -> bool:
    kinds = ("text", "input_text", "output_text", "image", "image_url")
    return isinstance(value, list) and (
        not value
        or any(isinstance(part, dict) and part.get("type") in (*kinds, *REASONING) for part in value)
    )


def _joined_parts(parts: list[Any], name: str) -> tuple[str, str]:
    """The text and the reasoning in a content that is a list of typed parts."""
    said: list[str] = []
    thought: list[str] = []
    for part in parts:
        fields = by_name(part) if isinstance(part, dict) else {"type": "text", "text": part}
        kind = fields.pop("type", None)
        if kind not in ("text", "input_text", "output_text", *REASONING):
            raise UsageError(
                f"{name} has a part of type {shown(kind)}, and samestep trains on text alone; remove it, or the record"
            )
        if weight_of(fields, f"a part of {name}") is False:
            raise UsageError(
                f"a part of {name} is not to be learnt, and only a whole message can have a weight"
            )
        words = _one_of(fields, ("text", "value", "content", *REASONING), f"a part of {name}")
        (thought if kind in REASONING else said).append(text(words, f"the text of a part of {name}"))
    return "".join(said), "".join(thought)


def _calls(value: Any, name: str) -> tuple[ToolCall, ...]:
    value = decoded(value or [], f"the tool call of {name}")
    calls = []
    for each in value if isinstance(value, list) else [value]:
        call = decoded(each, f"a tool call of {name}")
        function = decoded(call.get("function") or call, "a function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise UsageError(
                f"a tool call of {name} is {shown(each)}, not an object with a name and arguments"
            )
        fields = by_name(function)
        arguments = _one_of(fields, ("arguments", "parameters", "args", "input"), f"a tool call of {name}")
        if unknown := fields.keys() - {"name", "id", "type", "index"}:
            raise UsageError(
                f"a tool call of {name} has the field {min(unknown)!r}; move it into its arguments"
            )
        arguments = decoded(arguments or {}, f"the text of the arguments in {name}")
        calls.append(ToolCall(text(function["name"], f"a tool's name in {name}"), arguments, call.get("id")))
    return tuple(calls)


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{name} is {shown(value)}, not text")
    return unify_line_ends(value)


def decoded(value: Any, name: str) -> Any:
    """The value itself, or what it spells: tables and OpenAI's files hold lists and objects as JSON text."""
    try:
        return (
            json.loads(value, strict=False, object_pairs_hook=without_repeats)
            if isinstance(value, str)
            else value
        )
    except (json.JSONDecodeError, RecursionError):
        raise UsageError(f"{name} is {shown(value)}, not a list or an object in JSON; repair it") from None
