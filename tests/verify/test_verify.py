"""`samestep verify`: clean runs pass, and faults are caught and named from the evidence."""

import json
import os
import subprocess
import sys
from typing import get_args

import pytest
import torch
import torch._dynamo
from helpers import TINY, command, train

from samestep.cli.flags import Sources, parse_training
from samestep.config.request import Request
from samestep.engine import noise
from samestep.engine.reducer import Reducer
from samestep.errors import UsageError
from samestep.mesh import hardware
from samestep.optim import adamw
from samestep.run import assemble, memory
from samestep.run.plan import resolve_run
from samestep.run.trainer import Trainer
from samestep.verify import layouts
from samestep.verify.config import Fault, steps_to_run
from samestep.verify.suite import Suite

SMALL = f"{TINY} --layers 1 --steps 3"


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    """The same layouts on any machine."""
    monkeypatch.setattr(hardware, "cores", lambda: 2)


def verify(*args, status=0):
    result = command("verify --json", *args)
    assert result.status == status, result.out + result.err
    return json.loads(result.out)


def plan_of(corpus, flags):
    _, given, base = parse_training(Sources, [str(corpus), *f"{SMALL} {flags}".split()], "verify")
    return resolve_run(Request(given, base.settings))


def briefly(corpus, flags="", fault=None):
    """The layout that `flags` name, and the references."""
    return Suite(plan_of(corpus, f"--no-bf16 --ranks 1 {flags}"), 3, fault, every_layout=False).run()


def test_the_classic_test():
    result = command("verify --stop-after 2")
    assert result.status == 0, result.out + result.err
    assert "2 of 50 steps" in result.out and "128 sequences a step in micro-batches of 64" in result.out
    assert result.out.count("ms gloo") == 2 and result.out.count("within tolerance") == 2
    assert result.out.endswith("passed: every layout gave the same bits and the references agree\n")


def test_every_layout_has_the_bits_of_train(tmp_path, corpus):
    recipe = (corpus, SMALL, "--bf16 --dropout 0.1 --slices 2 --optimizer muon --batch 9 --steps 200")
    report = verify(*recipe, "--stop-after 2 --ranks 2 --tp 2 --zero 0 --recompute")
    ours = {row["name"]: row for row in report["rows"] if row["kind"] != "reference"}
    expected = [
        "1",
        "1, again",
        "1 --recompute",
        "2",
        "2 --no-shared-memory",
        "2 --zero 0 --no-shared-memory",
    ]
    expected += ["3 --zero 0", "3 --zero 2", "2 --zero 3 --no-shared-memory"]
    expected += ["2 --tp 2", "4 --tp 2 --no-shared-memory", "2 --tp 2 --zero 0 --recompute"]
    assert list(ours) == [f"--ranks {name}" for name in expected]
    assert {row["transport"] for row in ours.values()} == {None, "shared memory", "gloo"}
    run = train(tmp_path / "run", *recipe, "--stop-after 2 --ranks 1")
    assert {row["weights_sha256"] for row in ours.values()} == {run.summary["weights_sha256"]}
    assert (report["format"], report["verdict"], len(report["rows"])) == (1, "passed", len(ours) + 2)


def test_equilibrium_propagation(corpus):
    recipe = "--rule eqprop --dim 16 --heads 2 --seq 8 --batch 6 --micro-batch 2 --steps 3 --t1 20"
    report = verify(corpus, recipe, "--res-every 1 --optimizer lamb")
    assert [row["kind"] for row in report["rows"]].count("reference") == 2


@pytest.mark.parametrize("fault", get_args(Fault))
def test_an_injected_fault_is_caught_and_named(corpus, fault):
    report = briefly(corpus, fault=fault)
    _, repeat, layout, plain, ddp = report.rows
    assert report.verdict == "failed" and not repeat.finding and not plain.finding
    assert (layout.finding.cause, layout.finding.step) == (fault, 1)
    assert layout.finding.tensor == "model.embed_tokens.weight"
    assert (ddp.finding.cause, ddp.finding.step) == (fault, 1)
    assert layout.loss_gate  # which is why the verdict does not rest on it
    if fault in ("sum-for-mean", "scaled-lr"):
        assert layout.finding.ratio == pytest.approx(2)


def test_a_failure_as_the_user_sees_it():
    result = command("verify --stop-after 1 --inject sum-for-mean")
    assert result.status == 1
    assert "first difference: step 1, gradient, first seen in model.embed_tokens.weight" in result.out
    assert "likely cause (sum-for-mean): every gradient is 2 times" in result.out
    assert "the 2% loss gate alone would have passed 3 of them" in result.out


def after(monkeypatch, owner, method, spoil):
    """Call `spoil(self, result)` after each call of a method, in forked ranks too."""
    original = getattr(owner, method)

    def spoiled(self, *args):
        result = original(self, *args)
        spoil(self, result)
        return result

    monkeypatch.setattr(owner, method, spoiled)


def flip_a_bit(flat, part):
    part.values(flat)[:1].view(torch.int32).bitwise_xor_(1)


