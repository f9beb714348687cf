"""The exact step, for a loop that the user keeps."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from samestep.errors import UsageError
from samestep.mesh import hardware
from samestep.mesh.tree import split_evenly
from samestep.stepper import checks, noise
from samestep.stepper.checkpoints import Checkpoints, shapes_of
from samestep.stepper.evaluation import evaluate
from samestep.stepper.feed import Feed, MicroBatches, length_of
from samestep.stepper.gradients import Gradients, trainable
from samestep.stepper.isolation import OutsideState, no_collectives, variables_of
from samestep.stepper.order import LastBatch, Order
from samestep.stepper.ranks import join, meeting, warn, whole_number
from samestep.stepper.tensors import copy_from_first, state_of
from samestep.version import __version__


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
        order = Order(length_of(data), batch, micro_batch, seed, sampler, last_batch)
        source, recipe = MicroBatches(data, collate or default_collate, seed), order.recipe
        mesh = join(checks.device_of(model), self._threads, timeout)
        self._model, self._order, self._source, self._mesh = model, order, source, mesh
        self._scaler, self._outside = scaler, OutsideState(model)
        # Not a method: a cycle would keep a dropped Stepper's buffers and its folder's lock.
        self._warn = functools.partial(warn, mesh)

        facts = {"samestep version": __version__, **recipe, "threads": self._threads, **shapes_of(model)}
        with meeting(mesh, "Stepper", facts):
            fingerprints = mesh.world.together(lambda: source.fingerprint(order))
            self._compare_ranks(fingerprints)
            for _, tensor in sorted(state_of(model).items()):
                copy_from_first(mesh.world, tensor)
        mine = range(*split_evenly(order.micro_batches, mesh.size)[mesh.rank])
        self._feed = Feed(source, order, mine, workers, mesh.device)
        self._checkpoints = Checkpoints(mesh, model, recipe, fingerprints[0], self._warn)
        self._gradients: tuple[list[tuple[str, str]], Gradients] | None = None
        self._steps_done = 0
        noise.seed(mesh.device, seed, "loop", 0)

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._mesh.rank

    @property
    def ranks(self) -> int:
        """How many processes share the work."""
        return self._mesh.size

    def backward(self, function: Callable[[Any], tuple[Any, ...]], step: int) -> Any:
        """Replace each `.grad` with the gradient of the mean loss of `step`'s batch, and return that loss.

        `function(micro_batch)` returns `(loss summed over targets, count of targets)`; without autograd it
        adds a third item, the gradients of that sum by parameter name. Steps count from 0.
        If the sum is a dict of sums, its "loss" is trained on, and the result is a dict of means.

        If anything is not finite, every `.grad` is None, so that optimizers skip the step, and the result NaN.
        """
        step, mesh, seed = whole_number("step", step, 0), self._mesh, self._source.seed
        _require_function(function)
        if step < self._steps_done - 1:
            self._warn(
                f"step {step} comes after step {self._steps_done - 1}, so its samples and noise repeat. "
                "Count steps across epochs, and start from the one that resume() returns"
            )

        def run(index: int) -> Any:
            batch = self._feed.take(step, index)
            noise.seed(mesh.device, seed, "noise", step, index)
            return function(batch)

        scalers = [self._scaler, *variables_of(function).values()]
        scaled = any(isinstance(each, torch.amp.GradScaler) and each.is_enabled() for each in scalers)
        for each in scalers if scaled else ():
            if isinstance(each, torch.amp.GradScaler):
                each.scale(torch.zeros((), device=mesh.device))  # starts it on ranks that have no micro-batch

        # Parameters may have been frozen, thawed or resized since the last step.
        shapes = {name: f"trained as {p.dtype}{list(p.shape)}" for name, p in trainable(self._model).items()}
        with self._meeting("backward", {"step": step, **shapes}):
            if self._gradients is None or self._gradients[0] != [*shapes.items()]:
                self._gradients = None  # free the old buffers first
                self._gradients = [*shapes.items()], Gradients(mesh, self._model, self._order.micro_batches)
            with self._isolated(function):
                loss, metrics = self._gradients[1].compute(run, self._order.rows(step), scaled)
        self._steps_done = step + 1
        # Each rank's generators stand where its own last micro-batch left them.
        noise.seed(mesh.device, seed, "loop", step + 1)
        if math.isnan(loss) and not scaled:
            self._warn(f"step {step} has a loss or a gradient that is not finite, so it gives no gradients")
        return metrics | {"loss": loss} if metrics else loss

    def evaluate(self, function: Callable[[Any], tuple[Any, ...]], data: Any) -> Any:
        """The mean over all of `data`, in eval mode and without gradients.

        `function` is as for `backward`. If it returns a dict of sums, the result is a dict of means.
        """
        _require_function(function)
        with self._meeting("evaluate", {"len(data)": length_of(data)}), self._isolated(function):
            return evaluate(self._mesh, self._model, function, data, self._source, self._order.micro_batch)

    def save(self, folder: str | os.PathLike[str], *objects: Any, keep: int = 2) -> None:
        """Save the model and `objects`, such as an optimizer and a scheduler, once a step is complete.

        The newest `keep` checkpoints in `folder` are kept.
        """
        keep = whole_number("keep", keep, 1)
        with self._meeting("save", {"folder": os.fspath(folder), "step": self._steps_done}):
            self._checkpoints.save(Path(folder), self._steps_done, objects, keep)

    def resume(self, folder: str | os.PathLike[str], *objects: Any) -> int:
        """Load the newest intact checkpoint in `folder`, if there is one, and return the step to take next."""
        path = Path(folder)
        with self._meeting("resume", {"folder": os.fspath(folder)}):
            if path.is_file() or (path / "manifest.json").exists():
                raise UsageError(f"{path} is not a folder of checkpoints; give the one that save() was given")
            step = self._checkpoints.resume(path, objects)
        self._steps_done = self._steps_done if step is None else step
        return self._steps_done

    @contextlib.contextmanager
    def _isolated(self, function: Callable[[Any], Any]) -> Iterator[None]:
        with no_collectives(self._mesh), self._outside.watching(function, self._warn):
            yield

    def _meeting(self, method: str, facts: dict[str, Any]) -> Any:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        return meeting(self._mesh, method, facts)

    def _compare_ranks(self, fingerprints: list[str]) -> None:
        mesh = self._mesh
        gpu = str(torch.cuda.get_device_properties(mesh.device).uuid) if mesh.device.type == "cuda" else None
        gpus, platforms = zip(*mesh.world.gather_json((gpu, hardware.describe(mesh.device))), strict=True)
        if gpu and len(set(gpus)) < mesh.size:
            self._warn(
                "two ranks have their model on the same GPU, which gives the same bits but no speed. "
                "Under torchrun, move the model to the GPU that LOCAL_RANK names"
            )
        for rank in range(1, mesh.size):
            if platforms[rank] != platforms[0]:
                self._warn(
                    f"rank {rank} runs on {platforms[rank]} and rank 0 on {platforms[0]}: "
                    "on unlike platforms, the bits depend on which rank computes what"
                )
            elif fingerprints[rank] != fingerprints[0]:
                raise UsageError(
                    f"ranks 0 and {rank} have different data. Give every rank the whole dataset, and seed whatever "
                    "splits or generates it"
                )
        if mesh.size > self._order.micro_batches:
            self._warn(
                f"a step has {self._order.micro_batches} micro-batches for {mesh.size} ranks, so some ranks are idle. "
                "Use fewer ranks, or a smaller micro_batch"
            )


def _require_function(function: Any) -> None:
    if not callable(function):
        raise UsageError(
            f"give a function that takes a micro-batch and returns (sum, count), not a {type(function).__name__}: "
            "it is called for each of this rank's micro-batches"
        )
