"""The ways to start at step 1: `Fresh`, `Init` and `Replay`. `continued.py` has `Resume` and `Branch`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch

from samestep.checkpoint.manifest import Manifest
from samestep.checkpoint.model_file import KEPT_BASE, read_header
from samestep.config.file import ConfigFile
from samestep.config.flags import ROLES, Settings, TrainConfig
from samestep.config.history import History, Phase, amend, from_file, relocate
from samestep.config.length import LENGTHS
from samestep.config.origins import Flags, Origin
from samestep.config.recipe import describe, other_run, recipe_of
from samestep.config.request import Request, absolute
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError
from samestep.objectives import rewards
from samestep.run.data import Corpora, read_tokenizer, refuse_leaks, with_chat_defaults, with_pinned_datasets
from samestep.run.pretrained import ModelSource, pretrained_settings, pretrained_tokenizer
from samestep.run.run_folder import refuse_if_checkpoints_are_gone
from samestep.run.spec import RunSpec
from samestep.run.stored import StoredRun

Notify = Callable[[str], None]
NOT_INHERITED = ("ranks", "tp")  # a job may have come back on other hardware, so these are chosen afresh


class Start:
    """What `plan` must know of one way to start: the history so far, the model's source, and what to refuse.

    `file` is the config that has that history, and `origin` that of its flags.
    """

    step = 0  # the steps that have been taken already
    checkpoint: Manifest | None = None  # that describes the model, where the flags and --init do not
    parent: Manifest | None = None

    def __init__(
        self, request: Request, file: ConfigFile, origin: Origin, notify: Notify, warn: Notify
    ) -> None:
        self.request, self.record, self.notify, self.warn = request, file.record, notify, warn
        self.stored: History = tuple(
            replace(phase, flags=phase.flags.without(*NOT_INHERITED)) for phase in from_file(file, origin)
        )
        given = request.given
        self.given = given.updated(with_pinned_datasets(given.values, file.settings))
        self.named_rewards = rewards.pinned(request.flags.get("reward", ()))
        self.given = self._with_rewards(self.given)
        self.code = given.values.get("model") if "model" in request.flags else None

    def _with_rewards(self, given: Flags) -> Flags:
        """Put the hash in the name of each reward. A config or a stored run cannot name one by itself."""
        if self.named_rewards:
            known = [each for phase in self.stored for each in phase.flags.values.get("reward", ())]
            return given.updated({"reward": rewards.pinned(self.named_rewards, known)})
        if stored := (self.stored[-1].flags.values | given.values).get("reward"):
            raise rewards.not_named(stored)
        return given

    @cached_property
    def asked(self) -> Settings:
        """The first phase's flags, without defaults, which decide what model this is."""
        return amend(self.stored, 0, self.given)[0].flags.values

    @cached_property
    def source(self) -> ModelSource:
        if self.checkpoint:
            return ModelSource.of_checkpoint(self.checkpoint, self.asked, self.code)
        return ModelSource.of_flags(self.asked, self.code, self.notify, self.warn)

    @cached_property
    def defaults(self) -> Flags:
        """What the model brings, beneath all other flags."""
        defaults = Flags.of(self.source.defaults(self.asked, self.given.values), Origin.DEFAULT)
        if self.checkpoint or not self.source.pretrained:
            return defaults
        return defaults.overlay(
            Flags.of(pretrained_settings(self.source.pretrained, self.asked), Origin.DEFAULT)
        )

    @cached_property
    def draft(self) -> History:
        """The history as far as the flags alone can tell."""
        return self.amended(self.stored, self.given)

    def amended(self, history: History, given: Flags) -> History:
        """Lay `given` over the steps to come, and the defaults beneath them."""

        def with_defaults(phase: Phase) -> Phase:
            flags = self.defaults.overlay(phase.flags)
            return replace(phase, flags=with_chat_defaults(flags, self.source.hf_files))

        given = given.updated(self.source.pinned(given.values))
        anew = self.request.flags if self.parent else ()
        return self.each_to_come(amend(history, self.step, given, anew), with_defaults)

    def each_to_come(self, history: History, change: Callable[[Phase], Phase]) -> History:
        return tuple(change(phase) if phase.first_step > self.step else phase for phase in history)

    def history(self, corpora: Corpora) -> History:
        """Return the run's phases. Those still to come are not complete yet."""
        return self.draft

    def tokenizer(self) -> Tokenizer | None:
        """Return the run's tokenizer, or None to leave that to the reading of the last phase's corpus."""
        first, last = self.draft[0].config.data, self.draft[-1].config.data
        return None if first == last else read_tokenizer(first)  # char and bpe:N come from the first corpus

    @property
    def kept_template(self) -> str | None:
        """The --chat-template that the checkpoint holds, unless the command names one again."""
        if self.checkpoint and self.source.hf_files and "chat_template" not in self.request.flags:
            return self.stored[-1].config.data.chat_template
        return None

    def init_sha256(self) -> str | None:
        if self.checkpoint:
            return self.record.init_sha256
        return self.source.pretrained.merged().sha256 if self.source.pretrained else None

    def owns_ckpt(self, ckpt: str | None) -> bool:
        """Whether a model at this --ckpt would be this run's own."""
        return False

    def check(self, spec: RunSpec) -> None:
        """Refuse a plan that this way of starting cannot carry out as it was asked."""


