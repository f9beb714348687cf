"""What a run folder says happened, for an audit to test."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.checkpoint.model_file import model_path, read_model
from samestep.errors import UsageError
from samestep.report.metrics import read_metrics, read_summary
from samestep.run import replay
from samestep.run.resume import StoredRun, read_run_config
from samestep.run.run_folder import BEST, CONFIG
from samestep.run.spec import Notify
from samestep.version import __version__


@dataclass(frozen=True)
class Claims:
    checkpoints: dict[int, Path]
    rows: dict[int, list[dict[str, Any]]]  # of metrics.jsonl; an honest log has one for each step
    summary: dict[str, Any]
    best: dict[str, Any]  # the header of the model in best/
    facts: dict[str, Any]  # the newest manifest, or else the summary: both have the recipe and the platform
    eval_batches: list[
        int
    ]  # that a validation may have covered, since a resume may change the flag; 0 is all

    @property
    def by_another_version(self) -> bool:
        """Its kernels may have rounded differently. The first release did not record raised --steps either."""
        version, recipe = self.facts.get("samestep", __version__), self.facts.get("recipe", {})
        return version != __version__ or "earlier" not in recipe

    def hash_at(self, step: int) -> str | None:
        return self.rows[step][0].get("hash") if step in self.rows else None


def read_claims(run: Path, stored: StoredRun, warn: Notify) -> Claims:
    checkpoints, summary = replay.checkpoints(run), read_summary(run) or {}
    rows: dict[int, list[dict[str, Any]]] = {}
    for row in read_metrics(run, warn):
        rows.setdefault(row["step"], []).append(row)
    best = {}
    if (path := model_path(run / BEST)).exists():
        try:
            best = read_model(path)[0]
        except UsageError as error:
            warn(f"the best model is left out of the audit: {error}")
    batches = [stored.settings["eval_batches"], 0]
    for checkpoint in checkpoints.values():
        with contextlib.suppress(UsageError):
            batches.append(read_run_config(checkpoint / CONFIG)["eval_batches"])
    facts = stored.manifest.contents if stored.manifest else summary
    return Claims(checkpoints, rows, summary, best, facts, list(dict.fromkeys(batches)))
