"""What a run keeps: checkpoints, and the best model."""

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from samestep import files
from samestep.checkpoint import store
from samestep.checkpoint.manifest import CHECKPOINTS
from samestep.checkpoint.model_file import read_header, read_model, write_model
from samestep.config.file import config_text
from samestep.config.recipe import check_continuation, differences
from samestep.config.record import record_change
from samestep.config.resolve import unused_by
from samestep.errors import NewerFormat, RunError, UsageError
from samestep.mesh import hardware
from samestep.mesh.watch import name_ranks
from samestep.models.saved import describe
from samestep.optim.schedule import learning_rate
from samestep.run import run_folder
from samestep.run.resume import read_run_config
from samestep.run.trainer import Trainer
from samestep.version import __version__


@dataclass
class Progress:
    """What the loop remembers beyond the trainer's own state."""

    first_loss: float | None = None
    train_loss: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None
    skipped_in_a_row: int = 0
    running_hash: str = ""


class Checkpointer:
    """Its methods are collective."""

    def __init__(self, trainer: Trainer, warn: Callable[[str], None]) -> None:
        self.trainer, self.warn, self.world = trainer, warn, trainer.mesh.world
        self.spec = spec = trainer.spec
        assert spec.out
        self.out = spec.out
        self.saver = store.Saver(self.out / CHECKPOINTS, self.world, spec.config.output.keep)
        self.platform: dict[str, Any] = hardware.describe(trainer.mesh.device)
        self.progress = Progress()
        self.saved_step = 0
        self._texts = {  # the config first: it is what marks the folder as a run's
            run_folder.CONFIG: config_text(spec.config, unused_by(spec.config.step.rule)),
            run_folder.TOKENIZER: spec.corpus.tokenizer.to_json(),
        }

    def start(self) -> None:
        """Load the newest intact checkpoint, or else the first weights; then record the config."""
        trainer = self.trainer
        manifest = store.newest_intact(self.saver.folder, self.world, self.warn) if self.spec.resume else None
        if manifest is None:
            trainer.initialise()
        else:
            check_continuation(manifest["recipe"], self.spec.recipe, self.out)
            trainer.restore(manifest)
            self.saved_step = manifest["step"]
            self.progress = Progress(**manifest["progress"])
            self._mention_changes(manifest["platform"], manifest["recipe"]["steps"])
        if self.spec.resume:
            self._adopt_best()
        self.world.on_first(self._write_texts)

    def _write_texts(self) -> None:
        for path in (*(self.out / name for name in run_folder.OURS), self.spec.best_path):
            files.remove_drafts(path)
        if os.path.lexists(config := self.out / run_folder.CONFIG):
            try:
                read_run_config(config)
            except UsageError:
                files.set_aside(config)
        for name, text in self._texts.items():
            files.write_text(self.out / name, text)

    def _mention_changes(self, platform: dict[str, Any], steps: int) -> None:
        changes = hardware.platform_changes(platform, self.platform)
        if changes and not self.spec.config.kernels.portable:
            self.warn(
                f"the platform has changed ({'; '.join(changes)}), so the bits may part from a straight run's"
            )
        config, step = self.spec.config, self.trainer.steps_done
        # The recipe's own record has the threads, since a replay can follow them.
        now = {key: value for key, value in self.platform.items() if key != "threads"}
        before = {key: platform.get(key, 1 if key == "arithmetic" else now[key]) for key in now}
        if earlier := record_change(platform.get("earlier", ()), before, now, step):
            self.platform["earlier"] = list(earlier)
        if config.step.steps != steps:
            old, new = (learning_rate(config.update, step, total) for total in (steps, config.step.steps))
            self.warn(
                f"--steps rises from {steps} to {config.step.steps}: the {config.update.schedule} schedule is "
                f"stretched over the new total and warm-up stays, so the learning rate at step {step} goes from "
                f"{old:.3g} to {new:.3g}"
            )

    def _adopt_best(self) -> None:
        """The best model may be newer than the checkpoint, and a worse one must not replace it."""

        path = self.spec.best_path

        def stored() -> tuple[float | None, int] | None:
            if not os.path.lexists(path):
                return None
            ours = not self.spec.config.output.ckpt  # in the run folder, a file that does not read was ours
            try:
                facts, _ = read_header(path)
                changeable = {"steps": 0, "earlier": []}
                ours = not differences(
                    facts.get("recipe", {"seed": None}) | changeable, self.spec.recipe | changeable
                )
                if ours:
                    read_model(path)
                    return facts["val_loss"], facts["step"]
            except NewerFormat:
                raise
            except UsageError as error:
                if ours:
                    self.warn(f"{error}. It is now {files.set_aside(path).name}")
                    return None
            raise UsageError(f"{path} is not this run's model; move it away, or choose another --ckpt")

        self.progress.best_val_loss, self.progress.best_step = self.world.on_first(stored) or (None, None)

    def save_best(self, val_loss: float | None) -> None:
        step, tensors = self.trainer.steps_done, self.trainer.full_weights()
        shapes = {tensor.name: tensor.full_shape for tensor in self.trainer.partition.tensors}
        facts = {
            "model": describe(self.spec.model),
            "step": step,
            "val_loss": val_loss,
            "recipe": self.spec.recipe,
        }

        def write() -> None:
            try:
                if self.world.index == 0:
                    texts = {"tokenizer": self._texts[run_folder.TOKENIZER]}
                    write_model(self.spec.best_path, shapes, tensors, facts, texts)
            finally:
                for _ in tensors:  # every rank sends its part of each, also when rank 0 has failed to write
                    pass

        self.world.together(write)
        self.progress.best_val_loss, self.progress.best_step = val_loss, step

    def save(self, background: bool) -> None:
        trainer = self.trainer
        if trainer.steps_done == self.saved_step:
            return
        self.saver.finish()
        self._check_replicas()
        names = [tensor.name for tensor in trainer.partition.tensors]
        facts = {
            "samestep": __version__,
            "recipe": self.spec.recipe,
            "platform": self.platform,
            "model": describe(self.spec.model),
            "updates": dict(zip(names, trainer.update.counts, strict=True)),
            "rule": trainer.rule.state_dict(),
            "progress": asdict(self.progress),
        }
        state = trainer.state(trainer.partition.counted(self.world.index))
        self.saver.begin(trainer.steps_done, state, trainer.partition.tensors, facts, self._texts, background)
        self.saved_step = trainer.steps_done

    def _check_replicas(self) -> None:
        """A checkpoint holds one copy of each number, so make sure that the copies agree, and are numbers."""
        trainer, tp = self.trainer, self.trainer.mesh.tp.size
        replicated, sliced = hashlib.sha256(), hashlib.sha256()
        if self.world.size > 1:
            for part, values in trainer.weights.replicas():
                digest = replicated if part.shard.slices == 1 else sliced
                digest.update(values.cpu().view(torch.uint8).numpy().data)
        finite = math.isfinite(trainer.weights.master.sum().item())
        reports = self.world.gather_json((replicated.hexdigest(), sliced.hexdigest(), finite))
        if not all(report[2] for report in reports):
            raise RunError(
                f"the weights are not finite after step {trainer.steps_done}, so they were not saved. "
                "Earlier checkpoints are intact; start again with a lower --max-lr"
            )
        odd = [r for r, report in enumerate(reports) if report[:2] != [reports[0][0], reports[r % tp][1]]]
        if odd:
            raise RunError(
                f"after step {trainer.steps_done} the replica on {name_ranks(odd)} differs from the first, so it was "
                "not saved. Earlier checkpoints are intact; check the hardware, then continue with --resume"
            )
