"""`transformers.Trainer` with the same bits on any number of ranks. See docs/reference/drop-ins.md."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LengthGroupedSampler, get_length_grouped_indices

from samestep import files
from samestep.engine import noise
from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.stepper.dropin import LoaderStepper, from_rank, require_private_names, with_frozen
from samestep.stepper.feed import fetch
from samestep.stepper.model import keep_4_bit_scales
from samestep.stepper.ranks import join, whole_number
from samestep.upgrade import stepper as upgrade

RECORD = "samestep.json"  # in each checkpoint
IGNORE = -100  # a label that does not count

require_private_names(
    "transformers",
    transformers.Trainer,
    *("_inner_training_loop", "_get_train_sampler", "_get_num_items_in_batch", "_track_num_input_tokens"),
    *("_save_checkpoint", "_save_rng_state", "_load_rng_state", "create_accelerator_and_postprocess"),
    *(
        "get_total_train_batch_size",
        "get_train_dataloader",
        "training_step",
        "evaluation_loop",
        "prediction_step",
    ),
)
require_private_names("accelerate", PartialState, "_shared_state")


def _refusals(args: Any) -> dict[str, tuple[Any, str]]:
    """For each setting that cannot be exact: whether it is on, and why."""
    reorders = "it adds gradients in an order that depends on the ranks"
    optimizer = getattr(args.optim, "value", args.optim)
    return {
        "gradient_accumulation_steps": (
            args.gradient_accumulation_steps > 1,
            "it counts per device. `batch` takes its place, and gradients are accumulated as needed",
        ),
        "deepspeed": (args.deepspeed, reorders),
        "fsdp": (args.fsdp, reorders),
        "parallelism_config": (args.parallelism_config, reorders),
        "auto_find_batch_size": (args.auto_find_batch_size, "the micro-batch would depend on free memory"),
        "torch_compile": (args.torch_compile, "its kernels depend on which shapes a rank has seen before"),
        "ignore_data_skip": (args.ignore_data_skip, "a step's samples follow from its number"),
        "enable_jit_checkpoint": (
            args.enable_jit_checkpoint,
            "each rank would save when its own signal came",
        ),
        "activation_offloading": (getattr(args, "activation_offloading", False), "it owns the backward pass"),
        "sync_ref_model": (
            getattr(args, "sync_ref_model", False),
            "no checkpoint holds the reference model, so a resumed run would have another",
        ),
        f"optim={optimizer}": (
            "lomo" in optimizer or "layerwise" in optimizer,
            "it updates weights during the backward pass, before the gradients have been added",
        ),
    }


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Make Accelerate act as in a single process: no DDP, no sharded loader, no gather, no scaling by ranks."""
    one = {"distributed_type": DistributedType.NO, "num_processes": 1}
    states = PartialState._shared_state, AcceleratorState._shared_state
    before = [{key: state[key] for key in one} for state in states]
    for state in states:
        state.update(one)
    try:
        yield
    finally:
        for state, old in zip(states, before, strict=True):
            state.update(old)


