"""What a run folder says of the run to be continued, and what may change on the way."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from samestep.checkpoint.manifest import (
    CHECKPOINTS,
    Damaged,
    Manifest,
    complete,
    newest_readable,
    read_manifest,
)
from samestep.config.file import read_config
from samestep.config.flags import Settings, TrainConfig
from samestep.config.record import record_change
from samestep.data import hub
from samestep.data.decode import read_text
from samestep.data.tokenizer import Tokenizer
from samestep.errors import NewerFormat, UsageError
from samestep.hf.locate import find_model
from samestep.run import run_folder
from samestep.run.run_folder import CONFIG, TOKENIZER

# A config.toml without these is the user's own, not one that a run wrote.
ALWAYS_WRITTEN = {"rule", "micro_batch", "vocab_size", "val_tokens"}


@dataclass(frozen=True)
class StoredRun:
    """Empty for a new run. One that has never saved has settings, but no manifest."""

    settings: Settings = field(default_factory=dict)
    manifest: Manifest | None = None  # of the newest checkpoint whose manifest reads

    def tokenizer(self) -> Tokenizer:
        assert self.manifest
        return Tokenizer.from_json(read_text(tokenizer_file(self.manifest.path.parents[1])))


def tokenizer_file(out: Path) -> Path:
    return _intact_copy(out, TOKENIZER) or out / TOKENIZER


def read_stored(out: Path, warn: Callable[[str], None]) -> StoredRun:
    """The run in `out`. Where its config.toml is damaged, a checkpoint's copy stands in."""
    manifest, copy = newest_readable(out / CHECKPOINTS), _intact_copy(out, CONFIG)
    try:
        settings = read_run_config(out / CONFIG)
    except NewerFormat:
        raise
    except UsageError as error:
        if copy is None and run_folder.holds_run(out):
            raise UsageError(
                f"{error}. No checkpoint has a copy; restore the file, or start again in another --out"
            ) from error
        if copy is None:
            return StoredRun()
        warn(f"{error}; using the copy in {copy.parent}")
        settings = read_run_config(copy)
    run_folder.refuse_if_checkpoints_are_gone(out)
    return StoredRun(settings, manifest)


def read_run_config(path: Path) -> Settings:
    """A config.toml that is as complete as one that a run wrote."""
    if not path.is_file():
        raise UsageError(f"{path} is missing")
    settings = read_config(path)
    # `keep` stands in the last section that every run has, so a file that was cut short lacks it.
    if missing := sorted((ALWAYS_WRITTEN | {"keep"}) - settings.keys()):
        raise UsageError(f"{path} is not complete: it has no {missing[0]}")
    try:
        TrainConfig.of(settings)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    return settings


def _intact_copy(out: Path, name: str) -> Path | None:
    for path in complete(out / CHECKPOINTS):
        with contextlib.suppress(Damaged):
            read_manifest(path).check_file(name)
            return path / name
    return None


def with_same_init(
    stored: StoredRun, given: Settings, code: str | None, warn: Callable[[str], None]
) -> Settings:
    """`given`, once its --init is known to be the one that the checkpoint came from. It may have moved."""
    assert stored.manifest
    was, now = stored.settings.get("init"), given.get("init")
    # A requeued job names it again. The weights need no longer be there, and the hub may have newer ones.
    if not now or was in (now, os.path.abspath(now)) or hub.without_commit(was or "") == now:
        return {name: value for name, value in given.items() if name != "init"}
    sha256 = stored.manifest["recipe"].get("init")
    base = stored.manifest["model"].get("lora", {}).get("base_sha256")
    if not was or not sha256 or find_model(now, warn, code=code).merged().sha256 not in (sha256, base):
        raise UsageError(
            f"cannot resume with --init {now}: the run began from {was or 'random weights'}, and goes on from its "
            "checkpoint. Leave --init out, or start a new run in another --out"
        )
    return ({"tokenizer": now} if stored.settings.get("tokenizer") == was else {}) | given


def with_record(config: TrainConfig, manifest: Manifest) -> TrainConfig:
    """`config`, with the record of the run so far and of what changes after this checkpoint."""
    recipe = manifest["recipe"]
    before = {"steps": recipe["steps"], "threads": manifest["platform"]["threads"]}
    after = {"steps": config.step.steps} | (
        {} if config.kernels.portable else {"threads": config.kernels.threads}
    )
    earlier = record_change(recipe.get("earlier", ()), before, after, manifest["step"])
    return replace(
        config,
        record=replace(
            config.record, earlier=earlier, init_sha256=recipe.get("init") if config.model.init else None
        ),
    )
