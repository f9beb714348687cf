import math
import random
import resource

import numpy as np
import pytest
import torch
from stepper.support import Augmented, cross_entropy, network, on, samples, stepper_for
from torch import nn
from torch.optim import lr_scheduler

from samestep import RunError, UsageError, weights_sha256
from samestep.optim import Lamb


def train(folder, steps, model=None, data=None, **options):
    model = model or network(nn.BatchNorm1d(8), nn.Dropout(0.3))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    stepper = stepper_for(model, data or Augmented(), **options)
    start = stepper.resume(folder, optimizer, scheduler)
    for step in range(start, steps):
        scale = 1 + torch.rand(()).item() + random.random() + np.random.rand()  # the loop's own noise
        stepper.backward(cross_entropy(model), step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1 * scale)
        optimizer.step()
        scheduler.step()
        model[0].bias.data += 0.01 * torch.randn(8)
        stepper.save(folder, optimizer, scheduler)
    return start, weights_sha256(model)


def test_a_run_continues_on_other_layouts(tmp_path):
    _, straight = train(tmp_path / "straight", 7)
    folder = tmp_path / "stopped"
    on(4, train, folder, 2)
    assert {start for start, _ in on(3, train, folder, 5)} == {2}
    assert train(folder, 7) == (5, straight)
    assert sorted(path.name for path in folder.iterdir()) == [".lock", "step-00000006", "step-00000007"]
    assert {path.suffix for path in folder.glob("*/*")} == {".json", ".safetensors"}


def test_a_damaged_newest_checkpoint_falls_back(tmp_path):
    _, straight = train(tmp_path, 3)
    file = next(tmp_path.glob("step-00000003/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.warns(RuntimeWarning, match="is damaged|using step-00000002"):
        assert train(tmp_path, 3) == (2, straight)


TORCH_OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type)
    and issubclass(kind, torch.optim.Optimizer)
    and kind is not torch.optim.Optimizer
]


def resumes_exactly(folder, build, data=None):
    """Four steps in one go, against two and two. `build` returns the model, its loss, and what else to save."""

    def run(steps, folder):
        model, loss, optimizer, *schedulers = build()
        stepper = stepper_for(model, data, batch=4)
        start = stepper.resume(folder, optimizer, *schedulers)
        for step in range(start, steps):
            optimizer.step(lambda step=step: stepper.backward(loss, step))
            for scheduler in schedulers:
                scheduler.step()
        stepper.save(folder, optimizer, *schedulers)
        return start, weights_sha256(model)

    _, straight = run(4, folder / "straight")
    return run(2, folder / "stopped")[1] != straight and run(4, folder / "stopped") == (2, straight)


@pytest.mark.parametrize("kind", [*TORCH_OPTIMIZERS, Lamb])
def test_every_optimizer_resumes(kind, tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Embedding(9, 4, sparse=kind in (torch.optim.SparseAdam, torch.optim.SGD))
        options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        optimizer = kind(model.parameters(), lr=0.01, **options)
        return model, lambda ids: (model(ids).sin().sum(), len(ids)), optimizer

    assert resumes_exactly(tmp_path, build, range(9))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_state_keeps_its_own_type(dtype, tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4, dtype=dtype), nn.Linear(4, 4, dtype=dtype))
        model[1].weight = model[0].weight
        optimizer = torch.optim.NAdam(model.parameters(), 0.1)
        return model, lambda batch: (model(batch[0].to(dtype)).abs().sum(), 2), optimizer

    assert resumes_exactly(tmp_path, build)


def test_fused_state_keeps_its_memory_format(tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
        return model, lambda images: (model(images).sin().sum(), 2), optimizer

    assert resumes_exactly(tmp_path, build, torch.randn(8, 2, 3, 3))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda step: np.cos(np.float32(step / 4))),
        lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 4)], [1]
        ),
    ],
)
def test_schedulers_resume(schedule, tmp_path):
    def build():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return model, cross_entropy(model), optimizer, schedule(optimizer)

    assert resumes_exactly(tmp_path, build)


