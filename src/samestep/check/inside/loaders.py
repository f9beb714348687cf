"""Watch DataLoaders. Their samplers show a whole epoch, however few steps are run."""

import contextlib
import itertools
import random
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from samestep.check.inside import digest, source
from samestep.check.inside.patch import around
from samestep.check.record import Epoch

Call = Callable[..., Any]

_MOST_INDICES = 200_000
_MOST_EPOCHS = 8
_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass
class _Reading:
    loader: data.DataLoader
    loops: set[source.Loop]  # around the place where it began
    upcoming: Any = None  # the sampler's iterator
    indices: list[Any] = field(default_factory=list)
    batch: int = 0
    first_step: int = 0
    finished: bool = False


class Loaders:
    def __init__(self, current_step: Callable[[], int]) -> None:
        self.current_step = current_step
        self.readings: weakref.WeakKeyDictionary[Any, _Reading] = weakref.WeakKeyDictionary()
        self.latest: _Reading | None = None
        self.training: list[_Reading] = []
        self.made_in: dict[int, set[source.Loop]] = {}
        self.reseeded: set[int] = set()

    def install(self) -> None:
        @around("__init__", _BaseDataLoaderIter)
        def _(init: Call, iterator: Any, loader: data.DataLoader, *args: Any, **kwargs: Any) -> None:
            init(iterator, loader, *args, **kwargs)
            if not isinstance(loader.dataset, data.IterableDataset):
                self.readings[iterator] = _Reading(loader, source.enclosing_loops())

        @around("_next_index", _BaseDataLoaderIter)
        def _(next_index: Call, iterator: Any) -> Any:
            index = next_index(iterator)
            if reading := self.readings.get(iterator):
                if reading.upcoming not in (None, iterator._sampler_iter):  # persistent workers start over
                    reading = self.readings[iterator] = _Reading(reading.loader, reading.loops)
                reading.upcoming = iterator._sampler_iter
                reading.batch = reading.batch or len(_listed(index))
                if len(reading.indices) < _MOST_INDICES:
                    reading.indices += _listed(index)
            return index

        @around("__next__", _BaseDataLoaderIter)
        def _(next_batch: Call, iterator: Any) -> Any:
            try:
                batch = next_batch(iterator)
            except StopIteration:
                if reading := self.readings.get(iterator):
                    reading.finished = True
                raise
            self.latest = self.readings.get(iterator)
            return batch

        @around("__init__", data.DistributedSampler)
        def _(init: Call, sampler: Any, *args: Any, **kwargs: Any) -> None:
            init(sampler, *args, **kwargs)
            self.made_in[id(sampler)] = source.enclosing_loops()

        @around("set_epoch", data.DistributedSampler)
        def _(set_epoch: Call, sampler: Any, epoch: int) -> None:
            set_epoch(sampler, epoch)
            self.reseeded.add(id(sampler))

    def evaluated(self) -> None:
        self.latest = None

    def trained(self, batch_sizes: set[int]) -> None:
        reading, self.latest = self.latest, None
        # A batch of another size was cut up, perhaps among the ranks, which may then share a loader.
        if reading and not reading.first_step and reading.batch in batch_sizes:
            reading.first_step = self.current_step()
            if len(self.training) < _MOST_EPOCHS:
                self.training.append(reading)

    def epochs(self) -> list[Epoch]:
        """Call when the script has stopped: this uses up its samplers and moves its generators."""
        datasets = {id(each.loader.dataset): each.loader.dataset for each in self.training}
        contents = {key: _content(dataset) for key, dataset in datasets.items()}
        epochs = []
        for reading in self.training:
            indices, whole = reading.indices, False
            with contextlib.suppress(Exception):  # the script's own sampler
                rest = itertools.chain.from_iterable(map(_listed, reading.upcoming))
                indices = [*indices, *itertools.islice(rest, max(0, _MOST_INDICES - len(indices)))]
                whole = len(indices) < _MOST_INDICES
            if not all(isinstance(index, int | np.integer) for index in indices):
                continue
            sampler, key = _sampler(reading.loader), id(reading.loader.dataset)
            plain = type(sampler) is data.DistributedSampler
            loop = None
            if plain and sampler.shuffle and not sampler.epoch and id(sampler) not in self.reseeded:
                loop = source.replaying_loop(reading.loops - self.made_in.get(id(sampler), set()))
            drops = not isinstance(sampler, data.WeightedRandomSampler) and not getattr(
                sampler, "replacement", False
            )
            epochs.append(
                Epoch(
                    dataset=list(datasets).index(key),
                    first_step=reading.first_step,
                    sampler=type(sampler).__name__,
                    shuffled=isinstance(sampler, _SHUFFLERS) or getattr(sampler, "shuffle", False) is True,
                    padding=1 if plain else reading.batch,
                    indices=np.array(indices, dtype=np.int64),
                    whole=whole,
                    finished=reading.finished,
                    # Ranks that draw with replacement are bound to overlap.
                    content=contents[key] if drops else None,
                    reseeded=id(sampler) in self.reseeded,
                    never_reseeded=loop,
                )
            )
        return epochs


def _listed(index: Any) -> list[Any]:
    if isinstance(index, torch.Tensor | np.ndarray):
        return index.reshape(-1).tolist()
    return index if isinstance(index, list) else [index]


def _sampler(loader: data.DataLoader) -> Any:
    sampler: Any = loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
    for name in ("batch_sampler", "sampler"):  # Accelerate wraps the batch sampler in another
        if not isinstance(sampler, data.DistributedSampler):
            sampler = getattr(sampler, name, sampler)
    return sampler


def _content(dataset: Any) -> int | None:
    """Equal on ranks that hold the same dataset, rather than a part of it each."""
    try:
        size, items = len(dataset), []
        for index in sorted({size * eighth // 8 for eighth in range(8)}):
            for seed in (random.seed, np.random.seed, torch.manual_seed):  # for augmentation
                seed(0)
            item = dataset[index]
            tensors = list(digest.tensors_in(item))
            items.append(repr([digest.tensor_hash(tensor) for tensor in tensors] or item))
        # Some datasets ignore the index, and draw each item at random.
        return digest.hash_of(repr((size, items)).encode()) if len(set(items)) > 1 else None
    except Exception:  # the script's own dataset, called in a way that it may not expect
        return None
