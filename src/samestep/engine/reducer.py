"""Adds micro-batch gradients along the fixed tree, with one exchange a step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from samestep.engine.exchange import Exchange
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Partition
from samestep.mesh.tree import Span, buffers_for, halves, maximal_subtrees, split_evenly, tree_sum

Compute = Callable[[int], Sequence[Tensor | float]]


@dataclass(frozen=True)
class Reduced:
    """A step's sums over all micro-batches. Nothing has been divided yet."""

    gradient: Tensor  # laid out like the rank's updated run; valid until the next step begins
    totals: list[float]
    touched: list[bool]  # for each tensor, whether any micro-batch gave it a gradient
    flags: list[list[float]]  # [ranks, flags]


class Reducer:
    """`parameters` are this rank's, in the order of `partition.computed`.

    With `single_backward`, gradients are taken from autograd as they arrive, so they never all exist.
    """

    def __init__(
        self,
        mesh: Mesh,
        partition: Partition,
        parameters: Sequence[nn.Parameter],
        micro_batches: int,
        sums: int,
        single_backward: bool = False,
    ) -> None:
        self.mesh, self.partition, self.parameters = mesh, partition, list(parameters)
        self.micro_batches, self.sums = micro_batches, sums
        self.runs = split_evenly(micro_batches, mesh.dp.size)
        self._subtrees = [maximal_subtrees(run, micro_batches) for run in self.runs]
        self._parts = partition.computed(mesh.rank)
        dtype = functools.reduce(torch.promote_types, (p.dtype for p in self.parameters))
        # A rank with one micro-batch adds nothing, so its bf16 gradient can travel as it is.
        if not (single_backward and 1 < micro_batches <= mesh.dp.size):
            dtype = torch.promote_types(dtype, torch.float32)
        self._exchange = Exchange(mesh, partition, self._subtrees, dtype)
        # A rank's finished subtrees lie in its first buffers; the rest hold sums on the way.
        self._buffers = list(self._exchange.outgoing)
        while len(self._buffers) < buffers_for(self.runs[mesh.dp.index], micro_batches):
            self._buffers.append(torch.zeros_like(self._buffers[0]))
        self._views = [
            [part.values(buffer).view(part.shard.shape) for part in self._parts] for buffer in self._buffers
        ]

        self._slot, self._adding = 0, False
        self._arrived = [False] * len(self._parts)
        self._touched: set[int] = set()
        self._rows: list[Tensor] = []
        if single_backward:
            for index, parameter in enumerate(self.parameters):
                parameter.register_post_accumulate_grad_hook(functools.partial(self._take, index))

    def accumulate(self, compute: Compute) -> None:
        """Call `compute(index)` for this rank's micro-batches. It fills `.grad` and returns its sums."""
        self._touched, self._rows = set(), []
        for slot, node in enumerate(self._subtrees[self.mesh.dp.index]):
            self._subtree(node, slot, compute)

    def _subtree(self, node: Span, slot: int, compute: Compute) -> None:
        if node[1] - node[0] == 1:
            return self._leaf(node[0], slot, compute, adding=False)
        left, right = halves(node)
        self._subtree(left, slot, compute)
        if right[1] - right[0] == 1:
            return self._leaf(right[0], slot, compute, adding=True)
        self._subtree(right, slot + 1, compute)
        self._buffers[slot] += self._buffers[slot + 1]

    def _leaf(self, index: int, slot: int, compute: Compute, adding: bool) -> None:
        self._slot, self._adding = slot, adding
        self._arrived = [False] * len(self._parts)
        sums = [
            value.detach().double().reshape(())
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=torch.float64, device=self.mesh.device)
            for value in compute(index)
        ]
        self._rows.append(torch.stack(sums))
        for place, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                self._take(place, parameter)
            elif not self._arrived[place]:
                # Adding zero is no waste: it turns -0.0 into 0.0, as it would on another rank.
                view = self._views[slot][place]
                view.add_(0.0) if adding else view.zero_()

    def _take(self, place: int, parameter: Tensor) -> None:
        gradient, view = parameter.grad, self._views[self._slot][place]
        assert gradient is not None and not self._arrived[place], "a gradient arrived twice"
        parameter.grad, gradient = None, gradient.detach()
        if gradient.is_sparse:
            gradient = gradient.coalesce().to(view.dtype)
            (view.add_(0.0) if self._adding else view.zero_()).add_(gradient)
        elif not self._adding:
            view.copy_(gradient)
        elif (
            gradient.dtype != view.dtype and gradient.is_cpu and gradient.dim() and gradient.numel() > 1 << 20
        ):
            # Mixed types make the CPU cast a whole copy first; in pieces the copy stays in cache.
            pieces = gradient.numel() >> 17
            for into, piece in zip(view.chunk(pieces), gradient.chunk(pieces), strict=True):
                into.add_(piece)
        else:
            view.add_(gradient)
        self._arrived[place] = True
        self._touched.add(self._parts[place].tensor)

    def reduce(self, flags: Sequence[float] = ()) -> Reduced:
        """Finish the tree across ranks. `flags` ride along, so that deciding things costs no collective.

        With ZeRO in shared memory, another collective must follow before the next `accumulate`.
        """
        mesh, tensors = self.mesh, len(self.partition.tensors)
        longest = max(stop - start for start, stop in self.runs) * self.sums
        message = torch.zeros(longest + tensors + len(flags), dtype=torch.float64)
        if self._rows:
            message[: len(self._rows) * self.sums] = torch.cat(self._rows)
        message.numpy()[longest:] = [*(index in self._touched for index in range(tensors)), *flags]
        everyone = mesh.world.all_gather(message).numpy()  # also the sign that all buffers are ready

        leaves = {
            (index, index + 1): row[(index - start) * self.sums :][: self.sums]
            for row, (start, stop) in zip(everyone[:: mesh.tp.size], self.runs, strict=True)
            for index in range(start, stop)
        }
        return Reduced(
            gradient=self._exchange.finish(),
            totals=tree_sum(leaves, (0, self.micro_batches)).tolist(),
            touched=(everyone[:, longest : longest + tensors].max(0) > 0).tolist(),
            flags=everyone[:, longest + tensors :].tolist(),
        )
