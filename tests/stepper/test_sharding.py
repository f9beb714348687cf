"""A Stepper that owns the optimizer, and so can shard it."""

import math

import pytest
import torch
import torch.nn.functional as F
from stepper.support import Augmented, cross_entropy, network, on, samples, stepper_for, whole_batch
from torch import nn

from samestep import UsageError, weights_sha256
from samestep.engine.objective import Objective


class Deep(nn.Module):
    """Large enough for every rank to own a part of each block. Some weights are tied, frozen or unused."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.unused = nn.Linear(4, 48), nn.Linear(48, 3), nn.Linear(2, 2)
        layers = [(nn.Linear(48, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Dropout(0.2)) for _ in range(3)]
        self.blocks = nn.Sequential(*(nn.Sequential(*each) for each in layers))
        self.blocks[1][0].requires_grad_(False)
        self.blocks[2][0].bias = self.first.bias

    def forward(self, inputs):
        return self.last(self.blocks(self.first(inputs.to(self.first.weight.dtype)))).float()


def train(folder, steps, zero=0, model=None, **options):
    model = model or Deep()

    def loss(batch):
        total, rows = cross_entropy(model)(batch)
        return {"loss": total, "label": batch[1].sum() / 7}, rows

    stepper = stepper_for(
        model, Augmented(), batch=15, micro_batch=3, zero=zero, **{"optimizer": "adamw", **options}
    )
    for step in range(stepper.resume(folder), steps):
        last = stepper.step(loss, step, lr=0.01 / (1 + step))
    stepper.save(folder)
    return last, stepper.grad_norm, stepper.evaluate(loss, samples(7)), weights_sha256(stepper.state_dict())


@pytest.mark.parametrize("options", [{}, {"optimizer": "muon", "bf16": True}, {"optimizer": "lamb"}])
def test_no_sharding_changes_the_bits_and_a_run_resumes_across_them(tmp_path, options):
    expected = train(tmp_path / "straight", 4, **options)
    assert expected[-1] != weights_sha256(Deep())
    for steps, (ranks, zero) in enumerate([(2, 1), (3, 3), (4, 2)], 1):
        on(ranks, lambda steps=steps, zero=zero: train(tmp_path / "moved", steps, zero, **options))
    first, second = on(2, lambda: train(tmp_path / "moved", 4, 3, **options))
    assert first == expected and second[:-1] == expected[:-1]


def test_it_matches_torchs_adamw_on_the_whole_batch():
    def sharded():
        model, options = network(), {"wd": 0.3, "clip": 0.5, "betas": (0.8, 0.9)}
        stepper = stepper_for(model, optimizer="adamw", optimizer_options=options, zero=3)
        return [stepper.step(cross_entropy(model), step, 0.05) for step in range(5)], stepper.state_dict()

    (losses, state), _ = on(2, sharded)
    model = network()
    groups = [{"params": [p], "weight_decay": 0.3 * (p.dim() == 2)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, 0.05, (0.8, 0.9))
    for step in range(5):
        inputs, labels = whole_batch(samples(), 10, step)
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(inputs), labels)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        assert losses[step] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(state, dict(model.state_dict()))


def test_under_zero_3_the_blocks_are_not_on_the_rank():
    def run():
        model = Deep()
        stepper_for(model, optimizer="sgd", zero=3)
        with pytest.raises(UsageError, match="Use the Stepper's state_dict"):
            weights_sha256(model)
        return model.blocks[0][0].weight.numel(), model.blocks[1][0].weight.numel()

    assert on(2, run) == [(0, 0)] * 2


def test_a_step_that_is_not_finite_moves_nothing():
    model = Deep()
    stepper, before = stepper_for(model, optimizer="adamw"), weights_sha256(model)
    with pytest.warns(RuntimeWarning, match="not finite"):
        assert math.isnan(stepper.step(lambda batch: (model(batch[0]).sum() * math.inf, 2), 0, 0.1))
    assert weights_sha256(model) == before


def test_another_optimizer_or_other_frozen_weights_are_refused_at_a_resume(tmp_path):
    train(tmp_path, 1)
    with pytest.raises(UsageError, match="optimizer was adamw, now sgd"):
        train(tmp_path, 2, optimizer="sgd")
    model = Deep()
    model.blocks[1][0].bias.add_(1)
    with pytest.raises(UsageError, match="the hash of the frozen weights was"):
        train(tmp_path, 2, model=model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero": 2}, "need one of our optimizers"),
        ({"optimizer": "adamw", "zero": 4}, "zero must be 0, 1, 2 or 3"),
        ({"optimizer": torch.optim.SGD(network().parameters())}, "To use a torch optimizer"),
        ({"optimizer": "sgd", "optimizer_options": {"lr": 1}}, r"not lr\. step\(\) takes the rate"),
        ({"optimizer": "sgd", "model": network().double()}, "0.weight is torch.float64"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(UsageError, match=message):
        stepper_for(**{"model": network(), **options})


def test_misuse_is_refused():
    model = network()
    with pytest.raises(UsageError, match="needs an optimizer"):
        stepper_for(model).step(cross_entropy(model), 0, 0.1)
    stepper = stepper_for(model, optimizer="sgd", bf16=True)
    with pytest.raises(UsageError, match=r"call step\("):
        stepper.backward(cross_entropy(model), 0)
    with pytest.raises(UsageError, match="no parameter got a gradient"):
        stepper.step(lambda batch: (1.0, 2), 0, 0.1)
    model.load_state_dict(network().state_dict())
    with pytest.raises(UsageError, match=r"0\.weight was changed, frozen or thawed outside"):
        stepper.step(cross_entropy(model), 0, 0.1)


class Counting(Objective):
    sums = ("loss", "targets", "first_rows")

    def __init__(self, model):
        self.model, self.finished = model, []

    def gradients(self, batch):
        (loss := self.evaluate(batch)).backward()
        return {"loss": loss, "targets": len(batch.targets), "first_rows": batch.first_row}

    def evaluate(self, batch):
        return F.cross_entropy(self.model(batch.inputs), batch.targets, reduction="sum")

    def finish_step(self, step, totals):
        self.finished.append((step, totals["targets"], totals["first_rows"]))
        return {"logged": 1.0}


@pytest.mark.parametrize("owned", [False, True])
def test_an_objective_takes_the_same_path_as_a_function(owned):
    def run(as_objective):
        model = network()
        objective, stepper = Counting(model), stepper_for(model, optimizer="sgd" if owned else None)
        function = objective if as_objective else cross_entropy(model)
        loss = stepper.step(function, 0, 0.1) if owned else stepper.backward(function, 0)
        assert objective.finished == [(1, 10, 0 + 2 + 4 + 6 + 8)] * as_objective
        return loss, (model[0].weight if owned else model[0].weight.grad).tolist()

    assert on(2, run, True) == [run(False)] * 2


@pytest.mark.parametrize("named", [True, False])
def test_a_scaler_is_refused_and_not_ignored(named):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=1024.0)

    def loss(batch):
        return scaler.scale(cross_entropy(model)(batch)[0]), len(batch[1])

    with pytest.raises(UsageError, match="take no GradScaler"):
        stepper_for(model, optimizer="sgd", scaler=scaler if named else None).step(loss, 0, 0.1)
    assert weights_sha256(model) == weights_sha256(network())


@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_running_statistics_stay_in_fp32_beside_bf16_weights(given):
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=0.001), nn.Linear(1, 1))
    model[0].running_mean.fill_(1)
    stepper = stepper_for(model.to(given), torch.tensor([[1.0], [2.0]]), batch=2, optimizer="sgd", bf16=True)
    for step in range(20):  # each moves the mean by less than half of bf16's spacing
        stepper.step(lambda x: (model(x.bfloat16()).float().square().sum(), len(x)), step, lr=0.0)
    assert stepper.state_dict()["0.running_mean"].item() == pytest.approx(1.5 - 0.5 * 0.999**20, abs=1e-5)


@pytest.mark.parametrize("has_head", [True, False])
def test_muon_leaves_to_adamw_only_the_table_and_the_head(has_head):
    torch.manual_seed(0)
    layers = [nn.Embedding(32, 8), nn.Linear(8, 32, False), nn.Tanh(), nn.Linear(32, 8, False)]
    model = nn.Sequential(*layers, nn.Linear(8, 32, False) if has_head else nn.Identity())
    before = {name: value.clone() for name, value in model.state_dict().items()}
    stepper = stepper_for(
        model, range(32), batch=32, micro_batch=32, optimizer="muon", optimizer_options={"wd": 0}
    )
    stepper.step(lambda ids: (F.cross_entropy(model(ids), ids % 8, reduction="sum"), len(ids)), 0, lr=0.01)
    # AdamW's first step moves every element by the rate. Muon's does not.
    moves = {name: (value - before[name]).abs().median() for name, value in stepper.state_dict().items()}
    by_adamw = [name for name, move in moves.items() if move > 0.0099]
    assert by_adamw == (["0.weight", "4.weight"] if has_head else ["0.weight"])
