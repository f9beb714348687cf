"""The one summation tree.

The tree over leaves 0..n-1 splits each span after the largest power of two that is shorter than
it. Its shape depends on n alone, so a sum has the same bits whoever adds which subtree.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from operator import add
from typing import TYPE_CHECKING, TypeAlias, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Span = tuple[int, int]  # leaves start..stop-1
Terms: TypeAlias = "Tensor | tuple[Terms, Terms]"  # a sum that is still to be done, with its brackets


def halves(span: Span) -> tuple[Span, Span]:
    start, stop = span
    middle = start + (1 << (stop - start - 1).bit_length() - 1)
    return (start, middle), (middle, stop)


def split_evenly(count: int, takers: int) -> list[Span]:
    """Cut `count` things into contiguous runs whose lengths differ by at most one. Some may be empty."""
    return list(pairwise(-(-count * taker // takers) for taker in range(takers + 1)))


def maximal_subtrees(run: Span, count: int) -> list[Span]:
    """The fewest whole subtrees that make up `run`, left to right."""

    def within(node: Span) -> list[Span]:
        if max(run[0], node[0]) >= min(run[1], node[1]):
            return []
        if run[0] <= node[0] and node[1] <= run[1]:
            return [node]
        left, right = halves(node)
        return within(left) + within(right)

    return within((0, count))


def tree_sum(nodes: Mapping[Span, T], span: Span, plus: Callable[[T, T], T] = add) -> T:
    """Finish the subtree `span` from the sums of subtrees that cover it."""
    if span in nodes:
        return nodes[span]
    left, right = halves(span)
    return plus(tree_sum(nodes, left, plus), tree_sum(nodes, right, plus))


def bracketed(nodes: Mapping[Span, Terms], span: Span) -> Terms:
    """What `tree_sum` would add, as nested pairs, for a kernel to add in one pass."""
    return tree_sum(nodes, span, lambda left, right: (left, right))


def buffers_for(run: Span, count: int) -> int:
    """How many running sums are alive at once while a rank adds up `run`, leaf by leaf."""

    def depth(node: Span) -> int:
        if node[1] - node[0] == 1:
            return 1
        left, right = halves(node)
        # A lone leaf on the right is added straight into the left sum.
        return depth(left) if right[1] - right[0] == 1 else max(depth(left), 1 + depth(right))

    return max(
        (finished + depth(node) for finished, node in enumerate(maximal_subtrees(run, count))), default=0
    )
