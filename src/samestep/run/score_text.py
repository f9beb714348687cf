"""The tokens that `samestep eval` measures, and how many bytes they stand for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from samestep.checkpoint.hf_files import start_ids
from samestep.checkpoint.saved import SavedModel
from samestep.config.file import read_config
from samestep.config.flags import Settings, names_in
from samestep.config.objective import ObjectiveConfig
from samestep.config.request import absolute
from samestep.data.batches import Windows
from samestep.data.chat.corpus import ChatCorpus, Conversations
from samestep.data.config import DataConfig
from samestep.data.corpus import Corpus
from samestep.data.tokenizer import ByteTokenizer, Tokenizer
from samestep.data.tokens import Tokens
from samestep.errors import UsageError, retry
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
    """All of `paths`; or the whole windows of a validation split, as training measures it."""
    held_out = config.held_out or not paths
    if held_out and (corpus := _own_corpus(saved, paths, config, seq, notify)):
        return _held_out(corpus, saved.recipe["seq"], seq, saved.recipe["val_tokens"])

    corpus = _read(saved, {}, paths, config, seq, notify)
    if isinstance(corpus, ChatCorpus):
        seq = config.seq or fitting_seq(corpus, seq, saved.context, new_tokens(saved, config))
        for remark in corpus.summary.remarks():
            notify(remark)
    was_trained_on = corpus.fingerprint == saved.recipe.get("corpus")
    if held_out:
        if was_trained_on:
            raise UsageError(
                f"{saved.name} has no validation split: it was trained on all of this", retry(held_out=None)
            )
        notify("this is not the model's own corpus, so the split is the one that a new run would hold out")
        return _held_out(corpus, seq, seq, None)
    if len(corpus.tokens) < 2 and not config.reward:
        raise UsageError("the corpus has one token, which leaves none to predict; add text")
    if was_trained_on:
        notify("the model was trained on this corpus; --held-out measures only its validation split")
    if isinstance(corpus, ChatCorpus):
        chats = corpus.split(seq, 0)[0]
        notify(chats[0].describe())
        return Replies(chats, corpus.tokenizer, held_out)
    return Text([corpus.tokens], corpus.tokenizer, held_out)


def new_tokens(saved: SavedModel, config: ScoreConfig) -> int:
    return config.max_new_tokens or saved.recipe.get("max_new_tokens") or ObjectiveConfig.max_new_tokens


def _own_corpus(
    saved: SavedModel, paths: tuple[str, ...], config: ScoreConfig, seq: int, notify: Callable[[str], None]
) -> Corpus | None:
    """The corpus that the run validated on, read as the run read it. None if `paths` name another."""
    objective, stored = saved.recipe.get("objective"), run_settings(saved)
    if not saved.recipe.get("val_tokens"):
        problem = "has no validation split; name a corpus to measure"
    elif objective == "dpo":
        problem = (
            "validated on pairs, with the figures in its summary.json; name text or conversations to measure"
        )
    elif objective == "grpo" and not config.reward:
        problem = (
            "validated on rewards, which run only when the command names them; add --reward FILE.py:NAME"
        )
    elif objective != "grpo" and config.reward:
        problem = "was not trained on prompts; name a file of them"
    elif not paths and not stored:
        problem = (
            "does not say where its corpus is. Name a corpus, and add --held-out for its validation split"
        )
    else:
        problem = None
    if problem:
        if paths:
            return None
        raise UsageError(f"{saved.name} {problem}")

    is_where_it_was = not paths or absolute({"corpus": paths})["corpus"] == stored.get("corpus")
    try:
        corpus = _read(saved, stored, paths, replace(config, held_out=True), seq, notify)
    except UsageError as error:
        if paths:
            return None
        raise UsageError(
            f"the run's corpus cannot be read. If it has moved, name it and add --held-out. The cause: {error}"
        ) from error
    if corpus.fingerprint == saved.recipe.get("corpus"):
        return corpus
    if may_read_otherwise(saved.format) and (isinstance(corpus, ChatCorpus) or start_ids(saved.hf_files)):
        notify(f"{CORRECTED}, so this is not quite the validation split that it was measured on")
        return corpus
    if is_where_it_was:
        raise UsageError(
            f"{', '.join(stored['corpus']) or 'the built-in text'} is not the text that the run was trained on. Name "
            "that text with --held-out, or name any corpus without it to measure all of that"
        )
    return None


def _read(
    saved: SavedModel,
    stored: Settings,
    paths: tuple[str, ...],
    config: ScoreConfig,
    seq: int,
    notify: Callable[[str], None],
) -> Corpus:
    """With the command's flags over the `stored` ones."""
    given = {
        name: getattr(config, name) for name in ("encoding", "text_field", "token_bytes", "fields", "chat")
    }
    settings: Settings = stored | {
        name: value for name, value in (given | {"corpus": paths}).items() if value not in (None, ())
    }
    settings["chat_template"], measuring = config.chat_template, not config.held_out
    data = DataConfig(**{name: settings[name] for name in names_in("data") if name in settings})
    chat = bool(config.reward) or is_chat(
        data, saved.hf_files, text_field_given="text_field" in settings, measuring=measuring
    )
    objective = "grpo" if config.reward else "cross-entropy"
    data, tokenizer = replace(data, chat=chat), tokenizer_of(saved)
    return read_corpus(
        data, tokenizer, saved.hf_files, seq, notify, measuring=measuring, objective=objective
    )[0]


def _held_out(corpus: Corpus, split_seq: int, seq: int, val_tokens: int | None) -> Text | Replies:
    """The validation split of a run with a context of `split_seq`, to be measured with one of `seq`."""
    if isinstance(corpus, ChatCorpus):
        if not (chats := corpus.split(seq, val_tokens)[1]):
            raise UsageError("the corpus has too few records for a validation split", retry(held_out=None))
        return Replies(chats, corpus.tokenizer, held_out=True)
    parts = [passage.tokens for passage in corpus.split(split_seq, val_tokens)[1]]
    whole = [Tokens([part], 0, ((len(part) - 1) // seq * seq or len(part) - 1) + 1) for part in parts]
    return Text(whole, corpus.tokenizer, held_out=True)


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
