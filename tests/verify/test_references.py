"""The references' tolerances: no false alarm, and no room for a wrong factor."""

from dataclasses import replace

import pytest
import torch
from helpers import TINY

from samestep.cli.flags import Sources, parse_training
from samestep.config.request import Request
from samestep.engine.reducer import Reducer
from samestep.mesh.partition import BLOCK
from samestep.ops.cpu import CpuOps, CrossEntropy, Embedding, attention, block, layers, products
from samestep.optim import lamb, muon
from samestep.optim.update import Update
from samestep.run.plan import resolve_run
from samestep.run.spec import RunSpec
from samestep.verify import lockstep
from samestep.verify.fingerprint import hash_of, sketch_of
from samestep.verify.trial import run_rank


def follow(corpus, flags):
    """How the plain loop compares with one process."""
    _, given, base = parse_training(Sources, [str(corpus), *f"{TINY} --ranks 1 {flags}".split()], "verify")
    spec = resolve_run(Request(given, base.settings))
    return run_rank(spec, spec.config.step.steps, None, followed=True).agreement


@pytest.mark.parametrize("precision", ["--bf16", "--no-bf16"])
@pytest.mark.parametrize(
    "flags",
    [
        "--dropout 0.2 --slices 4 --schedule wsd --warmup 1 --min-lr 0",
        "--optimizer muon --dropout 0.1 --no-tie --warmup 0",
        "--optimizer muon --batch 1 --seq 2",  # gradients of rank two
        "--optimizer lamb --bias-correction lr --schedule constant --warmup 2 --batch 7",
        "--optimizer lamb --bias-correction none --max-lr 1e-7",  # steps near the weights' last bit
        "--optimizer sgd --momentum 0.9 --clip 1e-4",
        "--optimizer sgd --clip 0",
    ],
)
def test_no_false_alarm(corpus, flags, precision):
    agreement = follow(corpus, f"{flags} {precision} --layers 1 --steps 4 --micro-batch 4")
    assert agreement.finding is None
    assert agreement.errors.keys() >= {"loss", "gradient", "grad_norm", "learning rate", "update"}


def test_no_false_alarm_once_the_text_is_known_by_heart(tmp_path):
    (tmp_path / "ab.txt").write_text("ab" * 1000)
    flags = "--no-bf16 --tokenizer char --layers 1 --batch 2 --steps 20 --max-lr 0.05"
    agreement = follow(tmp_path / "ab.txt", flags)
    assert agreement.loss < 1e-3 and agreement.finding is None


def scaled(monkeypatch, owner, name, factor):
    original = getattr(owner, name)

    def wrong(*args):
        result = original(*args)
        return replace(result, gradient=result.gradient * factor) if owner is Reducer else result * factor

    monkeypatch.setattr(owner, name, wrong)


@pytest.mark.parametrize(
    ("flags", "owner", "name", "factor", "quantity"),
    [
        ("--no-bf16", Reducer, "reduce", 1.001, "gradient"),
        ("--bf16 --slices 2", Reducer, "reduce", 1.02, "gradient"),
        ("--bf16", Update, "apply", 1.001, "grad_norm"),
        ("--bf16", RunSpec, "learning_rate", 1.0001, "learning rate"),
        ("--bf16 --optimizer lamb", lamb, "trust_ratios", 1.01, "update"),
        ("--bf16 --optimizer muon", muon, "orthogonalise", 1.2, "Muon update"),
    ],
)
def test_a_small_wrong_factor_is_caught(corpus, monkeypatch, flags, owner, name, factor, quantity):
    scaled(monkeypatch, owner, name, factor)
    finding = follow(corpus, f"{flags} --steps 1").finding
    assert (finding.step, finding.quantity) == (1, quantity)


@pytest.mark.parametrize(
    "kernel",
    [
        block.Block,
        layers.SwiGLU,
        layers.RMSNorm,
        products.Linear,
        attention.Attention,
        Embedding,
        CrossEntropy,
    ],
)
def test_a_tuned_kernel_whose_backward_pass_is_negated_is_caught(corpus, monkeypatch, kernel):
    monkeypatch.setattr(CpuOps, "fuses_blocks", kernel is block.Block)
    right = kernel.backward

    def negated(ctx, grad):
        return right(ctx, -grad)

    monkeypatch.setattr(kernel, "backward", staticmethod(negated))
    assert follow(corpus, "--no-bf16 --steps 1").finding.quantity == "gradient"


def test_a_doubt_in_bf16_is_settled_in_fp32(corpus, monkeypatch):
    monkeypatch.setitem(lockstep.BF16_TOLERANCES, "gradient", 1e-3)  # so that every step is an outlier
    agreement = follow(corpus, "--bf16 --slices 2 --dropout 0.1 --steps 2")
    assert agreement.finding is None and agreement.steps_in_fp32 == [1, 2]


def test_fp32_does_not_excuse_a_large_fault_in_bf16_alone(corpus, monkeypatch):
    gradient = Reducer.reduce

    def doubled_in_bf16(self, *args):
        reduced = gradient(self, *args)
        reduced.gradient.mul_(2 if self.dtype == torch.bfloat16 else 1)
        return reduced

    monkeypatch.setattr(Reducer, "reduce", doubled_in_bf16)
    assert follow(corpus, "--bf16 --steps 1").finding.ratio == pytest.approx(2, rel=0.01)


def test_fingerprints_add_over_shards_and_see_every_change():
    values = torch.randn(3 * BLOCK + 5, generator=torch.Generator().manual_seed(0))
    values[0] = 0.0
    shards = [(values[:BLOCK], 7), (values[BLOCK:], 8)]
    assert sum(hash_of(*shard) for shard in shards) % 2**64 == hash_of(values, 7)
    assert sum(sketch_of(*shard) for shard in shards) == pytest.approx(sketch_of(values, 7))

    blocks = values.split(BLOCK)
    changed = [
        values,
        torch.cat([-values[:1], values[1:]]),
        torch.cat([values[:-2], -values[-2:]]),
        torch.cat([blocks[1], blocks[0], *blocks[2:]]),
    ]
    assert len({hash_of(each, 7) for each in changed}) == len(changed)
