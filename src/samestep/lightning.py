"""A Lightning strategy with the same bits on any number of ranks. See docs/reference/drop-ins.md."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from samestep.engine import noise
from samestep.engine.tensors import copy_from_first
from samestep.errors import UsageError
from samestep.objectives.function import number
from samestep.stepper.dropin import LoaderStepper, marks_of, require_private_names, with_frozen
from samestep.stepper.lightning_log import StepLog
from samestep.stepper.model import device_of, state_of
from samestep.stepper.ranks import join, warn, whole_number
from samestep.upgrade import stepper as upgrade

RECORD = "samestep"  # a key in each checkpoint

require_private_names(
    "lightning", DDPStrategy, "configure_ddp", "process_dataloader", "training_step", "backward"
)
require_private_names("lightning", LightningModule, "_on_before_batch_transfer")


class Strategy(DDPStrategy):
    """Trains with weights, losses and metrics that do not depend on the number of devices.

    `training_step` is called for each micro-batch. Its loss is taken as a mean over the rows, or over
    `count` targets if it returns `{"loss": loss, "count": count}`. Every rank runs all of validation.

    Args:
        batch: Samples in a step, over all ranks. The training loader's `batch_size` is not used.
        micro_batch: Samples in one call of `training_step`.
        seed: Decides the order of the samples, and all noise. The default is `seed_everything`'s, or 0.
        threads: CPU threads for each rank. They affect the bits.
        allow_changed_data: Resume although the samples are not those of the checkpoint's run.
        options: As for `DDPStrategy`, such as `start_method` and `timeout`.
    """

    def __init__(
        self,
        batch: int,
        micro_batch: int,
        seed: int | None = None,
        threads: int = 1,
        allow_changed_data: bool = False,
        **options: Any,
    ) -> None:
        if refused := [name for name in options if name.startswith(("ddp_comm", "model_averaging"))]:
            raise UsageError(f"{refused[0]} changes how DDP adds gradients, and samestep adds them itself")
        super().__init__(**options)
        self.batch, self.micro_batch = (
            whole_number("batch", batch, 1),
            whole_number("micro_batch", micro_batch, 1),
        )
        self.seed, self.threads = seed, whole_number("threads", threads, 1)
        self.allow_changed_data = allow_changed_data
        self._stepper: Any = None
        self._log: Any = None
        self._record: dict[str, Any] | None = None
        self._resumed: tuple[Any, Any] | None = None  # the loaded checkpoint's record, and its path
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._shown: Any = None  # what the batch's hooks were given, and its marks
        self._firsts: dict[
            str, Any
        ] = {}  # the results that have no mean, of the micro-batch that hooks are shown
        self._alone = False
        self._evaluating = contextlib.ExitStack()

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def _options(self) -> dict[str, Any]:
        return {"threads": self.threads, "timeout": self._timeout.total_seconds() if self._timeout else 600}

    def _seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed

    def setup(self, trainer: Any) -> None:
        trainer._accelerator_connector.use_distributed_sampler = False
        self._joined = join(self.root_device, **self._options())
        super().setup(trainer)

    def configure_ddp(self) -> None:
        """In place of wrapping the module: refuse what cannot be exact, and start from rank 0's weights."""
        module = self._module
        if not module.automatic_optimization:
            raise UsageError(
                "with automatic_optimization=False, training_step would step on one micro-batch's gradients. "
                "Use automatic optimization, or samestep.Stepper in a loop of your own"
            )
        if is_overridden("backward", module):
            raise UsageError("the module overrides backward(), but samestep runs each micro-batch's itself")
        if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
            raise UsageError(
                "training_step takes dataloader_iter, but it must take a batch to be given its share"
            )
        device_of(module)
        for _, tensor in sorted(state_of(module).items()):
            copy_from_first(self._joined.world, tensor)

    def process_dataloader(self, dataloader: Any) -> object:
        if not self._module.trainer.training:
            if isinstance(getattr(dataloader, "sampler", None), DistributedSampler):
                raise UsageError(
                    "remove the DistributedSampler: every rank evaluates all samples, to be exact"
                )
            return dataloader
        self._log = StepLog(self._module)
        self._stepper = LoaderStepper(
            self._module,
            dataloader,
            lambda: [self, self._log],
            batch=self.batch,
            micro_batch=self.micro_batch,
            seed=self._seed(),
            scaler=getattr(self.precision_plugin, "scaler", None),
            **self._options(),
        )
        self._record = self._stepper.record(
            same_data=not self._module.trainer.reload_dataloaders_every_n_epochs
        )
        return _Clock(self, dataloader)

    def on_train_start(self) -> None:
        super().on_train_start()
        if not isinstance(self._module.trainer.train_dataloader, _Clock):
            raise UsageError(
                "training takes one DataLoader, so that a step has one batch. Join them in one dataset"
            )
        if self._resumed:
            saved, path = self._resumed
            self._stepper.require_same_run(saved, self._record, path, self.allow_changed_data)
            self._catch_up_on_plateau(saved or {})
            _close_finished_epoch(self._module.trainer.fit_loop)

    def _catch_up_on_plateau(self, saved: Mapping[str, Any]) -> None:
        """Take the step of ReduceLROnPlateau that a straight run took after writing the checkpoint."""
        trainer = self._module.trainer
        loop = trainer.fit_loop.epoch_loop
        if not _plateau_monitors(trainer) or not loop.batch_progress.is_last_batch:
            return
        if "plateau" not in saved:
            warn(
                self._joined,
                "this checkpoint was written before its epoch's metrics were final, so the run may lack a step of "
                "ReduceLROnPlateau and part from a straight run. Save at the end of an epoch to avoid that",
            )
        elif saved["plateau"]:
            trainer.callback_metrics.update(
                {name: torch.tensor(value, dtype=torch.float64) for name, value in saved["plateau"].items()}
            )
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def on_train_end(self) -> None:
        super().on_train_end()
        self._stepper.require_same_weights()

    def teardown(self) -> None:
        self._evaluating.close()
        self._firsts = {}
        self._stepper = self._log = self._resumed = self._shown = None
        super().teardown()

    # One step

    def _step(self) -> int:
        """The Stepper's number for this step. Under `limit_train_batches` it skips the rest of each epoch."""
        trainer = self._module.trainer
        if trainer.reload_dataloaders_every_n_epochs or trainer.fit_loop._skip_backward:
            # Epochs may differ in length, or take no step at all, as the last of StochasticWeightAveraging.
            epoch, place = trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.processed
        else:  # Lightning's own count of epochs goes wrong when max_steps has cut one short
            epoch, place = divmod(trainer.global_step, trainer.num_training_batches)
        return epoch * self._stepper.steps_per_epoch + place

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        batch = super().batch_to_device(batch, device, dataloader_idx)
        if self._module.trainer.training and not self._alone:
            self._shown = batch, marks_of(batch)
            # The ranks' transfer hooks have drawn for different micro-batches.
            noise.seed(self._joined.device, self._seed(), "hooks", self._step())
        return batch

    def training_step(self, batch: Any, *rest: Any) -> Any:
        module, scaler, step = self._module, getattr(self.precision_plugin, "scaler", None), self._step()
        # StochasticWeightAveraging sets it for an epoch of forward passes, to measure BatchNorm's statistics.
        if module.trainer.accumulate_grad_batches != 1 and not module.trainer.fit_loop._skip_backward:
            raise UsageError(
                "accumulate_grad_batches counts per device. Leave it out: `batch` takes its place"
            )
        if marks_of(self._shown[0]) != self._shown[1]:
            raise UsageError(
                "on_train_batch_start changed the batch, but it is shown only a copy of one micro-batch. "
                "Change the samples in on_after_batch_transfer or in training_step"
            )
        self._firsts = {}
        run = super().training_step

        def summed_loss(micro_batch: Any) -> tuple[Any, float]:
            micro_batch = module._on_before_batch_transfer(self.precision_plugin.convert_input(micro_batch))
            output = run(self.batch_to_device(micro_batch), *rest)
            output = dict(output) if isinstance(output, Mapping) else {"loss": output}
            loss, count = output.pop("loss", None), number("count", output.pop("count", self._stepper.rows))
            self._log.end_micro_batch(0 if loss is None else count)
            if loss is None:
                return 0.0, 0
            total = loss.to(torch.promote_types(loss.dtype, torch.float32)) * count
            sums = {"loss": scaler.scale(total) if scaler else total}
            for name, value in output.items():
                if isinstance(value, float) or (isinstance(value, Tensor) and not value.dim()):
                    sums[name] = value * count
                else:
                    self._firsts.setdefault(name, value)
            return sums if len(sums) > 1 else sums["loss"], count

        with self._as_one_process(), self._log.collecting():
            means = self._stepper.backward(summed_loss, step)
        means = means if isinstance(means, dict) else {"loss": means}
        means["loss"] /= scaler.get_scale() if scaler else 1
        with patch.object(self, "reduce", _unchanged):  # Lightning keeps this one for the epoch's end
            self._log.replay(self._joined)
        # Held back until `backward`, since Lightning calls zero_grad in between.
        self._gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
        for parameter, _ in self._gradients:
            parameter.grad = None
        return self._firsts | {
            name: torch.tensor(mean, device=self.root_device) for name, mean in means.items()
        }

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.precision_plugin.pre_backward(closure_loss, self._module)
        while self._gradients:
            parameter, gradient = self._gradients.pop()
            parameter.grad = gradient
        return self.precision_plugin.post_backward(closure_loss, self._module)

    # Within a micro-batch and in evaluation, a rank has all that there is to reduce or gather.

    @contextlib.contextmanager
    def _as_one_process(self) -> Iterator[None]:
        self._alone = True
        try:
            yield
        finally:
            self._alone = False

    def _has_everything(self) -> bool:
        return self._alone or (
            not self._module.trainer.training and self._module.trainer.state.stage is not None
        )

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if self._has_everything() else super().reduce(tensor, *args, **kwargs)

    def all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor[None] if self._has_everything() else super().all_gather(tensor, *args, **kwargs)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self._joined.world.gather_json(bool(decision))
        return min(votes) if all else max(votes)

    def on_validation_start(self) -> None:
        # Or torchmetrics would count each sample once for each rank.
        for metric in self._module.modules():
            if isinstance(metric, Metric):
                self._evaluating.enter_context(patch.object(metric, "distributed_available_fn", bool))
        self._evaluating.enter_context(noise.undisturbed(self._joined.device))
        noise.seed(self._joined.device, self._seed(), "evaluation")

    def on_validation_end(self) -> None:
        self._evaluating.close()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    # Checkpoints

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._stepper:
            self._stepper.require_same_weights()
        if self._record:
            checkpoint[RECORD] = with_frozen(self._record, self._module) | _pending_plateau_step(
                self._module.trainer
            )
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        stored = checkpoint.get(RECORD)
        self._resumed = stored and upgrade.record(stored, checkpoint_path), checkpoint_path
        return checkpoint


