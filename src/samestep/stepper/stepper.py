"""The exact step, for a loop that the user keeps."""

import contextlib
import functools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from samestep.engine import guards, noise
from samestep.engine.evaluation import evaluate
from samestep.engine.objective import Objective
from samestep.engine.tensors import copy_from_first, to_device
from samestep.errors import UsageError
from samestep.mesh.tree import split_evenly
from samestep.objectives.function import FunctionObjective, Samples, means_of
from samestep.stepper.checkpoints import Checkpoints
from samestep.stepper.feed import Feed, MicroBatches, fetch, length_of
from samestep.stepper.gradients import Gradients
from samestep.stepper.model import device_of, keep_4_bit_scales, shapes_of, state_of, trainable
from samestep.stepper.order import LastBatch, Order
from samestep.stepper.ranks import compare_ranks, join, require_same_call, warn, whole_number
from samestep.stepper.rehearsal import TRIALS, Rehearsals
from samestep.stepper.sharding import Sharding, optimizer_config
from samestep.version import __version__

Function = Callable[[Any], tuple[Any, ...]]  # a micro-batch -> (sum, count)
NO_SCALER = (
    "the Stepper's optimizers take no GradScaler, since they compute in fp32 or bf16, which need none. "
    "Remove the scaler, or keep your own optimizer and call backward()"
)


