"""Each estimator against the exact gradient, on weights whose Jacobian is far from symmetric."""

import pytest
import torch
from eqprop.support import (
    MODERN,
    cosine,
    error,
    flat_gradient,
    gradient,
    make_batch,
    make_model,
    oracle,
    plain_loss,
    plain_rest,
    rows_of,
    run,
)

from samestep.data.micro_batches import IGNORE

RELAXED = {"solver": "euler", "eps": 0.2, "t1max": 600, "res_est": 1e-12, "t2": 100, "t2sel": 0}
TIGHT = {"free_tol": 1e-11, "free_iters": 200, "nudge_tol": 1e-9, "nudge_iters": 200}


@pytest.fixture(scope="module")
def small():
    model, batch = make_model(), make_batch()
    return model, batch, oracle(model, batch)


@pytest.fixture(scope="module")
def wide():
    model, batch = make_model(dim=64, heads=4, seq=32), make_batch(2, 32)
    return model, batch, oracle(model, batch)


@pytest.mark.parametrize("block", [{}, MODERN], ids=["plain", "modern"])
def test_adjoint_matches_finite_differences(block):
    model, batch = make_model(**block, strength=5.0 if block else 10.0), make_batch()
    run(model, batch, "adjoint", **TIGHT)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        direction = torch.randn(parameter.shape, dtype=torch.float64, generator=generator)
        losses, start = [], parameter.detach().clone()
        with torch.no_grad():
            for shift in (1e-6, -1e-6):
                parameter.copy_(start + shift * direction)
                losses.append(float(plain_loss(model, batch, plain_rest(model, batch.inputs))))
            parameter.copy_(start)
        slope = float((parameter.grad * direction).sum())
        assert slope == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-6), name


def test_adjoint_matches_the_oracle_and_backpropagation_through_time(wide):
    model, batch, exact = wide
    adjoint = gradient(model, batch, "adjoint", **TIGHT)
    assert error(adjoint, exact) < 1e-7
    assert error(gradient(model, batch, "bptt"), adjoint) < 1e-3


def test_adjoint_by_euler(small):
    model, batch, exact = small
    assert error(gradient(model, batch, "adjoint", **RELAXED), exact) < 1e-5


@pytest.mark.parametrize(
    ("knobs", "bound"),
    [
        ({"holo": 0}, 2e-2),
        ({"track": False}, 2e-3),
        ({"track": True}, 2e-3),
        ({"holo": 4}, 2e-5),
    ],
    ids=["one-sided", "frozen", "tracking", "four-point"],
)
def test_corrected_estimators_match_the_oracle(wide, knobs, bound):
    model, batch, exact = wide
    assert error(gradient(model, batch, **RELAXED, **knobs), exact) < bound


@pytest.mark.parametrize("solver", [RELAXED, {}], ids=["euler", "anderson"])
def test_without_the_correction_the_gradient_is_wrong(wide, solver):
    model, batch, exact = wide
    assert cosine(gradient(model, batch, **solver, correction=False), exact) < 0.8


@pytest.mark.parametrize("solver", ["anderson", "euler"])
def test_defaults_in_fp32_point_the_right_way(wide, solver):
    _, batch, exact = wide
    model = make_model(dim=64, heads=4, seq=32, dtype=torch.float32)
    estimate, sums = run(model, batch, solver=solver)
    assert cosine(estimate.double(), exact) > 0.995
    assert sums["fallbacks"] == 0


@pytest.mark.parametrize(
    ("knobs", "order"),
    [
        ({**RELAXED, "t2": 150, "track": False}, 2),
        ({**RELAXED, "t2": 150, "track": True}, 2),
        ({**TIGHT, "holo": 0}, 1),
        ({**TIGHT, "holo": 2}, 2),
        ({**TIGHT, "holo": 3}, 3),
        ({**TIGHT, "holo": 4}, 4),
    ],
    ids=["frozen", "tracking", "anderson-1", "anderson-2", "anderson-3", "anderson-4"],
)
def test_bias_falls_as_a_power_of_the_nudge(small, knobs, order):
    model, batch, exact = small
    strength = "beta" if order == 1 else "hr"
    large, half = (error(gradient(model, batch, **knobs, **{strength: r}), exact) for r in (0.08, 0.04))
    assert large / half == pytest.approx(2**order, rel=0.1)


def test_holofast_does_not_change_the_tracking_gradient(small):
    model, batch, _ = small
    assert error(gradient(model, batch, **RELAXED, holofast=True), gradient(model, batch, **RELAXED)) < 1e-10


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize(
    "knobs",
    [{}, {"solver": "euler", "t1": 20}, {"free_iters": 12, "nudge_iters": 6}, {"jacreg": 1.0, "resreg": 1.0}],
    ids=["anderson", "euler", "fallbacks", "penalties"],
)
def test_a_sequence_does_not_depend_on_its_neighbours(dtype, bound, knobs):
    model, batch = make_model(dtype=dtype), make_batch()
    whole, sums = run(model, batch, **knobs)
    parts = [run(model, rows_of(batch, row, row + 1), **knobs) for row in range(4)]
    assert error(sum(part for part, _ in parts), whole) < bound
    for name in ("free_iterations", "nudged_iterations", "fallbacks", "targets"):
        assert sum(part[name] for _, part in parts) == sums[name]


@pytest.mark.parametrize(("rule", "knobs"), [("eqprop", TIGHT), ("adjoint", TIGHT), ("bptt", {})])
def test_ignored_targets_teach_nothing(rule, knobs):
    model, batch = make_model(), make_batch()
    batch.targets[0], batch.targets[2, 1::2] = IGNORE, IGNORE
    estimate, sums = run(model, batch, rule, **knobs)
    assert error(estimate, oracle(model, batch)) < 1e-3
    assert sums["targets"] == 20
    with torch.no_grad():
        assert sums["loss"] == pytest.approx(float(plain_loss(model, batch, plain_rest(model, batch.inputs))))

    batch.targets[:] = IGNORE
    run(model, batch, rule, jacreg=1.0, resreg=1.0)
    assert not flat_gradient(model).any()