def _plateau_monitors(trainer: Any) -> list[str]:
    return [config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]


def _pending_plateau_step(trainer: Any) -> dict[str, Any]:
    """Lightning steps ReduceLROnPlateau after it has saved an epoch. Record the metrics for that, if they are final."""
    epochs, metrics = trainer.fit_loop.epoch_progress.current, trainer.callback_metrics
    if epochs.processed < epochs.started:
        return {}
    pending = _plateau_monitors(trainer) if epochs.completed < epochs.processed else []
    return {"plateau": {name: float(metrics[name]) for name in pending if name in metrics}}


def _close_finished_epoch(loop: Any) -> None:
    """Resumed under `max_steps` from an epoch's end, Lightning would add a step to that epoch, and schedule twice."""
    epochs = loop.epoch_progress.current
    if epochs.processed == epochs.started and loop.epoch_loop.batch_progress.is_last_batch:
        epochs.completed = epochs.processed
        loop.on_iteration_done()  # so that it is no longer restarting
        loop.epoch_loop.on_iteration_done()


def _unchanged(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


class _Clock:
    """Stands in for the training loader. Each item is a copy of one micro-batch, for hooks to look at."""

    def __init__(self, strategy: Strategy, loader: Any) -> None:
        self._strategy, self.dataset, self.batch_size = strategy, loader.dataset, strategy.batch
        self._steps = strategy._stepper.steps_per_epoch

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        return (self._strategy._stepper.peek(self._strategy._step()) for _ in range(len(self)))

    # There is no state, but without these Lightning warns that it cannot resume within an epoch.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
