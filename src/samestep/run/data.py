"""What a run trains and validates on in each phase: reading it as text or conversations, and its length in steps."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

from samestep.checkpoint import hf_files
from samestep.checkpoint.hf_files import Files
from samestep.config.flags import Settings, TrainConfig
from samestep.config.history import History
from samestep.config.length import LENGTHS, parse_tokens
from samestep.config.origins import Flags, Origin
from samestep.data import corpus as text
from samestep.data import hub
from samestep.data.chat.corpus import ChatCorpus, holds_conversations, learn_tokenizer, prepare_conversations
from samestep.data.chat.fields import RepeatedName
from samestep.data.config import DataConfig
from samestep.data.leaks import share_trained_on
from samestep.data.mixture import DataPhase, Rows
from samestep.data.sources import select
from samestep.data.tokenizer import Tokenizer
from samestep.data.train_tokenizer import bpe_size
from samestep.errors import UsageError, retry
from samestep.generate.corpus import PromptCorpus, prepare_prompts
from samestep.mesh import hardware

NEW_MODEL_CONTEXT = 8192  # the most that the data gets by default where no model sets a limit
MOST_SHARED = 0.2  # of a validation source; honest splits share less, such as licences and greetings


def is_chat(data: DataConfig, files: Files, *, text_field_given: bool, measuring: bool = False) -> bool:
    """Decide whether a corpus is one of conversations.

    Many data sets keep a rendering in `text` beside the messages. A model with a template renders them itself.
    """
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


def with_chat_defaults(flags: Flags, files: Files) -> Flags:
    """Add the defaults for conversations. They are not compiled, since that would need them padded."""
    config = TrainConfig.of(flags.values)
    is_text_field = flags.is_chosen("text_field")
    if config.tuning.is_supervised and not is_chat(config.data, files, text_field_given=is_text_field):
        return flags
    if config.step.tokens:
        raise UsageError(
            "conversations have unequal lengths, so give --epochs or --steps instead of --tokens",
            retry(tokens=None),
        )
    defaults: Settings = {"chat": True, "compile": False, "batch": 8}
    if not flags.values.keys() & set(LENGTHS):
        defaults["epochs"] = 3.0  # a thousand steps would go through a small file hundreds of times
    if config.kernels.portable or hardware.device_type(config.kernels.device) == "cpu":
        defaults["micro_batch"] = 1
    return Flags.of(defaults, Origin.DEFAULT).overlay(flags)


def with_pinned_datasets(given: Settings, stored: Settings) -> Settings:
    """Put the commit in the name of each hub data set: the one that the `stored` run has, or else the newest."""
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
    measuring: bool = False,
    objective: str = "cross-entropy",
) -> tuple[text.Corpus, Files]:
    """Return the corpus, and the model's `files` with the template that it went through."""
    if not data.chat:
        corpus = text.prepare(data, notify, tokenizer, measuring, hf_files.start_ids(files))
        if data.chat_template:
            raise UsageError(
                "--chat-template has no effect on a corpus of text; add --chat, or leave it out",
                retry(chat_template=None),
            )
        return corpus, files
    selection = select(data, notify, measuring)
    if tokenizer is None and objective != "cross-entropy" and bpe_size(data.tokenizer):
        raise UsageError(
            f"--objective {objective} tunes a model that has its tokens already; name it with --init"
        )
    tokenizer = tokenizer or learn_tokenizer(selection, data, notify)
    template, files = hf_files.chat_template(files, data.chat_template, tokenizer, seq)
    if objective == "grpo":
        return prepare_prompts(selection, data, tokenizer, template, files, notify), files
    return prepare_conversations(
        selection, data, tokenizer, template, notify, paired=objective == "dpo"
    ), files


