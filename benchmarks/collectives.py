"""Bytes and calls of samestep's collectives on 8, 64 and 512 ranks, beside the usual inexact ones. Needs no cluster.

    python benchmarks/collectives.py

One rank's real code runs on tensors without memory, against a backend that only counts. The model has 20B weights.
Bytes are the larger of what the busiest rank sends and receives, on a ring where the backend may use one.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor

from samestep.engine.exchange import Exchange
from samestep.engine.weights import Weights
from samestep.mesh import axis
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import BLOCK, Partition
from samestep.mesh.shard import Shard
from samestep.mesh.slices import Slices
from samestep.mesh.tree import maximal_subtrees, split_evenly
from samestep.ops.reference import Ops
from samestep.optim.norms import Norms

DIM, FFN, LAYERS, VOCAB, TOKENS = 6144, 16384, 44, 50304, 8192
META = torch.device("meta")


@dataclass
class Counter:
    """Stands in for `torch.distributed`."""

    ranks: int
    rank: int = 0
    calls: int = 0
    moved: float = 0

    def get_world_size(self, group: object) -> int:
        return self.ranks

    def get_rank(self, group: object) -> int:
        return self.rank

    def all_gather_single(self, everyone: Tensor, mine: Tensor, *_: object, **options: object) -> mock.Mock:
        return self._count(everyone.nbytes - mine.nbytes)

    def all_to_all_single(
        self, received: Tensor, sent: Tensor, from_each: list[int], to_each: list[int], *_: object
    ) -> mock.Mock:
        return self._count(
            max(sum(each) - each[self.rank] for each in (from_each, to_each)) * sent.element_size()
        )

    def _count(self, moved: int) -> mock.Mock:
        self.calls, self.moved = self.calls + 1, self.moved + moved
        return mock.Mock()


class NoArithmetic(Ops):
    def add_up(self, out: Tensor, terms: object) -> None:
        pass

    def block_squares(self, flat: Tensor, dtype: torch.dtype) -> Tensor:
        return flat.new_empty(len(flat) // BLOCK, dtype=torch.float64)

    def segment_sums(self, values: Tensor, edges: Tensor) -> Tensor:
        return values.new_empty(len(edges) - 1)


@contextlib.contextmanager
def counting(ranks: int, rank: int) -> Iterator[tuple[Mesh, Counter]]:
    with mock.patch.object(axis, "dist", Counter(ranks, rank)) as counter:
        world = axis.Axis(mock.sentinel.group)
        yield Mesh(META, world, dp=world), counter


def busiest(ranks: int, work: Callable[[Mesh], object]) -> Counter:
    """Rank 0 adds the embedding's norm, and the last has the padding."""
    counters = []
    for rank in (0, ranks // 2, ranks - 1):
        with counting(ranks, rank) as (mesh, counter):
            work(mesh)
        counters.append(counter)
    return max(counters, key=lambda counter: counter.moved)


def partition_for(ranks: int) -> Partition:
    block = [(DIM,)] * 2 + [(DIM, DIM)] * 4 + [(FFN, DIM)] * 3
    shapes = [(0, (VOCAB, DIM)), *((layer, shape) for layer in range(1, LAYERS + 1) for shape in block)]
    tensors = [Shard(str(index), shape) for index, (_, shape) in enumerate(shapes)]
    return Partition(tensors, dp=ranks, zero=1, bucket_of=[bucket for bucket, _ in shapes])


def rows(ranks: int) -> Iterator[tuple[str, Counter, float]]:
    """Each collective's name, its count, and the bytes of the usual one."""
    partition, ops, share = partition_for(ranks), NoArithmetic(), (ranks - 1) / ranks
    weights = sum(tensor.numel for tensor in partition.tensors)

    def gather(mesh: Mesh) -> None:
        Weights(mesh, partition, torch.bfloat16).all_gather()

    yield "weights: all-gather in bf16", busiest(ranks, gather), 2 * weights * share

    for each in (4, 3):

        def scatter(mesh: Mesh, count: int = each * ranks) -> None:
            subtrees = [maximal_subtrees(run, count) for run in split_evenly(count, ranks)]
            Exchange(mesh, partition, subtrees, torch.float32, ops).finish()

        yield (
            f"gradients, {each} micro-batches a rank: reduce-scatter in fp32",
            busiest(ranks, scatter),
            4 * weights * share,
        )

    for each in (1, 2):

        def add(mesh: Mesh, each: int = each) -> None:
            Slices(each * ranks, mesh.world).total(
                [torch.empty(TOKENS, DIM, dtype=torch.bfloat16, device=META)] * each
            )

        yield (
            f"--tp, {each} of --slices a rank: all-reduce in bf16",
            busiest(ranks, add),
            2 * 2 * TOKENS * DIM * share,
        )

    def measure(mesh: Mesh) -> None:
        Norms(mesh, partition, ops).squares([torch.empty(partition.updated_numel(mesh.rank), device=META)])

    yield (
        "norms: all-reduce of a float64 for each tensor",
        busiest(ranks, measure),
        2 * 8 * len(partition.tensors) * share,
    )


if __name__ == "__main__":
    print("| Collective: the usual one | Ranks | Calls | MB | Over the usual |\n|---|---|---|---|---|")
    table = [(name, ranks, *rest) for ranks in (8, 64, 512) for name, *rest in rows(ranks)]
    for name, ranks, counter, usual in sorted(table, key=lambda row: row[0]):
        print(
            f"| {name} | {ranks} | {counter.calls} | {counter.moved / 1e6:,.1f} | {counter.moved / usual:,.2f} |"
        )
