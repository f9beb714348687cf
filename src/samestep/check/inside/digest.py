"""Reduce tensors to hashes and sketches, a piece at a time."""

import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from samestep.check.record import Digest

_WIDTH = 127  # a prime, so that a sketch's columns do not line up with a weight's
_PIECE = _WIDTH * 8192
_PICKS = 64
_MOST_ROWS = 4096


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()  # a collective: every rank must get here
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    # A copy, because `numpy()` would forbid resizing the script's own storage.
    return (
        torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        .copy_(tensor.reshape(-1))
        .view(torch.uint8)
        .numpy()
    )


@functools.lru_cache(maxsize=64)
def _row_weights(piece: int) -> np.ndarray:
    random = np.random.default_rng(piece)
    rows = _PIECE // _WIDTH
    return random.uniform(0.5, 1.5, rows) * random.choice((-1.0, 1.0), rows)


def sketch(tensor: torch.Tensor) -> np.ndarray:
    """View the elements as [rows, 127], and add the rows with fixed random weights."""
    flat = _plain(tensor).reshape(-1)
    total = np.zeros(_WIDTH)
    for number, start in enumerate(range(0, len(flat), _PIECE)):
        values = flat[start : start + _PIECE].cpu().to(torch.float64, copy=True).numpy()
        rows, rest = divmod(len(values), _WIDTH)
        weights = _row_weights(number)
        with np.errstate(all="ignore"):
            total += weights[:rows] @ values[: rows * _WIDTH].reshape(rows, _WIDTH)
            if rest:
                total[:rest] += weights[rows] * values[-rest:]
    return total


@functools.cache
def _places(size: int) -> list[int]:
    return np.random.default_rng(size).choice(size, min(size, _PICKS), replace=False).tolist()


def digest(tensor: torch.Tensor) -> Digest:
    flat = _plain(tensor).reshape(-1)
    checksum = 0
    for start in range(0, len(flat), _PIECE):
        checksum = zlib.crc32(_bytes(flat[start : start + _PIECE]).data, checksum)
    eps = torch.finfo(flat.dtype).eps if flat.is_floating_point() else 0.0
    return Digest(checksum, len(flat), sketch(flat), picks(flat), eps)


def picks(tensor: torch.Tensor) -> np.ndarray:
    flat = _plain(tensor).reshape(-1)
    return flat[_places(len(flat))].cpu().double().numpy()


def hash_of(data: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def tensor_hash(tensor: torch.Tensor) -> int:
    return hash_of(_bytes(_plain(tensor)).data)


def row_hashes(tensor: torch.Tensor) -> list[int]:
    """One hash for each index of dim 0. A tensor with too many for samples counts as one."""
    if len(tensor) > _MOST_ROWS or tensor.layout != torch.strided:
        return [
            tensor_hash(tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values())
        ]
    return [hash_of(row.data) for row in _bytes(_plain(tensor)).reshape(len(tensor), -1)]


def tensors_in(value: object, depth: int = 4) -> Iterator[torch.Tensor]:
    """Batches and outputs come in any container, not only those that torch's pytrees know."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        if isinstance(value, Mapping):
            value = list(value.values())
        elif dataclasses.is_dataclass(value):
            value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        if isinstance(value, list | tuple):
            for item in value:
                yield from tensors_in(item, depth - 1)
