"""What a run folder says of its run, whether that has finished or not."""

import contextlib
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.errors import UsageError
from samestep.report.experiment import Run
from samestep.report.metrics import read_metrics, read_summary


def read_run(folder: Path, name: str, warn: Callable[[str], None] = lambda text: None) -> Run:
    rows, summary = read_metrics(folder, warn), read_summary(folder)
    # A resumed run keeps its old summary until it stops again.
    if summary and rows and summary["step"] == rows[-1]["step"] and isinstance(summary.get("recipe"), dict):
        return Run(name, rows, summary, summary["recipe"], _branched_at(folder))
    return Run(name, rows, {}, _recipe_so_far(folder), _branched_at(folder))


def _branched_at(folder: Path) -> int:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return int(tomllib.loads((folder / "config.toml").read_text("utf-8"))["record"]["branched_at"])
    return 0


def _recipe_so_far(folder: Path) -> dict[str, Any]:
    # Imported late: these load torch, which a report of finished runs does without.
    from samestep.checkpoint.manifest import CHECKPOINTS, newest_readable
    from samestep.config.file import read_config
    from samestep.config.flags import TrainConfig
    from samestep.config.recipe import recipe_of
    from samestep.run import run_folder

    manifest = newest_readable(folder / CHECKPOINTS)
    recipe = manifest.contents.get("recipe", {}) if manifest else {}  # only this has the fingerprints
    try:
        return recipe | recipe_of(TrainConfig.of(read_config(folder / run_folder.CONFIG)))
    except UsageError:
        if (folder / run_folder.CONFIG).exists():
            raise
        return recipe
