"""A run's rows from weighted sources, as a function of position, even where the sources change on the way."""

import bisect
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np

from samestep.data.batches import Shuffle
from samestep.seeds import seed_of


class Rows(Protocol):
    """One source's rows by index: windows of a stream, or conversations."""

    name: str
    key: str  # equal keys mean equal rows
    seq: int

    def __len__(self) -> int: ...

    def rows(self, indices: np.ndarray, /) -> np.ndarray: ...

    def origin(self, index: int) -> str: ...

    def describe(self) -> str: ...


class Interleave:
    """Takes turns among sources so that in every prefix each has its share, to within two turns.

    The sources are the leaves of a Huffman tree. Each node sends its turns left and right as Bresenham's line
    steps across and up, so a position is found in a few divisions, with no table and no rounding of weights.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]  # 0.1 is a tenth, not the float next to it
        scale = math.lcm(*(weight.denominator for weight in exact))
        self.sources = len(weights)
        self._nodes: dict[int, tuple[int, int, int, int]] = {}  # left, right, the left's weight, both's
        heap = sorted((int(weight * scale), index) for index, weight in enumerate(exact) if weight)
        while len(heap) > 1:
            (light, left), (heavy, right) = heapq.heappop(heap), heapq.heappop(heap)
            node = self.sources + len(self._nodes)
            self._nodes[node] = left, right, light, light + heavy
            heapq.heappush(heap, (light + heavy, node))
        self._root = heap[0][1]

    def at(self, position: int) -> tuple[int, int]:
        """Whose turn this is, and how many turns that source has had before."""
        node = self._root
        while node >= self.sources:
            left, right, part, whole = self._nodes[node]
            lefts, rest = divmod(position * part + whole // 2, whole)
            node, position = (left, lefts) if rest + part >= whole else (right, position - lefts)
        return node, position

    def counts(self, turns: int) -> list[int]:
        """How many of the first `turns` each source has."""
        counts = {self._root: turns}
        for node, (left, right, part, whole) in reversed(self._nodes.items()):
            counts[left] = (counts[node] * part + whole // 2) // whole
            counts[right] = counts[node] - counts[left]
        return [counts.get(index, 0) for index in range(self.sources)]


@dataclass(frozen=True)
class DataPhase:
    """What the steps after `after` read, until the next phase begins."""

    after: int
    sources: Sequence[Rows]
    weights: Sequence[float]
    batch: int
    seed: int


class Mixture:
    """Row i of step t depends on (the phases, t, i) alone. Each source is shuffled afresh in each of its epochs.

    A source that an earlier phase has read goes on where it stopped, whatever its new weight. Under a new seed it
    keeps its count of rows, and takes them in that seed's order.
    """

    def __init__(self, phases: Sequence[DataPhase]) -> None:
        self.phases, self._afters = phases, [phase.after for phase in phases]
        self._plans: list[tuple[Interleave, int, list[tuple[Shuffle, int]]]] = []
        read: dict[tuple[str, int], tuple[Shuffle, int, int]] = {}  # each source's order, run's seed and rows
        position, previous = 0, None
        for phase, end in zip(phases, [*self._afters[1:], self._afters[-1]], strict=True):
            keys = [source.key for source in phase.sources]
            turns, mix = Interleave(phase.weights), (keys, list(phase.weights))
            position, previous = position if mix == previous else 0, mix
            stop = position + (end - phase.after) * phase.batch
            orders = []
            for index, (source, had, has) in enumerate(
                zip(phase.sources, turns.counts(position), turns.counts(stop), strict=True)
            ):
                name = source.key, keys[:index].count(source.key)
                fresh = Shuffle(len(source), seed_of(phase.seed, "source", index) if index else phase.seed)
                order, seed, taken = read.get(name, (fresh, phase.seed, 0))
                if seed != phase.seed:
                    order = fresh
                orders.append((order, taken - had))
                read[name] = order, phase.seed, taken + has - had
            self._plans.append((turns, position, orders))
            position = stop

    def picks(self, step: int, start: int, stop: int) -> list[tuple[Rows, int]]:
        """The source and the index of rows start..stop-1 of a step. Steps count from 1."""
        number = bisect.bisect_left(self._afters, step) - 1
        phase, (turns, position, orders) = self.phases[number], self._plans[number]
        first, picks = position + (step - 1 - phase.after) * phase.batch, []
        for source, turn in map(turns.at, range(first + start, first + stop)):
            order, offset = orders[source]
            picks.append((phase.sources[source], int(order.at(offset + turn, offset + turn + 1)[0])))
        return picks

    def rows(self, step: int, start: int, stop: int) -> np.ndarray:
        """[rows, longest] int64, with two rows for a pair. Shorter ones are filled with -1, which is no target."""
        rows = [
            row for source, index in self.picks(step, start, stop) for row in source.rows(np.array([index]))
        ]
        batch = np.full((len(rows), max(map(len, rows))), -1, np.int64)
        for place, row in zip(batch, rows, strict=True):
            place[: len(row)] = row
        return batch

    def epochs(self, steps: int) -> list[float]:
        """How often each source of the last phase has been read after `steps` steps."""
        phase, (turns, position, orders) = self.phases[-1], self._plans[-1]
        counts = turns.counts(position + max(0, steps - phase.after) * phase.batch)
        return [(offset + count) / order.count for (order, offset), count in zip(orders, counts, strict=True)]
