import copy
import math
import os

import pytest
import torch
import torch.nn.functional as F
from stepper.support import (
    Augmented,
    cross_entropy,
    network,
    on,
    same_on_any_ranks,
    samples,
    stepper_for,
    whole_batch,
)
from torch import nn

from samestep import Stepper, weights_sha256
from samestep.mesh import shared_memory


def train(model, loss, optimizer, data=None, steps=4, **options):
    stepper, losses = stepper_for(model, data, **options), []
    for step in range(steps):
        losses.append(stepper.backward(loss, step))
        optimizer.step()
    return losses, weights_sha256(model)


def noisy(**options):
    model = network(nn.BatchNorm1d(8), nn.Dropout(0.3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    return train(model, cross_entropy(model), optimizer, Augmented(), **options)


def test_no_layout_changes_the_bits(monkeypatch):
    # Five micro-batches, the last one short, so the sixth rank has none.
    options = {"batch": 14, "micro_batch": 3}
    expected = same_on_any_ranks(lambda: noisy(**options), ranks=(1, 2, 3, 6))
    assert on(2, lambda: noisy(**options, workers=1)) == [expected] * 2
    monkeypatch.setattr(shared_memory, "host_id", lambda: None)  # as between hosts
    assert on(3, lambda: noisy(**options)) == [expected] * 3
    assert noisy(**options, seed=1) != expected


def test_it_matches_a_plain_loop_on_the_whole_batch():
    def loop(model, backward):
        optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9, weight_decay=0.01)
        scheduler, figures = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
        for step in range(6):
            optimizer.zero_grad()
            figures += [backward(step), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
            optimizer.step()
            scheduler.step()
        return figures + nn.utils.parameters_to_vector(model.parameters()).tolist()

    def exact():
        model = network()
        stepper = stepper_for(model, batch=10, micro_batch=4)
        return loop(model, lambda step: stepper.backward(cross_entropy(model), step))

    def plain(step):
        inputs, labels = whole_batch(samples(), 10, step)
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        return loss.item()

    model = network()
    assert same_on_any_ranks(exact) == pytest.approx(loop(model, plain), abs=2e-6)


def test_uneven_targets_weigh_alike():
    def run():
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)

        def loss(losses):
            return (model.weight[0] * losses).mean() * len(losses), len(losses)

        data = [torch.full((1,), 4.0), torch.ones(9), torch.ones(0)]
        mean = Stepper(model, data, batch=3, micro_batch=1, collate=torch.cat).backward(loss, 0)
        return mean, model.weight.grad.item()

    assert same_on_any_ranks(run) == pytest.approx((1.3, 1.3))


def test_a_step_without_targets_has_no_gradients():
    model = network()
    assert stepper_for(model).backward(lambda batch: (model(batch[0]).sum() * math.nan, 0), 0) == 0
    assert all(parameter.grad is None for parameter in model.parameters())


def test_each_epoch_has_its_own_order_and_each_row_its_own_noise():
    model, seen, masks = nn.Linear(1, 1), [], []

    def look(indices):
        seen.extend(indices.tolist())
        masks.extend(tuple(mask.tolist()) for mask in F.dropout(torch.ones(len(indices), 64)))
        return model.weight.sum(), 1

    stepper = Stepper(model, range(22), batch=6, micro_batch=4)
    for step in range(11):
        stepper.backward(look, step)
    epochs = [tuple(seen[start : start + 22]) for start in (0, 22, 44)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(22))] * 3
    assert len(set(epochs)) == 3
    assert len(set(masks)) == 66


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.tied, self.frozen, self.rare, self.unused = (nn.Linear(4, 4) for _ in range(5))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.scales = nn.ParameterList(
            torch.rand(4, dtype=dtype) for dtype in (torch.bfloat16, torch.float64, torch.float16)
        )
        self.turn = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        self.scalar, self.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(0))

    def forward(self, inputs):
        hidden = self.tied(self.frozen(self.first(inputs)).tanh()) * self.scalar
        rare = (inputs == samples()[0][0]).all(1, keepdim=True)
        if rare.any():
            hidden = hidden + rare * self.rare(hidden)
        hidden = (hidden * self.turn).abs()
        return hidden * self.scales[0] + hidden.double() * self.scales[1] - hidden * self.scales[2]


