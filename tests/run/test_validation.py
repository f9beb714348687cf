"""The mean loss over several sources of validation rows."""

import numpy as np
import pytest
from torch import nn

from samestep.data.micro_batches import IGNORE
from samestep.mesh.mesh import Mesh
from samestep.run.validation import means, measure_by


class Replies:
    """Rows whose first `targets` places count, and hold the id `loss`."""

    seq = 9

    def __init__(self, rows, targets, loss):
        self.table = np.array([[0] + [loss] * targets + [-1] * (self.seq - targets)] * rows)

    def __len__(self):
        return len(self.table)

    def rows(self, indices):
        return self.table[indices]


class IdsAsLosses:
    model = nn.Module()

    def evaluate(self, batch):
        counted = batch.targets[batch.targets != IGNORE]
        return {"loss": counted.sum(), "targets": len(counted)}


@pytest.mark.parametrize("limit", [0, 2])
def test_sources_weigh_by_their_targets_and_not_by_their_rows(limit):
    sources = [Replies(rows=6, targets=1, loss=2), Replies(rows=4, targets=9, loss=16)]
    mean, each, _ = means(measure_by(IdsAsLosses(), Mesh(), rows=4), sources, limit)
    assert each == [2, 16] and mean == pytest.approx((6 * 2 + 36 * 16) / 42)
