"""A user's dataset as micro-batches that depend on their position alone."""

import copy
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from samestep.engine import noise
from samestep.engine.tensors import digest
from samestep.errors import UsageError
from samestep.mesh import hardware
from samestep.mesh.axis import Axis
from samestep.objectives.function import Samples
from samestep.seeds import seed_of
from samestep.stepper.order import Order

Collate = Callable[[list[Any]], Any]
Mine = Sequence[int]  # the indices of a rank's micro-batches in each step
FINGERPRINTED = 4096  # samples that a checkpoint's hash of the data covers, at most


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
    """A dataset of micro-batches, indexed by (step, micro-batch, its samples' indices)."""

    def __init__(self, data: Any, collate: Collate, seed: int) -> None:
        self.data, self.collate, self.seed = data, collate, seed

    def __getitem__(self, position: tuple[int, int, list[int]]) -> Any:
        step, index, indices = position
        return fetch(self.data, indices, self.collate, self.seed, "data", step, index)

    def hash_first(self, order: Order) -> str:
        """Hash the first micro-batch: enough to notice an unseeded split, or a generator that we cannot seed."""
        first, again = (digest(_contents(self[0, 0, order.indices(0, 0)])) for _ in range(2))
        if first != again:
            raise UsageError(
                "reading the same samples twice gave different values, so they would depend on the rank that "
                "reads them. In the dataset and in `collate`, keep no state, and draw from the global generators "
                "of torch, numpy.random or random instead of one of their own"
            )
        return first[:16]


class Feed:
    """The engine's `Batches`: this rank's micro-batches, read ahead by `workers` processes if there are any."""

    def __init__(
        self, source: MicroBatches, order: Order, mine: Mine, workers: int, device: torch.device
    ) -> None:
        self.source, self.order, self.mine, self.workers, self.device = source, order, mine, workers, device
        self._ahead: Iterator[Any] = iter(())
        self._next: tuple[int, int] | None = None
        self._peeked: dict[tuple[int, int], Any] = {}

    def rows(self, step: int) -> list[int]:
        return self.order.rows(step)

    def is_idle(self, step: int) -> bool:
        """Whether this rank has no micro-batch in a step."""
        return not any(self.order.rows(step)[index] for index in self.mine)

    def load(self, step: int, index: int) -> Samples:
        peeked, self._peeked = self._peeked, {}
        collated = peeked[step, index] if (step, index) in peeked else self._read(step, index)
        return self._placed(collated, step, index)

    def load_directly(self, step: int, index: int) -> Samples:
        """Read any micro-batch in this process, and leave the workers where they are."""
        return self._placed(self.source[step, index, self.order.indices(step, index)], step, index)

    def _placed(self, collated: Any, step: int, index: int) -> Samples:
        return Samples(collated, self.order.rows(step)[index], step, index, index * self.order.micro_batch)

    def fingerprint(self, world: Axis) -> str:
        """Collective: a hash of the first epoch's samples, or of its first `FINGERPRINTED`."""
        order = self.order
        positions = _positions(order, range(order.micro_batches), 0, 0)
        count = min(order.steps_per_epoch * order.micro_batches, -(-FINGERPRINTED // order.micro_batch))
        mine = itertools.islice(positions, world.index, count, world.size)
        with noise.undisturbed(noise.CPU):
            hashes = world.together(
                lambda: [digest(_contents(self.load_directly(*at).collated)) for at in mine]
            )
        return f"{seed_of(*sorted(each for theirs in hashes for each in theirs)):x}"

    def peek(self, step: int) -> Any:
        """A copy of this rank's first micro-batch in a step, or of the step's first if the rank has none."""
        if self.is_idle(step):
            return self.source[step, 0, self.order.indices(step, 0)]
        if (position := (step, self.mine[0])) not in self._peeked:
            self._peeked = {position: self._read(*position)}
        return copy.deepcopy(self._peeked[position])

    def _read(self, step: int, index: int) -> Any:
        if not self.workers:
            return self.source[step, index, self.order.indices(step, index)]
        if self._next != (step, index):
            self._start_workers(step, index)
        self._next = None  # an error in a worker uses up its place
        batch = next(self._ahead)
        self._next = next(_positions(self.order, self.mine, step, index + 1))
        return batch

    def _start_workers(self, step: int, index: int) -> None:
        order = self.order
        loader: DataLoader[Any] = DataLoader(
            self.source,  # type: ignore[arg-type]
            batch_size=None,
            sampler=((*at, order.indices(*at)) for at in _positions(order, self.mine, step, index)),
            num_workers=self.workers,
            collate_fn=_unchanged,
            pin_memory=self.device.type == "cuda",
        )
        try:
            self._ahead = iter(loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"the data and `collate` cannot be sent to workers ({error}). "
                "Define them at the top level of a file, or use workers=0"
            ) from error


def _positions(order: Order, mine: Mine, step: int, index: int) -> Iterator[tuple[int, int]]:
    """This rank's micro-batches that are not empty, from (step, index) on."""
    for later in itertools.count(step):
        rows = order.rows(later)
        yield from ((later, each) for each in mine if rows[each] and (later, each) >= (step, index))
