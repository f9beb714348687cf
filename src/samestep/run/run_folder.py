"""The run folder: its name, its lock, and what it says of an earlier run."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from samestep.checkpoint.manifest import CHECKPOINTS, Manifest
from samestep.config.file import read_config
from samestep.config.flags import Settings
from samestep.errors import UsageError
from samestep.report.metrics import METRICS, SUMMARY

CONFIG = "config.toml"
TOKENIZER = "tokenizer.json"
RUNS = Path("runs")
LOCK_SECONDS = 2  # the ranks of a killed run take a moment to go


def default_folder(resume: bool) -> Path:
    """The next runs/N, or to resume, the latest."""
    taken = [int(path.name) for path in RUNS.glob("*") if re.fullmatch(r"\d+", path.name)]
    return RUNS / str(max(max(taken, default=0) + (not resume), 1))


def stored_config(out: Path, newest: Manifest | None) -> Settings:
    """The flags of the run in `out`, or none. A config.toml that is not complete is the user's own."""
    for folder in (out, newest.path) if newest else (out,):
        if (folder / CONFIG).exists():
            stored = read_config(folder / CONFIG)
            if {"rule", "micro_batch", "vocab_size", "val_tokens"} <= stored.keys():
                return stored
    return {}


def refuse_if_taken(out: Path) -> None:
    if (out / CONFIG).exists() and ((out / METRICS).exists() or (out / CHECKPOINTS).exists()):
        raise UsageError(f"{out} already holds a run; add --resume to continue it, or choose another --out")
    for name in (CHECKPOINTS, METRICS, SUMMARY, CONFIG, TOKENIZER, "best"):
        if (out / name).exists():
            raise UsageError(f"a run in {out} would overwrite its {name}; choose another --out")


@contextlib.contextmanager
def claim(out: Path) -> Iterator[None]:
    """Hold the folder for one run. The system drops the lock when its holder dies."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / ".lock")
        lock.acquire(timeout=LOCK_SECONDS)
    except Timeout as error:
        raise UsageError(f"another run is using {out}; stop it, or choose another --out") from error
    except OSError as error:
        raise UsageError(
            f"cannot use {out} as the run folder: {error.strerror}; choose another --out"
        ) from error
    try:
        yield
    finally:
        lock.release()
