"""The ways to go on from a checkpoint: `Resume` as the same run, and `Branch` as a new one."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from samestep import files
from samestep.checkpoint.manifest import CHECKPOINTS, MANIFEST, Damaged, Manifest, complete
from samestep.config.flags import names_in, with_role
from samestep.config.history import History, Phase, amend, relocate
from samestep.config.origins import Flags, Origin
from samestep.config.recipe import Changes, changes, describe, other_run
from samestep.config.request import Request
from samestep.data import hub
from samestep.data.tokenizer import Tokenizer
from samestep.errors import Remedy, UsageError, flag_words, instead, retry
from samestep.hf.locate import find_model
from samestep.models.kinds import KINDS
from samestep.objectives.rewards import target_of
from samestep.report.metrics import METRICS
from samestep.run.data import Corpora, read_tokenizer, refuse_leaks
from samestep.run.run_folder import CONFIG, holds_run
from samestep.run.spec import RunSpec
from samestep.run.start import NOT_INHERITED, Notify, Start
from samestep.run.stored import StoredRun, open_checkpoint, read_run_config, read_tokenizer_in
from samestep.upgrade.run import CORRECTED, may_read_otherwise

CORPORA = ("corpus", "earlier_corpus")  # in a recipe
BRANCHABLE = (*with_role("recipe"), *CORPORA, "portable_version")


class Continued(Start, ABC):
    """The history so far is the checkpoint's own copy of config.toml, which its hash vouches for."""

    checkpoint: Manifest

    def __init__(self, request: Request, checkpoint: Manifest, notify: Notify, warn: Notify) -> None:
        super().__init__(request, read_run_config(checkpoint.path / CONFIG), Origin.STORED, notify, warn)
        self.checkpoint, self.step = checkpoint, checkpoint["step"]
        self.before = self.stored[-1].config  # as the checkpoint has it
        self.reads_otherwise = may_read_otherwise(checkpoint["format"])
        self._require_same_kind()
        self._require_same_init()

    @abstractmethod
    def refuse(self, found: Changes) -> NoReturn:
        """Refuse changes that not even a branch can make."""

    def _require_same_kind(self) -> None:
        """These flags decide which others mean anything, so they are compared first."""
        before, given = self.before, self.given.values
        was = {"objective": before.tuning.objective, "kind": before.kind, "lora": before.model.lora or 0}
        if given.get("rule", before.step.rule) not in KINDS[before.kind].rules:
            was["rule"] = before.step.rule
        if found := changes(was, was | {name: given[name] for name in was if name in given}):
            self.refuse(found)

    def _require_same_init(self) -> None:
        """--init must be the weights that the run began from, which may have moved."""
        was, now = self.before.model.init, self.given.values.get("init")
        # A requeued job names it again. The weights need no longer be there, and the hub may have newer ones.
        if not now or was in (now, os.path.abspath(now)) or hub.without_commit(was or "") == now:
            self.given = self.given.without("init")
            return
        known = self.record.init_sha256, self.checkpoint["model"].get("lora", {}).get("base_sha256")
        if not was or find_model(now, self.warn, code=self.code).merged().sha256 not in known:
            raise UsageError(
                f"cannot resume with --init {now}: the run began from {was or 'random weights'}, and goes on from "
                "its checkpoint. Leave --init out, or start a new run in another --out",
                retry(init=None),
            )
        if self.before.data.tokenizer == was and "tokenizer" not in self.given.values:
            self.given = self.given.updated({"tokenizer": now})

    def tokenizer(self) -> Tokenizer:
        """Read the checkpoint's. One that the user names must be the same."""
        own, config = read_tokenizer_in(self.checkpoint.path), self.draft[-1].config
        if self.given.values.get("tokenizer") not in (None, self.before.data.tokenizer, config.model.init):
            named = read_tokenizer(config.data).fingerprint
            if named != own.fingerprint:
                self.refuse({"tokenizer": (own.fingerprint, named)})
        return own


