"""Which samples each micro-batch of each step holds."""

import copy
import operator
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from samestep.data.batches import Shuffle
from samestep.engine import noise
from samestep.errors import UsageError
from samestep.seeds import seed_of

LastBatch = Literal["fill", "short", "drop"]


class SamplerOrder:
    """A user's sampler as an endless order, with each epoch drawn from its number alone."""

    def __init__(self, sampler: Any, samples: int, seed: int) -> None:
        if not (hasattr(sampler, "__len__") and hasattr(sampler, "__iter__")) or not len(sampler):
            raise UsageError(
                "the sampler must have a len() above 0 and give one epoch's indices each time it is iterated, "
                f"which this {type(sampler).__name__} does not"
            )
        if isinstance(sampler, DistributedSampler):
            raise UsageError(
                "a DistributedSampler makes the order depend on the ranks. Remove it, or use a RandomSampler: "
                "samestep shares out the samples"
            )
        self.sampler, self.samples, self.seed, self.count = sampler, samples, seed, len(sampler)
        self._epoch, self._indices = 0, self._draw(0)
        if not np.array_equal(self._indices, self._draw(0)):
            raise UsageError(
                "the sampler gave two different orders for one epoch, so a resumed run would not repeat them. "
                "Draw from the global generators of torch, numpy.random or random, or from set_epoch()'s number"
            )

    def _draw(self, epoch: int) -> np.ndarray:
        sampler = self.sampler
        if isinstance(own := getattr(sampler, "generator", None), torch.Generator):
            sampler = copy.copy(sampler)
            sampler.generator = torch.Generator(own.device).manual_seed(seed_of(own.initial_seed(), epoch))
        with noise.undisturbed(noise.CPU):
            noise.seed(noise.CPU, self.seed, "order", epoch)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            drawn = [*sampler]
        try:
            indices = np.fromiter(map(operator.index, drawn), np.int64)
        except TypeError as error:
            raise UsageError(
                f"the sampler must give single indices, not batches or keys ({error})"
            ) from error
        if len(indices) != self.count:
            raise UsageError(
                f"the sampler gave {len(indices)} indices in epoch {epoch}, but its len() was {self.count}"
            )
        if len(outside := indices[(indices < 0) | (indices >= self.samples)]):
            raise UsageError(
                f"the sampler gave the index {outside[0]}, but the data has {self.samples} samples"
            )
        return indices

    def at(self, start: int, stop: int) -> np.ndarray:
        runs = []
        for epoch in range(start // self.count, -(-stop // self.count)):
            if epoch != self._epoch:
                self._epoch, self._indices = epoch, self._draw(epoch)
            runs.append(self._indices[max(start - epoch * self.count, 0) : stop - epoch * self.count])
        return np.concatenate(runs)


class Order:
    """Cuts an endless order of samples into steps, and steps into micro-batches. Steps count from 0."""

    def __init__(
        self, samples: int, batch: int, micro_batch: int, seed: int, sampler: Any, last_batch: LastBatch
    ) -> None:
        if last_batch not in get_args(LastBatch):
            raise UsageError(f'last_batch must be "fill", "short" or "drop", not {last_batch!r}')
        self.batch, self.micro_batch, self.last_batch = batch, micro_batch, last_batch
        self.micro_batches = -(-batch // micro_batch)
        self._order = Shuffle(samples, seed) if sampler is None else SamplerOrder(sampler, samples, seed)
        epoch = self._order.count
        self.steps_per_epoch = epoch // batch if last_batch == "drop" else -(-epoch // batch)
        if not self.steps_per_epoch:
            raise UsageError(
                f"an epoch has {epoch} samples, so dropping its last batch of {batch} leaves none"
            )
        self.recipe: dict[str, Any] = {"batch": batch, "micro_batch": micro_batch, "seed": seed}
        self.recipe["len(data)"] = samples
        # Defaults are left out, as they are in checkpoints from before there was a choice.
        if sampler is not None:
            self.recipe["the sampler's first epoch"] = (
                f"{seed_of(self._order.at(0, epoch).tobytes().hex()):x}"
            )
        if last_batch != "fill":
            self.recipe["last_batch"] = last_batch

    def _span(self, step: int) -> range:
        if self.last_batch == "fill":
            return range(step * self.batch, (step + 1) * self.batch)
        (epoch, place), count = divmod(step, self.steps_per_epoch), self._order.count
        return range(epoch * count, (epoch + 1) * count)[place * self.batch :][: self.batch]

    def rows(self, step: int) -> list[int]:
        """The size of each micro-batch. In a short step the last ones may be empty."""
        span = self._span(step)
        return [len(span[start:][: self.micro_batch]) for start in range(0, self.batch, self.micro_batch)]

    def indices(self, step: int, index: int) -> list[int]:
        span = self._span(step)[index * self.micro_batch :][: self.micro_batch]
        return self._order.at(span.start, span.stop).tolist() if span else []
