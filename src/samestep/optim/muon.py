"""Muon: momentum on shards, and each matrix orthogonalised whole on one rank."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.mesh.buffers import Channel
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import FlatShard
from samestep.mesh.shard import Shard, join
from samestep.optim.base import HeldWeights, Optimizer
from samestep.optim.config import OptimConfig

QUINTIC = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
# Batches follow from the shapes alone: a batched product's bits may depend on the batch's size.
BATCH_MATRICES, BATCH_ELEMENTS = 4, 1 << 22


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz on [batch, rows, columns]: singular values end near 1, the vectors stay."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x = (x / norms.clamp_(min=1e-7).to(x.dtype)).contiguous()
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=QUINTIC[1], alpha=QUINTIC[2])
        x = torch.baddbmm(x, polynomial, x, beta=QUINTIC[0])
    return x.mT if tall else x


def assign_batches(shapes: dict[int, tuple[int, ...]], ranks: int) -> list[list[list[int]]]:
    """For each rank, batches of same-shaped tensors. The costliest batch goes to the idlest rank."""
    alike = defaultdict(list)
    for tensor, shape in sorted(shapes.items()):
        alike[shape].append(tensor)
    batches = []
    for shape, tensors in alike.items():
        size = max(1, min(BATCH_MATRICES, BATCH_ELEMENTS // math.prod(shape), len(tensors) // 2))
        cost = min(shape) ** 2 * (2 * max(shape) + min(shape))
        for start in range(0, len(tensors), size):
            batch = tensors[start : start + size]
            batches.append((cost * len(batch), batch))
    assigned: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for cost, batch in sorted(batches, key=lambda pair: -pair[0]):
        idlest = loads.index(min(loads))
        assigned[idlest].append(batch)
        loads[idlest] += cost
    return assigned


@dataclass(frozen=True)
class _Route:
    """Shards on their way between the ranks that hold them and the ranks that orthogonalise them."""

    channel: Channel
    sent: list[tuple[FlatShard, Tensor]]
    received: list[tuple[FlatShard, Tensor]]


def _route(mesh: Mesh, table: list[list[list[FlatShard]]], dtype: torch.dtype) -> _Route:
    """`table[i][j]` lists what rank i sends to rank j."""
    counts = [[sum(part.shard.numel for part in parts) for parts in row] for row in table]
    channel = Channel(mesh.world, counts, dtype, mesh.device)

    def views(flat: Tensor, parts: list[FlatShard]) -> list[tuple[FlatShard, Tensor]]:
        return (
            list(zip(parts, flat.split([part.shard.numel for part in parts]), strict=True)) if parts else []
        )

    sent = views(channel.outbox, [part for parts in table[mesh.rank] for part in parts])
    received = [
        pair for box, row in zip(channel.inbox, table, strict=True) for pair in views(box, row[mesh.rank])
    ]
    return _Route(channel, sent, received)


class Muon(Optimizer):
    """Nesterov momentum, with the update scaled to AdamW's usual size so that one learning rate serves both."""

    kinds = ("momentum",)

    def __init__(self, config: OptimConfig, held: HeldWeights, tensors: set[int]) -> None:
        super().__init__(config, held, tensors)
        mesh, partition, dtype = held.mesh, held.partition, held.rounded.dtype
        assigned = assign_batches(
            {tensor: partition.tensors[tensor].full_shape for tensor in tensors}, mesh.size
        )
        self._batches = assigned[mesh.rank]
        workers = [{tensor for batch in batches for tensor in batch} for batches in assigned]
        counted, updated = (
            list(map(parts, partition.ranks)) for parts in (partition.unique_shards, partition.updated)
        )
        out = [[[part for part in parts if part.tensor in own] for own in workers] for parts in counted]
        back = [[[part for part in parts if part.tensor in own] for parts in updated] for own in workers]
        self._out, self._back = _route(mesh, out, dtype), _route(mesh, back, dtype)
        self._arriving, self._leaving = defaultdict(list), defaultdict(list)
        for part, view in self._out.received:
            self._arriving[part.tensor].append((part.shard, view))
        for part, view in self._back.sent:
            self._leaving[part.tensor].append((part.shard, view))

    def coefficients(self, tensor: Shard, lr: float, count: int) -> tuple[float, ...]:
        return 1 - lr * self.decay(tensor), -(lr * 0.2 * max(tensor.full_shape, default=1) ** 0.5)

    def _nesterov(
        self, weight: Tensor, gradient: Tensor, average: Tensor, divisor: Tensor, *_: Tensor
    ) -> None:
        momentum = self.config.momentum or 0.0
        gradient.div_(divisor).lerp_(average.lerp_(gradient, 1 - momentum), momentum)

    def _descend(self, weight: Tensor, direction: Tensor, _: Tensor, kept: Tensor, rate: Tensor) -> None:
        weight.mul_(kept).addcmul_(direction, rate)

    def _orthogonalise(self, matrices: Tensor) -> Tensor:
        return orthogonalise(matrices)

    def step(self, gradient: Tensor, coefficients: Tensor) -> None:
        self.apply(self._nesterov, gradient, coefficients, last=False)
        for part, view in self._out.sent:
            view.copy_(part.values(gradient))
        self._out.channel.send()

        for batch in self._batches:
            shape = self.held.partition.tensors[batch[0]].full_shape
            matrices = self.held.rounded.new_empty((len(batch), *shape))
            for tensor, matrix in zip(batch, matrices, strict=True):
                join(self._arriving[tensor], matrix)
            for tensor, matrix in zip(batch, self._orthogonalise(matrices).contiguous(), strict=True):
                for shard, view in self._leaving[tensor]:
                    view.copy_(shard.take(matrix))
        self._back.channel.send()

        for part, view in self._back.received:
            part.values(gradient).copy_(view)
        self.apply(self._descend, gradient, coefficients, state=False)
