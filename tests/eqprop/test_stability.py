import json
import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from eqprop.support import (
    error,
    flat_gradient,
    gradient,
    make_batch,
    make_model,
    plain_block,
    plain_force,
    plain_rest,
    rows_of,
    run,
)

from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.stability import Controller
from samestep.eqprop.transformer.objective import TransformerObjective

every_rule = pytest.mark.parametrize("rule", ["eqprop", "adjoint", "bptt"])


def take_step(rule, step):
    rule.model.zero_grad()
    sums = rule.gradients(make_batch(step=step))
    return rule.finish_step(step, {name: float(sums.get(name, 0)) for name in rule.sums})


def rule_with(strength=10.0, **knobs):
    config = EqpropConfig(**knobs)
    return TransformerObjective(
        make_model(config, strength=strength, dtype=torch.float32), "eqprop", config, 0
    )


def test_jacobian_penalty_estimates_the_gradient_of_the_frobenius_norm():
    model, one = make_model(dim=8, seq=4), make_batch(1, 4)
    z = plain_rest(model, one.inputs)
    jacobian = torch.autograd.functional.jacobian(lambda z: plain_block(model, z), z, create_graph=True)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    (0.5 * 4 * jacobian.square().sum() / z.numel()).backward()  # weight 0.5, four targets
    exact = flat_gradient(model)

    # Copies of one sequence differ only in their noise, which therefore averages out.
    copies = replace(one, inputs=one.inputs.expand(2000, -1), targets=one.targets.expand(2000, -1))
    assert error(gradient(model, copies, jacreg=0.5, res_gate=1e-30) / 2000, exact) < 0.06


def test_penalty_noise_follows_seed_step_and_row_alone():
    model, batch = make_model(), make_batch(1)
    first = gradient(model, batch, jacreg=1.0)
    torch.rand(1)
    assert torch.equal(first, gradient(model, replace(batch, index=3), jacreg=1.0))
    assert not torch.equal(first, gradient(model, batch, seed=1, jacreg=1.0))
    assert not torch.equal(first, gradient(model, replace(batch, step=2), jacreg=1.0))
    assert not torch.equal(first, gradient(model, replace(batch, first_row=1), jacreg=1.0))


@every_rule
def test_residual_penalty_is_the_squared_residual_after_t1_steps(rule):
    model, batch = make_model(EqpropConfig(t1=5)), make_batch()
    found = gradient(model, batch, rule, t1=5, resreg=3.0, res_gate=1e-30)
    with torch.no_grad():
        z = model.tokens[batch.inputs] + model.positions
        for _ in range(5):
            z = z + 0.1 * plain_force(model, batch.inputs, z)
    residuals = 0.1 * plain_force(model, batch.inputs, z).flatten(1).norm(dim=1) / z.flatten(1).norm(dim=1)
    model.zero_grad()
    (3.0 * 8 * residuals.square().sum()).backward()
    assert error(found, flat_gradient(model)) < 1e-10


@pytest.mark.parametrize("penalty", ["jacreg", "resreg"])
def test_reg_delay_holds_a_penalty_back(penalty):
    model, batch = make_model(), make_batch(step=7)
    without = gradient(model, batch, t1=10)
    assert torch.equal(gradient(model, batch, t1=10, reg_delay=8, **{penalty: 1.0}), without)
    on_time = gradient(model, batch, t1=10, reg_delay=7, **{penalty: 1.0})
    assert torch.equal(on_time, gradient(model, batch, t1=10, **{penalty: 1.0}))
    assert not torch.equal(on_time, without)


def test_controller_moves_by_bounded_factors_between_its_bounds():
    controller = Controller(EqpropConfig(jacreg_max=3.0), 0.1)
    controller.update(6e-3)
    assert (controller.smoothed, controller.weight) == pytest.approx((3e-3, 0.1 * 2**0.3))
    weights = [controller.weight]
    for residual in [1.0] * 6 + [0.0] * 25:
        controller.update(residual)
        weights.append(controller.weight)
    assert (max(weights), weights[-1]) == (3.0, 0.1)
    ratios = [after / before for before, after in pairwise(weights)]
    assert (min(ratios), max(ratios)) == pytest.approx((0.5, 2.0))