def test_unused_frozen_tied_and_mixed_parameters():
    def run():
        model = Odd()
        before = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
        result = train(model, cross_entropy(model), optimizer, batch=11)
        moved = {name for name, p in model.named_parameters() if not p.equal(before.get_parameter(name))}
        assert {name.split(".")[0] for name in moved} == {"first", "tied", "rare", "scales", "turn", "scalar"}
        assert model.unused.weight.grad is None and model.frozen.weight.grad is None
        return result

    same_on_any_ranks(run)
    model, plain = Odd(), Odd()
    stepper_for(model, batch=22, micro_batch=4).backward(cross_entropy(model), 0)
    F.cross_entropy(plain(samples()[:][0]), samples()[:][1]).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        rounding = 4 * torch.finfo(ours.dtype if ours.dtype.itemsize == 2 else torch.float32).eps
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=rounding)


def test_fp64_beside_fp32_is_added_in_fp64():
    model = nn.ParameterList([torch.ones(1), torch.ones(1, dtype=torch.float64)])
    data = torch.full((4,), 1 + 2**-40, dtype=torch.float64)
    stepper_for(model, data, batch=4).backward(lambda x: ((x * model[1] * model[0]).sum(), len(x)), 0)
    assert model[1].grad.item() == 1 + 2**-40


def test_parameters_may_thaw_on_the_way():
    def run():
        model = network()
        model[0].requires_grad_(False)
        stepper, got = stepper_for(model), []
        for step in range(2):
            stepper.backward(cross_entropy(model), step)
            got.append(model[0].bias.grad)
            model.requires_grad_()
        assert got[0] is None
        return got[1].tolist()

    assert any(same_on_any_ranks(run))


def test_sparse_gradients_stay_sparse():
    data = torch.tensor([3, 3, 7, 20, 41, 7, 9, 12, 30, 30, 2])

    def build():
        torch.manual_seed(0)
        model = nn.Embedding(50, 3, sparse=True)
        # Row 9 has an entry, of zero.
        return model, lambda ids: ((model(ids).square().sum(1) * (ids != 9)).sum(), len(ids))

    def run():
        model, loss = build()
        return train(model, loss, torch.optim.SparseAdam(model.parameters()), data, batch=4)

    same_on_any_ranks(run)
    (model, loss), (plain, plain_loss) = build(), build()
    stepper_for(model, data, batch=11).backward(loss, 0)
    (plain_loss(data)[0] / 11).backward()
    assert model.weight.grad.indices().tolist() == [sorted(set(data.tolist()))]
    torch.testing.assert_close(model.weight.grad, plain.weight.grad.coalesce())


def test_returned_gradients_take_the_same_path_as_autograds():
    def run(by_hand):
        model = network()

        def rule(batch):
            loss, count = cross_entropy(model)(batch)
            names, parameters = zip(*model.named_parameters(), strict=True)
            return loss.item(), count, dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))

        return train(model, rule if by_hand else cross_entropy(model), torch.optim.Adam(model.parameters()))

    assert same_on_any_ranks(run, True) == run(False)


def test_all_ranks_start_from_the_first_ranks_weights_and_draw_alike():
    def run():
        torch.manual_seed(int(os.environ["RANK"]))
        model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3).requires_grad_(False))
        model.register_buffer("table", torch.randn(3, 2).T)
        stepper = stepper_for(model)
        draws = [torch.rand(()).item()]
        stepper.backward(lambda batch: (F.dropout(model(batch[0])).sum(), 2), 0)
        return weights_sha256(model), [*draws, torch.rand(()).item()]

    same_on_any_ranks(run)


