"""A user's model: whether it can be made exact, and its tensors by name."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.tensors import digest
from samestep.errors import UsageError

# By name, since importing FSDP's classes takes a second.
WRAPPERS = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}


def device_of(model: Any) -> torch.device:
    """Return the model's one device, or refuse a model that cannot be trained exactly."""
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


def keep_4_bit_scales(model: nn.Module) -> None:
    """On some CPUs bitsandbytes rounds a layer's scales for good at its first use in eval mode. Ranks would part."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def state_of(model: nn.Module | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied tensor has only its first name."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, value in (model if isinstance(model, Mapping) else model.state_dict(keep_vars=True)).items():
        if isinstance(value, Tensor):
            first.setdefault(id(value), (name, value))
    return dict(first.values())


def type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def shapes_of(model: nn.Module) -> dict[str, str]:
    return {name: f"{type_name(tensor)}{list(tensor.shape)}" for name, tensor in state_of(model).items()}


def weights_sha256(model: nn.Module | Mapping[str, Tensor]) -> str:
    """The hash of the bytes of the model's parameters and persistent buffers, in name order.

    It involves no other rank. In place of a model it takes what `Stepper.state_dict` returns.
    """
    return digest(tensor for _, tensor in sorted(state_of(model).items()))


def frozen_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if not parameter.requires_grad}


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad and p.numel()}
