"""The one reader of run folders, for resuming, branching, `audit`, `inspect`, `diff` and `report`."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep.checkpoint.manifest import CHECKPOINTS, Damaged, Manifest, complete, read_manifest
from samestep.config.file import ConfigFile, read_config
from samestep.config.flags import Settings, TrainConfig
from samestep.config.recipe import recipe_of
from samestep.data.decode import read_text
from samestep.data.tokenizer import Tokenizer
from samestep.errors import NewerFormat, UsageError
from samestep.report.metrics import read_metrics, read_summary
from samestep.run import in_memory
from samestep.run.run_folder import CONFIG, TOKENIZER, holds_run

# A config.toml without these is the user's own, or was cut short: `keep` is in the last section that every run has.
ALWAYS_WRITTEN = {"rule", "micro_batch", "vocab_size", "val_tokens", "keep"}


def read_run_config(path: Path) -> ConfigFile:
    """Read a config.toml, which must be as complete as one that a run wrote."""
    if not path.is_file():
        raise UsageError(f"{path} is missing")
    file = read_config(path)
    if missing := sorted(ALWAYS_WRITTEN - file.settings.keys()):
        raise UsageError(f"{path} is not complete: it has no {missing[0]}")
    try:
        TrainConfig.of(file.settings)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    return file


def read_tokenizer_in(folder: Path) -> Tokenizer:
    return Tokenizer.from_json(read_text(folder / TOKENIZER))


def open_checkpoint(path: Path) -> Manifest:
    """Read a run's checkpoint, and check its config and its tokenizer. Its tensors are not hashed yet."""
    manifest = read_manifest(path)
    for name in (CONFIG, TOKENIZER):
        manifest.check_file(name)
    return manifest


class StoredRun:
    """A run's folder, finished or not. Each part is read when it is first needed."""

    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda text: None) -> None:
        self.folder, self.warn = folder, warn
        # By the step in their names, oldest first.
        self.checkpoints = {
            int(path.name.removeprefix("step-")): path for path in reversed(complete(folder / CHECKPOINTS))
        }

    @property
    def exists(self) -> bool:
        return holds_run(self.folder) or bool(self.checkpoints)

    @cached_property
    def newest(self) -> Manifest | None:
        """The last checkpoint that can say what the run is."""
        for path in reversed(self.checkpoints.values()):
            with contextlib.suppress(Damaged):
                return open_checkpoint(path)
        return None

    def intact(self, step: int) -> Manifest | None:
        """Hash all files of this step's checkpoint. Warns, and returns None, if it is damaged."""
        try:
            manifest = read_manifest(self.checkpoints[step])
            manifest.check_files()
        except Damaged as error:
            self.warn(f"checkpoint {self.checkpoints[step]} is damaged ({error})")
            return None
        return manifest

    @cached_property
    def config(self) -> ConfigFile:
        """Its config.toml, or where that is damaged, a checkpoint's copy."""
        if not self.exists:
            raise UsageError(f"{self.folder} is not a run folder")
        try:
            return self._with_own_data(read_run_config(self.folder / CONFIG))
        except NewerFormat:
            raise
        except UsageError as error:
            if not self.newest:
                raise UsageError(
                    f"{error}. No checkpoint has a copy; restore the file, or start again in another --out"
                ) from error
            self.warn(f"{error}; using the copy in {self.newest.path}")
            return self._with_own_data(read_run_config(self.newest.path / CONFIG))

    def _with_own_data(self, file: ConfigFile) -> ConfigFile:
        """Data that was given in memory lies in the run's folder, and so moves with it."""
        found = {
            name: tuple(in_memory.found_in(self.folder, path) for path in file.settings[name])
            for name in ("corpus", "val")
            if name in file.settings
        }
        return replace(file, settings=file.settings | found)

    @cached_property
    def config_if_any(self) -> ConfigFile:
        """The same for commands that can do without: empty, with a warning, if it cannot be read."""
        try:
            return self.config
        except NewerFormat:
            raise
        except UsageError as error:
            self.warn(str(error))
            return ConfigFile()

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer_in(self.newest.path if self.newest else self.folder)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        return read_metrics(self.folder, self.warn)

    @cached_property
    def step(self) -> int:
        """The last step that was logged or saved."""
        return max([0, *(row["step"] for row in self.rows), *self.checkpoints])

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Of its last stop, which for a run that was resumed since is not its last step. Empty if there is none."""
        return read_summary(self.folder) or {}

    @property
    def final_summary(self) -> dict[str, Any]:
        """The summary, if it is of the last step."""
        return self.summary if self.summary.get("step") == self.step else {}

    @cached_property
    def recipe(self) -> Settings:
        if not self.final_summary or not self._recorded(
            "recipe"
        ):  # its length may have changed since it saved
            file = self.config_if_any
            if file.settings:
                return self._recorded("recipe") | recipe_of(TrainConfig.of(file.settings), file.record)
        return self._recorded("recipe")

    @property
    def platform(self) -> Settings:
        return self._recorded("platform")

    def _recorded(self, key: str) -> Settings:
        for facts in (self.final_summary, self.newest.contents if self.newest else {}, self.summary):
            if isinstance(facts.get(key), dict):
                return facts[key]
        return {}
