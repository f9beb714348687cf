"""A user's dataset as micro-batches that depend on their position alone."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from samestep.data.batches import Shuffle
from samestep.errors import UsageError
from samestep.mesh import hardware
from samestep.stepper import noise
from samestep.stepper.tensors import digest

Collate = Callable[[list[Any]], Any]


def length_of(data: Any) -> int:
    if isinstance(data, DataLoader):
        raise UsageError(
            "a DataLoader has an order of its own. Give its dataset, and its collate_fn as `collate`"
        )
    if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise UsageError(
            f"samples are chosen by position, so the data needs len() and data[i], which {type(data).__name__} "
            "lacks. Give a map-style Dataset, a list or a tensor"
        )
    if not len(data):
        raise UsageError("the data has no samples")
    return len(data)


def fetch(data: Any, indices: list[int], collate: Collate, *position: int | str) -> Any:
    noise.seed(noise.CPU, *position)
    with hardware.one_thread():  # as in a loader's worker
        at_once = getattr(data, "__getitems__", None)
        return collate(at_once(indices) if at_once else [data[index] for index in indices])


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=True)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        values = [to_device(value, device) for value in batch]
        return getattr(batch, "_make", type(batch))(values)
    return batch.to(device) if hasattr(batch, "to") else batch


def _contents(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor) and not batch.is_nested:
        yield batch
    elif isinstance(batch, Mapping):
        yield from _contents([batch[key] for key in sorted(batch, key=str)])
    elif isinstance(batch, list | tuple):
        for value in batch:
            yield from _contents(value)
    elif isinstance(batch, np.ndarray) and not batch.dtype.hasobject:
        yield torch.from_numpy(np.frombuffer(batch.tobytes(), np.uint8).copy())
    elif isinstance(batch, str | int | float):
        yield torch.tensor(list(ascii(batch).encode()))


def _unchanged(batch: Any) -> Any:
    return batch


class MicroBatches:
    """Indexed by (step, micro-batch). Steps count from 0."""

    def __init__(self, data: Any, batch: int, micro_batch: int, seed: int, collate: Collate) -> None:
        self.data, self.collate, self.seed = data, collate, seed
        self.batch, self.micro_batch = batch, micro_batch
        self.count = -(-batch // micro_batch)
        self.order = Shuffle(length_of(data), seed)

    def rows(self, index: int) -> int:
        return min(self.micro_batch, self.batch - index * self.micro_batch)

    def __getitem__(self, position: tuple[int, int]) -> Any:
        step, index = position
        start = step * self.batch + index * self.micro_batch
        indices = self.order.at(start, start + self.rows(index)).tolist()
        return fetch(self.data, indices, self.collate, self.seed, "data", step, index)

    def fingerprint(self) -> str:
        """Of the first micro-batch: enough to notice an unseeded split, or a generator that we cannot seed."""
        first, again = (digest(_contents(self[0, 0])) for _ in range(2))
        if first != again:
            raise UsageError(
                "reading the same samples twice gave different values, so they would depend on the rank that "
                "reads them. In the dataset and in `collate`, keep no state, and draw from the global generators "
                "of torch, numpy.random or random instead of one of their own"
            )
        return first[:16]


class Feed:
    """This rank's micro-batches, read ahead by `workers` processes if there are any."""

    def __init__(self, source: MicroBatches, mine: range, workers: int, device: torch.device) -> None:
        self.source, self.mine, self.workers, self.device = source, mine, workers, device
        self._ahead: Iterator[Any] = iter(())
        self._next: tuple[int, int] | None = None

    def take(self, step: int, index: int) -> Any:
        if not self.workers:
            return to_device(self.source[step, index], self.device)
        if self._next != (step, index):
            mine, source = self.mine, self.source
            positions = ((later, each) for later in itertools.count(step) for each in mine)
            loader: DataLoader[Any] = DataLoader(
                source,  # type: ignore[arg-type]
                batch_size=None,
                sampler=positions,
                num_workers=self.workers,
                collate_fn=_unchanged,
                pin_memory=self.device.type == "cuda",
            )
            self._ahead = iter(loader)
        self._next = None  # an error in a worker uses up its place
        batch = next(self._ahead)
        self._next = (step, index + 1) if index + 1 in self.mine else (step + 1, self.mine.start)
        return to_device(batch, self.device)
