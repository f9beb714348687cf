"""When a rank is lost, the survivors save the last step if they hold all of its state."""

import contextlib
from typing import Any

import torch
from filelock import FileLock

from samestep.checkpoint import store
from samestep.errors import RunError
from samestep.report.metrics import MetricsLog
from samestep.run import run_folder
from samestep.run.checkpointer import Checkpointer
from samestep.run.spec import RunSpec
from samestep.run.stored import StoredRun


def is_possible(spec: RunSpec) -> bool:
    """Without ZeRO, every tensor-parallel group holds the whole state."""
    return spec.config.layout.zero == 0 and spec.ranks > spec.config.layout.tp


def save(checkpointer: Checkpointer) -> int | None:
    """Called by every survivor. The first group to come writes the checkpoint, whose step is returned.

    There is none if the loss came in the middle of an update, or this rank's own group is not whole.
    """
    trainer, row = checkpointer.trainer, checkpointer.settled_row
    if not is_possible(checkpointer.spec) or row is None or not 0 < row["step"] == trainer.steps_done:
        return None
    # What waits for the lost rank in NCCL would block anything behind it in its stream.
    stream = torch.cuda.Stream() if trainer.mesh.device.type == "cuda" else None
    with contextlib.suppress(RunError, OSError), contextlib.ExitStack() as stack, torch.cuda.stream(stream):

        def is_needed() -> bool:
            stack.enter_context(FileLock(checkpointer.out / run_folder.RESCUE_LOCK))
            newest = StoredRun(checkpointer.out).newest
            return newest is None or newest["step"] < trainer.steps_done

        if trainer.mesh.tp.on_first(is_needed):
            _write(checkpointer, dict(row))
        return trainer.steps_done
    return None


def _write(checkpointer: Checkpointer, row: dict[str, Any]) -> None:
    trainer, output = checkpointer.trainer, checkpointer.spec.config.output
    group, partition = trainer.mesh.tp, trainer.engine.partition
    if not all(group.gather_json(bool(trainer.engine.weights.master.sum().isfinite()))):
        raise RunError("the weights are not finite")

    def log_row() -> None:
        """Rank 0 may have died before it wrote the step's row."""
        with contextlib.closing(MetricsLog(checkpointer.out, row["step"] - 1)) as log:
            log.write(row)
            log.sync()

    parts = [
        part for part in partition.computed(trainer.mesh.rank) if part.shard.slices > 1 or group.index == 0
    ]
    saver = store.Saver(checkpointer.saver.folder, group, output.keep, output.keep_every, log_row)
    saver.begin(
        row["step"],
        trainer.state(parts, group.index == 0),
        trainer.tensors(),
        *checkpointer.contents(),
        background=False,
    )
