import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from samestep.data.batches import Shuffle, Windows
from samestep.data.mixture import DataPhase, Interleave, Mixture
from samestep.mesh.tree import split_evenly


def source(first, count):
    """Its rows start with first, first + 1, and so on."""
    windows = Windows(np.arange(first, first + count + 1), 1)
    windows.key = str(first)
    return windows


def firsts(mixture, steps, batch):
    return [int(row[0]) for step in steps for row in mixture.rows(step, 0, batch)]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=20).filter(any), st.integers(0, 10**12))
def test_every_stretch_has_its_shares(weights, periods):
    turns, start = Interleave([weight / 10 for weight in weights]), periods * sum(weights)
    counts = [periods * weight for weight in weights]
    for position in range(start, start + sum(weights)):
        assert turns.counts(position) == counts
        assert all(
            abs(c * sum(weights) - position * w) < 2 * sum(weights)
            for c, w in zip(counts, weights, strict=True)
        )
        index, before = turns.at(position)
        assert before == counts[index]
        counts[index] += 1
    assert counts == [(periods + 1) * weight for weight in weights]


def test_each_epoch_has_its_own_order_on_any_layout():
    def order(ranks, seed=0):
        mixtures = [Mixture([DataPhase(0, [source(0, 22)], [3], 6, seed)]) for _ in range(ranks)]
        shares = list(zip(mixtures, split_evenly(6, ranks), strict=True))
        steps = [mixture.rows(step, *run) for step in range(1, 12) for mixture, run in shares]
        return np.concatenate(steps)[:, 0].reshape(3, 22).tolist()

    epochs = order(1)
    assert all(sorted(epoch) == list(range(22)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert order(2) == order(3) == epochs != order(1, seed=1)
    assert epochs[0] == Shuffle(22, 0).at(0, 22).tolist()  # a lone source's order, which stored runs have


def test_a_source_keeps_its_place_when_the_mixture_changes():
    a, b, c = source(0, 20), source(100, 30), source(200, 10)
    first = DataPhase(0, [a, b], [1, 1], 4, 0)
    mixture = Mixture([first, DataPhase(5, [c, b, a], [1, 2, 1], 4, 0)])
    seen = firsts(mixture, range(1, 16), 4)
    assert sorted(seen) == [*range(20), *range(100, 130), *range(200, 210)]
    assert mixture.epochs(15) == [1, 1, 1]
    unchanged = Mixture([DataPhase(0, [a, b], [2, 3], 4, 0), DataPhase(3, [a, b], [2, 3], 4, 0)])
    assert firsts(unchanged, range(1, 30), 4) == firsts(Mixture(unchanged.phases[:1]), range(1, 30), 4)
