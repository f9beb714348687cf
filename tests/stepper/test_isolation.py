"""Functions whose result would depend on how micro-batches fall on the ranks."""

import itertools
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torchmetrics
from stepper.support import cross_entropy, network, on, same_on_any_ranks, samples, stepper_for
from torch import nn
from torch.distributed import broadcast

from samestep import UsageError, weights_sha256
from samestep.engine import guards

STATE = "the same micro-batch gave (a loss of|another gradient).* when it was computed again"


@pytest.fixture(params=["in a fork", "in the process, as on a GPU"])
def either_way(request, monkeypatch):
    if request.param != "in a fork":
        monkeypatch.setattr(guards, "can_fork", lambda device: False)


def with_extra(model, extra):
    """The usual loss, after `extra(inputs)`, which may change them."""

    def loss(batch):
        extra(batch[0])
        return cross_entropy(model)(batch)

    return loss


def two_steps(model, loss):
    stepper = stepper_for(model)  # five micro-batches, so two ranks could not pair their collectives
    return [stepper.backward(loss, step) for step in range(2)]


@pytest.mark.parametrize(
    ("collective", "name"),
    [
        (lambda x: dist.all_gather([x.clone(), x.clone()], x), "allgather"),
        (lambda x: dist.all_reduce(torch.tensor(len(x))), "allreduce"),
        (lambda x: broadcast(x, 0), "broadcast"),
        (lambda x: dist.all_gather_object([None, None], 1), "allgather"),
        (lambda x: functional.all_reduce(x, "sum", dist.group.WORLD), "allreduce"),
    ],
)
def test_a_collective_is_refused_by_name(collective, name):
    model = network()
    with pytest.raises(UsageError, match=rf"calls a collective \({name}\)"):
        on(2, two_steps, model, with_extra(model, collective))


def test_so_is_one_in_the_backward_pass_or_in_evaluation():
    model = network()
    with pytest.raises(UsageError, match="calls a collective"):
        on(2, lambda: stepper_for(model).evaluate(with_extra(model, dist.all_reduce), samples()))
    model[0].weight.register_hook(dist.all_reduce)
    with pytest.raises(UsageError, match="calls a collective"):
        on(2, two_steps, model, cross_entropy(model))


def test_collectives_between_steps_and_in_other_threads_still_work():
    def run():
        model, total, others = network(), torch.ones(1), torch.ones(1)

        def in_a_thread(inputs):
            thread = threading.Thread(target=dist.all_reduce, args=(others.data,))
            thread.start()
            thread.join()

        stepper_for(model, batch=4).backward(with_extra(model, in_a_thread), 0)
        dist.all_reduce(total)
        return total.item(), others.item()

    assert on(2, run) == [(2, 2)] * 2


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm1d(4, affine=False), nn.InstanceNorm1d(2, track_running_stats=True)]
)
def test_a_teacher_whose_statistics_drift_and_are_read_is_refused(norm):
    model, teachers = network(), {"hidden in a dict": nn.Sequential(norm)}

    def teach(inputs):
        (teacher,) = teachers.values()
        teacher.train()(inputs)
        inputs.copy_(teacher.eval()(inputs))

    with pytest.raises(UsageError, match=STATE):
        two_steps(model, with_extra(model, teach))


def test_a_teacher_in_one_mode_or_inside_the_model_is_exact():
    def run(inside, modes):
        model = network()
        teacher = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).requires_grad_(False)

        def loss(batch):
            keys = sum(teacher.train(mode)(batch[0]) for mode in modes)
            return (model(batch[0]) * keys).sum(), 2

        losses = two_steps(nn.ModuleList([model, teacher]) if inside else model, loss)
        return losses, weights_sha256(teacher) if inside else None

    for inside, modes in [(False, [False]), (False, [True]), (True, [True, False])]:
        same_on_any_ranks(run, inside, modes, ranks=(1, 2))


def drawing(generator, draw):
    return lambda inputs: inputs.add_(draw(generator))