class Resume(Continued):
    """The same run goes on. Only its length, its layout and output, and the places of its files may change."""

    def __init__(self, request: Request, run: StoredRun, notify: Notify, warn: Notify) -> None:
        assert run.newest
        self.out = run.folder
        super().__init__(request, run.newest, notify, warn)
        # The folder's config.toml is newer than the checkpoint's if the last command was killed before it saved.
        latest = Flags.of(run.config.settings, Origin.STORED, run.config.record.derived).without(
            *NOT_INHERITED
        )
        history = amend(relocate(self.stored, latest.values), self.step, latest)
        self.stored = relocate(history, self.given.values)

    def owns_ckpt(self, ckpt: str | None) -> bool:
        return ckpt == self.stored[-1].config.output.ckpt

    def history(self, corpora: Corpora) -> History:
        try:
            corpora.of_each(self.draft)
        except UsageError as error:
            if not self.reads_otherwise:
                raise
            raise UsageError(
                f"cannot resume {self.out}: {error} ({CORRECTED}). If --resume is still refused once that is "
                "mended, go on as a new run",
                self._branch("To go on as a new run"),
            ) from error
        return self.draft

    def check(self, spec: RunSpec) -> None:
        recorded, steps = self.checkpoint["recipe"], spec.config.step.steps
        found = other_run(recorded, spec.recipe)
        if steps < recorded["steps"]:
            found["steps"] = recorded["steps"], steps
        is_mended = self.checkpoint["progress"].get("reward_failed")
        if recorded.get("reward") != spec.recipe.get("reward") and not is_mended:
            found["reward"] = " ".join(recorded["reward"]), " ".join(spec.recipe["reward"])
        if not found:
            return
        if found.keys() - BRANCHABLE or "portable_version" in found:
            self.refuse(found)
        message = f"cannot resume {self.out} with another recipe: {describe(found)}. "
        other_ids = found.keys() & CORPORA
        if other_ids and self.reads_otherwise:
            message += f"If its files have not: {CORRECTED}. "
        elif other_ids and self.before.data == spec.config.data:
            raise UsageError(
                f"{message}Restore its files, or start a new run from its weights with --init {self.out}"
            )
        remedies = [_undone(found)]
        saves_memory = spec.micro_batch < recorded["micro_batch"] and spec.model.can_recompute
        if saves_memory and not self.before.layout.recompute:
            remedies = [retry(**dict.fromkeys(found) | {"recompute": True})]
            message += "To save memory with the same bits, resume with --recompute instead. "
        if steps <= self.step:
            message += f"The run has taken {self.step} steps, so a branch also needs --steps above that. "
        branch = self._branch("To go on as a new run, with the optimizer's state")
        raise UsageError(message.rstrip(". "), *remedies, branch)

    def refuse(self, found: Changes) -> NoReturn:
        raise UsageError(
            f"cannot resume {self.out} with another recipe: {describe(found)}. "
            f"Undo that, or start a new run from its weights with --init {self.out} and another --out",
            _undone(found),
        )

    def _branch(self, purpose: str) -> Remedy:
        """Spell the command that does what this one asked for, as a branch."""
        before, now = self.before.settings(), self.stored[-1].flags.overlay(self.given)
        wanted = {
            name: value
            for name, value in now.values.items()
            if name != "ckpt" and (value != before[name] or now.origin(name) == Origin.COMMAND)
        }
        if "reward" in wanted:
            wanted["reward"] = [target_of(each) for each in self.named_rewards]
        words = ["train", *wanted.pop("corpus", ()), "--from", str(self.checkpoint.path)]
        if self.request.stop_after:
            wanted["stop_after"] = self.request.stop_after
        words += [word for name, value in wanted.items() for word in flag_words(name, value)]
        return instead(purpose, *words, "--out", files.beside(Path(os.path.abspath(self.out)), "continued"))


def _undone(found: Changes) -> Remedy:
    return retry("To keep the recipe", **dict.fromkeys(found))


