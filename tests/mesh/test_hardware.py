"""What is decided from the machine, with stand-ins for the GPUs that it lacks."""

import os
import warnings
from unittest.mock import Mock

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
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90"])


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


@pytest.mark.parametrize(
    ("lacking", "named"), [("sysconfig.get_path", "python3-dev"), ("importlib.util.find_spec", "Triton")]
)
def test_nor_do_our_kernels_run_without_pythons_headers_or_triton(gpu, monkeypatch, lacking, named):
    monkeypatch.setattr(lacking, lambda *names: "")
    said = []
    assert resolved(said.append).kernels.ops == "reference" and named in said[0]


def test_a_gpu_that_is_older_than_torchs_kernels_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    assert hardware.device_type("auto") == "cuda"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    with pytest.raises(UsageError, match=r"no kernels for the Tesla V100.*--device cpu"):
        hardware.device_type("auto")


@pytest.mark.parametrize(
    "name",
    [
        "TRITON_DEFAULT_FP_FUSION",
        "TORCHINDUCTOR_USE_FAST_MATH",
        "TORCHINDUCTOR_BATCH_INVARIANT",
        "TORCHINDUCTOR_MIX_ORDER_REDUCTION",
    ],
)
def test_a_switch_that_changes_bits_is_part_of_the_platform(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert f"{name}=1" in hardware.describe(torch.device("cpu"))["switches"]


def test_products_are_never_chosen_by_timing(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PYTORCH_TUNABLEOP_ENABLED": "1"})
    monkeypatch.setattr(hardware, "torch", Mock())
    hardware.pin(torch.device("cuda"), 1)
    assert "PYTORCH_TUNABLEOP_ENABLED" not in os.environ
    hardware.torch.cuda.tunable.enable.assert_called_once_with(False)


def test_tf32_is_turned_off_whatever_the_environment_says(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    torch.set_float32_matmul_precision("high")
    assert hardware.describe(torch.device("cuda"))["tf32"]
    hardware.forbid_tf32()
    assert not hardware.describe(torch.device("cuda"))["tf32"]
