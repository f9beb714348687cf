"""A checkpoint folder's lock, and the frozen weights that its checkpoints share."""

import multiprocessing
import shutil

import pytest
import torch
from stepper.support import cross_entropy, network, on, stepper_for
from torch import nn

from samestep import RunError, UsageError, weights_sha256


def adapt(folder, steps, base_seed=1, average=False):
    """A head on a frozen base of 1 MB."""
    torch.manual_seed(base_seed)
    base = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512)).requires_grad_(False)
    torch.manual_seed(0)
    model = nn.Sequential(base, nn.Linear(512, 3))
    optimizer, stepper = torch.optim.AdamW(model[1].parameters()), stepper_for(model)
    for step in range(stepper.resume(folder, optimizer), steps):
        stepper.backward(cross_entropy(model), step)
        optimizer.step()
        if average:  # frozen, and yet it changes
            base[0].bias.lerp_(model[1].weight[0].detach(), 0.1)
        stepper.save(folder, optimizer, keep=4)
    return weights_sha256(model)


@pytest.mark.parametrize("average", [False, True])
def test_frozen_weights_are_stored_once_and_restored(tmp_path, average):
    straight, folder = adapt(tmp_path / "straight", 7, average=average), tmp_path / "stopped"
    on(2, adapt, folder, 2, 1, average)
    assert adapt(folder, 7, base_seed=2, average=average) == straight
    assert sum(path.stat().st_size for path in folder.rglob("*.*")) < 1.5e6
    assert len([*folder.glob("frozen/*")]) == (3 + 4 if average else 4)


def test_damaged_frozen_weights_are_needed_only_on_another_base(tmp_path):
    straight = adapt(tmp_path / "straight", 3)
    adapt(tmp_path, 1)
    for path in tmp_path.glob("frozen/*"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(RunError, match=r"frozen weight 0\.0\.weight is not what the checkpoint had"):
        adapt(tmp_path, 2, base_seed=2)
    adapt(tmp_path, 2)  # which writes them anew
    assert adapt(tmp_path, 3, base_seed=2) == straight


def job(folder):
    """Each `next` takes a step and saves it."""
    model = network()
    stepper = stepper_for(model)
    start = stepper.resume(folder)
    yield
    for step in range(start, 99):
        stepper.backward(cross_entropy(model), step)
        yield stepper.save(folder)


def test_a_running_job_keeps_its_folder_until_it_ends(tmp_path):
    context = multiprocessing.get_context("fork")
    saved, may_end = context.Event(), context.Event()

    def first():
        running = job(tmp_path)
        next(running), next(running), saved.set(), may_end.wait(60)

    process = context.Process(target=first)
    process.start()
    assert saved.wait(60)
    second = job(tmp_path)
    next(second)  # reading is allowed
    with pytest.raises(UsageError, match="another run is using"):
        next(second)
    process.kill(), process.join()
    third = job(tmp_path)
    next(third), next(third)
    assert (tmp_path / "step-00000002").exists()


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_of_two_runs_from_one_point_only_the_first_to_save_goes_on(tmp_path, earlier_steps):
    for _ in zip(range(1 + earlier_steps), job(tmp_path), strict=False):
        pass
    first, second = job(tmp_path), job(tmp_path)
    next(first), next(second), next(first)
    with pytest.raises(UsageError, match="holds another run's checkpoint"):
        next(second)
    next(first)
    shutil.rmtree(max(tmp_path.iterdir()))  # the user's own business
    next(first)
