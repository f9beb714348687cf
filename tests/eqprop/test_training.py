"""The equilibrium rules under the real command."""

import math
import re
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import command, on_two_then_three_ranks, train

from samestep.eqprop.config import EqpropConfig

SMALL = "--dim 16 --heads 2 --seq 8 --batch 8 --micro-batch 4 --steps 6 --val-tokens 200 --t1 20 --ranks 1"
ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "examples" / "eqprop-reference.toml"
# Five micro-batches, the last short. On three ranks the four probed rows lie on more than one.
STEERED = (
    "--batch 9 --micro-batch 2 --steps 8 --eval-every 4 --max-lr 0.03 "
    "--jacreg 0.5 --resreg 100 --res-every 2 --res-target 1e-3"
)


@pytest.mark.parametrize(
    "method", ["--rule eqprop", "--rule eqprop --solver euler --t1max 30 --t2sel 10 --optimizer lamb"]
)
def test_one_hash_on_any_ranks_and_across_a_resume(tmp_path, corpus, method):
    recipe = (corpus, SMALL, STEERED, method)
    alone = train(tmp_path / "alone", *recipe)
    weights = [row["jacreg"] for row in alone.rows]
    assert len(set(weights)) == 4
    assert weights[-1] / weights[-3] not in (0.5, 2)  # unclamped, so every bit of the signal counts

    assert train(tmp_path / "two", *recipe, "--ranks 2 --zero 0").bits == alone.bits
    assert train(tmp_path / "three", *recipe, "--ranks 3").bits == alone.bits
    assert train(tmp_path / "resumed", *recipe, "--ranks 2 --stop-after 5").summary["step"] == 5
    assert train(tmp_path / "resumed", "--resume --ranks 3").bits == alone.bits
    for index, without in enumerate(["--resreg 0", "--jacreg 0", "--res-every 0"]):
        assert train(tmp_path / str(index), *recipe, without).bits[0] != alone.bits[0], without


@pytest.mark.parametrize(
    "method",
    [
        "--rule eqprop --optimizer muon",
        "--rule eqprop --optimizer sgd --holo 4",
        "--rule adjoint",
        "--rule bptt",
    ],
)
def test_other_rules_and_optimizers_give_one_hash_too(tmp_path, corpus, method):
    alone = train(tmp_path / "alone", corpus, SMALL, method)
    assert train(tmp_path / "two", corpus, SMALL, method, "--ranks 2").bits == alone.bits
    assert on_two_then_three_ranks(tmp_path / "moved", corpus, SMALL, method).bits == alone.bits


def test_it_learns_as_the_exact_rules_do(tmp_path, corpus):
    recipe = (
        corpus,
        SMALL,
        "--tokenizer char --steps 60 --micro-batch 8 --max-lr 0.02 --t1 40 --val-tokens 1000",
    )
    runs = {rule: train(tmp_path / rule, *recipe, "--rule", rule) for rule in ("eqprop", "adjoint", "bptt")}
    run = runs["eqprop"]
    assert run.summary["val_loss"] < run.summary["first_loss"] - 0.8
    for other in runs.values():
        assert other.summary["val_loss"] == pytest.approx(run.summary["val_loss"], abs=0.02)
    logged = {"residual", "residual_t1", "jacreg", "free_iterations", "nudged_iterations", "fallbacks"}
    assert all(math.isfinite(run.rows[-1][name]) for name in logged)
    assert "not converging" not in run.result.out + run.result.err
    assert (run.folder / "best" / "model.safetensors").is_file()


def test_a_run_that_stops_converging_says_what_to_try(tmp_path, corpus):
    flags = "--rule eqprop --optimizer sgd --max-lr 100 --clip 0 --jacreg 0 --t1max 40"
    result = command("train", corpus, SMALL, flags, "--ranks 2 --out", tmp_path / "run")
    said = " ".join((result.out + result.err).split())
    assert said.count("not converging") == 1
    assert "a lower --max-lr" in said


@pytest.mark.parametrize(
    ("flags", "reason"),
    [("--bf16", "rounds away"), ("--tp 2 --ranks 2", "not sliced"), ("--holo 1", "--holo")],
)
def test_refusals_give_the_reason(tmp_path, corpus, flags, reason):
    result = command("train", corpus, SMALL, "--rule eqprop", flags, "--out", tmp_path / "run")
    assert result.status == 2
    assert reason in " ".join(result.err.split())
    assert "Traceback" not in result.err


def test_the_reference_recipe_trains_when_shrunk(tmp_path, corpus):
    recipe = tomllib.loads(REFERENCE.read_text())
    assert [recipe["model"][name] for name in ("dim", "heads", "seq")] == [512, 16, 256]
    assert recipe["step"]["micro_batch"] == 24
    flags = "--steps 1 --t1 150 --res_est 1e-3 --reg_delay 1e9"
    (row,) = train(tmp_path / "run", corpus, "--config", REFERENCE, SMALL, flags).rows
    assert (row["free_iterations"], row["nudged_iterations"], row["jacreg"]) == (150, 40, 0)


def test_every_flag_is_in_the_help():
    help_text = command("train --help-all").out
    for field in fields(EqpropConfig):
        flag = re.compile(rf"--(no-)?{field.name.replace('_', '-')}(?![\w-])")
        assert flag.search(help_text), field.name
