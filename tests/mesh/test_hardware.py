"""What is decided from the machine, with stand-ins for the GPUs that it lacks."""

import warnings

import pytest
import torch

from samestep import UsageError
from samestep.config.flags import TrainConfig
from samestep.config.resolve import resolve
from samestep.mesh import hardware


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))


def resolved(warn=pytest.fail, **flags):
    return resolve(TrainConfig.of(flags), warn)


def test_a_driver_that_is_too_old_gets_one_message(gpu, monkeypatch):
    def unavailable():
        warnings.warn("The NVIDIA driver on your system\nis too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", unavailable)
    with pytest.raises(UsageError, match=r"your system is too old.*--device cpu"):
        hardware.device_type("auto")
    assert hardware.device_type("cpu") == "cpu"


def test_a_gpu_compiles_by_default_and_a_cpu_does_not(gpu):
    on_gpu, on_cpu = resolved().kernels, resolved(device="cpu").kernels
    assert (on_gpu.ops, on_gpu.compile, on_cpu.ops, on_cpu.compile) == ("tuned", True, "tuned", False)


def test_without_a_c_compiler_a_gpu_runs_on_torchs_kernels_and_says_so(gpu, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    said = []
    kernels = resolved(said.append).kernels
    assert (kernels.ops, kernels.compile) == ("reference", False) and "no-such-compiler" in said[0]
    with pytest.raises(UsageError, match="--ops tuned needs a C compiler"):
        resolved(ops="tuned")


def test_tf32_is_turned_off_whatever_the_environment_says(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    torch.set_float32_matmul_precision("high")
    assert hardware.describe(torch.device("cuda"))["tf32"]
    hardware.forbid_tf32()
    assert not hardware.describe(torch.device("cuda"))["tf32"]


def test_a_platform_without_a_revision_is_the_first_releases():
    stored = {"device": "a processor"}
    assert hardware.platform_changes(stored, stored | {"arithmetic": 1, "new fact": 3}) == []
    assert hardware.platform_changes(stored, stored | {"arithmetic": 2}) == ["arithmetic was 1, now 2"]
