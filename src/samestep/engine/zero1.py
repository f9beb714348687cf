"""`--zero 0` and `1`: a rank adds a run of micro-batches in whole gradient buffers, and exchanges them once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samestep.engine.exchange import Exchange
from samestep.engine.reducer import Compute, Reducer, write_gradient
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Partition
from samestep.mesh.tree import Span, Terms, bracketed, buffers_for, halves, maximal_subtrees, split_evenly
from samestep.ops.reference import Ops


class LocalReducer(Reducer):
    """With several buckets, each is sent as soon as the rank's last backward pass has finished it.

    With `streams`, which needs one bucket, that many micro-batches run side by side on a GPU.
    """

    def __init__(
        self,
        mesh: Mesh,
        partition: Partition,
        parameters: Sequence[Tensor],
        micro_batches: int,
        sums: int,
        single_backward: bool = False,
        ops: Ops | None = None,
        streams: int = 1,
    ) -> None:
        runs = split_evenly(micro_batches, mesh.dp.size)
        super().__init__(
            mesh, partition, parameters, [range(*run) for run in runs], sums, single_backward, ops or Ops()
        )
        subtrees = [maximal_subtrees(run, micro_batches) for run in runs]
        self._subtrees = subtrees[mesh.dp.index]
        # A rank with one micro-batch adds nothing, so its bf16 gradient can travel as it is.
        dtype = self.dtype if single_backward and 1 < micro_batches <= mesh.dp.size else self.wide
        self._exchange = Exchange(mesh, partition, subtrees, dtype, self.ops)
        # A rank's finished subtrees lie in its first buffers; the rest hold sums on the way.
        self._buffers = list(self._exchange.outgoing)
        while len(self._buffers) < buffers_for(runs[mesh.dp.index], micro_batches):
            self._buffers.append(torch.zeros_like(self._buffers[0]))
        self._views = [self._views_of(buffer) for buffer in self._buffers]

        streams = min(streams, len(self.mine))
        self._streams = [torch.cuda.Stream() for _ in range(streams if streams > 1 else 0)]
        self._leaves = [torch.zeros_like(self._buffers[0], dtype=self.dtype) for _ in self._streams]
        self._leaf_views = [self._views_of(leaf) for leaf in self._leaves]

        # For the micro-batch that is running: where its gradients go, and what each complete bucket sets off.
        self._target: list[Tensor] = []
        self._adding = self._sending = False
        self._joined: list[Tensor] = []

    def _views_of(self, buffer: Tensor) -> list[Tensor]:
        return [part.values(buffer).view(part.shard.shape) for part in self.parts]

    def _accumulate(self, compute: Compute) -> None:
        for slot, node in enumerate(self._subtrees):
            self._subtree(node, slot, slot, compute)
        if not self.mine and len(self.buckets) > 1:  # the others send from within their backward pass
            for index in reversed(range(len(self.buckets))):
                self._exchange.start(index)

    def _subtree(self, node: Span, slot: int, last: int, compute: Compute) -> None:
        """Add up `node` in buffer `slot`, then join it to the left siblings that wait in buffers `last` and on."""
        joined = self._buffers[last : slot + 1]
        if node[1] - node[0] == 1:
            return self._leaf(node[0], compute, self._views[slot], joined)
        if node[1] - node[0] <= len(self._streams):
            return self._side_by_side(node, compute, joined)
        left, right = halves(node)
        self._subtree(left, slot, slot, compute)
        if right[1] - right[0] == 1:  # it needs no buffer of its own
            return self._leaf(right[0], compute, self._views[slot], joined, adding=True)
        self._subtree(right, slot + 1, last, compute)

    def _leaf(
        self, index: int, compute: Compute, target: list[Tensor], joined: list[Tensor], adding: bool = False
    ) -> None:
        self._target, self._joined, self._adding = target, joined, adding
        self._sending = index == self.mine[-1] and len(self.buckets) > 1 and self.mesh.dp.size > 1
        self._micro_batch(index, compute)
        self.close_buckets(0)

    def _side_by_side(self, node: Span, compute: Compute, joined: list[Tensor]) -> None:
        main, leaves = torch.cuda.current_stream(), {}
        for lane, index in enumerate(range(*node)):
            self._streams[lane].wait_stream(main)
            with torch.cuda.stream(self._streams[lane]):
                self._leaf(index, compute, self._leaf_views[lane], [])
            leaves[index, index + 1] = self._leaves[lane]
        for stream in self._streams[: len(leaves)]:
            main.wait_stream(stream)
        self._join(joined[0], joined[:-1], bracketed(leaves, node))

    def _join(self, out: Tensor, siblings: list[Tensor], terms: Terms) -> None:
        for sibling in reversed(siblings):
            terms = (sibling, terms)
        self.ops.add_up(out, terms)

    def _take(self, place: int, gradient: Tensor | None) -> None:
        write_gradient(self._target[place], gradient, self._adding)

    def _bucket_complete(self, index: int) -> None:
        if len(self._joined) > 1:
            *siblings, newest = (buffer[self.buckets[index].span] for buffer in self._joined)
            self._join(siblings[0], siblings, newest)
        if self._sending:
            self._exchange.start(index)

    def _gradient(self) -> Tensor:
        return self._exchange.finish()
