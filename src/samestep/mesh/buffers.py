"""An all-to-all that is repeated every step: in place through shared memory, or by the backend."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from samestep.mesh.axis import Axis


class Channel:
    """An all-to-all of fixed lengths: rank i sends `counts[i][j]` elements to rank j.

    Fill `outbox`, call `send`, read `inbox`. In shared memory the inbox is the senders' outboxes, so
    another collective must come between reading it and the next writing.
    """

    def __init__(
        self, axis: Axis, counts: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.axis, me = axis, axis.index
        self._to_each, self._from_each = list(counts[me]), [row[me] for row in counts]
        starts = [0, *accumulate(map(sum, counts))]
        shared = axis.shared(starts[-1], dtype, device)
        if axis.size == 1:
            shared = torch.zeros(starts[-1], dtype=dtype, device=device)
        self._received: Tensor | None = None
        if shared is None:
            self.outbox = torch.zeros(sum(self._to_each), dtype=dtype, device=device)
            self._received = torch.zeros(sum(self._from_each), dtype=dtype, device=device)
            self.inbox = list(self._received.split(self._from_each))
        else:
            self.outbox = shared[starts[me] : starts[me + 1]]
            self.inbox = [
                shared.narrow(0, starts[i] + sum(row[:me]), row[me]) for i, row in enumerate(counts)
            ]

    def send(self) -> None:
        if self._received is None:
            self.axis.barrier()
        else:
            self.axis.all_to_all(self.outbox, self._to_each, self._received, self._from_each)