class Notes:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_any_plain_state_comes_back_with_its_types(tmp_path):
    state = {1: torch.ones(0, 2), "1": torch.tensor([True]), (2, "x"): [-math.inf, None, np.int16(3), 2**70]}
    stepper, loaded = stepper_for(network()), Notes()
    stepper.save(tmp_path, Notes(state))
    stepper.resume(tmp_path, loaded)
    assert repr(loaded.state) == repr(state)
    with pytest.raises(UsageError, match="Notes/rule is a function"):
        stepper.save(tmp_path, Notes({"rule": network}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch": 12}, ": batch was 10, now 12"),
        ({"micro_batch": 5}, "micro_batch was 2, now 5"),
        ({"seed": 1}, "seed was 0, now 1"),
        ({"data": samples(23)}, r"len\(data\) was 22, now 23"),
        ({"model": network()}, r"1.weight was float32\[8\], now absent"),
    ],
)
def test_another_recipe_is_refused_by_name(change, message, tmp_path):
    train(tmp_path, 1)
    with pytest.raises(UsageError, match=message):
        train(tmp_path, 2, **change)


@pytest.mark.parametrize("changed", [0, 21])
def test_changed_data_is_refused_unless_it_is_asked_for(tmp_path, changed):
    data = samples()
    on(2, lambda: stepper_for(network(), data).save(tmp_path))
    data.tensors[0][changed, 0] += 1e-3
    with pytest.raises(UsageError, match=r"the data has changed.*allow_changed_data=True"):
        stepper_for(network(), data).resume(tmp_path)
    assert stepper_for(network(), data).resume(tmp_path, allow_changed_data=True) == 0


def test_another_platform_is_mentioned(tmp_path):
    train(tmp_path, 1)
    with pytest.warns(RuntimeWarning, match="threads was 1, now 2"):
        try:
            train(tmp_path, 1, threads=2)
        finally:
            torch.set_num_threads(1)


def test_misused_folders_and_objects_are_refused(tmp_path):
    train(tmp_path, 1)
    model = network(nn.BatchNorm1d(8), nn.Dropout(0.3))
    stepper = stepper_for(model)
    with pytest.raises(UsageError, match="another run's checkpoint, of step 1"):
        stepper.save(tmp_path)
    with pytest.raises(UsageError, match=r"was \['AdamW', 'OneCycleLR'\], now \['SGD'\]"):
        stepper.resume(tmp_path, torch.optim.SGD(model.parameters()))
    with pytest.raises(UsageError, match="not a folder of checkpoints"):
        stepper.resume(tmp_path / "step-00000001")
    with pytest.raises(UsageError, match="which dict lacks"):
        stepper.save(tmp_path / "new", {})
    model[0].bias.data[0] = math.nan
    with pytest.raises(RunError, match=r"0\.bias is not finite"):
        stepper.save(tmp_path / "new")


def test_replicas_that_have_parted_are_not_saved(tmp_path):
    def run():
        model = network()
        stepper = stepper_for(model)
        model[2].bias.data += stepper.rank
        stepper.save(tmp_path)

    with pytest.raises(RunError, match=r"replica of 2\.bias on rank 1 differs"):
        on(2, run)
    assert not list(tmp_path.glob("*step-*"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchs_sharded_optimizer_resumes_on_another_rank_count(tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def run(folder, steps, sharded=True):
        model = network()
        stepper, parameters = stepper_for(model), model.parameters()
        optimizer = (
            ZeroRedundancyOptimizer(parameters, torch.optim.AdamW)
            if sharded
            else torch.optim.AdamW(parameters)
        )
        for step in range(stepper.resume(folder, optimizer), steps):
            stepper.backward(cross_entropy(model), step)
            optimizer.step()
        stepper.save(folder, optimizer)
        return weights_sha256(model)

    on(2, run, tmp_path / "stopped", 2)
    assert on(3, run, tmp_path / "stopped", 4) == [run(tmp_path / "straight", 4, sharded=False)] * 3


def test_a_disk_that_fills_in_the_middle_of_a_save_loses_nothing(tmp_path):
    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))  # the system cuts the write short there
        with pytest.raises(RunError, match=r"could not write the checkpoint of step 3.*then save again"):
            train(tmp_path / "stopped", 4)

    train(tmp_path / "stopped", 2)
    on(1, cramped)
    assert train(tmp_path / "stopped", 4) == (2, train(tmp_path / "straight", 4)[1])