class Stepper:
    """Gives a model gradients that are the same bits on any number of ranks.

    Making one joins the job that started the process, if any; copies rank 0's weights to the other ranks;
    pins the process to `threads`; and seeds the global generators. Every rank must make the same calls.

    Args:
        model: Everything that is trained, unwrapped, on the CPU or on this rank's GPU.
        data: Anything with `len()` and `data[i]`.
        batch: Samples in a step, over all ranks.
        micro_batch: Samples in one call of your function. It affects the bits; the ranks do not.
        seed: Decides the order of the samples, and all noise.
        collate: Turns a list of samples into a micro-batch. The default is the DataLoader's.
        sampler: Gives one epoch's indices into `data`. The default is a new shuffle for each epoch.
        last_batch: Whether an epoch's last batch is filled from the next epoch, left short, or dropped.
        scaler: The GradScaler that scales your loss, if any, which must be shown gradients that overflow.
            It cannot go with `optimizer`.
        optimizer: "adamw", "lamb", "muon" or "sgd". The Stepper then holds the weights, and `step` trains them.
        optimizer_options: Its `wd`, `clip`, `betas`, `adam_eps`, `momentum` and `bias_correction`.
        zero: With `optimizer`, 1 shards its state, 2 also the gradients, and 3 also the weights.
        bf16: With `optimizer`, the model computes in bf16, and fp32 master weights are updated.
        workers: Processes for each rank that read training samples ahead.
        threads: CPU threads for each rank. They affect the bits.
        timeout: Seconds that a rank waits for the others.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        batch: int,
        micro_batch: int,
        seed: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        sampler: Iterable[int] | None = None,
        last_batch: LastBatch = "fill",
        scaler: torch.amp.GradScaler | None = None,
        optimizer: str | None = None,
        optimizer_options: Mapping[str, Any] | None = None,
        zero: int = 0,
        bf16: bool = False,
        workers: int = 0,
        threads: int = 1,
        timeout: float = 600,
    ) -> None:
        batch, micro_batch = whole_number("batch", batch, 1), whole_number("micro_batch", micro_batch, 1)
        seed, workers = whole_number("seed", seed), whole_number("workers", workers, 0)
        self._threads = whole_number("threads", threads, 1)
        if micro_batch > batch:
            raise UsageError(f"micro_batch is a part of the batch, so {micro_batch} cannot exceed {batch}")
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
        if zero not in range(4):
            raise UsageError(f"zero must be 0, 1, 2 or 3, not {zero!r}")
        if optimizer is None and (zero or bf16 or optimizer_options):
            raise UsageError(
                'zero, bf16 and optimizer_options need one of our optimizers, such as optimizer="adamw"'
            )
        self._scaler = scaler if scaler and scaler.is_enabled() else None
        if optimizer and self._scaler:
            raise UsageError(NO_SCALER)
        config = None if optimizer is None else optimizer_config(optimizer, optimizer_options or {})
        order = Order(length_of(data), batch, micro_batch, seed, sampler, last_batch)
        source, recipe = MicroBatches(data, collate or default_collate, seed), order.recipe
        mesh = join(device_of(model), self._threads, timeout)
        keep_4_bit_scales(model)
        self._model, self._order, self._mesh = model, order, mesh
        # Not a method: a cycle would keep a dropped Stepper's buffers and its folder's lock.
        self._warn = functools.partial(warn, mesh)

        facts = {"samestep version": __version__, **recipe, "threads": self._threads, **shapes_of(model)}
        facts |= {"optimizer": repr(config), "zero": zero, "bf16": bf16}
        with require_same_call(mesh, "Stepper", facts):
            fingerprints = mesh.world.together(lambda: source.hash_first(order))
            compare_ranks(mesh, fingerprints, order.micro_batches)
            for _, tensor in sorted(state_of(model).items()):
                copy_from_first(mesh.world, tensor)
        mine = range(*split_evenly(order.micro_batches, mesh.size)[mesh.rank])
        self._feed = Feed(source, order, mine, workers, mesh.device)
        self._sharding = Sharding(mesh, model, self._feed, config, zero, bool(bf16)) if config else None
        self._checkpoints = Checkpoints(mesh, model, self._feed, fingerprints[0], self._warn, self._sharding)
        self._gradients: Gradients | None = None
        self._rehearsals = Rehearsals(mesh, model, self._feed, zero, timeout)
        self._rehearsals.uses_scaler = bool(self._scaler)
        self._steps_done = 0
        self.grad_norm = math.nan  # of the last `step`, before clipping
        noise.seed(mesh.device, seed, "loop", 0)

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._mesh.rank

    @property
    def ranks(self) -> int:
        """How many processes share the work."""
        return self._mesh.size

    def backward(self, function: Function | Objective[Any], step: int) -> Any:
        """Replace each `.grad` with the gradient of the mean loss of `step`'s batch, and return that loss.

        `function(micro_batch)` returns `(loss summed over targets, count of targets)`; without autograd it
        adds a third item, the gradients of that sum by parameter name. Steps count from 0.
        If the sum is a dict of sums, its "loss" is trained on, and the result is a dict of means.

        If anything is not finite, every `.grad` is None, so that optimizers skip the step, and the result NaN.
        """
        if self._sharding:
            raise UsageError("this Stepper has an optimizer of its own, so call step(function, step, lr)")
        step = self._begin(function, step)
        if self._scaler:  # start it, also on a rank that has no micro-batch
            self._scaler.scale(torch.zeros((), device=self._mesh.device))
        # Parameters may have been frozen, thawed or resized since the last step.
        facts = {name: f"trained as {p.dtype}{list(p.shape)}" for name, p in trainable(self._model).items()}
        with self._call("backward", {"step": step, **facts}):
            if self._gradients is None or not self._gradients.fits(self._model):
                self._gradients = None  # free the old buffers first
                self._gradients = Gradients(self._mesh, self._model, self._feed)
            with self._guarded(self._gradients, function, step):
                scaled = self._rehearsals.uses_scaler
                loss, metrics = self._gradients.compute(step, scaled)
        return self._end(function, step, loss, metrics, skipped=math.isnan(loss) and not scaled)

    def step(self, function: Function | Objective[Any], step: int, lr: float) -> Any:
        """With `optimizer=`: add the gradients, clip them and update the weights. The rest is as for `backward`."""
        if not self._sharding:
            raise UsageError(
                'step() needs an optimizer, such as optimizer="adamw". With your own, call backward()'
            )
        if not isinstance(lr, numbers.Real | torch.Tensor) or not 0 <= float(lr) < math.inf:
            raise UsageError(f"lr must be a finite number of at least 0, not {lr!r}")
        step = self._begin(function, step)
        with (
            self._call("step", {"step": step, "lr": float(lr)}),
            self._guarded(self._sharding, function, step),
        ):
            loss, metrics, self.grad_norm = self._sharding.step(step, float(lr))
        return self._end(function, step, loss, metrics, skipped=math.isnan(loss))

    def _begin(self, function: Any, step: int) -> int:
        if not isinstance(function, Objective):
            _require_function(function)
        if (step := whole_number("step", step, 0)) < self._steps_done - 1:
            self._warn(
                f"step {step} comes after step {self._steps_done - 1}, so its samples and noise repeat. "
                "Count steps across epochs, and start from the one that resume() returns"
            )
        return step

    def _end(self, function: Any, step: int, loss: float, metrics: dict[str, float], skipped: bool) -> Any:
        self._steps_done = step + 1
        # Each rank's generators stand where its own last micro-batch left them.
        noise.seed(self._mesh.device, self._feed.source.seed, "loop", step + 1)
        if skipped:
            self._warn(f"step {step} has a loss or a gradient that is not finite, so it gives no gradients")
        if isinstance(function, Objective) and (advice := function.advice()):
            self._warn(advice)
        return metrics | {"loss": loss} if metrics else loss

    def evaluate(self, function: Function, data: Any) -> Any:
        """The mean over all of `data`, in eval mode and without gradients.

        `function` is as for `backward`. If it returns a dict of sums, the result is a dict of means.
        """
        _require_function(function)
        mesh, source, rows = self._mesh, self._feed.source, self._order.micro_batch
        each_pass = self._sharding.sharded.one_pass if self._sharding else contextlib.nullcontext
        objective, passes = FunctionObjective(self._model, {}), -(-length_of(data) // rows)
        objective.function = function

        def indices(index: int) -> list[int]:
            return list(range(len(data))[index * rows :][:rows])

        def compute(index: int) -> dict[str, float]:
            batch = fetch(data, indices(index), source.collate, source.seed, "evaluation data", index)
            noise.seed(mesh.device, source.seed, "evaluation noise", index)
            return objective.evaluate(to_device(Samples(batch, len(indices(index))), mesh.device))

        with (
            self._call("evaluate", {"len(data)": len(data)}),
            guards.no_collectives(mesh),
            noise.undisturbed(mesh.device),
        ):
            tried = [indices(trial % passes) for trial in range(TRIALS)]
            self._rehearsals.before_evaluation(objective, data, tried, each_pass)
            totals = evaluate(mesh, self._model, passes, compute, each_pass)
        if not totals["targets"]:
            raise UsageError(
                "there is nothing to take a mean of: the function's count was 0 for all of the data"
            )
        return means_of(totals) or totals["loss"] / totals["targets"]

    def state_dict(self) -> dict[str, Any]:
        """On rank 0 the model's `state_dict`, with whole fp32 master weights if there are any. Elsewhere empty."""
        with self._call("state_dict", {}):
            whole = self._sharding.whole_parameters() if self._sharding else {}
            state = self._model.state_dict(keep_vars=True) if self.rank == 0 else {}
        # By identity, so that tied tensors stay one.
        values = {id(tensor): whole.get(name, tensor.detach()) for name, tensor in state_of(state).items()}
        return {name: values.get(id(value), value) for name, value in state.items()}

    def save(self, folder: str | os.PathLike[str], *objects: Any, keep: int = 2) -> None:
        """Save the model and `objects`, such as an optimizer and a scheduler, once a step is complete.

        The newest `keep` checkpoints in `folder` are kept.
        """
        keep = whole_number("keep", keep, 1)
        with self._call("save", {"folder": os.fspath(folder), "step": self._steps_done}):
            self._checkpoints.save(Path(folder), self._steps_done, objects, keep)

    def resume(self, folder: str | os.PathLike[str], *objects: Any, allow_changed_data: bool = False) -> int:
        """Load the newest intact checkpoint in `folder`, if there is one, and return the step to take next.

        Other samples than the checkpoint's run had are refused, unless `allow_changed_data`.
        """
        path = Path(folder)
        with self._call("resume", {"folder": os.fspath(folder)}):
            if path.is_file() or (path / "manifest.json").exists():
                raise UsageError(f"{path} is not a folder of checkpoints; give the one that save() was given")
            step = self._checkpoints.resume(path, objects, allow_changed_data)
        self._steps_done = self._steps_done if step is None else step
        return self._steps_done

    @contextlib.contextmanager
    def _guarded(self, half: Gradients | Sharding, function: Any, step: int) -> Iterator[None]:
        """Give the objective `function` for the block's step, and rehearse it first if that is due."""
        half.objective.function = function
        try:
            with guards.no_collectives(self._mesh):
                self._rehearsals.before_step(half.accumulator, half.objective, step)
                if self._sharding and self._rehearsals.uses_scaler:
                    raise UsageError(NO_SCALER)
                yield
        finally:
            half.objective.function = None  # it may refer to the Stepper, and a cycle would keep that alive

    @contextlib.contextmanager
    def _call(self, method: str, facts: dict[str, Any]) -> Iterator[None]:
        """Around each public method: pin the threads, and check that all ranks are in it with the same `facts`."""
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        sharding = self._sharding.in_use() if self._sharding else contextlib.nullcontext()
        with sharding, require_same_call(self._mesh, method, facts):
            yield


def _require_function(function: Any) -> None:
    if not callable(function):
        raise UsageError(
            f"give a function that takes a micro-batch and returns (sum, count), not a {type(function).__name__}: "
            "it is called for each of this rank's micro-batches"
        )
