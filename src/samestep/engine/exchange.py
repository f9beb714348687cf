"""The once-a-step exchange: each rank's subtree sums go to their owners, who finish the tree."""

import torch
from torch import Tensor

from samestep.mesh.buffers import Replicated
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Partition
from samestep.mesh.tree import Span, tree_sum

CHUNK = {"cpu": 1 << 16, "cuda": 1 << 26}  # elements widened at a time; on CPU they stay in cache


class Exchange:
    """`covers` lists each data-parallel rank's subtrees. This rank leaves its sums in `outgoing`."""

    def __init__(
        self, mesh: Mesh, partition: Partition, subtrees_of_ranks: list[list[Span]], dtype: torch.dtype
    ) -> None:
        self.dp = mesh.dp
        self._owners = partition.owners(mesh.rank)
        nodes, mine = (
            [node for subtrees in subtrees_of_ranks for node in subtrees],
            subtrees_of_ranks[self.dp.index],
        )
        self._root = (0, nodes[-1][1])
        numel, (start, stop) = partition.numel(mesh.rank), self._owners[self.dp.index]

        def zeros(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=mesh.device)

        self._incoming: dict[Span, Tensor] = {}  # this rank's run of every subtree's sum
        self._rounds: list[tuple[list[bool], Tensor]] = []  # who sends, and where it arrives
        if (shared := self.dp.shared(len(nodes) * numel, dtype, mesh.device)) is not None:
            buffers = dict(zip(nodes, shared.view(-1, numel), strict=True))
            self.outgoing = [buffers[node] for node in mine]
            self._incoming = {node: buffer[start:stop] for node, buffer in buffers.items()}
        else:
            self.outgoing = [zeros(numel) for _ in mine]
            if self.dp.size == 1:
                self._incoming = {self._root: self.outgoing[0]}
            # A round for each of a rank's subtrees, so that buffers are sent as they lie.
            for turn in range(max(map(len, subtrees_of_ranks)) if self.dp.size > 1 else 0):
                sent = [subtrees[turn] for subtrees in subtrees_of_ranks if turn < len(subtrees)]
                self._rounds.append(
                    ([turn < len(subtrees) for subtrees in subtrees_of_ranks], zeros(len(sent), stop - start))
                )
                self._incoming.update(zip(sent, self._rounds[-1][1], strict=True))

        wide = torch.promote_types(dtype, torch.float32)
        self._whole = None
        if not partition.zero and self.dp.size > 1:
            self._whole = Replicated(self.dp, self._owners, wide, mesh.device)
            # Each rank's optimizer overwrites its gradient.
            self._private = zeros(numel, dtype=wide) if self._whole.is_shared else None

    def finish(self) -> Tensor:
        """The sum over all micro-batches, for the run that this rank updates. All ranks must be ready."""
        lengths, me = [stop - start for start, stop in self._owners], self.dp.index
        for turn, (sending, received) in enumerate(self._rounds):
            self.dp.all_to_all(
                self.outgoing[turn] if sending[me] else received.new_empty(0),
                [length * sending[me] for length in lengths],
                received.view(-1),
                [lengths[me] * sends for sends in sending],
            )
        total = self._add_up()
        if self._whole is None:
            return total
        self._whole.mine.copy_(total)
        self._whole.publish()
        return self._whole.flat if self._private is None else self._private.copy_(self._whole.flat)

    def _add_up(self) -> Tensor:
        first = next(iter(self._incoming.values()))
        if first.element_size() >= 4:
            # In place, even in a peer's buffer: only the owner reads this run of it.
            return tree_sum(self._incoming, self._root, Tensor.add_)
        # Made anew each step, so that it takes memory that the activations have just left.
        total = torch.empty_like(first, dtype=torch.float32)
        chunk = CHUNK["cpu" if total.is_cpu else "cuda"]
        for start in range(0, len(total), chunk):
            rows = slice(start, start + chunk)
            # The leftmost leaf is where the sum ends up.
            leaves = {
                node: total[rows].copy_(run[rows]) if node[0] == 0 else run[rows].float()
                for node, run in self._incoming.items()
            }
            tree_sum(leaves, self._root, Tensor.add_)
        return total
