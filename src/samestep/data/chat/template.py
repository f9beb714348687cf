"""A model's chat template and tokenizer: a conversation as the template writes it, and the ids of that text."""

import contextlib
import datetime
import functools
import hashlib
import importlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samestep.data.chat.conversation import Conversation, Message, ToolCall
from samestep.data.chat.fields import REASONING
from samestep.errors import UsageError

Span = tuple[int, int]  # of characters
Mark = Callable[[int, str, str], str]  # a message's index, a kind of part, and its text -> the text to write

BUILT_IN = {
    "chatml": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "plain": (
        "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
        "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
        "{{ eos_token if eos_token and message.role == 'assistant' else '' }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}Assistant:\n{% endif %}"
    ),
    "none": "",
}
HOW_TO_NAME = f"--chat-template takes {', '.join(BUILT_IN)}, a .jinja file, or a model that has a template"
NO_TEMPLATE = (
    f"the model has no chat template, which only a plain prompt and completion can do without. {HOW_TO_NAME}"
)
# Some templates write today's date, and a run must be the same tomorrow. Llama 3's own fallback is this day.
TODAY = datetime.datetime(2024, 7, 26)
# Unicode keeps U+FDD0 and its neighbours for a program's own use. No token spans this one, and it has no id.
BREAK = "\ufdd0"
_NOT_TEXT = re.compile("[\ud800-\udfff\ufdd0-\ufdd2]")
_RAW = "{{ start }}{% for message in messages %}{{ message.content }}{% endfor %}"

# Messages with which to find out how a template behaves.
_ASK, _REPLY = Message("user", "PROBE0ASK"), Message("assistant", "PROBE0REPLY")
_CALL = Message("assistant", "", calls=(ToolCall("PROBE0NAME", {"key": "PROBE0VALUE"}, "call00001"),))
_RESULT = Message("tool", "PROBE0RESULT", extra={"tool_call_id": "call00001", "name": "tool"})


def import_transformers(needed_by: str) -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        raise UsageError(
            f"{needed_by} needs transformers. Install it: pip install 'transformers>=5'"
        ) from None


@dataclass(frozen=True)
class Dialect:
    """The form in which a template expects messages, where templates differ."""

    content_as_parts: bool = False
    reasoning_as_field: bool = True  # or else in <think> tags before the content
    has_thinking_switch: bool = False  # it writes reasoning only with enable_thinking
    arguments_as_text: bool = False
    flat_calls: bool = False  # `name` and `arguments` are not inside a `function`
    no_content: str | None = ""  # beside a tool call