class _GroupedByLength:
    """The stock Trainer's `group_by_length` order for a batch of `batch`, as a function of the epoch.

    The stock one draws from the global generator, so the two agree until anything else draws from that.
    """

    def __init__(self, lengths: list[int], batch: int, seed: int) -> None:
        self.lengths, self.batch, self.seed, self.epoch = lengths, batch, seed, 0

    def __len__(self) -> int:
        return len(self.lengths)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed)
        for epoch in range(self.epoch + 1):
            torch.empty((), dtype=torch.int64).random_(generator=generator)  # a loader's seed for its workers
            if epoch < self.epoch:
                torch.randperm(len(self), generator=generator)
        return iter(get_length_grouped_indices(self.lengths, self.batch, generator=generator))


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose weights, losses and metrics do not depend on the number of ranks.

    `training_step`, `compute_loss` and `prediction_step` each see one micro-batch, as in a single process.

    Args:
        batch: Samples in a step, over all ranks. `per_device_train_batch_size` is the micro-batch.
        threads: CPU threads for each rank. They affect the bits.
        allow_changed_data: Resume although the samples are not those of the checkpoint's run.
    """

    def __init__(
        self, *args: Any, batch: int, threads: int = 1, allow_changed_data: bool = False, **kwargs: Any
    ) -> None:
        self.batch, self.threads = whole_number("batch", batch, 1), whole_number("threads", threads, 1)
        super().__init__(*args, **kwargs)
        self.allow_changed_data = allow_changed_data
        self._stepper: Any = None
        self._record: dict[str, Any] = {}
        self._groups_by_micro_batch = False  # as a stored run of version 1 did, and goes on doing

    def create_accelerator_and_postprocess(self) -> None:
        for name, (on, reason) in _refusals(self.args).items():
            if on:
                raise UsageError(f"samestep's Trainer cannot be exact with {name}: {reason}. Leave it out")
        if self.args.n_gpu > 1:
            raise UsageError(
                "this process sees several GPUs, so the Trainer would use DataParallel, which cannot be exact. "
                "Start one rank for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES"
            )
        super().create_accelerator_and_postprocess()
        accelerator: Any = self.accelerator
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise UsageError(
                "samestep's Trainer cannot be exact under Accelerate's FSDP or DeepSpeed launchers"
            )
        accelerator.dataloader_config.dispatch_batches = False
        accelerator.prepare_model = alone()(accelerator.prepare_model)
        accelerator.prepare_data_loader = alone()(accelerator.prepare_data_loader)

    def _mesh(self) -> Mesh:
        mesh = join(torch.empty(0, device=self.args.device).device, self.threads, self.args.ddp_timeout)
        keep_4_bit_scales(self.model)  # type: ignore[arg-type]
        if mesh.size != self.args.world_size:
            raise UsageError(
                f"the job has {mesh.size} ranks, but the Trainer counts {self.args.world_size}. "
                "Start it with torchrun, and without GPUs set use_cpu=True"
            )
        return mesh

    # Training

    def get_total_train_batch_size(self, args: Any) -> int:
        return self.batch

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        if type(sampler) is LengthGroupedSampler and not self._groups_by_micro_batch:
            return _GroupedByLength(sampler.lengths, self.batch, self.args.seed)
        return sampler

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._mesh()
        checkpoint = kwargs.get("resume_from_checkpoint")
        saved = _read_record(Path(checkpoint, RECORD)) if checkpoint else None
        self._groups_by_micro_batch = bool(saved and saved["groups_by_micro_batch"])
        loader = self.get_train_dataloader()
        self._stepper = stepper = LoaderStepper(
            self.model,  # type: ignore[arg-type]
            loader,
            lambda: [self, self.state],
            batch=self.batch,
            micro_batch=self.args.per_device_train_batch_size,
            seed=self.args.seed,
            scaler=self.accelerator.scaler,
            threads=self.threads,
            timeout=self.args.ddp_timeout,
        )
        self._record = stepper.record() | {"groups_by_micro_batch": self._groups_by_micro_batch}
        self._record["recipe"] = self._record["recipe"] | self._own_recipe(stepper.mesh)
        if checkpoint:
            stepper.require_same_run(saved, self._record, checkpoint, self.allow_changed_data)
        tick = {getattr(self.model, "main_input_name", "input_ids"): torch.zeros(0)}
        # With a generator of its own, so that starting an epoch draws nothing from the global one.
        clock: Any = DataLoader([tick] * stepper.steps_per_epoch, batch_size=1, generator=torch.Generator())  # type: ignore[arg-type]
        count_examples = self.num_examples
        try:
            # On the instance, so that a subclass's own methods still get the real data.
            with patch.multiple(
                self,
                get_train_dataloader=lambda: clock,
                num_examples=lambda which: count_examples(loader if which is clock else which),
                training_step=functools.partial(self._whole_step, self.training_step),
            ):
                output = super()._inner_training_loop(*args, **kwargs)
            stepper.require_same_weights()
            return output
        finally:
            self._stepper = None

    def _own_recipe(self, mesh: Mesh) -> dict[str, str]:
        """Collective: what a resumed run must have as before, beside the Stepper's recipe and the frozen weights."""
        return {}

    def _whole_step(self, training_step: Any, model: nn.Module, *clock: Any) -> Tensor:
        """Run `training_step` on this rank's micro-batches, and leave the whole batch's gradients."""
        step, scaler = self.state.global_step, self.accelerator.scaler
        losses: list[Tensor] = []
        if self._stepper.is_idle(step):  # do what `training_step` would have done
            model.train()
            getattr(self.optimizer, "train", bool)()

        def summed_loss(inputs: Any) -> tuple[Tensor, float]:
            self.current_flos += self.floating_point_ops(inputs)
            self._track_num_input_tokens(inputs)
            items = self._get_num_items_in_batch([inputs], self.args.device)
            count = _count(items, inputs.get("labels"), self._stepper.rows)
            # Told that the micro-batch is all there is, any loss is a mean over it.
            training_step(model, inputs, items if items is None or count else items + 1)
            if len(losses) != 1:
                raise UsageError("training_step must call self.accelerator.backward(loss) exactly once")
            total = losses.pop().float() * count
            return scaler.scale(total) if scaler else total, count

        with (
            self._joining_metrics(self._stepper.mesh),
            alone(),
            patch.object(self.accelerator, "backward", lambda loss, **options: losses.append(loss)),
        ):
            loss = self._stepper.backward(summed_loss, step)
        # The Trainer logs the ranks' mean of this sum, which has no rounding if there are bits to spare.
        self._tr_loss = self._tr_loss.double()
        return torch.tensor(loss / (scaler.get_scale() if scaler else 1), device=self.args.device).float()

    @contextlib.contextmanager
    def _joining_metrics(self, mesh: Mesh) -> Iterator[None]:
        """Collective: make what the block counts on each rank count on all."""
        before = self.state.num_input_tokens_seen
        yield
        if self.args.include_num_input_tokens_seen != "no":
            seen = mesh.world.gather_json(self.state.num_input_tokens_seen - before)
            self.state.num_input_tokens_seen = before + sum(seen)

    # Evaluation

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Every rank runs a single process's loop, but they take turns at computing its batches."""
        mesh, seed, predict = self._mesh(), self.args.seed, self.prediction_step
        preprocess: Any = self.preprocess_logits_for_metrics
        numbers = itertools.count()
        batches: list[list[int]] = []
        mine = None

        def compute(index: int, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            with noise.undisturbed(mesh.device):
                if batches:
                    data, collate = dataloader.dataset, dataloader.collate_fn
                    inputs = fetch(data, batches[index], collate, seed, "evaluation data", index)
                noise.seed(mesh.device, seed, "evaluation noise", index)
                loss, logits, labels = predict(model, inputs, *args, **kwargs)
                return (
                    loss,
                    preprocess(logits, labels) if preprocess and logits is not None else logits,
                    labels,
                )

        def take_turns(*args: Any, **kwargs: Any) -> Any:
            nonlocal mine
            index = next(numbers)
            if not batches:  # a stream cannot be read ahead by position, so every rank computes all of it
                return compute(index, *args, **kwargs)
            if index % mesh.size == 0:
                with self._joining_metrics(mesh):
                    if index + mesh.rank < len(batches):
                        mine = compute(index + mesh.rank, *args, **kwargs)
            return from_rank(mesh, index % mesh.size, mine)

        with (
            alone(),
            noise.undisturbed(mesh.device),
            patch.multiple(self, prediction_step=take_turns, preprocess_logits_for_metrics=None),
        ):
            noise.seed(mesh.device, seed, "evaluation")
            if not isinstance(dataloader.dataset, torch.utils.data.IterableDataset):
                batches += dataloader.batch_sampler or ()
            return super().evaluation_loop(dataloader, *args, **kwargs)

    # Checkpoints

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._stepper:
            self._stepper.require_same_weights()
        super()._save_checkpoint(*args, **kwargs)
        self._mesh().world.barrier()  # another rank may be about to load it as the best

    def _save_rng_state(self, output_dir: str) -> None:
        """One state for any number of ranks: between steps, all ranks' generators are alike."""
        if self.args.should_save:
            with alone():
                super()._save_rng_state(output_dir)
            if self._stepper:
                files.write_text(
                    Path(output_dir, RECORD),
                    json.dumps(with_frozen(self._record, self.accelerator.unwrap_model(self.model))),
                )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with alone():
            super()._load_rng_state(checkpoint)


def _read_record(path: Path) -> Any:
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise UsageError(
            f"{path} is damaged ({error}). Remove it to resume without checking the recipe"
        ) from error
    return stored and upgrade.record(stored, path)


def _count(items: Any, labels: Any, rows: int) -> float:
    """How many targets a micro-batch's loss is a mean over. `items` is the Trainer's own count, if it has one."""
    if items is not None:
        return float(items)
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        return float((labels != IGNORE).sum())
    return rows
