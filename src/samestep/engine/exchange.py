"""Reduce-scatter under `--zero 0` and `1`: the ranks' subtree sums go to their owners, who finish the tree."""

from collections.abc import Callable

import torch
from torch import Tensor

from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Partition
from samestep.mesh.tree import Span, bracketed
from samestep.ops.reference import Ops


class Exchange:
    """`subtrees` lists what each data-parallel rank adds up by itself. This rank leaves its sums in `outgoing`."""

    def __init__(
        self, mesh: Mesh, partition: Partition, subtrees: list[list[Span]], dtype: torch.dtype, ops: Ops
    ) -> None:
        self.dp, self.zero, self.subtrees, self.ops = mesh.dp, partition.zero, subtrees, ops
        self._buckets, self._updated_numel = partition.buckets(mesh.rank), partition.updated_numel(mesh.rank)
        nodes, mine = [node for own in subtrees for node in own], subtrees[self.dp.index]
        self._root, numel = (0, nodes[-1][1]), partition.numel(mesh.rank)
        # In shared memory nothing is sent: an owner reads the others' buffers where they lie.
        shared = self.dp.shared(len(nodes) * numel, dtype, mesh.device)
        self._shared = {} if shared is None else dict(zip(nodes, shared.view(-1, numel), strict=True))
        self.outgoing = [
            self._shared[node] if self._shared else torch.zeros(numel, dtype=dtype, device=mesh.device)
            for node in mine
        ]
        self._nothing = torch.empty(0, dtype=dtype, device=mesh.device)
        self._sent: dict[int, list[tuple[list[Span], Callable[[], Tensor]]]] = {}

    def start(self, index: int) -> None:
        """Send a bucket whose sums are complete. All ranks must do so in the same order."""
        bucket, sent = self._buckets[index], self._sent.setdefault(index, [])
        # A turn for each of a rank's subtrees, so that buffers are sent as they lie.
        for turn in range(0 if self._shared or not bucket.places else max(map(len, self.subtrees))):
            senders = [turn < len(own) for own in self.subtrees]
            flat = self.outgoing[turn][bucket.span] if senders[self.dp.index] else self._nothing
            nodes = [own[turn] for own in self.subtrees if turn < len(own)]
            sent.append((nodes, self.dp.scatter_runs(flat, bucket.numel // self.dp.size, senders)))

    def finish(self) -> Tensor:
        """The sum over all micro-batches, laid out like the master weights. All ranks must be ready."""
        if self.dp.size == 1:
            return self.outgoing[0]
        wide, total, gathering = torch.promote_types(self._nothing.dtype, torch.float32), None, []
        for index, bucket in reversed(list(enumerate(self._buckets))):
            if index not in self._sent:
                self.start(index)
            if not bucket.places:
                del self._sent[index]
                continue
            runs = {node: buffer[bucket.owned] for node, buffer in self._shared.items()}
            for nodes, received in self._sent.pop(index):
                runs.update(zip(nodes, received(), strict=True))
            if total is None:
                leftmost = runs[min(runs)]
                # In place where that fits, even in a peer's buffer: only the owner reads this run of it.
                # Otherwise made anew, so that it takes memory that the activations have just left.
                fits = self.zero and len(self._buckets) == 1 and leftmost.dtype == wide
                total = leftmost if fits else leftmost.new_empty(self._updated_numel, dtype=wide)
            self.ops.add_up(total[bucket.updated], bracketed(runs, self._root))
            if not self.zero:
                gathering.append(self.dp.gather_runs(total[bucket.span]))
        for wait in gathering:
            wait()
        assert total is not None
        return total
