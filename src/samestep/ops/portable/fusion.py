"""`--compile` for the portable operations, with the compiler held to one rounding for each operation."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from samestep.ops.portable.products import fits_cpu_kernel, product

Function = TypeVar("Function", bound=Callable[..., Any])
Fuse = Callable[[Function], Function]

OPTIONS: dict[str, Any] = {
    "emulate_precision_casts": True,  # on a GPU, no fused multiply-add
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "cpp.enable_floating_point_contract_flag": "off",
    "cpp.enable_unsafe_math_opt_flag": False,
    "pattern_matcher": False,
    "size_asserts": False,
    "triton.autotune_at_compile_time": False,  # it would hold a second copy of every buffer
}
# A function is compiled for each of its first few shapes, and then once for all others. A block has 12 products.
STATIC_SHAPES, STATIC_PRODUCTS = 4, 16


def unfused(function: Function) -> Function:
    return function


@functools.cache
def fused(function: Function) -> Function:
    """Compile a function that needs no autograd, and whose arguments are tensors or hashable constants."""
    import torch._dynamo

    from samestep.ops.portable import cpu_product

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    for_any_shape = torch.compile(function, dynamic=True, options=OPTIONS)
    graphs: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def call(*args: Any) -> Any:
        if function is product and fits_cpu_kernel(args[0]):
            return cpu_product.product(*args)  # nothing is left for the compiler
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        forms = [(arg.shape, arg.stride()) if isinstance(arg, Tensor) else arg for arg in args]
        if graph := graphs.get(key := (tensors[0].device, torch.get_num_threads(), *forms)):
            return graph(*tensors)
        if tensors[0].is_cuda:
            from samestep.ops.portable import gpu_product  # noqa: F401  (defines its operator; needs Triton)
        plain = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
        if len(graphs) >= (STATIC_PRODUCTS if function is product else STATIC_SHAPES):
            return for_any_shape(*plain)
        graphs[key] = _for_these_shapes(function, plain)
        return graphs[key](*tensors)

    return cast(Function, call)


def _for_these_shapes(function: Callable[..., Any], args: list[Any]) -> Callable[..., Any]:
    """A function of the tensors among `args`. It skips `torch.compile`'s checks, a seventh of a small step."""
    from torch._inductor import standalone_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    def of_tensors(*tensors: Tensor) -> Any:
        given = iter(tensors)
        return function(*(next(given) if isinstance(arg, Tensor) else arg for arg in args))

    examples: list[Any] = [arg for arg in args if isinstance(arg, Tensor)]
    graph = make_fx(of_tensors, tracing_mode="fake")(*examples)
    return standalone_compile(
        graph, examples, dynamic_shapes="from_example_inputs", options={"config_patches": OPTIONS}
    )


@functools.lru_cache(maxsize=256)
def constants(device: torch.device, *values: float) -> Tensor:
    """As float32. Compiled code takes numbers as tensors, so that it can neither widen nor fold them."""
    return torch.tensor(values, dtype=torch.float32, device=device)