class Fresh(Start):
    """A new run from random weights. Its --config may bring a whole history.

    `unsaved` is the config of a run that is resumed before its first checkpoint, and so starts again.
    """

    def __init__(
        self, request: Request, notify: Notify, warn: Notify, unsaved: ConfigFile | None = None
    ) -> None:
        self.unsaved = unsaved
        file = unsaved or ConfigFile(absolute(request.base), request.record)
        super().__init__(request, file, Origin.STORED if unsaved else Origin.FILE, notify, warn)
        if len(request.flags.get("val", ())) > 1 and not self.asked.get("corpus"):
            raise UsageError(
                "--val has taken every name after it, which leaves no corpus; name the corpus first"
            )
        if request.resume and not unsaved:
            self._require_a_run_to_start()

    def _require_a_run_to_start(self) -> None:
        """A requeued job repeats its first command. One with only the flags of a resume has a mistyped --out."""
        of_a_resume = (*LENGTHS, "model", "reward")
        named = [name for name in self.given.values if ROLES[name] in ("fixed", "recipe", "files")]
        if all(name in of_a_resume for name in named):
            raise UsageError(
                f"{self.request.out} holds no run to resume. Check --out, or name a corpus to start a new run there"
            )
        self.notify(f"{self.request.out} holds no run to resume, so a new one starts there")

    def owns_ckpt(self, ckpt: str | None) -> bool:
        return self.unsaved is not None and ckpt == self.unsaved.settings.get("ckpt")

    def check(self, spec: RunSpec) -> None:
        if self.unsaved:
            before = recipe_of(TrainConfig.of(self.unsaved.settings), self.unsaved.record)
            if found := other_run(before, spec.recipe):
                raise UsageError(
                    f"cannot resume {spec.out} with another recipe: {describe(found)}. It has no checkpoint yet, "
                    "so undo that, or start again in another --out"
                )
        # What the command names is meant to differ from the config's.
        named = {ROLES[name] for name in self.request.flags} | self.request.flags.keys()
        is_changed = self.record.corpus_sha256 not in ((), spec.record.corpus_sha256)
        if is_changed and not named & {"files", "tokenizer", "init", "weights", "val_tokens"}:
            raise UsageError(
                "the corpus has changed since this config was written, so the run would not be the same. Restore it. "
                "To train on it as it is, name it on the command line, or remove corpus_sha256 from the config"
            )
        refuse_leaks(spec.data, self.warn)
        if step := self.record.corrected_at:
            self.warn(f"up to step {step} an earlier samestep read other ids, so the hash will differ")


class Init(Fresh):
    """A new run from the weights of --init, with its shape and its tokenizer."""

    def tokenizer(self) -> Tokenizer | None:
        assert self.source.pretrained
        asked, data = self.asked.get("tokenizer"), self.draft[0].config.data
        return pretrained_tokenizer(self.source.pretrained, asked, data) or super().tokenizer()

    def check(self, spec: RunSpec) -> None:
        saved, seq, seed = self.source.pretrained, spec.config.model.seq, spec.config.step.seed
        assert saved
        if (
            self.record.init_sha256 not in (None, spec.record.init_sha256)
            and "init" not in self.request.flags
        ):
            raise UsageError(
                f"{saved.name} holds other weights than when this config was written, so the run would not be the "
                "same. Name the first weights with --init, or those to start from now"
            )
        super().check(spec)
        if (saved.recipe.get("corpus"), saved.recipe.get("seed")) == (spec.corpus.fingerprint, seed):
            self.warn(
                f"--init {saved.name} was trained on this corpus with --seed {seed}, so the same batches "
                "will come again, from the first. Give another --seed, or go on with --resume and more --steps"
            )
        if seq > saved.context:
            self.warn(
                f"--seq {seq} is more than the context of {saved.context:,} that {saved.name} was trained for"
            )


class Replay(Start):
    """A stored run's steps again, for `audit` and `inspect`. `flags` give the layout, and files that have moved.

    Only a replay `from_start`, or of an adapter, needs the weights of --init.
    The corpus is not compared with the run's.
    """

    def __init__(self, run: StoredRun, flags: Settings, from_start: bool, notify: Notify) -> None:
        super().__init__(Request(flags), run.config, Origin.STORED, notify, lambda text: None)
        refuse_if_checkpoints_are_gone(run.folder)
        self.run, newest, kept = run, run.newest, run.folder / KEPT_BASE
        # Before format 2 an adapter always began afresh, on layers that today's defaults may not choose.
        is_old_adapter = newest is not None and newest["format"] < 2 and "lora" in newest["model"]
        if not from_start or is_old_adapter:
            self.checkpoint = newest
        self.stored = tuple(map(_on_this_machine, relocate(self.stored, self.given.values)))
        # The run that it started from may have gone on since.
        if kept.is_file() and read_header(kept)[0]["weights_sha256"] == self.record.init_sha256:
            self.stored = tuple(phase.updated({"init": str(kept)}) for phase in self.stored)

    def _with_rewards(self, given: Flags) -> Flags:
        """Each phase keeps its own, for which the named ones are the code."""
        return super()._with_rewards(given).without("reward")

    def check(self, spec: RunSpec) -> None:
        for phase in spec.history:
            if changed := spec.at(phase.first_step).changed_rewards:
                self.notify(
                    f"{changed[0]} is not the source that the run had from step {phase.first_step} on"
                )

    def tokenizer(self) -> Tokenizer:
        return self.run.tokenizer()


def _on_this_machine(phase: Phase) -> Phase:
    if phase.config.kernels.portable:  # these are layout then, and the run's may not suit this machine
        return replace(phase, flags=phase.flags.without("device", "threads", "compile"))
    if phase.config.kernels.device == "cuda" and not torch.cuda.device_count():
        return phase.updated({"device": "cpu"})
    return phase
