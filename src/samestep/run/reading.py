"""Text or conversations: which a corpus holds, reading it as that, and the context that conversations need."""

from collections.abc import Callable
from dataclasses import replace

from samestep.checkpoint import hf_files
from samestep.checkpoint.hf_files import Files
from samestep.config.flags import Settings, TrainConfig
from samestep.config.length import LENGTHS
from samestep.data import corpus as text
from samestep.data import hub
from samestep.data.chat.corpus import ChatCorpus, holds_conversations, learn_tokenizer, prepare_conversations
from samestep.data.chat.fields import RepeatedName
from samestep.data.config import DataConfig
from samestep.data.sources import select
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError
from samestep.mesh import hardware

NEW_MODEL_CONTEXT = 8192  # the most that the data gets by default where no model sets a limit


def is_chat(data: DataConfig, files: Files, *, text_field_given: bool, measuring: bool = False) -> bool:
    """Many data sets keep a rendering in `text` beside the messages. A model with a template renders them itself."""
    if data.chat is None and not data.fields:
        prefers_chat = (data.chat_template or hf_files.template_text(files)) and not text_field_given
        try:
            selection = select(data, lambda remark: None, measuring)
            return holds_conversations(selection, None if prefers_chat else data.text_field)
        except RepeatedName:
            raise
        except UsageError:
            return False  # reading it as text says what is wrong
    return bool(data.chat or data.fields)


def with_chat_defaults(settings: Settings, files: Files) -> Settings:
    """For conversations. Their lengths vary, so padding is waste, and a compiled graph would need it."""
    config = TrainConfig.of(settings)
    if not is_chat(config.data, files, text_field_given="text_field" in settings):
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


def with_pinned_datasets(given: Settings, stored: Settings) -> Settings:
    """With the commit in the name of each hub data set: the one that the `stored` run has, or else the newest."""
    known = {hub.without_commit(each): each for name in ("corpus", "val") for each in stored.get(name, ())}

    def pinned(argument: str) -> str:
        return hub.pinned_dataset(known.get(argument, argument)) if hub.is_dataset(argument) else argument

    return given | {name: tuple(map(pinned, given[name])) for name in ("corpus", "val") if name in given}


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
    """The corpus, and the model's `files` with the template that it went through. `padded` rows all have --seq."""
    if not data.chat:
        corpus = text.prepare(data, notify, tokenizer, measuring, hf_files.start_ids(files))
        if data.chat_template:
            raise UsageError("--chat-template has no effect on a corpus of text; add --chat, or leave it out")
        return corpus, files
    selection = select(data, notify, measuring)
    tokenizer = tokenizer or learn_tokenizer(selection, data, notify)
    template, files = hf_files.chat_template(files, data.chat_template, tokenizer, seq)
    chats = prepare_conversations(selection, data, tokenizer, template, notify)
    return replace(chats, padded=padded), files


def fitting_seq(corpus: ChatCorpus, usual: int, context: int) -> int:
    """The default --seq: enough for the longest row, as far as the model's context allows."""
    lengths = corpus.lengths
    longest, cut = int(lengths.max()), int((lengths > context).sum())
    if cut > max(len(lengths) / 20, min(3, len(lengths) / 4)):
        raise UsageError(
            f"{cut:,} of {len(lengths):,} conversations are longer than the model's context of {context:,} tokens. "
            f"Give --seq {context} to cut them there, or --seq {longest} to go beyond that context"
        )
    return min(context, max(usual, -(-longest // 64) * 64))


def read_tokenizer(data: DataConfig) -> Tokenizer:
    """The one that --tokenizer names, or makes from this corpus."""
    if data.chat:
        return learn_tokenizer(select(data, lambda remark: None), data, lambda remark: None)
    return text.prepare(data).tokenizer
