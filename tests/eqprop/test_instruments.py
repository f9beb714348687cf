"""`--cosine-every` and `eval --t1`."""

import json

import pytest
import torch
from eqprop.support import cosine, flat_gradient, gradient, make_batch, make_model, oracle
from eqprop.test_training import SMALL
from helpers import command, train

from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.transformer.objective import TransformerObjective


@pytest.mark.parametrize(
    ("rule", "knobs"),
    [("eqprop", {}), ("eqprop", {"correction": False}), ("adjoint", {"nudge_tol": 0.5}), ("bptt", {"t1": 6})],
    ids=str,
)
def test_the_cosine_is_with_the_exact_gradient_and_leaves_the_penalty_out(rule, knobs):
    model, batch = make_model(), make_batch()
    objective = TransformerObjective(model, rule, EqpropConfig(**knobs, jacreg=5.0, cosine_every=1), 0)
    sums = objective.gradients(batch)
    measured = flat_gradient(model)
    logged = objective.finish_step(1, {name: float(sums.get(name, 0)) for name in objective.sums})["cosine"]
    assert 1 - logged == pytest.approx(
        1 - cosine(gradient(model, batch, rule, **knobs), oracle(model, batch)), 1e-3
    )
    assert torch.equal(measured, gradient(model, batch, rule, **knobs, jacreg=5.0))


def test_the_cosine_changes_no_bit_and_may_begin_at_a_resume(tmp_path, corpus):
    recipe = (corpus, "--preset eqprop", SMALL, "--batch 9 --micro-batch 2")
    plain = train(tmp_path / "plain", *recipe)
    measured = train(tmp_path / "measured", *recipe, "--cosine-every 2")
    train(tmp_path / "moved", *recipe, "--ranks 2 --stop-after 3")
    moved = train(tmp_path / "moved", "--resume --ranks 3 --cosine-every 2")

    cosines = {row["step"]: row["cosine"] for row in measured.rows if "cosine" in row}
    assert [*cosines] == [2, 4, 6] and all(0.99 < each < 1 for each in cosines.values())
    assert [row.get("cosine") for row in moved.rows] == [None, None, None, cosines[4], None, cosines[6]]
    for run in (measured, moved):
        *ends, rows = run.bits
        assert (*ends, [{k: v for k, v in row.items() if k != "cosine"} for row in rows]) == plain.bits
        assert run.summary["recipe"] == plain.summary["recipe"]


def test_eval_takes_the_relaxation_that_it_is_told(tmp_path, corpus):
    run = train(tmp_path / "run", corpus, SMALL, "--rule eqprop --max-lr 0.03")
    results = {t1: json.loads(command("eval", run.folder, "--json --t1", t1).out) for t1 in (1, 20, 100, 200)}
    loss = {t1: result["loss"] for t1, result in results.items()}
    assert loss[20] == run.summary["val_loss"] != loss[100]
    assert abs(loss[100] - loss[200]) < 1e-5 < 0.01 < abs(loss[1] - loss[200])
    assert results[100]["t1"] == 100

    ordinary = train(tmp_path / "ordinary", corpus, "--dim 16 --layers 1 --seq 8 --steps 1 --val-tokens 100")
    for folder, t1 in ((run.folder, 0), (ordinary.folder, 5)):
        refused = command("eval", folder, "--t1", t1)
        assert refused.status == 2 and "--t1" in refused.err
