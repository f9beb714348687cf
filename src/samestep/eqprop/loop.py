"""Running a solver until every row has stopped: by dropping rows on a CPU, and by masking them on a GPU.

A GPU is quickest when shapes are fixed and the host does not wait for it. There a row that has stopped is still
computed but no longer moves, so iterations past the last one needed change no bit.
"""

import contextlib
import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import is_dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from samestep.engine.graphs import Graph
from samestep.eqprop.field import PerRow

LOOK_EVERY = 3  # masked iterations between the host's looks at whether any row still moves


class Solution(NamedTuple):
    state: Tensor
    force: Tensor  # [rows] norm of the last force that was measured
    iterations: Tensor  # [rows]
    unfinished: Tensor  # [rows] whether the limit came first


class Solver(PerRow, ABC):
    """Everything that an iteration reads and writes. An iteration reads no value back to the host."""

    drop_at: ClassVar[float] = 1.0
    """Finished rows are dropped once no more than this share is still moving."""

    def __init__(self, start: Tensor) -> None:
        rows, device = len(start), start.device
        self.state = start.clone(memory_format=torch.contiguous_format)
        self.force = torch.zeros(rows, dtype=start.dtype.to_real(), device=device)
        self.iterations = torch.zeros(rows, dtype=torch.int64, device=device)
        self.moving = torch.ones(rows, dtype=torch.bool, device=device)

    @abstractmethod
    def step(self, iteration: int) -> None:
        """Advance the rows that are `moving`, in place. Iterations count from 0."""

    def phase(self, iteration: int) -> int:
        """The earliest iteration that runs the same kernels on the same buffers."""
        return iteration

    def solution(self) -> Solution:
        return Solution(self.state, self.force, self.iterations, self.moving)


def masks(tensor: Tensor) -> bool:
    """Whether solvers keep their shapes fixed on this tensor's device."""
    return not tensor.is_cpu


def solve(solver: Solver, limit: int, graphs: "Graphs | None" = None) -> Solution:
    """Take at most `limit` iterations. Only masked ones can use `graphs`."""
    if not masks(solver.state):
        return _dropping_rows(solver, limit)
    solver, step = graphs.load(solver) if graphs else (solver, solver.step)
    for iteration in range(limit):
        step(iteration)
        if iteration % LOOK_EVERY == 0 and not solver.moving.any():
            break
    return Solution(*(tensor.clone() for tensor in solver.solution()))


def _dropping_rows(solver: Solver, limit: int) -> Solution:
    whole, rows = solver.solution(), None  # until rows are dropped, the solver writes straight into it
    for iteration in range(limit):
        solver.step(iteration)
        left, held = int(solver.moving.sum()), len(solver.moving)
        last = not left or iteration == limit - 1
        if last or (left < held and left <= solver.drop_at * held):
            if rows is not None:
                for into, part in zip(whole, solver.solution(), strict=True):
                    into[rows] = part
            if last:
                break
            kept = solver.moving.nonzero()[:, 0]
            solver, rows = solver.select(kept), kept if rows is None else rows[kept]
    return whole


class Graphs:
    """CUDA graphs of solvers' iterations, kept from step to step.

    A graph reads fixed addresses. So one solver of each kind and shape stays resident, and later ones are copied
    into it.
    """

    def __init__(self) -> None:
        self._residents: dict[Hashable, tuple[Solver, list[Tensor], dict[int, Graph[None]]]] = {}

    def load(self, solver: Solver) -> tuple[Solver, Callable[[int], None]]:
        """The resident solver, now in the state of this one, and its `step`."""
        contents = list(_contents(solver))
        key = tuple((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in contents)
        if key not in self._residents:
            resident = copy.deepcopy(solver)
            self._residents[key] = resident, _tensors(_contents(resident)), {}
        resident, buffers, graphs = self._residents[key]
        for buffer, tensor in zip(buffers, _tensors(contents), strict=True):
            buffer.copy_(tensor)

        def step(iteration: int) -> None:
            phase = resident.phase(iteration)
            if phase not in graphs:
                graphs[phase] = Graph(functools.partial(resident.step, phase))
            graphs[phase]()

        return resident, step


def _contents(value: Any) -> Iterator[Any]:
    """Every type, tensor and setting that a solver holds, however deeply, in a fixed order."""
    if isinstance(value, PerRow) or is_dataclass(value):
        yield type(value)
        for attribute in vars(value).values():
            yield from _contents(attribute)
    else:
        yield value


def _tensors(contents: Any) -> list[Tensor]:
    return [each for each in contents if isinstance(each, Tensor)]


@contextlib.contextmanager
def tf32(wanted: bool) -> Iterator[None]:
    """Let a GPU round the factors of its products to 11 bits, which makes them several times faster."""
    matmul = torch.backends.cuda.matmul
    if not wanted or matmul.fp32_precision == "tf32":
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