def test_one_bit_of_one_gradient_at_a_later_step(corpus, monkeypatch):
    def spoil(self, reduced):
        self.steps = getattr(self, "steps", 0) + 1
        if self.mesh.size > 1 and self.steps == 2:
            flip_a_bit(reduced.gradient, self.partition.updated(self.mesh.rank)[-1])

    after(monkeypatch, Reducer, "reduce", spoil)
    *_, layout, _, ddp = briefly(corpus).rows
    assert (layout.finding.cause, layout.finding.step) == ("rounding", 2)
    assert layout.finding.tensor == "model.norm.weight"
    assert not ddp.finding


def test_a_copy_of_the_weights_that_strays(corpus, monkeypatch):
    def spoil(self, _):
        if self.mesh.rank == 1 and self.steps_done == 3:  # in rank 0's run, so no hash of the whole has it
            flip_a_bit(self.engine.weights.master, self.engine.partition.updated(1)[0])

    after(monkeypatch, Trainer, "step", spoil)
    finding = briefly(corpus).rows[2].finding
    assert (finding.cause, finding.step, finding.tensor) == ("replicas", 3, "model.embed_tokens.weight")


def test_a_layout_that_crashes_fails(corpus, monkeypatch):
    after(monkeypatch, Trainer, "start", lambda self, _: 1 / (self.mesh.rank - 1))
    report = briefly(corpus)
    assert report.verdict == "failed"
    assert report.rows[2].finding.cause == "crash" and "ZeroDivisionError" in report.rows[2].finding.message


@pytest.mark.parametrize("cause", ["gradient-scale", "optimizer"])
def test_the_references_catch_a_fault_that_every_layout_shares(corpus, monkeypatch, cause):
    if cause == "optimizer":
        monkeypatch.setattr(adamw.AdamW, "decay", lambda self, part: 0.0)
    else:
        after(monkeypatch, Reducer, "reduce", lambda self, reduced: reduced.gradient.mul_(1.05))
    report = briefly(corpus, "--bf16")
    assert report.verdict == "failed"
    assert len({row.weights_sha256 for row in report.rows[:3]}) == 1
    assert [row.finding and row.finding.cause for row in report.rows] == [None, None, None, cause, cause]


def test_a_baseline_that_does_not_repeat(corpus, monkeypatch):
    monkeypatch.setattr(noise, "seed_of", lambda *position: os.getpid())
    report = verify(corpus, SMALL, "--dropout 0.1", status=3)
    assert report["verdict"] == "cannot tell" and "does not repeat" in report["doubt"]
    assert report["rows"][-1]["finding"]["cause"] == "forward"


@pytest.mark.parametrize(
    ("flags", "doubt"), [("--max-lr 0", "never changed"), ("--max-lr 1e30 --wd 1e9", "not finite")]
)
def test_a_baseline_that_does_not_train(corpus, flags, doubt):
    assert doubt in verify(corpus, SMALL, flags, status=3)["doubt"]


def test_a_zero_loss(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 2000)
    assert "loss is zero" in verify(tmp_path / "a.txt", SMALL, "--tokenizer char", status=3)["doubt"]


def test_one_micro_batch(corpus):
    report = briefly(corpus, "--micro-batch 8")
    assert report.verdict == "passed" and len(report.rows) == 5
    assert "one micro-batch" in report.not_checked[0]
    with pytest.raises(UsageError, match="at least two micro-batches"):
        briefly(corpus, "--micro-batch 8", "same-samples")


def test_only_the_named_layout_may_exceed_memory(corpus, monkeypatch):
    monkeypatch.setattr(memory, "KERNELS", 1e12)
    monkeypatch.setattr(layouts.limits, "host_memory", lambda: 1.5e12)
    suite = Suite(plan_of(corpus, "--ranks 5"), 1)
    assert [layout.flags for layout in suite.layouts] == ["--ranks 1 --recompute", "--ranks 5"]
    assert "--ranks 3 --zero 0: it would not fit in memory" in suite.report.not_checked


def test_other_first_weights(corpus, monkeypatch):
    def scaled(spec, *args, build=assemble.build, **options):
        module, first = build(spec, *args, **options)
        return module, lambda name: first(name) * spec.ranks

    monkeypatch.setattr(assemble, "build", scaled)
    finding = briefly(corpus).rows[2].finding
    assert (finding.cause, finding.step) == ("initial-weights", 0)


def test_steps_to_run():
    cases = [(50, None), (51, None), (1000, 70), (5, 9)]
    assert [steps_to_run(*case) for case in cases] == [50, 10, 70, 5]


@pytest.mark.parametrize(
    ("flags", "env", "remedy"),
    [("--stop-after 0", {}, "at least 1"), ("", {"RANK": "0", "WORLD_SIZE": "2"}, "without torchrun")],
)
def test_bad_usage(flags, env, remedy):
    result = command("verify", flags, env=env)
    assert result.status == 2 and remedy in result.err


def test_help_does_not_import_torch():
    code = """
import contextlib, sys
from samestep.cli.main import main
for name in ("verify", "diff"):
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "--inject" in done.stdout and "OTHER_RUN" in done.stdout
