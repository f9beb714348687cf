"""What each flag does. The estimators' and the penalties' flags are also in their own files."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from eqprop.support import error, gradient, make_batch, make_model, oracle, rows_of, run

from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.transformer.block import Block
from samestep.eqprop.transformer.jacobian import BlockJacobian
from samestep.errors import UsageError


@pytest.fixture(scope="module")
def case():
    return make_model(), make_batch()


def euler(case, **knobs):
    return run(*case, solver="euler", **knobs)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    return calls


def test_t1_and_eps_set_how_far_the_free_phase_gets(case):
    short, longer, bolder = (
        euler(case, t1=t1, eps=eps, t1max=0, t2sel=1)[1] for t1, eps in [(10, 0.1), (20, 0.1), (10, 0.2)]
    )
    assert (short["free_iterations"], longer["free_iterations"]) == (4 * 10, 4 * 20)
    assert longer["residual"] < short["residual"] / 2
    assert bolder["residual"] / 0.2 < short["residual"] / 0.1 / 2


def test_t1max_and_res_est_end_the_refinement(case):
    assert euler(case, t1=5, t1max=12)[1]["free_iterations"] == 4 * 12
    for res_est in (1e-3, 1e-6):
        assert res_est / 2 < euler(case, t1=5, res_est=res_est)[1]["residual"] / 4 <= res_est


@pytest.mark.parametrize(
    ("knob", "others"), [("t2", {"holo": 0}), ("t2", {"t2sel": 0}), ("t2sel", {})], ids=str
)
def test_more_nudged_steps_are_more_exact(case, knob, others):
    exact = oracle(*case)
    (few, few_sums), (many, many_sums) = (euler(case, **others, **{knob: steps}) for steps in (12, 60))
    assert (few_sums["nudged_iterations"], many_sums["nudged_iterations"]) == (4 * 12, 4 * 60)
    assert error(many, exact) < error(few, exact) / 10


def test_track_moves_the_correction_to_the_midpoint(case, monkeypatch):
    linearised = count_calls(monkeypatch, BlockJacobian, "at")
    frozen, _ = euler(case, track=False, hr=0.5)
    assert len(linearised) == 1
    tracking, _ = euler(case, track=True, hr=0.5)
    assert len(linearised) == 1 + 1 + 40
    assert error(tracking, frozen) > 1e-3


@pytest.mark.parametrize(("knobs", "per_step"), [({}, 2), ({"holofast": True}, 1), ({"corr_every": 2}, 1)])
def test_holofast_and_corr_every_save_products_and_keep_the_fixed_point(case, monkeypatch, knobs, per_step):
    calls = count_calls(monkeypatch, BlockJacobian, "skew_times")
    estimate, _ = euler(case, t2sel=150, **knobs)
    assert len(calls) == 150 * per_step
    assert error(estimate, oracle(*case)) < 1e-3


def test_a_stale_correction_converges_more_slowly(case):
    exact = oracle(*case)
    assert error(euler(case, corr_every=4)[0], exact) > 2 * error(euler(case)[0], exact)


@pytest.mark.parametrize("solver", ["anderson", "euler"])
def test_sdpa_fuses_attention_and_keeps_the_gradient(case, monkeypatch, solver):
    calls = count_calls(monkeypatch, F, "scaled_dot_product_attention")
    explicit = gradient(*case, solver=solver, jacreg=0.1)
    assert not calls
    assert error(gradient(*case, solver=solver, jacreg=0.1, sdpa=True), explicit) < 1e-10
    assert calls


def test_anderson_tolerances_trade_iterations_for_error(case):
    exact = oracle(*case)
    loose, loose_sums = run(*case)
    free_sums = run(*case, free_tol=1e-6)[1]
    assert free_sums["free_iterations"] > loose_sums["free_iterations"]
    assert free_sums["residual"] / 4 < 0.1 * 1e-6
    tight, tight_sums = run(*case, nudge_tol=1e-3)
    assert tight_sums["nudged_iterations"] > loose_sums["nudged_iterations"]
    assert error(tight, exact) < error(loose, exact) / 3


def test_leak_speeds_up_settling_and_keeps_the_gradient_right(case):
    model, batch = make_model(EqpropConfig(leak=3.0), strength=3), make_batch()
    assert error(gradient(model, batch, nudge_tol=1e-4), oracle(model, batch)) < 1e-2
    leaky, usual = (euler((m, batch), t1=20, t1max=0)[1] for m in (model, make_model(strength=3)))
    assert leaky["residual"] < usual["residual"] / 2


@pytest.mark.parametrize("rule", ["eqprop", "adjoint", "bptt"])
def test_res_gate_leaves_unsettled_sequences_only_their_penalties(rule):
    model, batch = make_model(EqpropConfig(t1=20)), make_batch()
    knobs = {"solver": "euler", "t1": 20, "t1max": 20}
    alone = [run(model, rows_of(batch, row, row + 1), rule, **knobs) for row in range(4)]
    alone.sort(key=lambda found: found[1]["residual"])
    gate = (alone[1][1]["residual"] + alone[2][1]["residual"]) / 2
    estimate, sums = run(model, batch, rule, **knobs, res_gate=gate)
    assert sums["gated"] == 2
    assert error(estimate, alone[0][0] + alone[1][0]) < 1e-10

    penalty = gradient(model, batch, rule, **knobs, jacreg=1.0) - gradient(model, batch, rule, **knobs)
    assert error(gradient(model, batch, rule, **knobs, jacreg=1.0, res_gate=1e-30), penalty) < 1e-10
    assert not model.head.grad.any()


@pytest.mark.parametrize(
    ("knobs", "flag"),
    [
        ({"solver": "newton"}, "--solver"),
        ({"t1": 0}, "--t1"),
        ({"t2": 2.5}, "--t2"),
        ({"hr": 0.0}, "--hr"),
        ({"holo": 1}, "--holo"),
        ({"holo": -2}, "--holo"),
        ({"corr_every": 0}, "--corr-every"),
        ({"resreg": torch.nan}, "--resreg"),
        ({"jacreg": 64.0}, "--jacreg-max"),
        ({"eps": 1.0}, "--eps"),
    ],
    ids=str,
)
def test_bad_values_name_their_flag(knobs, flag):
    with pytest.raises(UsageError, match=flag):
        EqpropConfig(**knobs)


def test_the_flags_do_not_need_torch():
    code = "import sys, samestep.eqprop.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_warm_start_saves_passes_through_the_block_and_keeps_the_answer(case, monkeypatch):
    rows, call = [], Block.__call__
    monkeypatch.setattr(
        Block, "__call__", lambda block, z, *args: rows.append(len(z)) or call(block, z, *args)
    )
    exact, found = oracle(*case), {}
    for warm in (False, True):
        rows.clear()
        found[warm] = error(gradient(*case, warm_start=warm), exact), sum(rows)
    assert found[True][0] < found[False][0] and found[True][1] < 0.9 * found[False][1]
    tight = {"free_tol": 1e-11, "free_iters": 200, "nudge_tol": 1e-9, "nudge_iters": 200, "hr": 1e-3}
    assert error(*(gradient(*case, **tight, warm_start=warm) for warm in (False, True))) < 1e-5


def test_damping_and_memory_save_iterations(case):
    usual, timid, forgetful = (
        run(*case, free_tol=1e-8, **knobs)[1]["free_iterations"]
        for knobs in ({}, {"damping": 0.2}, {"memory": 1})
    )
    assert usual < min(timid, forgetful)
