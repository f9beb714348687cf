"""Builds cpu_product.cpp with the compiler, flags and cache of `torch.compile`, and makes it an operator."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_Matrices = ctypes.c_int64 * 6  # the struct of that name


@functools.cache
def _kernel() -> Any:
    from torch._inductor.codecache import CppCodeCache

    kernel = CppCodeCache.load(Path(__file__).with_suffix(".cpp").read_text()).product
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 3, None
    return kernel


def _empty_result(a: Tensor, b: Tensor, b_is_whole: bool = False) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


def product(a: Tensor, b: Tensor, b_is_whole: bool = False) -> Tensor:
    """`products.product` for float32 matrices, or batches of them along one dim."""
    across_a, across_b = a.stride(), b.stride()
    if 1 not in across_a[-2:] or 1 not in across_b[-2:]:
        a, b = (x.clone(memory_format=torch.contiguous_format) for x in (a, b))
        return product(a, b, b_is_whole)
    (*batch, rows, terms), columns = a.shape, b.shape[-1]
    out = torch.empty(*batch, rows, columns, dtype=torch.float32)
    left = _Matrices(a.data_ptr(), rows, across_a[0], across_a[-2], across_a[-1], False)
    right = _Matrices(b.data_ptr(), columns, across_b[0], across_b[-1], across_b[-2], b_is_whole)
    _kernel()(left, right, out.data_ptr(), batch[0] if batch else 1, terms, torch.get_num_threads())
    return out


torch.library.define("samestep::cpu_product", "(Tensor a, Tensor b, bool b_is_whole) -> Tensor")
torch.library.impl("samestep::cpu_product", "cpu", product)
torch.library.register_fake("samestep::cpu_product", _empty_result)
