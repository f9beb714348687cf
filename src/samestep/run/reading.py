"""Text or conversations: which a corpus holds, and reading it as that."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from samestep.config.flags import Settings, TrainConfig
from samestep.config.length import LENGTHS
from samestep.data import corpus as text
from samestep.data.config import DataConfig
from samestep.data.conversations import PADDED_TO, holds_conversations, learn_tokenizer, prepare_conversations
from samestep.data.sources import select
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError
from samestep.mesh import hardware
from samestep.models import hf_files
from samestep.models.hf_files import Files


def is_chat(data: DataConfig, measuring: bool = False) -> bool:
    if data.chat is None:
        with contextlib.suppress(UsageError):  # reading it as text says what is wrong
            return holds_conversations(select(data, lambda remark: None, measuring), data.text_field)
    return bool(data.chat)


def with_chat_defaults(settings: Settings) -> Settings:
    """For conversations. Their lengths vary, so padding is waste, and a compiled graph would need it."""
    config = TrainConfig.of(settings)
    if not is_chat(config.data):
        return settings
    if config.step.tokens:
        raise UsageError(
            "conversations have unequal lengths, so give --epochs or --steps instead of --tokens"
        )
    alone = config.kernels.portable or hardware.device_type(config.kernels.device) == "cpu"
    # A file of conversations is small, and a thousand steps would go through it hundreds of times.
    length = {} if settings.keys() & set(LENGTHS) else {"epochs": 3.0}
    return (
        {"chat": True, "compile": False, "batch": 8}
        | length
        | ({"micro_batch": 1} if alone else {})
        | settings
    )


def read_corpus(
    data: DataConfig,
    tokenizer: Tokenizer | None,
    files: Files,
    seq: int,
    notify: Callable[[str], None] = lambda remark: None,
    *,
    padded: bool = False,
    measuring: bool = False,
) -> tuple[text.Corpus, Files]:
    """The corpus, and the model's `files` with the template that it went through. `padded` rows all have `seq`."""
    if not data.chat:
        corpus = text.prepare(data, notify, tokenizer, measuring)
        if data.chat_template:
            raise UsageError("--chat-template has no effect on a corpus of text; add --chat, or leave it out")
        return corpus, files
    selection = select(data, notify, measuring)
    tokenizer = tokenizer or learn_tokenizer(selection, data, notify)
    template, files = hf_files.chat_template(files, data.chat_template, tokenizer, seq)
    chats = prepare_conversations(selection, data, tokenizer, template, notify)
    return replace(chats, padded_to=seq if padded else PADDED_TO), files


def read_tokenizer(data: DataConfig) -> Tokenizer:
    """The one that --tokenizer names, or makes from this corpus."""
    if data.chat:
        return learn_tokenizer(select(data, lambda remark: None), data, lambda remark: None)
    return text.prepare(data).tokenizer
