"""What a run keeps in its folder, and how it starts from what is there."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from samestep.checkpoint import hf_files, store
from samestep.checkpoint.manifest import CHECKPOINTS, Manifest
from samestep.checkpoint.model_file import KEPT_BASE
from samestep.checkpoint.saved import save_copy
from samestep.checkpoint.session import CheckpointSession, Health, mention_platform_change
from samestep.config.file import config_text
from samestep.config.recipe import describe, other_run
from samestep.config.resolve import unused_in
from samestep.earlier import as_earlier, values_at
from samestep.engine.callback import Callback
from samestep.engine.replicas import replicas_of_weights
from samestep.errors import RunError, UsageError
from samestep.optim.schedule import learning_rate
from samestep.report.metrics import write_summary
from samestep.run import best_model, run_folder
from samestep.run.continued import copy_log
from samestep.run.live_folder import LiveFolder
from samestep.run.trainer import Trainer


@dataclass
class Progress:
    """What the loop remembers beyond the trainer's own state."""

    first_loss: float | None = None
    train_loss: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None
    skipped_in_a_row: int = 0
    running_hash: str = ""
    first_val_loss: float | None = None  # before the first step
    reward_failed: bool = False  # after this step, so a resume may bring a mended one


class Checkpointer(Callback):
    """Writes a run's checkpoints, best model, metrics and summary. Every rank must call each method."""

    def __init__(self, trainer: Trainer, warn: Callable[[str], None]) -> None:
        self.trainer, self.warn, self.world = trainer, warn, trainer.mesh.world
        self.spec = spec = trainer.spec
        assert spec.out
        self.out = spec.out  # it and `spec` follow the folder if that moves
        self.progress = Progress()
        self.saved_step = 0  # of the last checkpoint that was begun or loaded
        self.needs_resave = False  # whether checkpoints may have been lost with the folder
        self._copying = False
        # The last row that was logged, while the state is still that step's.
        self.settled_row: Mapping[str, Any] | None = None
        self._folder: LiveFolder | None = None  # on rank 0
        self._hf_files = hf_files.pack(spec.hf_files)
        self._texts = {  # the config first: it is what marks the folder as a run's
            run_folder.CONFIG: config_text(spec.config, spec.record, unused_in(spec.config)),
            run_folder.TOKENIZER: spec.corpus.tokenizer.to_json(),
        }
        self.saver = store.Saver(
            self.out / CHECKPOINTS,
            self.world,
            spec.config.output.keep,
            keep_every=spec.config.output.keep_every,
            before_publishing=self._sync_log,
        )
        self.session = CheckpointSession(
            self.saver,
            trainer.mesh,
            warn,
            if_strayed="Check the hardware, then continue with --resume",
            if_diverged="Start again with a lower --max-lr",
        )
        self.platform = self.session.platform
        trainer.engine.callbacks.append(self)

    def start(self) -> None:
        """Load the newest intact checkpoint, or else that of --from or the first weights; then record the config."""
        portable, manifest = self.spec.config.kernels.portable, None
        if self.spec.resume:
            manifest = self.session.resume(self._require_same_run, portable)
        parent = None if manifest else self.spec.parent
        if parent:
            self.world.together(lambda: parent.check_files(self.world.index, self.world.size))
            if not portable:
                mention_platform_change(parent["platform"], self.trainer.mesh.device, self.warn)
        self.trainer.start(manifest or parent)
        if loaded := manifest or parent:
            self.progress = Progress(**loaded["progress"])
            self._record_platform(loaded["platform"])
        if manifest:
            self.saved_step = manifest["step"]
            self._mention_more_steps(manifest["recipe"]["steps"])
        best = self.world.on_first(lambda: best_model.adopt(self.spec.best_path, self.spec, self.warn))
        self.progress.best_val_loss, self.progress.best_step = best or (None, None)

        def open_folder() -> None:
            if parent:
                copy_log(parent, self.out)
            self._folder = LiveFolder(self.out, self._texts, self.trainer.steps_done, self.warn)
            self._keep_base()

        self.world.on_first(open_folder)
        if parent:  # from here on, the branch does without its parent's folder
            self.save(background=False)

    def _keep_base(self) -> None:
        """Copy a LoRA run's base if it is another of our runs, which a resume or --keep could replace."""
        spec, kept = self.spec, self.out / KEPT_BASE
        base = spec.pretrained.base if spec.pretrained and spec.model.lora else None
        if base and not base.published and not kept.exists():
            save_copy(base, spec.corpus.tokenizer, kept)

    def _require_same_run(self, found: Manifest) -> None:
        """The plan compared the newest checkpoint, and this may be an older one."""
        if changes := other_run(found["recipe"], self.spec.recipe):
            raise UsageError(f"{found.path} is of another run: {describe(changes)}. Move it away")

    def _record_platform(self, before: dict[str, Any]) -> None:
        """Keep, for an audit, the platforms on which the earlier steps were taken."""
        step = self.trainer.steps_done
        ends = [entry["until"] for entry in before.get("earlier", ()) if entry["until"] < step]
        facts = self.platform.keys() - {
            "threads"
        }  # the recipe's own record has those, since a replay follows them
        stretches = [
            (end, {key: value for key, value in values_at(before, end).items() if key in facts})
            for end in (*ends, step)
        ]
        if earlier := as_earlier(stretches, self.platform):
            self.platform["earlier"] = earlier

    def _mention_more_steps(self, steps: int) -> None:
        config, step = self.spec.config, self.trainer.steps_done
        if config.step.steps != steps:
            old, new = (learning_rate(config.update, step, total) for total in (steps, config.step.steps))
            self.warn(
                f"--steps rises from {steps} to {config.step.steps}: the {config.update.schedule} schedule is "
                f"stretched over the new total and warm-up stays, so the learning rate at step {step} goes from "
                f"{old:.3g} to {new:.3g}"
            )

    def log(self, row: Mapping[str, Any]) -> None:
        self.settled_row = row
        if self._folder:
            self._folder.log.write(row)

    def _sync_log(self) -> None:
        assert self._folder
        self._folder.log.sync()

    def before_update(self, step: int) -> None:
        self.settled_row = None
        if self._copying:
            self._copying = False
            self.saver.wait_for_copy()
            self.trainer.mesh.dp.barrier()  # in shared memory, our update changes what the others are reading

    def save(self, background: bool) -> None:
        self._in_folder(lambda: self._begin_saving(background))

    def _begin_saving(self, background: bool) -> None:
        trainer = self.trainer
        self.saver.finish()
        if trainer.steps_done != self.saved_step or self.needs_resave:
            state = trainer.state(
                trainer.engine.partition.unique_shards(self.world.index), self.world.index == 0
            )
            self.session.save(
                trainer.steps_done, state, trainer.tensors(), *self.contents(), self._health, background
            )
            self.saved_step, self.needs_resave, self._copying = trainer.steps_done, False, background

    def _health(self) -> Health:
        engine, spoilt = self.trainer.engine, None
        if not math.isfinite(engine.weights.master.sum().item()):
            shards = engine.state(engine.partition.updated(self.world.index))["weights"]
            spoilt = next((shard.name for shard, values in shards if not values.isfinite().all()), None)
        return Health(replicas_of_weights(engine.weights), spoilt)

    def contents(self) -> tuple[dict[str, Any], dict[str, str]]:
        """What a checkpoint of this step holds beside its tensors: the manifest's facts, and the files of text."""
        names = [tensor.name for tensor in self.trainer.engine.partition.tensors]
        facts = self.session.provenance(self.spec.recipe) | {
            "model": self.trainer.phase.model.describe(),
            "updates": dict(zip(names, self.trainer.engine.update.counts, strict=True)),
            "rule": self.trainer.objective.state_dict(),
            "progress": asdict(self.progress),
        }
        return facts, self._texts | self._hf_files

    def advance(self) -> None:
        """Move a background save on, once it is `saver.ready` on every rank."""
        self._in_folder(self.saver.advance)

    def save_best(self, val_loss: float | None) -> None:
        texts = {"tokenizer": self._texts[run_folder.TOKENIZER], **self._hf_files}
        self._in_folder(
            lambda: best_model.write(self.spec.best_path, self.trainer, val_loss, texts, self.warn)
        )
        self.progress.best_val_loss, self.progress.best_step = val_loss, self.trainer.steps_done

    def save_summary(self, summary: Mapping[str, Any]) -> None:
        self._in_folder(lambda: self.world.on_first(lambda: write_summary(self.out, summary)))
        if self.needs_resave:
            self.save(background=False)

    def _in_folder(self, write: Callable[[], object]) -> None:
        """Write in the run folder, wherever it is now, and once more if it went away meanwhile."""
        self.follow_folder()
        try:
            write()
        except RunError:
            if not self.follow_folder():
                raise
            write()

    def follow_folder(self) -> bool:
        """Returns whether the folder had been moved, or had to be mended."""
        has_saved = bool(self.saved_step) and not self.needs_resave
        found = self.world.on_first(lambda: self._folder.mend(has_saved) if self._folder else None)
        if found is None:
            return False
        with contextlib.suppress(RunError):  # a checkpoint under way has lost its place
            self.saver.finish()
        self.spec, self.out = self.spec.moved_to(Path(found)), Path(found)
        self.needs_resave = bool(self.trainer.steps_done)
        self.saver.folder = self.out / CHECKPOINTS
        if not self.world.on_first(self.spec.best_path.exists):
            self.progress.best_val_loss = self.progress.best_step = None
        return True

    def close(self) -> None:
        if self._folder:
            self._folder.close()