def remembering():
    queue = [torch.zeros(2, 4)]
    return lambda inputs: queue.append(inputs.clone()) or inputs.add_(queue.pop(0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: drawing(torch.Generator(), lambda generator: torch.rand(1, generator=generator)),
        lambda: drawing({"deep": [np.random.default_rng(0)]}, lambda nest: nest["deep"][0].random()),
        lambda: drawing(random.Random(0), random.Random.random),
        lambda: drawing(itertools.count(), next),
        lambda: drawing(itertools.cycle([0, 1]), next),
        remembering,
    ],
)
def test_state_that_reaches_the_loss_is_refused_wherever_it_is_kept(make, either_way):
    model = network()
    with pytest.raises(UsageError, match=STATE):
        two_steps(model, with_extra(model, make()))


def test_so_is_state_in_evaluation():
    model = network()
    with pytest.raises(UsageError, match=STATE):
        stepper_for(model).evaluate(with_extra(model, drawing(itertools.count(), next)), samples())


def test_so_is_state_that_reaches_only_the_gradient():
    model, calls = network(), itertools.count(1)
    model[0].weight.register_hook(lambda gradient: gradient * next(calls))
    with pytest.raises(UsageError, match="gave another gradient"):
        two_steps(model, cross_entropy(model))


@pytest.mark.parametrize("options", [{}, {"optimizer": "sgd", "zero": 3}])
def test_state_that_has_no_effect_at_first_is_found_later(options):
    def run():
        model, noise, taken = network(), torch.Generator(), []
        stepper = stepper_for(model, **options)

        def loss(batch):
            total, rows = cross_entropy(model)(batch)
            return total + len(taken) * torch.rand((), generator=noise), rows

        with pytest.raises(UsageError, match=STATE):
            for step in range(9):
                taken.append(stepper.step(loss, step, 0.1) if options else stepper.backward(loss, step))
        return len(taken)

    assert on(2, run) == [3, 3]


def test_a_loss_that_reads_the_rank_is_refused():
    model = network()
    with pytest.raises(UsageError, match=r"the same micro-batch gave a loss of .* on rank 1"):
        on(2, two_steps, model, with_extra(model, lambda inputs: inputs.add_(dist.get_rank())))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_state_that_the_loss_never_reads_is_left_as_a_plain_loop_leaves_it(either_way):
    model, plain = network(), network()
    model[1].rows, model[1].outputs, model[1].calls = torchmetrics.SumMetric(), {"train": []}, 0

    def remember(inputs):
        model[1].rows(len(inputs))
        model[1].outputs["train"].append(inputs)
        model[1].calls += 1

    assert two_steps(model, with_extra(model, remember)) == two_steps(plain, cross_entropy(plain))
    assert (model[1].rows.compute(), len(model[1].outputs["train"]), model[1].calls) == (20, 10, 10)


@pytest.mark.parametrize("micro_batch", [1, 5])
def test_a_mean_in_place_of_a_sum_is_refused(micro_batch, either_way):
    model = network(nn.Dropout(0.5))
    stepper = stepper_for(model, micro_batch=micro_batch)

    def mean(batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1]), len(batch[1])

    def mean_metric(batch):
        total, rows = cross_entropy(model)(batch)
        return {"loss": total, "size": batch[0].abs().mean()}, rows

    with pytest.raises(UsageError, match="first result is a mean, not a sum"):
        stepper.backward(mean, 0)
    with pytest.raises(UsageError, match="first result is a mean, not a sum"):
        stepper.evaluate(mean, samples())
    with pytest.raises(UsageError, match="'size' is a mean, not a sum"):
        stepper.backward(mean_metric, 0)
    # A mean of the micro-batches' means is what the user asked for.
    assert stepper.backward(lambda batch: (mean(batch)[0], 1), 0) > 0.5


def test_a_sum_whose_rows_affect_each_other_is_not_taken_for_a_mean():
    def decorrelation(batch):
        outputs = model(batch[0])
        return (outputs.T @ outputs / len(outputs)).triu(1).square().sum() * len(outputs), len(outputs)

    model = network()
    assert stepper_for(model, batch=16, micro_batch=16).backward(decorrelation, 0) > 0


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_watching_does_not_make_a_compiled_model_compile_again():
    model, graphs = network(), []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert two_steps(model, cross_entropy(compiled)) == two_steps(model, cross_entropy(model))
    assert len(graphs) == 1
