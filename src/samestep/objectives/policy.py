"""What DPO and GRPO share: a model's log-probs, now and under its first weights, computed over the ranks."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from samestep.data.micro_batches import MicroBatch
from samestep.engine import noise
from samestep.engine.buffers import Buffers
from samestep.engine.evaluation import eval_mode
from samestep.engine.module import ShardedModule
from samestep.engine.objective import Objective, Sums
from samestep.engine.tensors import to_device
from samestep.mesh.mesh import Mesh
from samestep.mesh.tree import split_evenly
from samestep.models.spec import ModelSpec

T = TypeVar("T")
Totals = dict[str, tuple[float, float]]  # a figure's name -> its sum, and the count to divide that by


def total(values: Sequence[float]) -> tuple[float, float]:
    return math.fsum(values) if all(map(math.isfinite, values)) else math.nan, len(values)


@dataclass
class Policy:
    """The model that is being trained. It always runs in eval mode, since dropout would be a difference of its own."""

    spec: ModelSpec
    sharded: ShardedModule
    mesh: Mesh

    @property
    def model(self) -> nn.Module:
        return self.sharded.module

    def log_probs(self, batch: MicroBatch, temperature: float = 1.0) -> Tensor:
        """[rows, length], with 0 where there is no target."""
        batch = to_device(batch, self.mesh.device)
        return self.spec.log_probs(self.model, batch.inputs, batch.targets, temperature)

    def share_out(self, jobs: Sequence[T], work: Callable[[Sequence[T]], list[Any]]) -> list[Any]:
        """Collective: each rank calls `work` on a run of the jobs, without gradients, and all get every job's result.

        `work` returns a JSON value for each job, and uses the model only inside `one_pass`, as often as it likes.
        """
        start, stop = split_evenly(len(jobs), self.mesh.dp.size)[self.mesh.dp.index]
        self._buffers = Buffers(self.model if self.spec.foreign else None)
        self._buffers.begin()
        with eval_mode(self.model), torch.no_grad():
            results = work(jobs[start:stop])
            while self._any_rank_goes_on(False):
                with self.sharded.one_pass():
                    pass  # this rank has finished, but still lends its weights
        return [result for theirs in self.mesh.dp.gather_json(results) for result in theirs]

    @contextlib.contextmanager
    def one_pass(self) -> Iterator[None]:
        self._any_rank_goes_on(True)
        if self.spec.foreign:  # a module that draws noise even in eval mode must draw the same on any rank
            noise.seed(self.mesh.device, "evaluation")
        with self.sharded.one_pass(), self._buffers.rewound():
            yield

    def _any_rank_goes_on(self, mine: bool) -> bool:
        """Under ZeRO-3 every pass is collective, and no rank knows beforehand how many its completions will take."""
        return self.sharded.gathers_blocks and bool(self.mesh.dp.all_gather(torch.tensor([mine])).any())

    def score(self, batches: Sequence[MicroBatch], temperature: float = 1.0) -> list[Tensor]:
        """Collective: `log_probs` of each batch without gradients, on the CPU."""

        def work(mine: Sequence[MicroBatch]) -> list[list[float]]:
            found = []
            for batch in mine:
                with self.one_pass():
                    found.append(self.log_probs(batch, temperature).cpu()[batch.targets >= 0].tolist())
            return found

        return [
            torch.zeros(batch.targets.shape).masked_scatter(batch.targets >= 0, torch.tensor(values))
            for batch, values in zip(batches, self.share_out(batches, work), strict=True)
        ]

    def score_by_reference(self, batches: Sequence[MicroBatch], temperature: float = 1.0) -> list[Tensor]:
        """The same under the run's first weights."""
        with self.sharded.as_reference():
            return self.score(batches, temperature)


class PolicyObjective(Objective[MicroBatch]):
    """An objective whose loss takes more than one pass, so that it also does its own validation."""

    single_backward = True

    def __init__(self, policy: Policy) -> None:
        self.policy, self.model, self.foreign = policy, policy.model, policy.spec.foreign
        self.model.eval()

    @abstractmethod
    def measure(self, source: Any, chosen: np.ndarray) -> Totals:
        """Collective: the "loss" of these rows of a source, and any other figures."""

    def evaluate(self, batch: MicroBatch) -> Sums:
        raise NotImplementedError("one pass is not enough; call measure")