def test_the_controller_tames_a_stiff_block():
    residuals = {}
    for most in (0.1, 32.0):
        rule = rule_with(t1=20, res_every=1, jacreg_max=most)
        optimizer = torch.optim.Adam(rule.model.parameters(), 1e-2)
        for step in range(1, 31):
            metrics = take_step(rule, step)
            optimizer.step()
        residuals[most] = metrics["residual_t1"]
    assert residuals[32.0] < 0.8 * residuals[0.1]


@every_rule
def test_the_probe_takes_the_first_four_rows_of_the_global_batch(rule):
    model, batch, knobs = make_model(EqpropConfig(t1=10)), make_batch(9, step=6), {"t1": 10, "res_every": 3}
    parts = [run(model, rows_of(batch, start, start + 3), rule, **knobs)[1] for start in (0, 3, 6)]
    assert [part["probed_rows"] for part in parts] == [3, 1, 0]
    four = run(model, rows_of(batch, 0, 4), solver="euler", t1=10, t1max=10)[1]
    assert sum(part["residual_t1"] for part in parts) == pytest.approx(four["residual"], rel=1e-10)
    assert run(model, replace(batch, step=7), rule, **knobs)[1]["probed_rows"] == 0


@pytest.mark.parametrize(
    ("knobs", "weights"),
    [
        ({}, [0.1, 0.1, 0.2, 0.2, 0.4]),
        ({"res_target": 1.0}, [0.1] * 5),
        ({"res_every": 0}, [0.1] * 5),
        ({"reg_delay": 3}, [0, 0, 0.1, 0.1, 0.2]),
        ({"jacreg": 0.0}, [0] * 5),
    ],
    ids=str,
)
def test_logged_weight(knobs, weights):
    rule = rule_with(**{"t1": 10, "res_every": 2, "res_target": 1e-9, **knobs})
    assert [take_step(rule, step)["jacreg"] for step in range(1, 6)] == weights


def test_state_survives_json_and_a_skipped_step():
    first, second = (rule_with(t1=10, res_every=1, res_target=1e-2) for _ in range(2))
    take_step(first, 1)
    state = first.state_dict()
    assert state != second.state_dict()
    first.finish_step(2, dict.fromkeys(first.sums, math.nan))
    assert first.state_dict() == state
    second.load_state_dict(json.loads(json.dumps(state)))
    assert take_step(first, 3) == take_step(second, 3)
    assert first.state_dict() == second.state_dict() != state


@pytest.mark.parametrize(
    ("knobs", "words"),
    [
        ({"solver": "euler", "t1": 5, "t1max": 5}, ["free phase ends", "--t1max", "a higher --jacreg"]),
        ({"t1": 5, "res_every": 1, "jacreg": 0.0}, ["evaluation", "--t1", "--jacreg 0.1"]),
        ({"free_iters": 2}, ["4 of 4 sequences fell back", "--free-iters"]),
        ({"res_gate": 1e-9}, ["4 of 4", "--res-gate"]),
        ({"strength": math.inf, "t1": 5}, ["not finite", "--max-lr", "--eps"]),
    ],
    ids=["unsettled", "evaluation", "fallbacks", "gated", "overflow"],
)
def test_trouble_is_named_with_remedies_and_not_at_every_step(knobs, words):
    rule = rule_with(**knobs)
    take_step(rule, 1)
    assert all(word in rule.advice() for word in ["not converging at step 1:", *words])
    take_step(rule, 2)
    assert rule.advice() is None
    take_step(rule, 101)
    assert "step 101" in rule.advice()


def test_a_healthy_step_gets_no_warning():
    rule = rule_with(res_every=1)
    assert take_step(rule, 1)["fallbacks"] == 0
    assert rule.advice() is None
