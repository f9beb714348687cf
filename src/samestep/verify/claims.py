"""What a run folder says happened, for an audit to test."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.checkpoint.manifest import FORMAT
from samestep.checkpoint.model_file import model_path, read_model
from samestep.errors import UsageError
from samestep.run.run_folder import BEST, CONFIG
from samestep.run.stored import StoredRun, read_run_config
from samestep.version import __version__


@dataclass(frozen=True)
class Claims:
    checkpoints: dict[int, Path]
    rows: dict[int, list[dict[str, Any]]]  # of metrics.jsonl; an honest log has one for each step
    summary: dict[str, Any]
    best: dict[str, Any]  # the header of the model in best/
    facts: dict[str, Any]  # the newest manifest, or else the summary: both have the recipe and the platform
    eval_batches: list[int]  # each value that the flag has had, and 0 for all of the split
    doubt: str | None  # why the run cannot be called the same, whatever its steps give

    @property
    def by_another_version(self) -> bool:
        """Whether its kernels may have rounded differently."""
        return (
            self.facts.get("samestep", __version__) != __version__
            or self.facts.get("format", FORMAT) < FORMAT
        )

    def hash_at(self, step: int) -> str | None:
        return self.rows[step][0].get("hash") if step in self.rows else None


def read_claims(run: StoredRun) -> Claims:
    batches = [run.config.settings["eval_batches"], 0]
    rows: dict[int, list[dict[str, Any]]] = {}
    for row in run.rows:
        rows.setdefault(row["step"], []).append(row)
    best: dict[str, Any] = {}
    doubt = None
    if (path := model_path(run.folder / BEST)).exists():
        try:
            best = read_model(path)[0]
        except UsageError as error:
            doubt = f"nothing differs, but the best model could not be compared: {error}"
    for checkpoint in run.checkpoints.values():
        with contextlib.suppress(UsageError):
            batches.append(read_run_config(checkpoint / CONFIG).settings["eval_batches"])
    facts = run.newest.contents if run.newest else run.summary
    return Claims(run.checkpoints, rows, run.summary, best, facts, list(dict.fromkeys(batches)), doubt)
