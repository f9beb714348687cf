"""Rows of tokens as functions of position, so that there is no loader state to save."""

from collections.abc import Sequence

import numpy as np

from samestep.data.tokens import Ids
from samestep.seeds import seed_of

ROUNDS = 8
AHEAD = 4096  # positions shuffled at a time


def permute(places: np.ndarray, count: int, key: int) -> np.ndarray:
    """Where a keyed permutation of range(count) sends `places`, without building the permutation.

    A Feistel network permutes the next even power of two; values outside the range go round again.
    """
    half = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    keys = [np.uint64(seed_of(key, round)) for round in range(ROUNDS)]
    values = places.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[outside] = (left << half) | right
        outside = values >= count
    return values.astype(np.int64)


class Shuffle:
    """An endless order of range(count) that visits each once an epoch, differently in each epoch."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self.seed = count, seed
        self._start, self._known = 0, np.empty(0, dtype=np.int64)

    def at(self, start: int, stop: int) -> np.ndarray:
        if start < self._start or stop > self._start + len(self._known):
            # Some steps' worth at once, since numpy's overhead is the whole cost of a few positions.
            ahead = min(AHEAD, 4 * self.count)
            epochs, places = np.divmod(np.arange(start, max(stop, start + ahead)), self.count)
            for epoch in range(epochs[0], epochs[-1] + 1):
                within = epochs == epoch
                places[within] = permute(places[within], self.count, seed_of(self.seed, "epoch", epoch))
            self._start, self._known = start, places
        return self._known[start - self._start : stop - self._start]


class Windows:
    """Tokens cut into windows of `seq` targets, each with the token before it."""

    def __init__(self, tokens: Ids, seq: int) -> None:
        self.tokens, self.seq = tokens, seq

    def __len__(self) -> int:
        return max(0, len(self.tokens) - 1) // self.seq

    def rows(self, windows: Sequence[int] | np.ndarray) -> np.ndarray:
        """[len(windows), seq + 1] int64."""
        starts = (int(window) * self.seq for window in windows)
        return np.array([self.tokens[start : start + self.seq + 1] for start in starts], np.int64)
