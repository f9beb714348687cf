"""`--zero 3`: a block's weights are all-gathered just before they are used, and freed afterwards."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from samestep.engine.weights import Weights
from samestep.errors import UsageError, retry


class BlockGatherer:
    """Block b is bucket b + 1 of each of `weights`. Two blocks exist at a time: the one in use, and the next.

    A pass visits the blocks in order and then in reverse. Every rank makes every visit's collectives, whether or
    not its micro-batch uses the block, or it has a micro-batch at all.
    """

    def __init__(self, blocks: Sequence[nn.Module], weights: Sequence[Weights]) -> None:
        self.weights, self._blocks = weights, len(blocks)
        self._visits: list[int] = []  # buckets
        self._position = -1  # in the visits
        self._arriving: list[Callable[[], None]] = []
        self._close_buckets: Callable[[int], None] | None = None
        for bucket, block in enumerate(blocks, 1):
            block.register_forward_pre_hook(functools.partial(self._before_forward, bucket), prepend=True)
            block.register_forward_hook(functools.partial(self._after_forward, bucket))

    @contextlib.contextmanager
    def one_pass(self, close_buckets: Callable[[int], None] | None = None) -> Iterator[None]:
        """Around a forward pass; or, given the reducer's `close_buckets`, a forward and a backward pass."""
        # The last block's one visit serves both directions.
        backward = range(self._blocks - 1, 0, -1) if close_buckets else ()
        self._visits, self._position = [*range(1, self._blocks + 1), *backward], -1
        self._close_buckets = close_buckets
        self._start_gathering(0)
        yield
        self._advance(len(self._visits))

    def _start_gathering(self, position: int) -> None:
        if position < len(self._visits):
            self._arriving = [weights.gather(self._visits[position]) for weights in self.weights]

    def _advance(self, position: int) -> None:
        while self._position < position:
            if self._position >= 0:
                finished = self._visits[self._position]
                if self._close_buckets and self._position >= self._blocks - 1:
                    self._close_buckets(finished)
                for weights in self.weights:
                    weights.release(finished)
            self._position += 1
            while self._arriving:
                self._arriving.pop()()
            self._start_gathering(self._position + 1)

    def _before_forward(self, bucket: int, *_: Any) -> None:
        if torch._C._current_graph_task_id() != -1:  # the block is being recomputed
            return self._before_backward(bucket)
        if not self._position < bucket <= len(self._visits):
            raise UsageError(
                f"--zero 3 needs the model to run its blocks in order, once, and block {bucket - 1} ran after a "
                "later one. Use --zero 2",
                retry(zero=2),
            )
        self._advance(bucket - 1)

    def _after_forward(self, bucket: int, block: nn.Module, inputs: Any, outputs: Any) -> None:
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda _: self._before_backward(bucket))

    def _before_backward(self, bucket: int) -> None:
        self._advance(2 * self._blocks - 1 - bucket)
