"""Collects micro-batch gradients bucket by bucket, for a subclass to add along the fixed tree."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Partition
from samestep.ops.reference import Ops

Compute = Callable[[int], Sequence[Tensor | float]]


@dataclass(frozen=True)
class Reduced:
    """A step's sums over all micro-batches, valid until the next step begins. Nothing has been divided yet."""

    gradient: Tensor  # laid out like the master weights
    totals: Tensor  # [sums], in float64 on the device
    touched: list[bool]  # for each tensor, whether any micro-batch gave it a gradient
    votes: list[list[float]]  # [ranks, votes]


class Reducer(ABC):
    """`parameters` are this rank's, in the order of `partition.computed`.

    `assigned` lists each data-parallel rank's micro-batches, each of which also yields `sums` numbers. With
    `single_backward`, gradients are taken from autograd as they arrive, so they never all exist.
    """

    def __init__(
        self,
        mesh: Mesh,
        partition: Partition,
        parameters: Sequence[Tensor],
        assigned: list[range],
        sums: int,
        single_backward: bool,
        ops: Ops,
    ) -> None:
        self.mesh, self.partition, self.parameters, self.ops = mesh, partition, list(parameters), ops
        self.mine, self.micro_batches = assigned[mesh.dp.index], sum(map(len, assigned))
        self.parts, self.buckets = partition.computed(mesh.rank), partition.buckets(mesh.rank)
        self.dtype = functools.reduce(torch.promote_types, (p.dtype for p in self.parameters))
        self.wide = torch.promote_types(self.dtype, torch.float32)

        longest = max(map(len, assigned))
        self._sums = torch.zeros(longest, sums, dtype=torch.float64, device=mesh.device)
        self._totals = self._sums.new_zeros(sums)
        rows = {
            index: rank * longest + row for rank, own in enumerate(assigned) for row, index in enumerate(own)
        }
        self._order = torch.tensor([rows[index] for index in sorted(rows)]).to(mesh.device)

        self._bucket_of = [index for index, bucket in enumerate(self.buckets) for _ in bucket.places]
        self._awaited: list[set[int]] = []  # for each open bucket, the places that have no gradient yet
        self._diversion: Callable[[Tensor], None] | None = None
        self._touched: set[int] = set()
        if single_backward:
            for place, parameter in enumerate(self.parameters):
                parameter.register_post_accumulate_grad_hook(functools.partial(self._arrive, place))

    @abstractmethod
    def _accumulate(self, compute: Compute) -> None:
        """Call `_micro_batch` for each of `mine`."""

    @abstractmethod
    def _take(self, place: int, gradient: Tensor | None) -> None:
        """Called once for each parameter and micro-batch."""

    @abstractmethod
    def _bucket_complete(self, index: int) -> None:
        """Called once for each bucket and micro-batch, from the last bucket to the first."""

    @abstractmethod
    def _gradient(self) -> Tensor:
        """Finish the tree, once all ranks have accumulated."""

    def accumulate(self, compute: Compute) -> None:
        """Call `compute(index)` for this rank's micro-batches. It fills `.grad` and returns its sums."""
        self._touched = set()
        self._accumulate(compute)

    def _micro_batch(self, index: int | None, compute: Compute) -> None:
        """With no `index`, this rank has nothing to compute and only keeps in step with the others."""
        self._awaited = [set(bucket.places if index is not None else ()) for bucket in self.buckets]
        if index is not None:
            sums = [
                value.detach().double().reshape(())
                if isinstance(value, Tensor)
                else self._sums.new_full((), value)
                for value in compute(index)
            ]
            torch.stack(sums, out=self._sums[self.mine.index(index)])
            self._collect()

    def _collect(self) -> None:
        """Take the gradients that no hook has taken."""
        for place, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                self._arrive(place, parameter)

    @contextlib.contextmanager
    def diverted(self, take: Callable[[Tensor], None]) -> Iterator[None]:
        """Give the gradients that the block makes to `take`, and add none of them to the step."""
        self._diversion = take
        try:
            yield
            self._collect()
        finally:
            self._diversion = None

    def _arrive(self, place: int, parameter: Tensor) -> None:
        gradient, parameter.grad, bucket = parameter.grad, None, self._bucket_of[place]
        assert gradient is not None
        if self._diversion:
            return self._diversion(gradient.detach())
        if bucket >= len(self._awaited) or place not in self._awaited[bucket]:
            raise UsageError(
                f"{self.parts[place].shard.name} got a gradient after its block's backward pass had ended. "
                "Use it only within its block and call backward once, or use --zero 1 without reentrant checkpointing"
            )
        self._awaited[bucket].remove(place)
        self._touched.add(self.parts[place].tensor)
        self._take(place, gradient.detach())
        # In one order, so that all ranks send the same bucket. Under ZeRO-3 it is the all-gathers that set it.
        while self.partition.zero < 3 and self._awaited and not self._awaited[-1]:
            self.close_buckets(len(self._awaited) - 1)

    def close_buckets(self, first: int) -> None:
        """This micro-batch has no more gradients for the buckets from `first` on."""
        while len(self._awaited) > first:
            for place in self._awaited.pop():
                self._take(place, None)
            self._bucket_complete(len(self._awaited))

    def reduce(self, votes: Sequence[float] = ()) -> Reduced:
        """Reduce-scatter the gradients, adding them in a fixed order.

        `votes` are this rank's values, such as a request to stop. They are all-gathered on the host with the
        gradients, so that deciding things costs no collective and no wait for a GPU.
        With ZeRO in shared memory, another collective must follow before the next `accumulate`.
        """
        tensors = len(self.partition.tensors)
        bits = np.packbits([index in self._touched for index in range(tensors)])
        message = np.concatenate([bits, np.array(votes, dtype=np.float64).view(np.uint8)])
        # Also the sign that all buffers are ready.
        everyone = self.mesh.world.all_gather(torch.from_numpy(message)).numpy()
        gradient = self._gradient()
        sums = self.mesh.dp.all_gather(self._sums).flatten(0, 1).index_select(0, self._order)
        while len(sums) > 1:  # the tree, a level at a time
            paired = len(sums) // 2 * 2
            sums = torch.cat([sums[0:paired:2] + sums[1:paired:2], sums[paired:]])
        touched = np.unpackbits(np.bitwise_or.reduce(everyone[:, : len(bits)]), count=tensors).astype(bool)
        everyones_votes = everyone[:, len(bits) :].copy().view(np.float64)
        return Reduced(gradient, self._totals.copy_(sums[0]), touched.tolist(), everyones_votes.tolist())


def write_gradient(into: Tensor, gradient: Tensor | None, adding: bool = False) -> None:
    """Copy or add a gradient, which may be sparse or missing, into a tensor of its shape."""
    if gradient is None or gradient.is_sparse:
        if adding:
            into.add_(0.0)  # no waste: it turns -0.0 into 0.0, as it would on another rank
        else:
            into.zero_()
        if gradient is not None:
            into.add_(gradient.coalesce().to(into.dtype))
    elif not adding:
        into.copy_(gradient)
    elif gradient.dtype != into.dtype and gradient.is_cpu and gradient.numel() > 1 << 20:
        # Mixed types make the CPU cast a whole copy first; in pieces the copy stays in cache.
        pieces = gradient.numel() >> 17
        for target, piece in zip(into.chunk(pieces), gradient.chunk(pieces), strict=True):
            target.add_(piece)
    else:
        into.add_(gradient)
