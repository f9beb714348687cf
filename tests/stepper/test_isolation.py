"""Functions whose result would depend on how micro-batches fall on the ranks."""

import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from stepper.support import cross_entropy, network, on, same_on_any_ranks, samples, stepper_for
from torch import nn
from torch.distributed import broadcast

from samestep import UsageError, weights_sha256


def with_extra(model, extra):
    """The usual loss, after `extra(inputs)`."""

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


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(4), nn.InstanceNorm1d(2, track_running_stats=True)])
def test_a_teacher_whose_statistics_drift_and_are_read_is_refused(norm):
    model, teachers = network(), {"hidden in a dict": nn.Sequential(norm)}

    def teach(inputs):
        (teacher,) = teachers.values()
        teacher.train()(inputs)
        teacher.eval()(inputs)

    with pytest.raises(UsageError, match=f"running_mean of a {type(norm).__name__} outside"):
        two_steps(model, with_extra(model, teach))


def test_a_teacher_in_one_mode_or_inside_the_model_is_exact():
    def run(inside, modes):
        model = network()
        teacher = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).requires_grad_(False)

        def loss(batch):
            keys = sum(teacher.train(mode)(batch[0]) for mode in modes)
            return (model(batch[0]) * keys).sum(), 2

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            losses = two_steps(nn.ModuleList([model, teacher]) if inside else model, loss)
        assert len(caught) == (modes == [True] and not (dist.is_initialized() and dist.get_rank()))
        return losses, weights_sha256(teacher) if inside else None

    for inside, modes in [(False, [False]), (False, [True]), (True, [True, False])]:
        same_on_any_ranks(run, inside, modes, ranks=(1, 2))


def test_other_changes_to_an_outside_module_are_refused():
    model, outside = network(), nn.Linear(4, 4).requires_grad_(False)
    outside.register_buffer("queue", torch.zeros(2, 4))
    with pytest.raises(UsageError, match="changes the buffer queue of a Linear outside"):
        two_steps(model, with_extra(model, lambda x: outside.queue.data.copy_(x)))
    with pytest.raises(UsageError, match="changes the weight bias of a Linear outside"):
        two_steps(model, with_extra(model, lambda x: outside.bias.lerp_(x[0], 0.1)))


@pytest.mark.parametrize(
    ("private", "draw"),
    [
        (torch.Generator(), lambda generator: torch.rand(1, generator=generator)),
        (np.random.default_rng(0), lambda generator: generator.random()),
        (random.Random(0), lambda generator: generator.random()),
    ],
)
def test_a_private_generator_is_refused(private, draw):
    model = network()
    with pytest.raises(UsageError, match="draws from the generator private"):
        two_steps(model, with_extra(model, lambda x: draw(private)))
    model[1].source = private
    with pytest.raises(UsageError, match=r"draws from the generator Tanh\.source"):
        two_steps(model, with_extra(model, lambda x: draw(model[1].source)))


def test_a_loose_tensor_or_number_that_changes_gets_one_warning():
    model, centre = network(), torch.zeros(4)
    model[1].register_buffer("cache", torch.zeros(2, 4), persistent=False)
    model[2].calls = 0

    def remember(inputs):
        centre.lerp_(inputs.mean(0), 0.1)
        model[1].cache = inputs
        model[2].calls += 1

    with pytest.warns(RuntimeWarning) as caught:
        two_steps(model, with_extra(model, remember))
    assert [str(each.message).split()[2] for each in caught] == ["centre,", "Tanh.cache,", "Linear.calls,"]
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_watching_does_not_make_a_compiled_model_compile_again():
    model, graphs = network(), []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert two_steps(model, cross_entropy(compiled)) == two_steps(model, cross_entropy(model))
    assert len(graphs) == 1