@pytest.mark.parametrize("poison", [lambda x: x * math.nan, lambda x: x + (x - x.detach()).sqrt()])
def test_all_ranks_skip_a_step_that_is_not_finite_on_one(poison, recwarn):
    def run():
        model = network(nn.BatchNorm1d(8))
        optimizer, stepper = torch.optim.AdamW(model.parameters()), stepper_for(model)
        before = weights_sha256(model)

        def loss(batch):
            total, count = cross_entropy(model)(batch)
            return poison(total) if stepper.rank == stepper.ranks - 1 else total, count

        assert math.isnan(stepper.backward(loss, 0))
        assert ("not finite" in str([w.message for w in recwarn])) == (stepper.rank == 0)
        optimizer.step()
        assert weights_sha256(model) == before
        return stepper.backward(cross_entropy(model), 1)

    assert math.isfinite(same_on_any_ranks(run, ranks=(1, 3)))


def test_batch_norm_moves_once_a_step_by_the_mean_over_micro_batches():
    def run():
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3), nn.BatchNorm1d(3).eval())
        stepper_for(model, batch=10, micro_batch=4).backward(cross_entropy(model), 0)
        assert model[2].running_var.tolist() == [1] * 3 and model[2].num_batches_tracked == 0
        return [buffer.tolist() for buffer in model[0].buffers()]

    mean, variance, batches = same_on_any_ranks(run)
    inputs = whole_batch(samples(), 10, 0)[0]
    within = sum(part.var(0) * len(part) for part in inputs.split(4)) / 10
    assert mean == pytest.approx((0.1 * inputs.mean(0)).tolist(), abs=1e-6)
    assert variance == pytest.approx((0.9 + 0.1 * within).tolist(), abs=1e-6)
    assert batches == 1


def test_a_buffer_that_all_micro_batches_change_alike_moves_as_in_a_plain_step():
    def build():
        torch.manual_seed(0)
        return nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))

    def run():
        model = build()
        model.parametrizations.weight.original.data.normal_()
        stepper_for(model, batch=4).backward(cross_entropy(model), 0)
        return weights_sha256(model)

    plain = build()
    plain.parametrizations.weight.original.data.normal_()
    before = weights_sha256(plain)
    plain(torch.ones(4))
    assert same_on_any_ranks(run) == weights_sha256(plain) != before


@pytest.mark.parametrize("count", [1, 21])
def test_evaluation_counts_each_sample_once(count):
    def run():
        model = network(nn.BatchNorm1d(8), nn.Dropout(0.5).eval())
        stepper = stepper_for(model, micro_batch=4)
        state = torch.get_rng_state()

        def sums(batch):
            loss, rows = cross_entropy(model)(batch)
            return {"loss": loss, "label": batch[1].sum()}, rows

        means = stepper.evaluate(sums, samples(count))
        assert stepper.evaluate(cross_entropy(model), samples(count)) == means["loss"]
        assert model[1].training and not model[2].training and torch.get_rng_state().equal(state)
        return means

    means, (inputs, labels) = same_on_any_ranks(run, ranks=(1, 2, 4)), samples(count)[:]
    assert means["label"] == labels.sum().item() / count
    plain = F.cross_entropy(network(nn.BatchNorm1d(8)).eval()(inputs), labels)
    assert means["loss"] == pytest.approx(plain.item(), abs=1e-6)


def test_metrics_beside_the_loss_are_means_over_the_whole_batch():
    def run(with_metrics):
        model = network()

        def sums(batch):
            loss, rows = cross_entropy(model)(batch)
            return {"loss": loss, "label": batch[1].sum()} if with_metrics else loss, rows

        return stepper_for(model, batch=7, micro_batch=4).backward(sums, 0), model[0].weight.grad.tolist()

    (means, gradient), (loss, plain) = same_on_any_ranks(run, True, ranks=(1, 3)), run(False)
    assert means == {"loss": loss, "label": whole_batch(samples(), 7, 0)[1].sum().item() / 7}
    assert gradient == plain


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.filterwarnings("error:.*not finite")
def test_a_grad_scaler_sees_overflow_and_backs_off(given):
    def run():
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**18)
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1), weights_sha256(model)

        def loss(batch):
            with torch.autocast("cpu", torch.float16):
                return scaler.scale(cross_entropy(model)(batch)[0]), 2

        stepper = stepper_for(model, batch=4, scaler=scaler if given else None)  # a third rank is idle
        for step in range(8):
            stepper.backward(loss, step)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**18 and weights_sha256(model) != before
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        return weights_sha256(model)

    same_on_any_ranks(run, ranks=(1, 3))