class ChatTemplate:
    """The tokenizer and the template in a Hugging Face model's files, as `transformers` applies them.

    `stops` are the ids at which the model stops, and `start` those that its tokenizer puts before a text.
    With no template in the files, it writes a prompt and its completion as they are.
    """

    def __init__(
        self, files: Mapping[str, bytes], stops: Sequence[int] = (), start: Sequence[int] = ()
    ) -> None:
        self.tokenizer = _load_tokenizer(files)
        self._render = importlib.import_module("transformers.utils.chat_template_utils").render_jinja_template
        self._variables = dict(self.tokenizer.special_tokens_map)
        self.is_raw = not self.tokenizer.chat_template
        if self.is_raw:
            self._variables["start"] = "".join(self.tokenizer.convert_ids_to_tokens(list(start)))
        given = self.tokenizer.chat_template or _RAW
        texts = given if isinstance(given, dict) else {"default": given}  # it may have another for tools
        self.tokenizer.chat_template = {name: _without_clock(text) for name, text in texts.items()}
        self._source = "\n".join(texts.values())
        self._words = set(re.findall(r"\w+", self._source))
        self.has_marks = bool(re.search(r"\{%-?\s*generation\s*-?%\}", self._source))
        # Some tokenizers add runs of spaces and whole words, which are text like any other.
        self.added: dict[str, int] = {
            token.content: index
            for index, token in self.tokenizer.added_tokens_decoder.items()
            if re.match(r"[^\w\s▁]\S", token.content)
        }

        self._frames = _any_of(())
        self.dialect = Dialect()
        self.dialect = self._find_dialect()
        self.stops = [token for index in stops for token in self.added if self.added[token] == index]
        self.stops = self.stops or [token for token in self.added if token == self.tokenizer.eos_token]
        self.end_of_turn = self._find_end_of_turn()
        """What closes a reply: a token at which the model stops, or for a model that has none, the template's text."""
        self.end_of_turn_id = self.added.get(self.end_of_turn)
        if self.end_of_turn_id is not None:
            self.stops = list(dict.fromkeys([self.end_of_turn, *self.stops]))
        self.ending = _any_of(filter(None, self.stops or [self.end_of_turn]))
        after_call = self.ending.search(self._between([_ASK, _CALL, _RESULT], "PROBE0VALUE", _RESULT.content))
        self.end_of_call = after_call[0] if after_call else self.end_of_turn
        self._frames = _any_of(self._find_frames())

    @functools.cached_property
    def key(self) -> object:
        """Equal keys mean that equal conversations give equal rows."""
        backend = hashlib.sha256(self._backend.to_str().encode()).hexdigest()
        version = import_transformers("a chat template").__version__
        return [version, backend, self.tokenizer.chat_template, self._variables, self.stops]

    def reads(self, name: str) -> bool:
        """Whether the template mentions this option, or this field of a message."""
        return name in self._words

    # From a conversation to text.

    def inputs(
        self, conversation: Conversation, mark: Mark = lambda turn, kind, text: text
    ) -> dict[str, Any]:
        """The template's variables. `mark` may change each text that is to reach the model."""
        tools = [
            {**tool, "function": {**tool["function"], "name": mark(-1, "tool", tool["function"]["name"])}}
            for tool in conversation.tools
        ]
        messages = [
            self._message(message, functools.partial(mark, turn))
            for turn, message in enumerate(conversation.messages)
        ]
        thinks = self.dialect.has_thinking_switch and any(each.reasoning for each in conversation.messages)
        options = {"enable_thinking": True} if thinks else {}
        return {**options, **conversation.options, "messages": messages, "tools": tools or None}

    def _message(self, message: Message, mark: Callable[[str, str], str]) -> dict[str, Any]:
        dialect, fields = self.dialect, {**message.extra, "role": message.role}
        thought = ""
        if message.reasoning:
            reasoning = mark("reasoning", message.reasoning)
            knows_tags = "<think>" in self._source or "<think>" in self.added
            if not dialect.reasoning_as_field and (message.think_tags or knows_tags):
                before, after = message.think_tags or ("<think>\n", "\n</think>\n\n")
                thought = before + reasoning + after
            else:
                fields |= dict.fromkeys(REASONING, reasoning)
        silent = not message.content.strip() and bool(message.calls or message.reasoning)
        content = thought + (message.content if silent else mark("content", message.content))
        if message.calls:
            fields["tool_calls"] = [self._call(call, mark("tool call", call.name)) for call in message.calls]
        if dialect.content_as_parts:
            return fields | {"content": [{"type": "text", "text": content}]}
        return fields | {"content": dialect.no_content if message.calls and not content else content}

    def _call(self, call: ToolCall, name: str) -> dict[str, Any]:
        arguments = call.arguments
        if self.dialect.arguments_as_text:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        function = {"name": name, "arguments": arguments}
        identity = {} if call.id is None else {"id": call.id}
        return identity | (
            function if self.dialect.flat_calls else {"type": "function", "function": function}
        )

    def render(
        self,
        inputs: Mapping[str, Any],
        turns: int | None = None,
        *,
        prompt: bool = False,
        marks: bool = False,
    ) -> tuple[str, list[Span]]:
        """The text of the first `turns` messages, and with `marks`, the places of its {% generation %} blocks.

        With `prompt`, it ends where the assistant's next reply begins.
        """
        variables = {**self._variables, **inputs}
        try:
            (text,), blocks = self._render(
                [variables.pop("messages")[:turns]],
                chat_template=self.tokenizer.get_chat_template(None, inputs["tools"]),
                add_generation_prompt=prompt,
                return_assistant_tokens_mask=marks,
                **variables,
            )
        except Exception as error:  # whatever the template raises
            raise UsageError(
                f"the chat template fails: {error}. Change the record, or {HOW_TO_NAME}"
            ) from error
        return text, blocks[0] if marks else []

    def defused(self, value: Any, marked: bool = False) -> Any:
        """A copy of a template's inputs in which no text opens or closes a turn, since a BREAK parts each such token.

        Unless they have been `marked`, it also refuses what is no text, such as half of a surrogate pair.
        """
        if isinstance(value, str):
            if not marked and not value.isascii() and (found := _NOT_TEXT.search(value)):
                raise UsageError(
                    f"the text is not valid Unicode: U+{ord(found[0]):04X} is no character. Remove it"
                )
            return self._frames.sub(lambda token: token[0][0] + BREAK + token[0][1:], value)
        if isinstance(value, dict):
            return {self.defused(key): self.defused(each, marked) for key, each in value.items()}
        return [self.defused(each, marked) for each in value] if isinstance(value, list) else value

    # From text to ids.

    @functools.cached_property
    def _backend(self) -> Any:
        from tokenizers import pre_tokenizers

        backend = self.tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        steps = [pre_tokenizers.Split(BREAK, "removed"), backend.pre_tokenizer]
        backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        return backend

    def encode(self, texts: list[str]) -> list[Any]:
        """Each text's `tokenizers.Encoding`, made on all cores."""
        return self._backend.encode_batch(texts, add_special_tokens=False)

    def prompt_ids(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids after which the model writes its reply to these messages, each a `role` and a `content`."""
        return self.reply_prompt(
            Conversation(tuple(Message(each["role"], each["content"]) for each in messages))
        )

    def reply_prompt(self, said: Conversation) -> list[int]:
        """The ids after which the model writes the next reply of a conversation."""
        if self.is_raw:
            raise UsageError(NO_TEMPLATE)
        return self.encode([self.render(self.defused(self.inputs(said)), prompt=True)[0]])[0].ids

    # What the template does, found by trying it.

    def _try(self, messages: Sequence[Message], prompt: bool = False) -> str:
        with contextlib.suppress(UsageError):
            return self.render(self.inputs(Conversation(tuple(messages))), prompt=prompt)[0]
        return ""

    def _between(self, messages: Sequence[Message], first: str, second: str = "\0") -> str:
        return self._try(messages).partition(first)[2].partition(second)[0]

    def _find_dialect(self) -> Dialect:
        if _REPLY.content not in self._try([_ASK, _REPLY]):
            self.dialect = Dialect(content_as_parts=True)
            if _REPLY.content not in self._try([_ASK, _REPLY]):
                self.dialect = Dialect()
                self.render(self.inputs(Conversation((_ASK, _REPLY))))  # in case it has an error of its own
                raise UsageError("the chat template does not write the `content` of the assistant's messages")
        usual = self.dialect
        for flat, no_content, as_text in itertools.product((False, True), ("", None), (False, True)):
            self.dialect = replace(usual, flat_calls=flat, no_content=no_content, arguments_as_text=as_text)
            text = self._try([_ASK, _CALL])
            # Python's repr of an object, or JSON inside a JSON string, is what the wrong form looks like.
            if "PROBE0VALUE" in text and "{'key'" not in text and '\\"key' not in text:
                break
        else:
            self.dialect = usual
        usual, thinking = self.dialect, [replace(each, reasoning="PROBE0THOUGHT") for each in (_REPLY, _CALL)]
        for reply, switch in itertools.product(thinking, (False, True)):
            self.dialect = replace(usual, has_thinking_switch=switch)
            if "PROBE0THOUGHT" in self._try([_ASK, reply]):
                return self.dialect
        return replace(usual, reasoning_as_field=False)

    @functools.cached_property
    def writes_arguments(self) -> bool:
        return "PROBE0VALUE" in self._try([_ASK, _CALL])

    def _find_end_of_turn(self) -> str:
        again = Message("user", "PROBE0AGAIN")
        last = self._between([_ASK, _REPLY], _REPLY.content)
        middle = self._between([_ASK, _REPLY, again, _REPLY], _REPLY.content, again.content)
        decoder = self.tokenizer.added_tokens_decoder
        stop = _any_of(self.stops)
        special = _any_of(token for token, index in self.added.items() if decoder[index].special)
        # The template's own closing token, or failing that the next speaker's, if the model stops there.
        found = stop.search(common_start(last, middle)) or special.search(last)
        found = found or stop.search(last) or stop.search(middle)
        return found[0] if found else next(iter(self.stops), last.strip() or last)

    def _find_frames(self) -> set[str]:
        """The tokens that open or close a turn or a text. <think>, <tool_call> and their like do neither."""
        added = _any_of(self.added)
        system = Message("system", "PROBE0SYSTEM")
        chats = ([_ASK, _REPLY, _ASK], [system, _ASK], [replace(system, role="developer"), _ASK])
        frames = {token for chat in chats for token in added.findall(self._try(chat, prompt=True))}
        around_result = self._try([_ASK, _CALL, _RESULT, _REPLY]).partition("PROBE0VALUE")[2]
        in_call = added.findall(self._try([_ASK, _CALL]))
        frames |= {
            token
            for token in added.findall(around_result or self._try([_ASK, _REPLY, _RESULT]))
            if token not in in_call and not re.fullmatch(r"</?\w+>", token)
        }
        frames = {token for token in frames if not re.search("(?i)think|thought|reason", token)}
        ends = {self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token, "<|endoftext|>"}
        return frames | set(self.stops) | (ends & self.added.keys())


def common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071  (these are no paths)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of these texts, and never if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or r"\A(?!)")


def _without_clock(template: str) -> str:
    return re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(TODAY.strftime(call[2])), template
    )


def _load_tokenizer(files: Mapping[str, bytes]) -> Any:
    transformers = import_transformers("a chat template")
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(data)
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the library raises many kinds
        raise UsageError(f"transformers cannot load the model's tokenizer: {error}") from error
