"""Running a user's constructor without holding its weights in memory.

A constructor may draw, rescale and copy its weights in any order, so they cannot be made one at a time as ours
are. Instead each large tensor lives in a nameless file, and its pages are given back after every operation.
"""

import ctypes
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

SMALLEST_BYTES = 1 << 16


class Spill(TorchFunctionMode):
    """Inside it, large new tensors are mapped from files in `folder`, which vanish with them."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs = [each for each in (*args, *(kwargs or {}).values()) if _is_large(each)]
        # One that shares its memory with an input, as a view or `detach` does, must go on sharing it.
        new = _is_large(result) and all(_address(result) != _address(each) for each in inputs)
        if (
            new
            and result.grad_fn is None
            and result._base is None
            and result.is_contiguous()
            and not _is_mapped(result)
        ):
            result.data = self._mapped(result).copy_(result.detach())
            release(result)
        for each in inputs:
            release(each)
        return result

    def _mapped(self, like: Tensor) -> Tensor:
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            if hasattr(os, "posix_fallocate"):  # so that a full disk is an error now, not a crash later
                os.posix_fallocate(file.fileno(), 0, like.nbytes)
            return torch.from_file(file.name, shared=True, size=like.numel(), dtype=like.dtype).view(
                like.shape
            )


def release(tensor: Tensor) -> None:
    """Take a spilled tensor's pages out of this process. The file keeps their contents."""
    if _is_mapped(tensor):
        size = ctypes.c_size_t(tensor.untyped_storage().nbytes())
        ctypes.CDLL(None).madvise(ctypes.c_void_p(_address(tensor)), size, mmap.MADV_DONTNEED)


def _is_large(value: Any) -> bool:
    dense = type(value) in (Tensor, torch.nn.Parameter) and value.is_cpu and value.layout == torch.strided
    return dense and value.untyped_storage().nbytes() >= SMALLEST_BYTES


def _is_mapped(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.untyped_storage().filename is not None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
