"""The one type into which every shape of record is parsed. Rendering and masks work on it alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # a JSON value, usually an object
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    counts: bool = False  # a reply to learn; every other message is only context
    # If the reasoning stood inside the content: the tags before and after it, with their white space.
    think_tags: tuple[str, str] | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as name and tool_call_id


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()  # each as {"type": "function", "function": {"name": ...}}
    options: Mapping[str, Any] = field(default_factory=dict)  # variables for the template
    raw: bool = False  # one prompt and its completion, which a model can learn with no template
    metadata: frozenset[str] = frozenset()  # the names of the record's fields that play no part

    @property
    def replies(self) -> list[int]:
        """The indices of the messages to learn. A record that is marked as bad has none."""
        return [turn for turn, message in enumerate(self.messages) if message.counts]
