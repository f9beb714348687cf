from dataclasses import dataclass
from itertools import pairwise

import pytest
import torch
from eqprop.support import cosine, error, gradient, make_batch, make_model, oracle, run

from samestep.data.micro_batches import MicroBatch
from samestep.eqprop import loop
from samestep.eqprop.anderson import Anderson
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.field import PerRow
from samestep.eqprop.nudged import euler_estimate


@dataclass
class Linear(PerRow):
    matrices: torch.Tensor
    goals: torch.Tensor

    def __call__(self, u):
        return self.goals - (self.matrices @ u[..., None])[..., 0]


@pytest.mark.parametrize("masked", [False, True])
def test_anderson_solves_each_row_whatever_happens_to_the_others(monkeypatch, masked):
    monkeypatch.setattr(loop, "masks", lambda tensor: masked)
    generator = torch.Generator().manual_seed(0)
    spread = torch.linspace(0.01, 0.2, 6)[:, None, None]
    matrices = (2 * torch.eye(30) + spread * torch.randn(6, 30, 30, generator=generator)).double()
    goals = torch.randn(6, 30, generator=generator).double()
    matrices[1] = 0  # has no solution
    goals[2] = torch.nan
    solver = Anderson(Linear(matrices, goals), torch.zeros_like(goals), torch.full((6,), 1e-10), 0.25, 5)
    found = loop.solve(solver, 100)
    good = ~found.unfinished
    assert good.tolist() == [True, False, False, True, True, True]
    torch.testing.assert_close(found.state[good], torch.linalg.solve(matrices[good], goals[good]))
    assert found.iterations[0] < found.iterations[5] < found.iterations[1] == 100


@pytest.mark.parametrize("never_backwards", [False, True])
def test_a_dip_in_the_force_draws_steps_backwards_unless_they_are_forbidden(never_backwards):
    visits = []

    def dip(u):  # almost vanishes at 0, and does vanish at 3
        force = (0.05 + u * u) / (1 + u * u) * (3 - u) / 3
        visits.append((float(u), float(force)))
        return force

    start = torch.full((1, 1), -0.5, dtype=torch.float64)
    found = loop.solve(Anderson(dip, start, 1e-8, 0.25, 5, never_backwards), 200)
    assert all((after - u) * force >= 0 for (u, force), (after, _) in pairwise(visits)) == never_backwards
    if never_backwards:
        assert float(found.state) == pytest.approx(3)


@pytest.mark.parametrize("rule", ["eqprop", "adjoint"])
def test_falling_back_is_the_reference_recipe(rule):
    model, batch = make_model(), make_batch()
    fallen, sums = run(model, batch, rule, free_iters=2, nudge_iters=2)
    assert torch.equal(fallen, gradient(model, batch, rule, solver="euler", holofast=True))
    nudged = 2 + 40 + (rule == "eqprop")  # the second copy gives up after one iteration
    assert (sums["fallbacks"], sums["free_iterations"], sums["nudged_iterations"]) == (4, 4 * 152, 4 * nudged)


@pytest.mark.parametrize("limit", [{"free_iters": 12}, {"nudge_iters": 6}])
def test_only_the_slow_sequences_fall_back(limit):
    model, batch = make_model(), make_batch(8)
    estimate, sums = run(model, batch, **limit)
    assert 0 < sums["fallbacks"] < 8
    assert cosine(estimate, oracle(model, batch)) > 0.999


def test_a_nudge_as_small_as_rounding_does_not_fall_back():
    model, batch = make_model(dtype=torch.float32), make_batch()
    with torch.no_grad():
        model.head.mul_(1e-4)
    assert run(model, batch)[1]["fallbacks"] == 0


def test_plain_estimator_does_not_mistake_the_leftover_force_for_a_response():
    model, batch = make_model(), make_batch()
    assert error(gradient(model, batch, holo=0, beta=1e-4, nudge_tol=1e-4), oracle(model, batch)) < 1e-2


class Drifting:
    """Closes in on 1. The second row then runs away."""

    steps = 60

    def __init__(self, keeps_steadiest):
        self.keeps_steadiest, self.time = keeps_steadiest, 0

    def first_force(self):
        return torch.ones(2, 1, 1, 1, dtype=torch.float64)

    def __call__(self, u):
        self.time += 1
        return 1 - u + torch.tensor([0, max(0, self.time - 30)]).view(2, 1, 1, 1)

    def estimate(self, u):
        return u[:, 0]


def test_each_row_keeps_its_own_steadiest_snapshot():
    assert euler_estimate(Drifting(True), 0.2).flatten().tolist() == pytest.approx([1 - 0.8**60, 1 - 0.8**30])
    assert euler_estimate(Drifting(False), 0.2)[1] > 10


def peak_bytes(model, batch: MicroBatch, rule, **knobs):
    """The most that torch's allocator held at once."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as found:
        run(model, batch, rule, **knobs)
    events = [event for event in found.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


@pytest.mark.parametrize(
    ("rule", "solver", "grows"),
    [("eqprop", "anderson", False), ("eqprop", "euler", False), ("bptt", "euler", True)],
)
def test_memory_does_not_grow_with_the_steps_unless_they_are_backpropagated(rule, solver, grows):
    peaks = []
    for steps in (10, 30):
        # No tolerance can be met, so every limit is reached.
        knobs = dict.fromkeys(("t1", "t1max", "t2sel", "free_iters", "nudge_iters"), steps)
        knobs |= {"free_tol": 1e-30, "nudge_tol": 1e-30, "solver": solver}
        peaks.append(peak_bytes(make_model(EqpropConfig(t1=steps)), make_batch(), rule, **knobs))
    assert peaks[1] > 2 * peaks[0] if grows else peaks[1] <= peaks[0]
