"""A GPU's self-test, with the CPU in the GPU's place: what it finds, and which path a run then takes."""

from dataclasses import replace

import pytest
import torch

from samestep import UsageError
from samestep.config.request import Request
from samestep.errors import RunError
from samestep.ops.cpu import CpuOps
from samestep.run import self_test, self_test_steps
from samestep.run.plan import resolve_run
from samestep.run.trainer import Trainer

DEFAULT = {"ops": "tuned", "compile": True, "graphs": True, "bf16": False, "flash": False, "head_dim": 8}
EAGER, CPU = DEFAULT | {"compile": False}, torch.device("cpu")
CALLS = iter(range(10**9))


def test_sound_kernels_pass_in_a_process_of_their_own():
    assert self_test.run_test(EAGER, CPU) is None


def test_a_kernel_that_cannot_launch_is_named(monkeypatch, capsys):
    def too_large(*args):
        raise MemoryError("out of resource:\nshared memory")

    monkeypatch.setattr(CpuOps, "embedding", too_large)
    monkeypatch.setattr(self_test_steps, "prepare_process", lambda device: None)
    assert self_test_steps.main(EAGER, CPU) == 1
    assert capsys.readouterr().out == "MemoryError: out of resource: shared memory\n"


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (
            lambda trainer, grad: grad * 1.5 if trainer.config.kernels.ops == "tuned" else grad,
            "model.norm.weight is not",
        ),
        (lambda trainer, grad: grad * (1 + next(CALLS) * 1e-5), "other bits the second time"),
        (lambda trainer, grad: grad + 1e-4 * trainer.config.layout.graphs, "in a CUDA graph"),
    ],
)
def test_each_kind_of_fault_is_found(monkeypatch, spoil, fault):
    start = Trainer.start

    def spoiled(trainer):
        start(trainer)
        trainer.model.model.norm.weight.register_hook(lambda grad: spoil(trainer, grad))

    monkeypatch.setattr(Trainer, "start", spoiled)
    assert fault in self_test_steps.find_fault(EAGER, CPU)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Set `gpu.fails` to a function of the path. `gpu.tested` lists the paths that were really tested."""

    class Gpu:
        def run_test(self, path, device):
            self.tested.append(path)
            return "a kernel broke" if self.fails(path) else None

    fake = Gpu()
    fake.tested, fake.facts = [], {"device": "a GPU", "torch": "2.13", "arithmetic": 3}
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(self_test, "run_test", fake.run_test)
    monkeypatch.setattr(self_test.hardware, "describe", lambda device: fake.facts)
    return fake


@pytest.mark.parametrize(
    ("fails", "taken"),
    [
        (lambda path: path["graphs"], {"graphs": False}),
        (lambda path: path["compile"], {"compile": False}),
        (lambda path: path["ops"] == "tuned", {"compile": False, "ops": "reference"}),
    ],
)
def test_a_new_run_says_what_failed_and_takes_the_next_safe_path(gpu, fails, taken):
    gpu.fails, said = fails, []
    assert self_test.safe_changes(DEFAULT, (), lambda text: None, said.append) == taken
    assert "a kernel broke" in said[0] and "The run takes --no-" in said[0]


def test_a_recipe_that_was_asked_for_is_never_swapped(gpu):
    gpu.fails = lambda path: path["ops"] == "tuned"
    with pytest.raises(UsageError, match="passes with --no-compile --ops reference"):
        self_test.safe_changes(DEFAULT, ("ops",), lambda text: None, pytest.fail)
    gpu.fails = lambda path: True
    with pytest.raises(RunError, match="--device cpu"):
        self_test.safe_changes(DEFAULT | {"bf16": True}, (), lambda text: None, pytest.fail)


def test_a_verdict_is_remembered_for_each_platform(gpu):
    gpu.fails = lambda path: False
    for change in ({}, {}, {"device": "another"}, {"torch": "2.14"}, {"arithmetic": 4}, {}):
        gpu.facts |= change
        assert self_test.safe_changes(DEFAULT, (), lambda text: None, pytest.fail) == {}
    assert len(gpu.tested) == 4


def test_the_recipe_records_the_path_that_was_taken(gpu, monkeypatch):
    gpu.fails = lambda path: path["ops"] == "tuned"
    monkeypatch.setattr(self_test, "resolve_run", lambda *args: replace(resolve_run(*args), device="cuda"))
    assert self_test.resolve_tested(Request()).recipe["ops"] == "reference"
