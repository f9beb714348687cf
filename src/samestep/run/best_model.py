"""The best model of a run so far, as one file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from samestep import files
from samestep.checkpoint.model_file import read_header, read_model, write_model
from samestep.config.recipe import other_run
from samestep.errors import NewerFormat, UsageError
from samestep.run.spec import RunSpec
from samestep.run.trainer import Trainer


def _is_this_runs(path: Path, spec: RunSpec) -> bool | None:
    """None if the file's header cannot be read."""
    try:
        recipe = read_header(path)[0].get("recipe")
    except NewerFormat:
        return False
    except UsageError:
        return None
    return bool(recipe) and not other_run(recipe or {}, spec.recipe)


def adopt(path: Path, spec: RunSpec, warn: Callable[[str], None]) -> tuple[float | None, int] | None:
    """The loss and the step of the model that a resumed run left.

    It may be newer than the checkpoint, and a worse one must not replace it.
    """
    files.remove_drafts(path)
    if not os.path.lexists(path):
        return None
    ours = _is_this_runs(path, spec)
    if ours is False or (ours is None and spec.config.output.ckpt):
        raise UsageError(f"{path} is not this run's model; move it away, or choose another --ckpt")
    try:
        facts = read_model(path)[0]
    except UsageError as error:
        warn(f"{error}. It is now {files.set_aside(path).name}")
        return None
    return facts["val_loss"], facts["step"]


def write(
    path: Path,
    trainer: Trainer,
    val_loss: float | None,
    texts: Mapping[str, str],
    warn: Callable[[str], None],
) -> None:
    """Collective. Rank 0 holds one whole tensor at a time."""
    spec, tensors = trainer.spec, trainer.full_weights()
    shapes = {tensor.name: tensor.full_shape for tensor in trainer.tensors()}
    facts = {
        "model": trainer.phase.model.describe(),
        "step": trainer.steps_done,
        "val_loss": val_loss,
        "recipe": spec.recipe,
    }

    def take_part() -> None:
        try:
            if trainer.mesh.rank == 0:
                if os.path.lexists(path) and not _is_this_runs(path, spec):
                    warn(
                        f"{path} is not this run's model, so it is now {path.rename(files.free_name(path)).name}"
                    )
                write_model(path, shapes, tensors, facts, texts)
        finally:
            for _ in tensors:  # every rank sends its part of each, also when rank 0 has failed to write
                pass

    trainer.mesh.world.together(take_part)
