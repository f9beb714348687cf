"""Trying a user's function outside the step: for state, for a mean in place of a sum, and for an unnamed scaler."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from samestep.engine import guards, noise
from samestep.engine.buffers import Buffers
from samestep.engine.evaluation import EachPass, eval_mode
from samestep.engine.tensors import to_device
from samestep.errors import UsageError
from samestep.objectives.function import METRIC, FunctionObjective, Samples

TRIALS = 4  # micro-batches that must all look like means, so that a noisy sum is not taken for one


class Findings(NamedTuple):
    outcomes: Sequence[guards.Outcome] = ()  # of one micro-batch, each time that it was computed
    mean: str | None = None  # as `find_mean` returns it
    scaled: bool = False  # whether the function used a GradScaler


def find_mean(
    objective: FunctionObjective,
    read: Callable[[list[int]], Any],
    micro_batches: Sequence[list[int]],
    device: torch.device,
    each_pass: EachPass,
) -> str | None:
    """The name of a result that stays as it is when half a micro-batch is doubled, although the count doubles.

    `micro_batches` are indices of samples, and `read` collates such samples.
    """
    buffers = Buffers(objective.model)
    buffers.begin()

    def sums_of(indices: list[int]) -> dict[str, float]:
        # Perhaps the function takes only one size, or only train mode. Then there is nothing to learn.
        with each_pass(), buffers.rewound(), contextlib.suppress(Exception):
            batch = to_device(Samples(read(indices), len(indices)), device)
            noise.seed(device, "mean or sum", *indices)
            return objective.evaluate(batch)
        return {}

    def unchanged_by_doubling(indices: list[int]) -> set[str]:
        half = indices[: max(1, len(indices) // 2)]
        once, twice = sums_of(half), sums_of(half * 2)
        if not once or twice.get("targets") != 2 * once["targets"]:
            return set()
        return {
            name for name in once if once[name] and math.isclose(once[name], twice.get(name, 0), rel_tol=0.2)
        }

    with eval_mode(objective.model):  # all of them, since under ZeRO-3 every rank must make as many passes
        suspects = set.intersection(*map(unchanged_by_doubling, micro_batches))
    return min(suspects, default=None)


def refuse_mean(name: str | None) -> None:
    """Raise if `find_mean` found one."""
    if name:
        what = repr(name.removeprefix(METRIC)) if name.startswith(METRIC) else "first result"
        raise UsageError(
            f"the function's {what} is a mean, not a sum: with twice the samples its count doubles and it does not. "
            'The Stepper divides by the count, so use reduction="sum", or return (mean * count, count)'
        )


@contextlib.contextmanager
def scalers_used() -> Iterator[list[torch.amp.GradScaler]]:
    """Yield a list that collects each enabled GradScaler that scales something within the block."""
    used, scale = [], torch.amp.GradScaler.scale

    def noting(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            used.append(scaler)
        return scale(scaler, outputs)

    with patch.object(torch.amp.GradScaler, "scale", noting):
        yield used


@contextlib.contextmanager
def attributes_restored(owners: Iterable[object]) -> Iterator[None]:
    """Undo what the block does to these objects' attributes, to the lists and dicts among them, and to metrics."""
    saved: list[tuple[Any, Any]] = []  # containers, each with a shallow copy

    def save(value: Any) -> None:
        if isinstance(value, list | dict):
            saved.append((value, copy.copy(value)))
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
        for container, before in saved:
            container.clear()
            if isinstance(container, list):
                container.extend(before)
            else:
                container.update(before)
