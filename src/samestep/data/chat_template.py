"""A conversation as a model's own chat template writes it, and which of its tokens are the assistant's."""

import datetime
import hashlib
import importlib
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samestep.errors import UsageError

Message = Mapping[str, Any]  # with a `role` and a `content`
Span = tuple[int, int]  # of characters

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
}
HOW_TO_NAME = f"--chat-template takes {', '.join(BUILT_IN)}, a .jinja file, or a model that has a template"
# Some templates write today's date, and a run must be the same tomorrow. Llama 3's own fallback is this day.
TODAY = datetime.datetime(2024, 7, 26)
_MARK = "SAMESTEP0MARK"  # stands in for a reply, to find where replies go


def import_transformers(needed_by: str) -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        raise UsageError(
            f"{needed_by} needs transformers. Install it: pip install 'transformers>=5'"
        ) from None


def _without_clock(template: str) -> str:
    return re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(TODAY.strftime(call[2])), template
    )


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Any] | None = None
    prompt_turns: int = 0  # the assistant's messages among this many first ones do not count


class ChatTemplate:
    """The tokenizer and the template in a Hugging Face model's files, as `transformers` applies them."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        transformers = import_transformers("a chat template")
        self.key = [
            transformers.__version__,
            *(hashlib.sha256(files[name]).hexdigest() for name in sorted(files)),
        ]
        try:
            with tempfile.TemporaryDirectory() as folder:
                for name, data in files.items():
                    Path(folder, name).parent.mkdir(exist_ok=True)
                    Path(folder, name).write_bytes(data)
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the library raises many kinds
            raise UsageError(f"transformers cannot load the model's tokenizer: {error}") from error
        if not self.tokenizer.chat_template:
            raise UsageError(f"the model has no chat template, so name one: {HOW_TO_NAME}")
        # A tokenizer may have several by name, such as one for tools.
        given = self.tokenizer.chat_template
        texts = given if isinstance(given, dict) else {"default": given}
        self.tokenizer.chat_template = {name: _without_clock(text) for name, text in texts.items()}
        self._has_marks = bool(re.search(r"\{%-?\s*generation\s*-?%\}", str(self.tokenizer.chat_template)))
        added = self.tokenizer.added_tokens_decoder.items()
        specials = {token.content: index for index, token in added if token.special}

        turn = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        _, found, closing = self.render(turn).partition(_MARK)
        if not found:
            raise UsageError("the chat template does not write the `content` of the assistant's messages")
        first = min((each for each in specials if each in closing), key=closing.find, default=None)
        self._specials = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))))
        self.end_of_turn: str = first or closing.strip() or closing
        """What closes a reply: the template's first special token after it, or else its text."""
        self.end_of_turn_id: int | None = specials[first] if first else None

    def render(self, messages: Sequence[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """With `prompt`, it ends where the assistant's next reply begins."""
        return self._apply(messages, tools, tokenize=False, add_generation_prompt=prompt)

    def _apply(self, messages: Sequence[Message], tools: Any, **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(list(messages), tools, **options)
        except Exception as error:  # whatever the template raises
            raise UsageError(f"the chat template fails: {error}") from error

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        return self.tokenizer(
            self.render(messages, prompt=True), add_special_tokens=False, verbose=False
        ).input_ids

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which of them are targets: each reply's, up to and with its end-of-turn token."""
        messages, tools = conversation.messages, conversation.tools
        text = self.render(messages, tools)
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, stops = np.array(encoding.offset_mapping).reshape(-1, 2).T
        targets = np.zeros(len(starts), bool)
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        marked = self._marked(messages, tools) if self._has_marks else []
        for place, turn in enumerate(turns):
            if turn >= conversation.prompt_turns:
                start, end = (
                    marked[place] if len(marked) == len(turns) else self._reply(text, messages, tools, turn)
                )
                # A space's token may have an empty range, at the end of that space.
                targets |= (stops > start) & ((starts < end) | (stops == end))
        targets[:1] = False  # nothing comes before it to predict it from
        return np.array(encoding.input_ids, np.int64), targets

    def _marked(self, messages: Sequence[Message], tools: Any) -> list[Span]:
        """What the template's own {% generation %} blocks hold, with an end of turn that follows one."""
        render = importlib.import_module("transformers.utils.chat_template_utils").render_jinja_template
        (text,), (spans,) = render(
            [list(messages)],
            tools=tools,
            chat_template=self.tokenizer.get_chat_template(None, tools),
            return_assistant_tokens_mask=True,
            **self.tokenizer.special_tokens_map,
        )
        closing = re.compile(rf"\s*{re.escape(self.end_of_turn)}")
        follows = [
            self.end_of_turn not in text[start:end] and closing.match(text, end) for start, end in spans
        ]
        return [
            (start, found.end() if found else end) for (start, end), found in zip(spans, follows, strict=True)
        ]

    def _reply(self, text: str, messages: Sequence[Message], tools: Any, turn: int) -> Span:
        """Where one of the assistant's messages stands in `text`, which is the whole conversation."""
        stand_in = [*messages[:turn], {"role": "assistant", "content": _MARK}, *messages[turn + 1 :]]
        before, found, after = self.render(stand_in, tools).partition(_MARK)
        start = len(before) if found and text.startswith(before) else None
        # The model goes on from the generation prompt, so whatever the template adds after it counts too.
        prompt = self.render(messages[:turn], tools, prompt=True) if turn else ""
        if turn and text.startswith(prompt) and not self.render(messages[:turn], tools).startswith(prompt):
            start = len(prompt)
        if start is None or not found or not text.endswith(after):
            raise UsageError(
                f"the chat template hides where message {turn + 1} begins or ends. "
                "Give --chat-template a copy of it that has {% generation %} around the assistant's text"
            )
        end = len(text) - len(after)
        if self.end_of_turn_id is not None and (special := self._specials.search(text, end)):
            return start, special.end()
        closed = text.find(self.end_of_turn, end)
        return start, end if closed < 0 else closed + len(self.end_of_turn)
