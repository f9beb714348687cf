"""Working weights in one flat buffer, and fp32 master weights that ZeRO shards."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from samestep.mesh.buffers import Replicated
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import FlatShard, Partition
from samestep.mesh.shard import Shard, join


class Weights:
    """The model computes with views of `working`; the optimizer updates `master`, then publishes it."""

    def __init__(self, mesh: Mesh, partition: Partition, dtype: torch.dtype) -> None:
        self.mesh, self.partition = mesh, partition
        self._replicated: Replicated | None = None
        if partition.zero:
            self._replicated = Replicated(mesh.dp, partition.owners(mesh.rank), dtype, mesh.device)
            self.working, self._mine = self._replicated.flat, self._replicated.mine
        else:
            self.working = self._mine = torch.zeros(
                partition.numel(mesh.rank), dtype=dtype, device=mesh.device
            )
        self.master = (
            self._mine if dtype == torch.float32 else torch.zeros_like(self._mine, dtype=torch.float32)
        )

    def views(self) -> list[tuple[Shard, Tensor]]:
        parts = self.partition.computed(self.mesh.rank)
        return [(part.shard, part.values(self.working).view(part.shard.shape)) for part in parts]

    def fill(self, full: Callable[[Shard], Tensor]) -> None:
        """Set the weights from whole tensors, made one at a time."""
        name, whole = None, torch.empty(0)
        for part in sorted(self.partition.updated(self.mesh.rank), key=lambda part: part.tensor):
            if part.shard.name != name:
                name, whole = part.shard.name, full(part.shard)
            part.values(self.master).copy_(part.shard.take(whole))
        self.publish()

    def publish(self) -> None:
        if self.master is not self._mine:
            self._mine.copy_(self.master)
        if self._replicated:
            self._replicated.publish()


def full_tensors(
    mesh: Mesh, partition: Partition, held: Sequence[tuple[Shard, Tensor]], names: Sequence[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Collective: whole CPU tensors in name order, one at a time, on rank 0; nothing on other ranks.

    `held` is this rank's counted shards, flat.
    """
    sources: dict[str, list[list[FlatShard]]] = {
        t.name: [[] for _ in partition.ranks] for t in partition.tensors
    }
    for rank in partition.ranks:
        for part in partition.counted(rank):
            sources[part.shard.name][rank].append(part)
    values = dict(held)
    for name in sorted(sources if names is None else names):
        mine = [values[part.shard] for part in sources[name][mesh.rank]]
        sent = torch.cat(mine) if mine else torch.empty(0, device=mesh.device)
        shards = [part.shard for parts in sources[name] for part in parts]
        counts = [sum(part.shard.numel for part in parts) * (mesh.rank == 0) for parts in sources[name]]
        received = sent
        if mesh.size > 1:
            received = sent.new_empty(sum(counts))
            mesh.world.all_to_all(sent, [len(sent)] + [0] * (mesh.size - 1), received, counts)
        if mesh.rank == 0:
            if shards[0].slices == 1:  # the ranks' runs arrive in order
                yield name, received.cpu().view(shards[0].full_shape)
            else:
                pieces = received.cpu().split([shard.numel for shard in shards])
                yield name, join(list(zip(shards, pieces, strict=True)))
