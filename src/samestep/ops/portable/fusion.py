"""`--compile` for the portable operations, with the compiler held to one rounding for each operation."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from samestep.ops.portable.products import fits_cpu_kernel, product

Function = TypeVar("Function", bound=Callable[..., Any])
Fuse = Callable[[Function], Function]

EXACT = {
    "emulate_precision_casts": True,  # on a GPU, no fused multiply-add
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "cpp.enable_floating_point_contract_flag": "off",
    "cpp.enable_unsafe_math_opt_flag": False,
    "pattern_matcher": False,
}
# A function is compiled for each of its first few shapes, and then once for all others. A block has 12 products.
STATIC_SHAPES, STATIC_PRODUCTS = 4, 16


def unfused(function: Function) -> Function:
    return function


@functools.cache
def fused(function: Function) -> Function:
    """Compile a function of tensors that needs no autograd. It changes no bit, whatever the shapes."""
    import torch._dynamo

    from samestep.ops.portable import cpu_product

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    options: Any = EXACT | {"size_asserts": False}
    static, dynamic = (torch.compile(function, dynamic=choice, options=options) for choice in (False, True))
    shapes: set[tuple[Any, ...]] = set()

    def call(*args: Any) -> Any:
        if function is product and fits_cpu_kernel(args[0]):
            return cpu_product.product(*args)  # nothing is left for the compiler
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if tensors[0].is_cuda:
            from samestep.ops.portable import gpu_product  # noqa: F401  (defines its operator; needs Triton)
        shape = tuple(tensor.shape for tensor in tensors)
        if len(shapes) < (STATIC_PRODUCTS if function is product else STATIC_SHAPES):
            shapes.add(shape)
        # Detached, or parameters and activations of one shape would each get a graph.
        plain = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
        return (static if shape in shapes else dynamic)(*plain)

    return cast(Function, call)


@functools.lru_cache(maxsize=256)
def constants(device: torch.device, *values: float) -> Tensor:
    """As float32. Compiled code takes numbers as tensors, so that it can neither widen nor fold them."""
    return torch.tensor(values, dtype=torch.float32, device=device)
