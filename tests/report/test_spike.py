import pytest

from samestep.report.spike import find_spike

FALLING = [5.0, 4.5, 4.1, 3.8, 3.6, 3.5, 3.4, 3.3]


def log(losses):
    return [{"step": step, "loss": loss, "tokens_per_second": 1} for step, loss in enumerate(losses, 1)]


@pytest.mark.parametrize(
    ("losses", "step", "words"),
    [
        ([*FALLING, 4.9, 3.2, 3.1], 9, "the loss spikes"),  # lower than the first loss
        ([*FALLING, 8.0, 8.1, 8.3, 8.2], 9, "the loss spikes"),  # its start, not its top
        ([*FALLING, 1.0, 3.2, 3.1, 3.0, 3.3, 3.0], 13, "no spike stands out"),  # not the return from a dip
        ([5.0, 4.0, 3.9, 3.0], 3, "has no spike"),
        ([5.0], 1, "no losses to compare"),
    ],
)
def test_the_sharpest_rise_is_found(losses, step, words):
    found, reason = find_spike(log(losses))
    assert words in reason and found == step


def test_an_overflow_comes_first_and_a_step_left_out_is_none():
    rows = log([*FALLING, 9.0, 3.0, 3.0])
    rows[2] = {"step": 3, "loss": None, "skipped": True}
    assert find_spike(rows)[0] == 9
    rows[9] |= {"loss": None, "skipped": True}
    assert find_spike(rows)[0] == 10
