"""A rank's weights: working copies in flat buffers, and the fp32 master weights that ZeRO shards."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import FlatShard, Partition
from samestep.mesh.shard import Shard, join


class Weights:
    """The model computes with `parameters`. The optimizer updates `master` and leaves it, in the working type,
    in `rounded`, which `all_gather` then passes to the other ranks.

    Below ZeRO-3 the parameters are views of `working`. Under it, only the first bucket's always exist.
    Frozen weights have no master copy.
    """

    def __init__(self, mesh: Mesh, partition: Partition, dtype: torch.dtype, trainable: bool = True) -> None:
        self.mesh, self.partition, self.buckets = mesh, partition, partition.buckets(mesh.rank)
        self._resident = self.buckets[:1] if partition.zero == 3 else self.buckets
        numel, updated = self._resident[-1].span.stop, partition.updated_numel(mesh.rank)
        # In shared memory there is one copy, so a rank may write only once a collective has shown that all
        # have finished reading.
        shared = mesh.dp.shared(numel, dtype, mesh.device) if partition.zero else None
        self.is_shared = shared is not None
        self.working = torch.zeros(numel, dtype=dtype, device=mesh.device) if shared is None else shared
        self._in_place = not partition.zero or len(self.buckets) == 1
        if self._in_place:
            self.rounded = self.working[self.buckets[0].owned] if partition.zero else self.working
        else:
            self.rounded = self.working.new_zeros(updated)
        wider = trainable and dtype != torch.float32
        self.master = self.working.new_zeros(updated, dtype=torch.float32) if wider else self.rounded

        self.parameters: list[nn.Parameter] = []  # in the order of `partition.computed`
        self._flats: list[Tensor] = []  # of each bucket
        self._views: list[Tensor] = []
        for index, bucket in enumerate(self.buckets):
            resident = index < len(self._resident)
            flat = self.working[bucket.span] if resident else self.working.new_empty(bucket.numel)
            # `data` has a version counter of its own, so autograd does not take a gather for a change.
            self._flats.append(flat.data)
            for part in (partition.computed(mesh.rank)[place] for place in bucket.places):
                values = flat.narrow(0, part.offset - bucket.span.start, part.shard.numel)
                self._views.append(values.view(part.shard.shape))
                self.parameters.append(nn.Parameter(self._views[-1], trainable))
            if not resident:
                self.release(index)

    def fill(self, full: Callable[[Shard], Tensor]) -> None:
        """Collective: set the weights from whole tensors, made one at a time."""
        name, whole = None, torch.empty(0)
        for part in sorted(self.partition.updated(self.mesh.rank), key=lambda part: part.tensor):
            if part.shard.name != name:
                name, whole = part.shard.name, full(part.shard)
            part.values(self.master).copy_(part.shard.take(whole))
        self.publish()

    def publish(self) -> None:
        """Collective: make the model compute with master weights that were written from outside."""
        self.rounded.copy_(self.master)
        self.all_gather()

    def all_gather(self) -> None:
        """Collective: pass each rank's updated shards to the others."""
        if not self._in_place:
            for bucket in self._resident:
                self.working[bucket.owned] = self.rounded[bucket.updated]
        if self.is_shared:
            self.mesh.dp.barrier()
        elif self.partition.zero:
            for wait in [self.mesh.dp.gather_runs(self.working[b.span]) for b in self._resident]:
                wait()

    def replicas(self) -> list[tuple[FlatShard, Tensor]]:
        """The whole slices that this rank keeps, flat, of which the other data-parallel ranks have a copy."""
        # Without ZeRO each rank has master weights of its own, whose differences rounding to bf16 would hide.
        flat = self.working if self.partition.zero else self.master
        parts = self.partition.computed(self.mesh.rank)[: self._resident[-1].places.stop]
        return [(part, part.values(flat)) for part in parts]

    def gather(self, index: int) -> Callable[[], None]:
        """Under ZeRO-3, start to all-gather a bucket. The result waits for it."""
        if index >= len(self.buckets):
            return lambda: None
        bucket, flat = self.buckets[index], self._flats[index]
        flat.untyped_storage().resize_(flat.nbytes)
        flat.view(self.mesh.dp.size, len(flat) // self.mesh.dp.size)[self.mesh.dp.index].copy_(
            self.rounded[bucket.updated]
        )
        gathering = self.mesh.dp.gather_runs(flat)

        def wait() -> None:
            gathering()
            for place in bucket.places:
                self.parameters[place].data = self._views[place]

        return wait

    def release(self, index: int) -> None:
        """Free a gathered bucket. Autograd's saved views keep its storage, which the next gather fills again."""
        if index < len(self.buckets):
            for place in self.buckets[index].places:  # so that a use out of turn is an error, and no crash
                self.parameters[place].data = self.working.new_empty(0)
            self._flats[index].untyped_storage().resize_(0)


def full_tensors(
    mesh: Mesh, partition: Partition, held: Sequence[tuple[Shard, Tensor]], names: Sequence[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Collective: whole fp32 CPU tensors in name order, one at a time, on rank 0; nothing on other ranks.

    `held` is this rank's unique shards, flat.
    """
    sources: dict[str, list[list[FlatShard]]] = {
        t.name: [[] for _ in partition.ranks] for t in partition.tensors
    }
    for rank in partition.ranks:
        for part in partition.unique_shards(rank):
            sources[part.shard.name][rank].append(part)
    values = dict(held)
    for name in sorted(sources if names is None else names):
        mine = [values[part.shard] for part in sources[name][mesh.rank]]
        sent = torch.cat(mine).float() if mine else torch.empty(0, device=mesh.device)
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
