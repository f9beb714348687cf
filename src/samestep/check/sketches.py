"""Arithmetic on tensors' sketches."""

from collections.abc import Iterable

import numpy as np

from samestep.check.record import Digests, Step

Sketches = dict[str, np.ndarray]


def of(digests: Digests) -> Sketches:
    return {name: digest.sketch for name, digest in digests.items()}


def total(parts: Iterable[Sketches]) -> Sketches:
    sums: Sketches = {}
    for part in parts:
        for name, values in part.items():
            sums[name] = sums.get(name, 0.0) + values
    return sums


def local_sum(steps: list[Step]) -> Sketches:
    """What autograd computed, over all micro-batches of the given ranks."""
    return total(each.local for step in steps for each in step.passes)


def norm(values: np.ndarray | float) -> float:
    return float(np.linalg.norm(values))


def size(sketches: Sketches) -> float:
    return norm(np.array([norm(values) for values in sketches.values()]))


def minus(a: Sketches, b: Sketches, times: float = 1.0) -> Sketches:
    """a − times·b. A missing gradient is a zero one."""
    return {name: np.subtract(a.get(name, 0.0), times * b.get(name, 0.0)) for name in {**a, **b}}


def fit(a: Sketches, b: Sketches) -> tuple[float, float]:
    """The factor that takes b nearest to a, and the share of a that it leaves unexplained."""
    if not size(a) or not size(b):
        return 0.0, 1.0
    factor = sum(float(a[name] @ b[name]) for name in a if name in b) / size(b) ** 2
    return factor, size(minus(a, b, factor)) / size(a)
