"""Comparing, hashing and copying tensors as bytes, whatever their type."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from samestep.mesh.axis import Axis


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def bytes_of(tensor: Tensor) -> Tensor:
    flat = as_real(tensor.detach().to_dense()).reshape(-1)
    # A lone element counts as contiguous whatever its stride, but cannot be viewed as bytes.
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def digest(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(bytes_of(tensor).cpu().numpy().data)
    return hashed.hexdigest()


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


def first_difference(world: Axis, hashes: Mapping[str, str]) -> tuple[str, int] | None:
    """Collective: a name whose hash is not rank 0's on some rank, and that rank."""
    first, *others = world.gather_json(hashes)
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                return name, rank
    return None


def copy_from_first(world: Axis, tensor: Tensor) -> None:
    """Collective: give `tensor` the values that it has on rank 0."""
    # The layout of a sparse tensor would have to travel too; such buffers are constants in practice.
    if world.size == 1 or tensor.layout != torch.strided or not tensor.numel():
        return
    flat = bytes_of(tensor).clone()
    world.broadcast(flat, 0)
    if not torch.equal(flat, bytes_of(tensor)):  # an expanded constant cannot be written to
        tensor.detach().copy_(flat.view(tensor.dtype).view(tensor.shape))