class Branch(Continued):
    """`--from CHECKPOINT`: a new run with another's history, optimizer state and place in the data.

    Its config.toml has the parent's phases too, so it replays from the first step without the parent's folder.
    """

    def __init__(self, request: Request, notify: Notify, warn: Notify) -> None:
        assert request.parent
        self.parent = _open_parent(request.parent)
        super().__init__(request, self.parent, notify, warn)
        self.record = replace(self.record, branched_at=self.step)
        # These were made for the parent's folder and data.
        given, unset = self.given.values, ["ckpt"]
        if given.get("val_tokens") == 0:
            unset.append("val")
        if given.get("val"):
            unset.append("val_tokens")
        if "corpus" in given and len(given["corpus"]) != len(self.before.data.weights):
            unset.append("weights")
        self.given = self.given.updated({name: None for name in unset if name not in given})

    def history(self, corpora: Corpora) -> History:
        config, recorded = self.draft[-1].config, self.checkpoint["recipe"]
        corpus, past, val_tokens = corpora.read(config), self.stored, config.data.val_tokens
        if corpus.fingerprint == recorded["corpus"]:  # the same ids from other files are no change
            past, val_tokens = relocate(past, config.settings()), recorded["val_tokens"]
        elif val_tokens is not None:  # the parent's number was made for its own corpus, so it is only a limit
            usual = corpus.default_val_tokens(config.model.seq)
            val_tokens = usual if corpus.validation else min(val_tokens, usual)
        if config.data.chat_template != self.before.data.chat_template:
            past = tuple(map(_with_named_template, past))
        given = self.given
        if "val_tokens" not in self.request.given.values:
            given = given.updated({"val_tokens": val_tokens})
        if self._can_read(past, corpora):
            return self.amended(past, given)
        # The parent's ids cannot be had again, so its phases count their place in today's.
        self.notify(
            f"the parent's corpus no longer gives its ids, so no replay can have steps 1 to {self.step}"
        )
        self.record = replace(self.record, corrected_at=self.step)
        history = self.amended(past, given)
        data = {name: history[-1].config.settings()[name] for name in names_in("data")}
        return tuple(phase.updated(data) for phase in history)

    def _can_read(self, past: History, corpora: Corpora) -> bool:
        """Whether the parent's corpora give the ids that they gave. Only an earlier release's need not."""
        recipe = self.checkpoint["recipe"]
        recorded = (*recipe.get("earlier_corpus", "").split(), recipe["corpus"])
        try:
            if corpora.fingerprints(past) != recorded:
                raise UsageError(
                    "it has changed since. Restore those files, and give the new ones other names"
                )
        except UsageError as error:
            if self.reads_otherwise:
                return False
            raise UsageError(
                f"a branch needs the corpus of {self.checkpoint.path}, for its place in it and for a replay: {error}"
            ) from error
        return True

    def check(self, spec: RunSpec) -> None:
        step, where, config = self.step, f"--from {self.checkpoint.path}", spec.config
        found = other_run(self.checkpoint["recipe"], spec.recipe)
        if fixed := {name: pair for name, pair in found.items() if name not in BRANCHABLE}:
            self.refuse(fixed)
        first, last = spec.models[0], spec.model
        if reshaped := changes(first.flags(), last.flags()):
            # The model of --init has a config of its own, which an export gives back.
            if config.model.init and reshaped.keys() - first.overridable_fields:
                self.refuse(reshaped)
            if last.can_build and first.stored_shapes() != last.stored_shapes():
                self.refuse(reshaped)
        if config.step.steps <= step:
            raise UsageError(
                f"{where} has taken {step} steps, which leaves none of the {config.step.steps} asked for. "
                f"The length counts from the parent's first step, so give --steps above {step}",
                retry(f"To take {step} more", steps=2 * step),
            )
        # A replay would carry SGD's momentum over this step, and a branch without it has saved none here.
        on_both_sides = config.update.momentum and spec.at(step).config.update.momentum
        is_saved = any(kind == "momentum" for kind, _, _ in self.checkpoint.index())
        if config.update.optimizer == "sgd" and on_both_sides and not is_saved:
            raise UsageError(
                f"{where} has dropped SGD's momentum; branch from its parent's checkpoint instead"
            )
        if config.tuning.needs_reference and not self.before.tuning.needs_reference:
            raise UsageError(
                f"{where} has not kept its first weights, which --kl needs. To hold a new run to this checkpoint's, "
                f"start it with --init {self.checkpoint.path}"
            )
        if taken := [each for each in config.step.skip_steps if each <= step and not spec.leaves_out(each)]:
            raise UsageError(
                f"{where} has taken step {taken[0]} already; to skip it, branch from an earlier checkpoint"
            )
        refuse_leaks(spec.data, self.warn)

    def refuse(self, found: Changes) -> NoReturn:
        path = self.checkpoint.path
        raise UsageError(
            f"--from {path} cannot change the model's shape, its tokens, the objective or the optimizer's kind: "
            f"{describe(found)}. "
            f"Undo that, or start from its weights alone with --init {path}",
            _undone(found),
        )


def _with_named_template(phase: Phase) -> Phase:
    """A branch with another template keeps that one, so a phase that had the model's own must say whose that was."""
    config = phase.config
    if config.data.chat and not config.data.chat_template:
        return phase.updated({"chat_template": config.model.init})
    return phase


def _open_parent(path: Path) -> Manifest:
    """Open a checkpoint, or a run's newest."""
    checkpoint = next(iter(complete(path / CHECKPOINTS)), path)
    if not (checkpoint / MANIFEST).is_file() or not (checkpoint / CONFIG).is_file():
        if checkpoint == path and holds_run(path):
            raise UsageError(
                f"{path} has no checkpoint to branch from. Start its recipe again with --config",
                retry(**{"from": None, "config": path / CONFIG}),
            )
        others = ", ".join(each.name for each in reversed(complete(path.parent)))
        remedy = f"That run has {others}" if others else "Give RUN/checkpoints/step-N"
        raise UsageError(
            f"--from {path} is not a checkpoint of `samestep train`. {remedy}. "
            "To start from a model's weights alone, use --init",
            *([retry(**{"from": None, "init": path})] if path.exists() else []),
        )
    try:
        return open_checkpoint(checkpoint)
    except Damaged as error:
        raise UsageError(f"--from {checkpoint} is damaged ({error}); choose an earlier checkpoint") from error


def copy_log(parent: Manifest, out: Path) -> None:
    """Copy the parent's metrics, if they are still there. The branch's log cuts off the steps that it takes itself."""
    if (log := parent.path.absolute().parent.parent / METRICS).is_file():
        with files.replacing(out / METRICS) as draft:
            draft.write_bytes(log.read_bytes())
