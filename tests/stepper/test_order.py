"""A user's sampler, and what becomes of an epoch's last batch."""

import pytest
import torch
from stepper.support import on, same_on_any_ranks
from torch import nn
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

from samestep import Stepper, UsageError


def visits(steps, **options):
    """For each step, how often it visited each of 7 samples. The gradient counts them."""
    model = nn.Linear(7, 1, bias=False)
    stepper, counts = Stepper(model, torch.eye(7), **{"batch": 5, "micro_batch": 2, **options}), []
    for step in steps:
        stepper.backward(lambda rows: (model(rows).sum(), len(rows)), step)
        gradient = model.weight.grad[0]
        counts.append((gradient / gradient[gradient > 0].min()).tolist())
    return counts


@pytest.mark.parametrize(
    ("last_batch", "second"),
    [("fill", [1, 1, 1, 0, 0, 1, 1]), ("short", [0, 0, 0, 0, 0, 1, 1]), ("drop", [1, 1, 1, 1, 1, 0, 0])],
)
def test_the_end_of_an_epoch(last_batch, second):
    counts = same_on_any_ranks(
        lambda: visits(range(3), sampler=range(7), last_batch=last_batch), ranks=(1, 3)
    )
    assert counts[:2] == [[1, 1, 1, 1, 1, 0, 0], second]
    assert last_batch == "fill" or counts[2] == counts[0]


@pytest.mark.parametrize("generator", [None, torch.Generator().manual_seed(3)])
def test_a_random_sampler_gives_the_same_steps_on_any_layout_and_from_any_start(generator):
    options = {
        "sampler": WeightedRandomSampler([1, 1, 1, 0, 0, 1, 1], 8, generator=generator),
        "last_batch": "short",
    }
    counts = visits(range(6), **options)
    assert on(2, lambda: visits(range(3, 6), **options, workers=1)) == [counts[3:]] * 2
    assert counts[:2] != counts[2:4] and not any(row[3] or row[4] for row in counts)


class Curriculum(list):
    def set_epoch(self, epoch):
        self[:] = [epoch] * 5


def test_a_sampler_is_told_the_epoch():
    assert [row.index(1) for row in visits([2, 3], sampler=Curriculum([0] * 5))] == [2, 3]


class Restless(list):
    def __iter__(self):
        self.append(self.pop(0))
        return super().__iter__()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": iter(range(7))}, r"must have a len\(\)"),
        ({"sampler": DistributedSampler(range(7), 2, 0)}, "DistributedSampler makes the order depend"),
        ({"sampler": BatchSampler(RandomSampler(range(7)), 2, False)}, "single indices"),
        ({"sampler": range(8)}, "the index 7, but the data has 7"),
        ({"sampler": Restless(range(7))}, "two different orders"),
        ({"sampler": range(3), "last_batch": "drop"}, "leaves none"),
        ({"last_batch": "pad"}, "last_batch must be"),
    ],
)
def test_orders_that_cannot_be_repeated_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        visits([0], **options)
