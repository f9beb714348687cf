"""Models that cannot be made exact, refused with the reason."""

from itertools import chain
from typing import Any

import torch
from torch import nn

from samestep.errors import UsageError

# By name, since importing FSDP's classes takes a second.
WRAPPERS = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}


def device_of(model: Any) -> torch.device:
    """The one device of a model that we can train."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    for name, module in model.named_modules():
        where = name or "the model"
        if wrappers := WRAPPERS & {kind.__name__ for kind in type(module).__mro__}:
            raise UsageError(
                f"{where} is wrapped in {min(wrappers)}, which adds gradients in an order that depends on the "
                "ranks. Remove the wrapper: the Stepper does its work"
            )
        if isinstance(module, nn.SyncBatchNorm):
            raise UsageError(
                f"{where} is a SyncBatchNorm, whose statistics depend on which micro-batches run at the same "
                "time. Use plain BatchNorm, which normalises over the micro-batch"
            )
    devices = set()
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UsageError(f"{name} has no shape yet. Run the model on one batch before making the Stepper")
        if hasattr(tensor, "device_mesh"):
            raise UsageError(
                f"{name} is a DTensor, but every rank must hold the whole model. Do not shard it"
            )
        if isinstance(tensor, nn.Parameter):
            devices.add(tensor.device)
    if not devices:
        raise UsageError("the model has no parameters")
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        listed = " and ".join(sorted(map(str, devices)))
        raise UsageError(f"the model is on {listed}. Move all of it to the CPU or to one CUDA device")
    return devices.pop()
