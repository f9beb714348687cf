"""Moving, hashing and copying tensors, whatever their type."""

import copy
import hashlib
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from samestep.mesh import hardware
from samestep.mesh.axis import Axis


def to_device(batch: Any, device: torch.device) -> Any:
    """Move every tensor in a batch to `device`, without waiting for it."""

    def move(leaf: Any) -> Any:
        dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
        if dense and leaf.is_cpu and 0 not in leaf.stride():  # an expanded tensor cannot be pinned
            return hardware.upload(leaf, torch.empty_like(leaf, device=device))
        if isinstance(leaf, MutableMapping):  # one that is no pytree, such as a tokenizer's output
            moved = copy.copy(leaf)
            moved.update(tree_map(move, dict(leaf)))
            return moved
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return batch if device.type == "cpu" else tree_map(move, batch)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 view of the tensor's values, or a copy where there can be no view."""
    flat = as_real(tensor.detach().to_dense()).reshape(-1)
    # A lone element counts as contiguous whatever its stride, but cannot be viewed as bytes.
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def digest(tensors: Iterable[Tensor]) -> str:
    """The SHA-256 of the tensors' bytes."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(as_bytes(tensor).cpu().numpy().data)
    return hashed.hexdigest()


def copy_from_first(world: Axis, tensor: Tensor) -> None:
    """Collective: give `tensor` the values that it has on rank 0."""
    # The layout of a sparse tensor would have to travel too; such buffers are constants in practice.
    if world.size == 1 or tensor.layout != torch.strided or not tensor.numel():
        return
    flat = as_bytes(tensor).clone()
    world.broadcast(flat, 0)
    if not torch.equal(flat, as_bytes(tensor)):  # an expanded constant cannot be written to
        tensor.detach().copy_(flat.view(tensor.dtype).view(tensor.shape))
