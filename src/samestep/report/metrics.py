"""metrics.jsonl and summary.json."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from samestep import files
from samestep.data.records import MAX_LINE_CHARS
from samestep.errors import NewerFormat, RunError, UsageError
from samestep.upgrade import run as upgrade

FORMAT = 2  # 1 had no row for step 0, and is read as it is
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
# The fields of a recipe that are hashes, not flags.
FINGERPRINTS = ("source", "frozen_state", "corpus", "earlier_corpus", "tokenizer", "init")


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _stored(record: Mapping[str, Any]) -> dict[str, Any]:
    return finite({**record, "format": FORMAT})


def _checked(record: Any, where: str) -> dict[str, Any]:
    if not isinstance(record, dict) or not isinstance(record.get("step"), int):
        raise ValueError("it has no step")
    if record.get("format", FORMAT) not in (1, FORMAT):
        raise NewerFormat(f"{where} has format {record['format']}; upgrade samestep to read it")
    return record


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while line := file.readline(MAX_LINE_CHARS + 1):
            if len(line) > MAX_LINE_CHARS:
                raise UsageError(f"{path} has a line of over {MAX_LINE_CHARS:,} characters; remove it")
            yield line


def read_metrics(run: Path, warn: Callable[[str], None] = lambda text: None) -> list[dict[str, Any]]:
    """One row a step, after one for step 0 if the run validated its first weights.

    Spoiled lines are skipped with a warning, and a last one that a crash cut short without."""
    path = run / METRICS
    try:
        lines = list(_lines(path))
    except OSError as error:
        raise UsageError(f"{run} is not a run folder: {METRICS}: {error.strerror}") from error
    rows, spoiled = [], []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                rows.append(_checked(json.loads(line), str(path)))
        except UsageError:
            raise
        except (ValueError, RecursionError):
            if line.endswith(b"\n"):
                spoiled.append(number)
    if spoiled:
        more = f", as are {len(spoiled) - 1} later lines" if len(spoiled) > 1 else ""
        if not rows:
            raise UsageError(f"{path}, line {spoiled[0]}, is not a row of metrics, and nor is any other")
        warn(f"{path}, line {spoiled[0]}, is not a row of metrics, and is skipped{more}")
    return rows


def read_summary(run: Path) -> dict[str, Any] | None:
    """None if the run has not written one."""
    try:
        return upgrade.facts(_checked(json.loads(files.read_whole(run / SUMMARY)), str(run / SUMMARY)))
    except UsageError:
        raise
    except (OSError, ValueError, RecursionError):
        return None


def write_summary(run: Path, summary: Mapping[str, Any]) -> None:
    files.write_text(run / SUMMARY, json.dumps(_stored(summary), indent=2) + "\n")


class MetricsLog:
    """Appends rows after `step`. Rows past it belong to steps that are about to be taken again."""

    def __init__(self, run: Path, step: int) -> None:
        self.path = run / METRICS
        self._file = self.path.open("a+b", buffering=0)
        end = read = 0
        # A spoiled line may claim any step, so none but `step` ends the search.
        for line in _lines(self.path):
            read += len(line)
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                if line.endswith(b"\n") and step and 0 <= (logged := json.loads(line)["step"]) <= step:
                    end = read
                    if logged == step:
                        break
        self._file.truncate(end)

    def restore(self, run: Path) -> None:
        """Go on in `run`. If the file is not there, its rows are copied from the one that is still open."""
        self.path = run / METRICS
        if not self.path.exists():
            self._file.seek(0)
            with self.path.open("wb") as copy:
                shutil.copyfileobj(self._file, copy)
            # In place, since a thread may be about to sync the descriptor.
            with self.path.open("a+b") as copy:
                os.dup2(copy.fileno(), self._file.fileno(), inheritable=False)

    def write(self, row: Mapping[str, Any]) -> None:
        line = (json.dumps(_stored(row)) + "\n").encode()
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise RunError(
                f"could not write {self.path}: {error.strerror}. Checkpoints are intact. "
                "Make space, then continue with --resume"
            ) from error

    def sync(self) -> None:
        """Before a checkpoint, so that no step it holds can be missing here."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
