"""When and how `Stepper` tries a user's function outside the step.

Beside what `engine/guards.py` finds, it looks for a mean in place of a sum, and for the use of a GradScaler.
"""

import contextlib
import copy
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from samestep.engine import guards, noise
from samestep.engine.accumulator import Accumulator
from samestep.engine.buffers import Buffers
from samestep.engine.evaluation import EachPass, eval_mode
from samestep.engine.objective import Objective
from samestep.engine.tensors import to_device
from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.objectives.function import METRIC, FunctionObjective, Samples
from samestep.stepper.feed import Feed, fetch

TRIALS = 4  # micro-batches that must all look like means, so that a noisy sum is not taken for one
CULPRIT = "The function or the model"
Doubled = list[tuple[Samples, Samples]]  # half of a micro-batch, and that half twice over


class Rehearsals:
    """Every rank must call each method. Data is read in this process, since a fork would share its open files."""

    def __init__(self, mesh: Mesh, model: nn.Module, feed: Feed, zero: int, timeout: float) -> None:
        self.mesh, self.model, self.feed, self.timeout = mesh, model, feed, timeout
        self.looks_for_means = True
        self.uses_scaler = False  # whether the function is known to scale its loss with a GradScaler
        self.bystanders: Callable[[], list[object]] = list  # gives more objects to leave as they were
        self._may_fork = zero < 3  # ZeRO-3 gathers weights from the other ranks
        self._steps = 0
        self._evaluated: set[Any] = set()  # the code of the functions that have been tried for evaluation

    def before_step(self, accumulator: Accumulator, objective: FunctionObjective, step: int) -> None:
        """Rehearse the step if that is due."""
        if not guards.is_due(self._steps):
            self._steps += 1
            return
        batches, doubled = [self.feed.load_directly(each, 0) for each in (step, step + 1)], []
        if self.looks_for_means and not self._steps and not isinstance(objective.function, Objective):
            indices = [self.feed.order.indices(step + each, 0) for each in range(TRIALS)]
            doubled = self._doubled(self.feed.source.data, indices)

        def rehearse() -> tuple[list[guards.Outcome], str | None, bool]:
            with _scalers_used() as scalers:
                outcomes = guards.rehearse(accumulator, step, *batches)
            return outcomes, self._find_mean(objective, doubled, accumulator.each_pass), bool(scalers)

        outcomes, mean, scaled = self._unseen(rehearse)
        self._judge(outcomes, mean)
        self._steps += 1
        if scaled and not self.uses_scaler and self._may_fork and self.feed.is_idle(step):
            self._in_process(rehearse)  # a scaler starts at its first use, which this rank would never make
        self.uses_scaler |= any(self.mesh.world.gather_json(scaled))

    def before_evaluation(
        self, objective: FunctionObjective, data: Any, indices: Sequence[list[int]], each_pass: EachPass
    ) -> None:
        """Rehearse a function the first time that it is evaluated. `indices` are those of `TRIALS` micro-batches."""
        code = getattr(objective.function, "__code__", type(objective.function))
        if code in self._evaluated:
            return
        first, doubled = self._read(data, indices[0]), self._doubled(data, indices)

        @torch.no_grad()
        def rehearse() -> tuple[list[guards.Outcome], str | None]:
            before = [self._sums(objective, first, each_pass) for _ in range(2)]
            mean = self._find_mean(objective, doubled, each_pass)
            return [
                [*sums.values()] for sums in (*before, self._sums(objective, first, each_pass)) if sums
            ], mean

        self._judge(*self._unseen(rehearse))
        self._evaluated.add(code)

    def _unseen(self, work: Callable[[], Any]) -> Any:
        """Return `work()`, and let the function's side effects show as little as can be."""
        forks = self._may_fork and guards.can_fork(self.mesh.device)
        if forks and (result := guards.in_a_fork(work, self.timeout / 2)):
            return result
        return self._in_process(work)

    def _in_process(self, work: Callable[[], Any]) -> Any:
        with _attributes_restored([*self.model.modules(), *self.bystanders()]):
            return work()

    def _judge(self, outcomes: list[guards.Outcome], mean: str | None) -> None:
        guards.require_repeatable(self.mesh, outcomes, CULPRIT)
        if name := self.mesh.world.gather_json(mean)[0]:
            what = repr(name.removeprefix(METRIC)) if name.startswith(METRIC) else "first result"
            raise UsageError(
                f"the function's {what} is a mean, not a sum: with twice the samples its count doubles and it does "
                'not. The Stepper divides by the count, so use reduction="sum", or return (mean * count, count)'
            )

    def _read(self, data: Any, indices: list[int]) -> Samples:
        source = self.feed.source
        return Samples(fetch(data, indices, source.collate, source.seed, "rehearsal"), len(indices))

    def _doubled(self, data: Any, micro_batches: Sequence[list[int]]) -> Doubled:
        halves = [indices[: max(1, len(indices) // 2)] for indices in micro_batches]
        with contextlib.suppress(Exception):  # `collate` may take only one size
            return [(self._read(data, half), self._read(data, half * 2)) for half in halves]
        return []

    def _sums(
        self, objective: FunctionObjective, batch: Samples, each_pass: EachPass, trial: int = 0
    ) -> dict[str, float]:
        """The function's result in eval mode. Empty if it fails, since it may take only one size or only train mode."""
        buffers = Buffers(self.model)
        buffers.begin()
        noise.seed(self.mesh.device, "rehearsal", trial)
        with eval_mode(self.model), each_pass(), buffers.rewound(), contextlib.suppress(Exception):
            return objective.evaluate(to_device(copy.deepcopy(batch), self.mesh.device))
        return {}

    def _find_mean(self, objective: FunctionObjective, doubled: Doubled, each_pass: EachPass) -> str | None:
        """The name of a result that stays as it is when the samples are doubled, although the count doubles."""
        suspects = []
        for trial, pair in enumerate(doubled):  # all, since under ZeRO-3 every rank must make as many passes
            once, twice = (self._sums(objective, batch, each_pass, trial) for batch in pair)
            if not once or twice.get("targets") != 2 * once["targets"]:
                once = {}
            suspects.append(
                {
                    name
                    for name in once
                    if once[name] and math.isclose(once[name], twice.get(name, 0), rel_tol=0.2)
                }
            )
        return min(set.intersection(*suspects), default=None) if suspects else None


@contextlib.contextmanager
def _scalers_used() -> Iterator[list[torch.amp.GradScaler]]:
    """Yield a list that collects each enabled GradScaler that scales something within the block."""
    used, scale = [], torch.amp.GradScaler.scale

    def noting(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            used.append(scaler)
        return scale(scaler, outputs)

    with patch.object(torch.amp.GradScaler, "scale", noting):
        yield used


@contextlib.contextmanager
def _attributes_restored(owners: Iterable[object]) -> Iterator[None]:
    """Undo what the block does to these objects' attributes, to the lists and dicts among them, and to metrics."""
    saved: dict[int, tuple[Any, Any]] = {}  # containers, each with a shallow copy

    def save(value: Any) -> None:
        if type(value) in (list, dict, defaultdict, OrderedDict) and id(value) not in saved:
            saved[id(value)] = value, copy.copy(value)
            if isinstance(value, dict):
                for item in value.values():
                    save(item)

    for owner in owners:
        states = getattr(owner, "metric_state", {})  # torchmetrics adds to its tensors in place
        save(vars(owner))
        vars(owner).update({name: each.clone() for name, each in states.items() if isinstance(each, Tensor)})
    try:
        yield
    finally:
        for container, before in saved.values():
            container.clear()
            if isinstance(container, list):
                container.extend(before)
            else:
                container.update(before)
