"""The process behind --tensorboard or --wandb. It reads JSON lines: a header, then rows of metrics."""

import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from samestep import files
from samestep.report.metrics import read_metrics

FORMAT = 1  # of wandb.json
Row = dict[str, Any]


def _scalars(row: Row) -> dict[str, float]:
    return {k: v for k, v in row.items() if k not in ("step", "format") and isinstance(v, int | float)}


def _earlier(header: Row, start: int) -> list[Row]:
    """Rows from step `start` on that were logged before this process began."""
    if start > header["step"] or not header["step"]:
        return []
    return [row for row in read_metrics(Path(header["out"])) if start <= row["step"] <= header["step"]]


def to_tensorboard(header: Row, rows: Iterable[Row]) -> None:
    from tensorboardX import SummaryWriter

    folder = Path(header["out"], "tensorboard")
    before = len(list(folder.glob("events.*")))
    first = header["step"] + 1 if before and header["step"] else 0
    # The purge hides steps that are about to be taken again. Without a suffix, files are named by the second.
    writer = SummaryWriter(str(folder), purge_step=first, flush_secs=5, filename_suffix=f".{before:04d}")
    for part in (_earlier(header, first), rows):
        for row in part:
            for name, value in _scalars(row).items():
                writer.add_scalar(name, value, row["step"])
    writer.close()


def to_wandb(header: Row, rows: Iterable[Row]) -> None:
    import wandb

    out = Path(header["out"])
    record = out / "wandb.json"
    if not record.exists():
        files.write_text(record, json.dumps({"format": FORMAT, "id": os.urandom(8).hex()}) + "\n")
    run = wandb.init(
        project=header["project"],
        id=json.loads(record.read_bytes())["id"],
        resume="allow",
        name=os.environ.get("WANDB_NAME") or out.name,
        dir=os.environ.get("WANDB_DIR") or str(out),
    )
    run.config.update(header["recipe"], allow_val_change=True)  # --steps may have risen
    # W&B takes no step twice. Those taken again after a resume have the same numbers anyway.
    first = run.step
    for part in (_earlier(header, first), rows):
        for row in part:
            if row["step"] >= first:
                run.log(_scalars(row), step=row["step"], commit=True)
    run.finish()


SINKS = {"tensorboard": to_tensorboard, "wandb": to_wandb}


def _rows(patience: float) -> Iterator[Row]:
    """Standard input, read by a thread that ends a stuck sink if the trainer is gone and cannot."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        # Not sys.stdin, whose lock a daemon thread must not hold when Python exits.
        with open(0, "rb", closefd=False) as source:
            for line in source:
                if line.endswith(b"\n"):
                    lines.put(line)
        lines.put(b"")
        time.sleep(2 * patience)
        os.killpg(os.getpid(), signal.SIGKILL)  # this process leads a group of its own

    threading.Thread(target=read, daemon=True).start()
    return map(json.loads, iter(lines.get, b""))


if __name__ == "__main__":
    messages = _rows(float(sys.argv[2]))
    try:
        SINKS[sys.argv[1]](next(messages), messages)
    except Exception as error:
        sys.stderr.write(f"{type(error).__name__}: {' '.join(str(error).split())}\n")
        sys.stderr.flush()
        os._exit(1)  # past the library's exit handlers, which may wait for ever
