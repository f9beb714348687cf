"""`--from CHECKPOINT`: a new run with another's recipe, optimizer state and place in the data.

What the flags change is recorded as a phase that ends at the checkpoint's step, as for a change at a resume. So
the branch's config.toml replays it from the first step, with no need of the parent's folder.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep import files
from samestep.checkpoint.manifest import CHECKPOINTS, MANIFEST, Damaged, Manifest, complete, read_manifest
from samestep.config.flags import Settings, TrainConfig, names_in
from samestep.config.recipe import differences
from samestep.config.record import record_change
from samestep.data.corpus import Corpus
from samestep.errors import UsageError
from samestep.report.metrics import METRICS
from samestep.run import run_folder
from samestep.run.data import RunData
from samestep.run.resume import StoredRun, read_run_config

SCHEDULE = ("steps", "skip_steps", "max_lr", "min_lr", "warmup", "schedule", "decay_fraction")
SHARES = ("weights", "val_tokens")
CHANGEABLE = (*SCHEDULE, *SHARES, "corpus", "earlier", "earlier_corpus")  # of the recipe


def open_parent(path: Path, given: Settings) -> StoredRun:
    """A checkpoint, or a run's newest, with those of its flags that a branch with `given` inherits."""
    checkpoint = next(iter(complete(path / CHECKPOINTS)), path)
    if not (checkpoint / MANIFEST).is_file() or not (checkpoint / run_folder.CONFIG).is_file():
        others = ", ".join(each.name for each in reversed(complete(path.parent)))
        raise UsageError(
            f"--from {path} is not a checkpoint of `samestep train`. "
            + (f"That run has {others}. " if others else "Give RUN/checkpoints/step-N. ")
            + "To start from a model's weights alone, use --init"
        )
    try:
        manifest = read_manifest(checkpoint)
        for name in (run_folder.CONFIG, run_folder.TOKENIZER):
            manifest.check_file(name)
    except Damaged as error:
        raise UsageError(f"--from {checkpoint} is damaged ({error}); choose an earlier checkpoint") from error
    settings = read_run_config(checkpoint / run_folder.CONFIG)
    dropped = {"ckpt"} | ({"val_tokens"} if given.get("val") else set())
    if "corpus" in given and len(given["corpus"]) != len(settings.get("weights", ())):
        dropped.add("weights")
    return StoredRun({name: value for name, value in settings.items() if name not in dropped}, manifest)


def val_tokens_for(config: TrainConfig, corpus: Corpus, parent: Manifest) -> int | None:
    """Where no flag says. The parent's number was made for its own corpus, so for another it is only a limit."""
    inherited = config.data.val_tokens
    if corpus.fingerprint == parent["recipe"]["corpus"]:
        return parent["recipe"]["val_tokens"]
    if inherited is None or corpus.validation:
        return None
    return min(inherited, corpus.default_val_tokens(config.model.seq))


def with_changes(config: TrainConfig, corpus: Corpus, parent: Manifest, corrected: bool) -> TrainConfig:
    """`config`, whose record has the parent's own phases, with one more for what the branch changes.

    If the reading of the parent's corpus has been `corrected`, its ids cannot be had again, so no phase records them.
    """
    before = TrainConfig.of(read_run_config(parent.path / run_folder.CONFIG)).settings()
    # The same ids from other files, or from files that have moved, are no change.
    data = SHARES if corpus.fingerprint == parent["recipe"]["corpus"] else names_in("data")
    now = config.settings()
    after = {name: now[name] for name in (*SCHEDULE, *data) if name != "tokenizer"}
    earlier = record_change(config.record.earlier, before, after, parent["step"])
    record = replace(config.record, earlier=earlier, branched_at=parent["step"])
    if corrected:
        phases = [{name: each[name] for name in each if name not in names_in("data")} for each in earlier]
        record = replace(record, earlier=record_change(phases, {}, {}, 0), corrected_at=parent["step"])
    return replace(config, record=record)


def check(config: TrainConfig, recipe: Mapping[str, Any], data: RunData, parent: Manifest) -> None:
    """Refuse a branch that its config.toml could not replay, or whose flags would do nothing."""
    step, where = parent["step"], f"--from {parent.path}"
    if changes := differences(parent["recipe"], {k: v for k, v in recipe.items() if k not in CHANGEABLE}):
        raise UsageError(
            f"{where} may change the schedule, the data and the length, and nothing else: {'; '.join(changes)}. "
            f"Undo that, or start from its weights alone with --init {parent.path}"
        )
    if config.step.steps < step:
        raise UsageError(
            f"{where} is past the {config.step.steps} steps asked for. The length counts from the parent's "
            f"first step, so give --steps above {step}"
        )
    if past := [n for n in config.step.skip_steps if n <= step and n not in config.at(n).step.skip_steps]:
        raise UsageError(
            f"{where} has taken step {past[0]} already; to skip it, branch from an earlier checkpoint"
        )
    theirs = [mark for mark, phase in zip(data.fingerprints, data.phases, strict=True) if phase.after < step]
    recorded = [*parent["recipe"].get("earlier_corpus", "").split(), parent["recipe"]["corpus"]]
    if theirs != recorded[: len(theirs)] and config.record.corrected_at < step:
        raise UsageError(
            f"the corpus of {parent.path} has changed since. A branch replays from the first step, so restore "
            "those files, and give the new ones under other names"
        )


def copy_history(parent: Manifest, out: Path) -> None:
    """The parent's log, if it is still there. The branch's own log cuts off the steps that it takes itself."""
    if (log := parent.path.absolute().parent.parent / METRICS).is_file():
        with files.replacing(out / METRICS) as draft:
            draft.write_bytes(log.read_bytes())
