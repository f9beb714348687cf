"""Put on the CPU whatever a script asks to put on a GPU. Where tensors live changes no logic."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from samestep.check.inside.patch import around

Call = Callable[..., Any]


def _on_cpu(device: Any) -> Any:
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if named or type(device) is int else device


class _CpuForCuda(TorchFunctionMode):
    def __torch_function__(self, func: Call, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        elif func is torch._C._nn._parse_to and args:
            args = (_on_cpu(args[0]), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


def install(ranks: int) -> None:
    _CpuForCuda().__enter__()
    answers = {
        **dict.fromkeys(("set_device", "synchronize", "reset_peak_memory_stats")),
        **dict.fromkeys(("current_device", "memory_allocated", "max_memory_allocated"), 0),
        "device_count": ranks,
        "get_device_name": "CPU",
        "is_bf16_supported": True,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)

    @around("__init__", DistributedDataParallel)
    def _(
        init: Call,
        ddp: Any,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        *rest: Any,
        **kw: Any,
    ) -> None:
        init(ddp, module, None, None, *rest, **kw)

    @around("load", torch)
    def _(load: Call, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return load(f, "cpu", *args, **kwargs)
