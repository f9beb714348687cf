"""Watch DataLoaders. Their samplers show a whole epoch, however few steps are run."""

import contextlib
import random
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from samestep.check.inside import digest, generators, source
from samestep.check.inside.patch import Call, around
from samestep.check.inside.recorder import Recorder
from samestep.check.record import Epoch

_MOST_INDICES = 200_000
_MOST_EPOCHS = 8
_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass
class _Reading:
    loader: data.DataLoader
    loops: set[source.Loop]  # around the place where it began
    read_out: str | None
    upcoming: Any = None  # the sampler's iterator
    indices: list[Any] = field(default_factory=list)
    batch: int = 0
    batches: int = 0
    cut: bool = False
    first_step: int = 0
    finished: bool = False


class Loaders:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.generators: int | None = None  # their state when the latest batch was made
        self.readings: weakref.WeakKeyDictionary[Any, _Reading] = weakref.WeakKeyDictionary()
        self.latest: _Reading | None = None
        self.training: list[_Reading] = []
        self.made_in: dict[int, set[source.Loop]] = {}
        self.reseeded: set[int] = set()

    def install(self) -> None:
        self.recorder.before_finish.append(self._read_epochs)

        @around("__init__", _BaseDataLoaderIter)
        def _(init: Call, iterator: Any, loader: data.DataLoader, *args: Any, **kwargs: Any) -> None:
            init(iterator, loader, *args, **kwargs)
            if not isinstance(loader.dataset, data.IterableDataset):
                self.readings[iterator] = _Reading(loader, source.enclosing_loops(), source.exhaustive_loop())
            elif loader.num_workers > 1:
                self.recorder.flags.add("iterable with workers")

        @around("_next_index", _BaseDataLoaderIter)
        def _(next_index: Call, iterator: Any) -> Any:
            index = next_index(iterator)
            if reading := self.readings.get(iterator):
                if reading.upcoming not in (None, iterator._sampler_iter):  # persistent workers start over
                    reading = self.readings[iterator] = _Reading(
                        reading.loader, reading.loops, reading.read_out
                    )
                reading.upcoming = iterator._sampler_iter
                reading.batch = reading.batch or len(_listed(index))
                reading.batches += 1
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
            self.latest, self.generators = self.readings.get(iterator), self._generators()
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
        self.latest = self.generators = None

    def drew_since_batch(self) -> bool:
        """Have random numbers been drawn since the latest batch, as mixup does?"""
        return self.generators is not None and self.generators != self._generators()

    def _generators(self) -> int:
        # Torch's draws are compared one by one, except in a fed process, which should have none of its own.
        return generators.python_state() ^ (generators.torch_state() if self.recorder.job.feed else 0)

    def trained(self, batch_sizes: set[int]) -> None:
        """A backward pass has ended, whose inputs had these numbers of rows."""
        reading, self.latest = self.latest, None
        if reading and not reading.first_step:
            reading.cut = reading.batch not in batch_sizes
            if not (reading.cut and reading.finished):  # that was validation, with gradients left on
                reading.first_step = self.recorder.steps + 1 + bool(self.recorder.step.stepped)
                if len(self.training) < _MOST_EPOCHS:
                    self.training.append(reading)

    def _read_epochs(self) -> None:
        """Only when the script has stopped: this uses up its samplers and moves its generators."""
        datasets = {id(each.loader.dataset): each.loader.dataset for each in self.training}
        contents = {key: _content(_whole(dataset, [])[0]) for key, dataset in datasets.items()}
        for reading in self.training:
            whole = _read_rest(reading)
            if all(isinstance(index, int | np.integer) for index in reading.indices):
                key = id(reading.loader.dataset)
                epoch = self._epoch(reading, list(datasets).index(key), contents[key], whole)
                self.recorder.facts.epochs.append(epoch)

    def _epoch(self, reading: _Reading, dataset: int, content: int | None, whole: bool) -> Epoch:
        sampler = _sampler(reading.loader)
        plain, reseeded = type(sampler) is data.DistributedSampler, id(sampler) in self.reseeded
        loop = None
        if plain and sampler.shuffle and not sampler.epoch and not reseeded:
            loop = source.replaying_loop(reading.loops - self.made_in.get(id(sampler), set()))
        # Ranks that draw with replacement are bound to overlap.
        replaces = isinstance(sampler, data.WeightedRandomSampler) or getattr(sampler, "replacement", False)
        return Epoch(
            dataset=dataset,
            first_step=reading.first_step,
            sampler=type(sampler).__name__,
            shuffled=isinstance(sampler, _SHUFFLERS) or getattr(sampler, "shuffle", False) is True,
            padding=1 if plain else reading.batch,
            indices=np.array(_whole(reading.loader.dataset, reading.indices)[1], dtype=np.int64),
            batches=reading.batches,
            cut=reading.cut,
            due=len(sampler.dataset) if plain else 0,
            read_out=reading.read_out,
            whole=whole,
            finished=reading.finished,
            content=None if replaces else content,
            reseeded=reseeded,
            never_reseeded=loop,
        )


def _read_rest(reading: _Reading) -> bool:
    """Add the batches that the script did not get to, and say whether that reached the epoch's end."""
    with contextlib.suppress(Exception):  # the script's own sampler
        for index in reading.upcoming:
            if len(reading.indices) >= _MOST_INDICES:
                break
            reading.indices += _listed(index)
            reading.batches += 1
        return len(reading.indices) < _MOST_INDICES
    return False


def _whole(dataset: Any, indices: list[int]) -> tuple[Any, list[int]]:
    """See through Subsets: ranks that split a dataset with them can overlap too."""
    while type(dataset) is data.Subset:
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    return dataset, indices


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