def fitting_seq(corpus: ChatCorpus, usual: int, context: int, new_tokens: int) -> int:
    """The default --seq: enough for the longest row, as far as the model's context allows.

    A prompt's row has up to `new_tokens` more.
    """
    lengths = corpus.lengths
    if isinstance(corpus, PromptCorpus):
        return min(context, max(usual, -(-(int(lengths.max()) + 1 + new_tokens) // 64) * 64))
    longest, cut = int(lengths.max()), int((lengths > context).sum())
    if cut > max(len(lengths) / 20, min(3, len(lengths) / 4)):
        raise UsageError(
            f"{cut:,} of {len(lengths):,} conversations are longer than the model's context of {context:,} tokens. "
            f"Give --seq {context} to cut them there, or --seq {longest} to go beyond that context",
            retry("To cut them", seq=context),
            retry("To keep them whole", seq=longest),
        )
    return min(context, max(usual, -(-longest // 64) * 64))


def read_tokenizer(data: DataConfig) -> Tokenizer:
    """Load the tokenizer that --tokenizer names, or make it from this corpus."""
    if data.chat:
        return learn_tokenizer(select(data, lambda remark: None), data, lambda remark: None)
    return text.prepare(data).tokenizer


class Corpora:
    """Reads the corpora of one run, each once. Read the last phase's first: it settles the chat template in `files`.

    `kept_template` is the --chat-template that `files` already hold, so that it need not exist any more.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        files: Files,
        kept_template: str | None,
        notify: Callable[[str], None],
    ) -> None:
        self.tokenizer, self.files = tokenizer, files
        self._kept_template, self._notify = kept_template, notify
        self._read: dict[DataConfig, tuple[text.Corpus, Files]] = {}

    def with_files(self, config: TrainConfig) -> tuple[text.Corpus, Files]:
        """Read a phase's corpus. The model's files come with the template that it went through."""
        data, seq, objective = config.data, config.model.seq, config.tuning.objective
        if data.val_tokens:  # only 0 changes which files are read
            data = replace(data, val_tokens=None)
        if data.chat_template == self._kept_template:
            data = replace(data, chat_template=None)
        if not self._read:
            corpus, self.files = self._read[data] = read_corpus(
                data, self.tokenizer, self.files, seq, self._notify, objective=objective
            )
            self.tokenizer = corpus.tokenizer
        elif data not in self._read:
            self._read[data] = read_corpus(data, self.tokenizer, self.files, seq, objective=objective)
        return self._read[data]

    def read(self, config: TrainConfig) -> text.Corpus:
        corpus, _ = self.with_files(config)
        if isinstance(corpus, ChatCorpus) and config.kernels.compile and not config.kernels.portable:
            return replace(corpus, padded=True)
        return corpus

    def of_each(self, history: History) -> list[text.Corpus]:
        """Read the corpus of every phase."""
        last, earlier = self.read(history[-1].config), []
        for phase in history[:-1]:
            try:
                earlier.append(self.read(phase.config))
            except UsageError as error:
                raise UsageError(
                    f"the steps from {phase.first_step} on, before a --from, read other data, which a branch "
                    f"needs for its place in it and for a replay: {error}"
                ) from error
        return [*earlier, last]

    def fingerprints(self, history: History) -> tuple[str, ...]:
        """List the fingerprint of each corpus that the phases read, in turn."""
        each = (corpus.fingerprint for corpus in self.of_each(history))
        return tuple(fingerprint for fingerprint, _ in itertools.groupby(each))


@dataclass(frozen=True)
class RunData:
    phases: list[DataPhase]
    validation: list[Rows]  # of the last phase


def arrange(history: History, corpora: Corpora) -> RunData:
    """Divide each phase's corpus into rows for training and for validation."""
    phases = []
    for phase, corpus in zip(history, corpora.of_each(history), strict=True):
        data, step = phase.config.data, phase.config.step
        training, validation = corpus.split(phase.config.model.seq, data.val_tokens)
        phases.append(
            DataPhase(phase.first_step - 1, training, data.weights or [1], step.sequences, step.seed)
        )
    return RunData(phases, list(validation))


def refuse_leaks(data: RunData, warn: Callable[[str], None]) -> None:
    """Refuse to validate on what any phase trains on."""
    trained = {
        source.key: source
        for phase in data.phases
        for source, weight in zip(phase.sources, phase.weights, strict=True)
        if weight
    }
    for held_out in data.validation:
        share, source = max(((share_trained_on(held_out, each), key) for key, each in trained.items()))
        both = f"the validation data ({held_out.describe()}) is in the training data ({trained[source].describe()})"
        if share >= MOST_SHARED:
            raise UsageError(
                f"much of {both}, of this run or before its --from, so its loss would be too low. "
                "Give --val other text, or --val-tokens 0 to train without validation",
                retry("To train without validation", val=None, val_tokens=0),
            )
        if share >= MOST_SHARED / 10:
            warn(f"about {share:.0%} of {both}")


def steps_for(history: History, data: RunData) -> int:
    """Count the fewest steps that reach --tokens in the whole run, or --epochs since the data last changed."""
    config, last = history[-1].config, data.phases[-1]
    if config.step.tokens is not None:
        rates = [(phase.after, phase.batch * phase.sources[0].seq) for phase in data.phases]
        return _step_reaching(parse_tokens(config.step.tokens), rates)
    assert config.step.epochs is not None
    rates = []
    for phase, its in zip(history, data.phases, strict=True):
        if (phase.config.data, phase.config.model.seq) == (config.data, config.model.seq):
            rates.append((its.after, its.batch))
        else:
            rates.clear()
    rows = sum(len(source) for source, weight in zip(last.sources, last.weights, strict=True) if weight)
    return _step_reaching(Fraction(str(config.step.epochs)) * rows, rates)


def _step_reaching(amount: Fraction, rates: list[tuple[int, int]]) -> int:
    """Each rate is a step, and the amount that every step after it adds."""
    for (after, rate), (end, _) in itertools.pairwise(rates):
        if amount <= (end - after) * rate:
            return after + math.ceil(amount / rate)
        amount -= (end - after) * rate
    after, rate = rates[-1]
    return after + math.ceil(amount / rate)
