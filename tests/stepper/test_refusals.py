import os

import pytest
import torch
import torch.distributed as dist
from stepper.support import cross_entropy, network, on, samples, stepper_for
from torch import nn

from samestep import RunError, UsageError, launch


class OwnGenerator(list):
    generator = torch.Generator()

    def __getitem__(self, index):
        return torch.rand(4, generator=self.generator)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch": 0}, "batch must be at least 1"),
        ({"micro_batch": 2.5}, "micro_batch must be a whole number"),
        ({"micro_batch": 11}, "11 cannot exceed 10"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"data": []}, "no samples"),
        ({"data": iter([1])}, "chosen by position"),
        ({"data": torch.utils.data.DataLoader(samples())}, "Give its dataset"),
        ({"data": OwnGenerator(range(9))}, "global generators"),
        ({"model": network}, "must be a torch.nn.Module"),
        ({"model": nn.ReLU()}, "no parameters"),
        ({"model": nn.LazyLinear(3)}, "weight has no shape yet"),
        ({"model": nn.Linear(2, 2, device="meta")}, "is on meta"),
        ({"model": network(nn.SyncBatchNorm(8))}, "1 is a SyncBatchNorm"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(UsageError, match=message):
        stepper_for(**{"model": network(), **change})


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: loss, r"return \(mean \* n, n\)"),
        (lambda loss: (loss.expand(2), 2), r"not a tensor of shape \(2,\)"),
        (lambda loss: ({"error": loss}, 2), 'the one to train on under "loss"'),
        (lambda loss: (loss, -1), "at least 0"),
        (lambda loss: (loss.item(), 2), "no parameter got a gradient"),
        (lambda loss: (loss.backward() or loss, 2), "Leave backward"),
        (lambda loss: (loss * nn.Parameter(torch.ones(())), 2), "not in the Stepper's model"),
        (lambda loss: (loss, 2, [loss]), "dict of gradients"),
        (lambda loss: (loss, 2, {"bias": loss}), "'bias', which is not a name"),
        (lambda loss: (loss, 2, {"0.bias": loss}), r"0.bias must be a tensor of shape \(8,\)"),
    ],
)
def test_bad_results_leave_the_stepper_usable(result, message):
    model, fresh = network(), network()
    stepper = stepper_for(model)
    with pytest.raises(UsageError, match=message):
        stepper.backward(lambda batch: result(cross_entropy(model)(batch)[0]), 0)
    assert stepper.backward(cross_entropy(model), 0) == stepper_for(fresh).backward(cross_entropy(fresh), 0)
    assert model[0].weight.grad.equal(fresh[0].weight.grad)


def test_steps_that_start_again_get_a_warning_at_the_users_line():
    model = network()
    stepper = stepper_for(model)
    stepper.backward(cross_entropy(model), 3)
    with pytest.warns(RuntimeWarning, match="step 0 comes after step 3") as caught:
        stepper.backward(cross_entropy(model), 0)
    assert caught[0].filename == __file__


class Remembers(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("memory", torch.zeros(8))

    def forward(self, hidden):
        self.memory = self.update(self.memory, hidden.detach())
        return hidden


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda old, new: old + new.sum(0), "different values in the buffer 1.memory"),
        (lambda old, new: torch.cat([old, new[0]]), "1.memory changed its shape"),
    ],
)
def test_buffers_that_cannot_be_joined(update, message, ranks):
    model = network(Remembers(update))
    with pytest.raises(UsageError, match=message):
        on(ranks, lambda: stepper_for(model, batch=4).backward(cross_entropy(model), 0))


def test_a_forward_pass_that_changes_a_weight():
    model = nn.Embedding(22, 8, max_norm=0.1)
    with pytest.raises(UsageError, match="weight was changed in place"):
        stepper_for(model, range(22)).backward(lambda ids: (model(ids).sum(), 2), 0)


def test_a_model_in_ddp():
    def run():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stepper_for(nn.parallel.DistributedDataParallel(network()))

    with pytest.raises(UsageError, match=r"wrapped in DistributedDataParallel.*Remove the wrapper"):
        on(1, run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda rank: {"seed": rank}, "seed is 0 and 1"),
        (lambda rank: {"batch": 10 + rank}, "batch is 10 and 11"),
        (
            lambda rank: {"model": nn.Linear(4, 3 + rank)},
            r"weight is 'float32\[3, 4\]' and 'float32\[4, 4\]'",
        ),
        (lambda rank: {"data": torch.arange(22) + rank}, "ranks 0 and 1 have different data"),
    ],
)
def test_ranks_that_disagree(options, message):
    with pytest.raises(UsageError, match=message):
        on(2, lambda: stepper_for(**{"model": network(), **options(int(os.environ["RANK"]))}))


def test_ranks_that_make_different_calls(tmp_path):
    def run(then):
        model = network()
        stepper = stepper_for(model)
        if stepper.rank == 0:
            stepper.save(tmp_path)
        if then:
            stepper.backward(cross_entropy(model), 0)

    with pytest.raises(UsageError, match=r"rank 0 called save\(\) while rank 1 called backward\(\)"):
        on(2, run, True)
    with pytest.raises(RunError, match=r"rank 1 died .* during save\(\), which every rank must call"):
        on(2, run, False)


def test_what_cannot_be_launched():
    with pytest.raises(UsageError, match="top level of a file"):
        launch(lambda: None, ranks=2)
    with pytest.raises(UsageError, match="ranks must be at least 1"):
        launch(print, ranks=0)
