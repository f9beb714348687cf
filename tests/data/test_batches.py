import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from samestep.data.batches import Shuffle, Windows, permute


@given(st.integers(1, 3000), st.integers(0, 2**62))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(permute(np.arange(count), count, key)) == list(range(count))


def test_a_huge_corpus_is_shuffled_without_building_the_order():
    places = Shuffle(10**12, 0).at(10**12 - 500, 10**12 + 500)
    assert len(set(places)) == 1000 and places.min() >= 0 and 0.9e12 < places.max() < 10**12


def test_a_position_does_not_depend_on_what_was_read_before():
    warm = Shuffle(1000, 3)
    warm.at(0, 10)
    assert warm.at(3990, 4010).tolist() == Shuffle(1000, 3).at(3990, 4010).tolist()
    assert warm.at(5, 9).tolist() == Shuffle(1000, 3).at(0, 9)[5:].tolist()


def test_targets_are_the_next_tokens_and_each_is_in_one_window():
    windows = Windows(np.arange(14, dtype=np.uint16), 4)
    assert windows.rows(range(len(windows))).tolist() == [
        [0, 1, 2, 3, 4],
        [4, 5, 6, 7, 8],
        [8, 9, 10, 11, 12],
    ]
