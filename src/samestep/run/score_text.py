"""The tokens that `samestep eval` measures, and how many bytes they stand for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from samestep.checkpoint.hf_files import start_ids
from samestep.checkpoint.saved import SavedModel
from samestep.config.file import read_config
from samestep.config.flags import Settings, names_in
from samestep.data.batches import Windows
from samestep.data.chat.corpus import ChatCorpus, Conversations
from samestep.data.config import DataConfig
from samestep.data.tokenizer import ByteTokenizer, Tokenizer
from samestep.data.tokens import Tokens
from samestep.errors import UsageError
from samestep.hf.locate import tokenizer_of
from samestep.run import run_folder
from samestep.run.data import fitting_seq, is_chat, read_corpus
from samestep.run.score_config import ScoreConfig
from samestep.upgrade.run import CORRECTED, may_read_otherwise

DECODE_BLOCK = 1 << 16
OVERLAP = 8  # tokens, enough for a character's bytes


@dataclass(frozen=True)
class Text:
    parts: list[Tokens]  # each measured apart; unlike arrays, they reach another process without being copied
    tokenizer: Tokenizer
    held_out: bool

    @property
    def targets(self) -> int:
        return sum(len(part) - 1 for part in self.parts)

    @property
    def bytes(self) -> int:
        return sum(target_bytes(part, self.tokenizer) for part in self.parts)

    def sources(self, seq: int) -> list[Windows]:
        """Each part's whole windows, and then one short window of what is left."""
        sources = []
        for tokens in self.parts:
            if len(tokens) > seq:
                sources.append(Windows(tokens, seq))
            if tail := (len(tokens) - 1) % seq:
                sources.append(Windows(tokens[-tail - 1 :], tail))
        return sources


@dataclass(frozen=True)
class Replies:
    """The same for conversations, of which only the assistant's tokens count."""

    parts: list[Conversations]
    tokenizer: Tokenizer
    held_out: bool

    def _each(self) -> Iterator[np.ndarray]:
        return (part.targets(index) for part in self.parts for index in range(len(part)))

    @property
    def targets(self) -> int:
        return sum(map(len, self._each()))

    @property
    def bytes(self) -> int:
        return sum(len(self.tokenizer.decode(ids).encode()) for ids in self._each())

    def sources(self, seq: int) -> list[Conversations]:
        return self.parts


def run_settings(saved: SavedModel) -> Settings:
    """The config.toml in a checkpoint or beside best/. A model file kept elsewhere has none."""
    folder = saved.path if saved.path.is_dir() else saved.path.resolve().parent.parent
    ours = saved.recipe and (saved.path.is_dir() or saved.path.resolve().parent.name == "best")
    return (
        read_config(folder / run_folder.CONFIG).settings
        if ours and (folder / run_folder.CONFIG).is_file()
        else {}
    )


def choose_text(
    saved: SavedModel, paths: tuple[str, ...], config: ScoreConfig, seq: int, notify: Callable[[str], None]
) -> Text | Replies:
    """All of `paths`; or the whole windows of the run's validation split, as training measures it."""
    held_out = config.held_out or not paths
    val_tokens = saved.recipe.get("val_tokens")
    if held_out and not val_tokens:
        raise UsageError(
            f"{saved.name} has no validation split; name a corpus to measure, without --held-out"
        )
    stored = run_settings(saved) if held_out else {}
    if not paths and not stored:
        raise UsageError(
            f"{saved.name} does not say where its corpus is. Name a corpus, and add --held-out if it is the "
            "run's own and you want its validation split"
        )
    given = {
        "corpus": paths,
        "encoding": config.encoding,
        "text_field": config.text_field,
        "token_bytes": config.token_bytes,
        "fields": config.fields,
    }
    settings: Settings = stored | {name: value for name, value in given.items() if value not in (None, ())}
    data = DataConfig(**{name: settings[name] for name in names_in("data") if name in settings})
    data = replace(
        data, chat=data.chat if config.chat is None else config.chat, chat_template=config.chat_template
    )
    data = replace(
        data,
        chat=is_chat(data, saved.hf_files, text_field_given="text_field" in settings, measuring=not held_out),
    )
    try:
        corpus, _ = read_corpus(
            data, tokenizer_of(saved), saved.hf_files, seq, notify, measuring=not held_out
        )
    except UsageError as error:
        if paths:
            raise
        raise UsageError(
            f"the run's corpus cannot be read. If it has moved, name it and add --held-out. The cause: {error}"
        ) from error
    total, trained_on = len(corpus.tokens), corpus.fingerprint == saved.recipe.get("corpus")
    if not held_out:
        if total < 2:
            raise UsageError("the corpus has one token, which leaves none to predict; add text")
        if trained_on:
            notify("the model was trained on this corpus; --held-out measures only its validation split")
        if isinstance(corpus, ChatCorpus):
            chats: Any = corpus.split(config.seq or fitting_seq(corpus, seq, saved.context), 0)[0]
            for remark in corpus.summary.remarks():
                notify(remark)
            notify(chats[0].describe())
            return Replies(chats, corpus.tokenizer, held_out)
        return Text([corpus.tokens], corpus.tokenizer, held_out)
    if not trained_on and may_read_otherwise(saved.format) and (data.chat or start_ids(saved.hf_files)):
        notify(f"{CORRECTED}, so this is not quite the validation split that it was measured on")
    elif not trained_on:
        raise UsageError(
            f"{', '.join(data.corpus) or 'the built-in text'} is not the text that the run was trained on. Name "
            "that text with --held-out, or name any corpus without it to measure all of that"
        )
    if data.chat:
        chats = corpus.split(seq, val_tokens)[1]
        return Replies(chats, corpus.tokenizer, held_out)
    parts = [passage.tokens for passage in corpus.split(saved.recipe["seq"], val_tokens)[1]]
    whole = [Tokens([part], 0, ((len(part) - 1) // seq * seq or len(part) - 1) + 1) for part in parts]
    return Text(whole, corpus.tokenizer, held_out)


def target_bytes(tokens: Tokens, tokenizer: Tokenizer) -> int:
    """UTF-8 bytes in the text of all tokens but the first. The end-of-text token has none."""
    if isinstance(tokenizer, ByteTokenizer):
        return len(tokens) - 1

    def size(start: int, stop: int) -> int:
        ids = tokens[max(0, start) : stop].tolist()
        return len(tokenizer.decode(token for token in ids if token != tokenizer.eos_id).encode())

    # By differences, so that a character or a space at a block's edge counts once.
    return sum(
        size(edge - OVERLAP, edge + DECODE_BLOCK) - size(edge - OVERLAP, edge)
        for edge in range(1, len(tokens), DECODE_BLOCK)
    )
