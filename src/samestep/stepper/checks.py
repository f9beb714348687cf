"""Models and results that cannot be made exact, refused with the reason."""

import numbers
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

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


def require_own_parameters(used: Iterable[Tensor], model: nn.Module) -> None:
    """A parameter outside the model would be left with the gradient of one rank's micro-batches."""
    own = set(map(id, model.parameters()))
    for leaf in used:
        if isinstance(leaf, nn.Parameter) and leaf.requires_grad and id(leaf) not in own:
            raise UsageError(
                f"the loss depends on a parameter of shape {tuple(leaf.shape)} that is not in the Stepper's model. "
                "Put all that is trained in one module, such as a ModuleList, and freeze the rest with "
                "requires_grad_(False)"
            )


def number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value.detach())
    if isinstance(value, numbers.Real):
        return float(value)
    what = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise UsageError(f"{name} must be one number, the sum over the micro-batch, not {what}")


def numbers_in(sums: Any) -> float | dict[str, float]:
    if isinstance(sums, Mapping):
        return {str(name): number(repr(name), value) for name, value in sums.items()}
    return number("the sum", sums)


def unpack(result: Any) -> tuple[Any, float, Mapping[Any, Any] | None]:
    """What a user's function returned, as its sum, its count and any gradients."""
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise UsageError(
            "the function must return (sum, count): the loss summed over the micro-batch's targets, and how many "
            f"there are. It returned {type(result).__name__}. For a mean over n targets, return (mean * n, n)"
        )
    count = number("the count", result[1])
    if not 0 <= count < float("inf"):
        raise UsageError(f"the count of targets must be finite and at least 0, not {count}")
    if len(result) == 3 and not isinstance(result[2], Mapping):
        raise UsageError(
            "the function's third result must be a dict of gradients by parameter name, "
            f"not {type(result[2]).__name__}"
        )
    return result[0], count, result[2] if len(result) == 3 else None
