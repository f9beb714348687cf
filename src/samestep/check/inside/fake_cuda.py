"""Run a script that was written for GPUs on the CPU. Where tensors live changes no logic.

Only the script's own code is told that there are GPUs. Libraries hear the truth, and take their CPU paths.
"""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from samestep.check import stacks
from samestep.check.inside.patch import Call, around, with_arguments

_MEMORY = 80 << 30


class _Idle:
    """Stands for a CUDA event, stream or device guard. Every method does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Call:
        return lambda *args, **kwargs: 1.0 if name in ("elapsed_time", "query") else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


_ANSWERS: dict[str, Any] = {
    **dict.fromkeys(("init", "set_device", "set_device_index", "set_device_idx", "set_stream")),
    **dict.fromkeys(("synchronize", "empty_cache", "set_per_process_memory_fraction", "set_rng_state")),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated")),
    **dict.fromkeys(("current_device", "current_device_index", "current_device_idx", "utilization"), 0),
    **dict.fromkeys(
        ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0
    ),
    **dict.fromkeys(("current_stream", "default_stream", "stream"), _Idle()),
    "mem_get_info": (_MEMORY, _MEMORY),
    "memory_summary": "",
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "get_device_name": "CPU",
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(
        name="CPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1
    ),
    "is_bf16_supported": True,
}


def answer_questions(gpus: int, asked: Callable[[], None]) -> None:
    """Tell a script that looks for GPUs that there are `gpus`. With 0, only report that it looked."""

    def answering(answer: object) -> Call:
        def question(original: Call, *args: Any, **kwargs: Any) -> Any:
            if stacks.is_users(sys._getframe(2).f_code.co_filename):
                asked()
                if gpus:
                    return answer
            return original(*args, **kwargs)

        return question

    for owner in (torch.cuda, torch.accelerator):
        around("is_available", owner)(answering(True))
        around("device_count", owner)(answering(gpus))
    around("current_accelerator", torch.accelerator)(answering(torch.device("cuda")))
    around("is_nccl_available", dist)(answering(True))


def install() -> None:
    _CpuForCuda().__enter__()
    for owner in (torch.cuda, torch.accelerator):
        for name in _ANSWERS.keys() & vars(owner).keys():
            setattr(owner, name, lambda *args, answer=_ANSWERS[name], **kwargs: answer)
    for name in ("Event", "Stream", "device"):
        setattr(torch.cuda, name, _Idle)
    setattr(torch.accelerator, "device_index", _Idle)  # noqa: B010
    for name in ("FloatTensor", "HalfTensor", "LongTensor", "IntTensor", "ByteTensor", "BoolTensor"):
        setattr(torch.cuda, name, getattr(torch, name))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *args, **kwargs: None)
    setattr(torch, "Generator", _CpuGenerator)  # noqa: B010

    with_arguments("__init__", DistributedDataParallel, device_ids=None, output_device=None)
    with_arguments("__init__", DeviceContext, device="cpu", when=lambda device: _on_cpu(device) == "cpu")
    with_arguments("__init__", torch.amp.GradScaler, device="cpu")
    with_arguments("__init__", device_mesh.DeviceMesh, device_type="cpu")
    with_arguments("init_device_mesh", device_mesh, dist, device_type="cpu")
    with_arguments("load", torch, map_location="cpu")
    around("_passing_sync_batchnorm_handle", DistributedDataParallel)(lambda *args: None)
    around("forward", nn.SyncBatchNorm)(_sync_batch_norm)


def _on_cpu(device: Any) -> Any:
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if named or type(device) is int else device


class _CpuForCuda(TorchFunctionMode):
    def __torch_function__(self, func: Call, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory, torch.Tensor.record_stream):
            return args[0]
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        elif func is torch._C._nn._parse_to and args:
            args = (_on_cpu(args[0]), *args[1:])
        elif func is torch.device and args and type(args[0]) is int:
            args = ("cuda", args[0])
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _CpuGenerator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = None) -> Any:
        return torch._C.Generator()


def _sync_batch_norm(forward: Call, norm: nn.SyncBatchNorm, x: torch.Tensor) -> torch.Tensor:
    """SyncBatchNorm, for which torch has no CPU kernel. The running statistics are left as they are."""
    if not norm.training or not dist.is_initialized():
        return forward(norm, x)
    values = x.movedim(1, -1).double()  # [..., channels]
    rows = values.flatten(0, -2)
    sums = torch.stack([torch.ones_like(rows).sum(0), rows.sum(0), rows.square().sum(0)])
    count, total, squares = differentiable.all_reduce(sums, group=norm.process_group or dist.group.WORLD)
    mean = total / count
    values = (values - mean) * (squares / count - mean.square() + norm.eps).rsqrt()
    return (values * norm.weight + norm.bias if norm.affine else values).to(x.dtype).movedim(-1, 1)
