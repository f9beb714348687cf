"""The step against plain PyTorch: layouts could agree and all be wrong."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import hugging_face

from samestep.config.request import Request
from samestep.data.batches import Windows
from samestep.engine.objective import Objective
from samestep.engine.weights import full_tensors
from samestep.mesh.launch import launch
from samestep.mesh.mesh import Mesh, connect
from samestep.optim.config import OptimConfig
from samestep.optim.schedule import learning_rate
from samestep.run.plan import resolve_run
from samestep.run.trainer import Trainer

SHAPE = {"dim": 32, "heads": 4, "layers": 2, "ffn": 48, "seq": 16, "bf16": False, "steps": 8, "warmup": 2}


def plan_for(corpus, **flags):
    return resolve_run(Request({"corpus": (str(corpus),), **SHAPE, **flags}))


def on_ranks(ranks, spec, work):
    def rank():
        with connect(tp=spec.config.layout.tp) as mesh:
            trainer = Trainer(spec, mesh)
            trainer.start()
            return work(trainer)

    return launch(rank, ranks)


def whole_batch_loss(model, trainer, step):
    rows = torch.from_numpy(trainer.batches.mixture.rows(step, 0, trainer.batches.batch))
    return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def plain_model(spec):
    trainer = Trainer(replace(spec, config=replace(spec.config, layout=type(spec.config.layout)())), Mesh())
    trainer.start()
    return hugging_face(spec.model.config, dict(trainer.full_weights())), trainer


@pytest.mark.parametrize(("ranks", "tp"), [(1, 1), (3, 1), (4, 2)])
def test_the_gradient_is_that_of_the_whole_batch(corpus, ranks, tp):
    # The last micro-batch is short, and must not weigh as much as a full one.
    spec = plan_for(corpus, batch=10, micro_batch=4, tp=tp, ranks=ranks, tie=tp == 1)

    def gradient(trainer):
        reduced = trainer.engine.gradient(1, ())
        held = [
            (p.shard, p.values(reduced.gradient) / 160)
            for p in trainer.engine.partition.unique_shards(trainer.mesh.rank)
        ]
        return dict(full_tensors(trainer.mesh, trainer.engine.partition, held)), reduced.totals.tolist()

    ours, (loss, targets) = on_ranks(ranks, spec, gradient)[0]
    model, trainer = plain_model(spec)
    expected = whole_batch_loss(model, trainer, 1)
    expected.backward()
    assert targets == 160 and loss / targets == pytest.approx(expected.item(), rel=1e-6)
    for name, parameter in model.named_parameters():
        assert (ours[name] - parameter.grad).norm() < 1e-5 * parameter.grad.norm(), name


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_run_follows_a_plain_loop(corpus, optimizer):
    spec = plan_for(corpus, batch=10, micro_batch=4, optimizer=optimizer, clip=0.9, momentum=0.5, max_lr=0.01)

    def run(trainer):
        return [trainer.step().row for _ in range(8)], dict(trainer.full_weights())

    rows, ours = on_ranks(2, spec, run)[0]
    model, trainer = plain_model(spec)
    matrices = [p for p in model.parameters() if p.dim() == 2]
    if optimizer == "adamw":
        groups = [
            {"params": matrices},
            {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
        ]
        plain = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.1)
    else:
        plain = torch.optim.SGD(model.parameters(), momentum=0.5)
    for row in rows:
        plain.zero_grad()
        loss = whole_batch_loss(model, trainer, row["step"])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.9)
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        for group in plain.param_groups:
            group["lr"] = row["lr"]
        for matrix in matrices if optimizer == "sgd" else ():
            matrix.data *= 1 - row["lr"] * 0.1
        plain.step()
    assert any(row["grad_norm"] > 0.9 for row in rows)
    for name, parameter in model.named_parameters():
        assert (ours[name] - parameter).norm() < 1e-4 * parameter.norm(), name


class Scripted(Objective):
    """Micro-batch 0 has one target of loss 4, micro-batch 1 nine of loss 1, and micro-batch 2 none."""

    def __init__(self, model):
        self.model = model

    def gradients(self, batch):
        count, loss = [(1, 4.0), (9, 1.0), (0, 0.0)][batch.index]
        if batch.index == 1:  # a branch that only some samples take
            self.model.model.norm.weight.grad = torch.full((32,), 10.0)
        return {"loss": count * loss, "targets": count}

    def evaluate(self, batch):
        raise NotImplementedError


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "muon", "sgd"])
def test_uneven_targets_and_unused_parameters(corpus, optimizer):
    def step(trainer):
        before = {name: tensor.clone() for name, tensor in trainer.full_weights()}
        trainer.engine.accumulator.objective = Scripted(trainer.model)
        row = trainer.step().row
        moved = {n: t.tolist() for n, t in trainer.full_weights() if not torch.equal(t, before[n])}
        return row["loss"], row["grad_norm"], moved

    spec = plan_for(corpus, batch=3, micro_batch=1, optimizer=optimizer, wd=0.5)
    alone, spread = on_ranks(1, spec, step)[0], on_ranks(3, spec, step)[0]
    assert alone == spread
    assert alone[:2] == pytest.approx((1.3, math.sqrt(32)))
    assert list(alone[2]) == ["model.norm.weight"]  # the others were not even decayed


def test_dropout_differs_by_row_and_step_but_not_by_layout(corpus):
    def outputs(trainer):
        trainer.batches.mixture.rows = lambda step, start, stop: np.ones((stop - start, 17), dtype=np.int64)
        seen = []
        trainer.model.model.norm.register_forward_pre_hook(
            lambda _, x: seen.extend(x[0].view(-1, 16 * 32).tolist())
        )
        trainer.engine.gradient(1, ())
        trainer.mesh.world.barrier()
        trainer.engine.gradient(2, ())
        return seen

    spec = plan_for(corpus, batch=4, micro_batch=2, dropout=0.5)
    (alone,), (first, second) = on_ranks(1, spec, outputs), on_ranks(2, spec, outputs)
    assert len({tuple(row) for row in alone}) == 8
    assert first[:2] + second[:2] + first[2:] + second[2:] == alone


@pytest.mark.parametrize("windows", [21, 1])
def test_validation_counts_each_window_once(corpus, monkeypatch, windows):
    monkeypatch.setattr("samestep.run.validation.EVAL_TOKENS", 1)
    spec = plan_for(corpus, batch=4, micro_batch=2, val_tokens=windows * 16 + 1, dropout=0.5)

    def validate(trainer):
        counted = []
        trainer.model.model.norm.register_forward_pre_hook(lambda _, x: counted.append(len(x[0]) // 16))
        return trainer.evaluate()["val_loss"], sum(counted)

    results = [on_ranks(ranks, spec, validate) for ranks in (1, 2, 4)]
    assert [sum(count for _, count in result) for result in results] == [windows] * 3
    (loss,) = {loss for result in results for loss, _ in result}
    rows = torch.from_numpy(Windows(spec.corpus.tokens[-windows * 16 - 1 :], 16).rows(range(windows)))
    logits = plain_model(spec)[0](rows[:, :-1]).logits
    assert loss == pytest.approx(
        F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).item(), rel=1e-6
    )


def test_schedules():
    def rates(steps=100, **flags):
        config = OptimConfig(max_lr=1.0, **flags).resolved(steps, 128)
        return [learning_rate(config, step, steps) for step in range(1, steps + 1)]

    cosine = rates(105)
    assert cosine[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1.0])
    assert (cosine[54], cosine[-1]) == pytest.approx((0.55, 0.1))
    assert rates(400).index(1.0) == 19
    wsd = rates(schedule="wsd", min_lr=0.0)
    assert wsd[4:40] == [1.0] * 36 and (wsd[69], wsd[-1]) == (0.5, 0.0)
    assert rates(schedule="constant", warmup=0) == [1.0] * 100
    assert rates(2) == [0.2, 0.4]
