"""Compiles every Triton kernel for some GPUs, with no GPU, and prints what each needs as lines of JSON.

    python compile_for_gpu.py [--whole] NAME ...

Kernels are reached through their own launchers, so the tiles are the real ones. The compiler stops once it has
allotted memory, which is several times as quick. With --whole it goes on to machine code, for fewer shapes.
"""

import functools
import json
import os
import re
import sys
from unittest.mock import Mock

# Backend, architecture, threads in a warp, and the KiB of shared memory that one program may have.
GPUS = {
    "T4": ("cuda", 75, 32, 64),
    "A100": ("cuda", 80, 32, 163),
    "3090": ("cuda", 86, 32, 99),
    "4090": ("cuda", 89, 32, 99),
    "5090": ("cuda", 120, 32, 99),
    "H100": ("cuda", 90, 32, 227),
    "B200": ("cuda", 100, 32, 227),
    "MI300": ("hip", "gfx942", 64, 64),
}
# Heads of GPT-2 and SmolLM2; of Phi-2 and Phi-3, which are padded; of Llama and Qwen; and of Gemma.
WIDTHS = {"bfloat16": (64, 96, 128, 256), "float32": (128, 256)}  # fp32 has one tile, so its widest need most


class Allotted(Exception):
    """Ends a compilation early. Its argument is the kernel's module."""


def stop_once_allotted(backend, lowering):
    """`lowering` holds the pass that would come next, and is by far the slowest."""
    modules, make_llir = [], backend.make_llir
    is_static = backend.__name__ == "HIPBackend"

    def remember(*args):
        modules.append(args[0] if is_static else args[1])
        return make_llir(*args)

    def stop(passes, *_):
        passes.run(modules[-1], "allot")
        raise Allotted(modules.pop())

    backend.make_llir = staticmethod(remember) if is_static else remember
    lowering.passes.ttgpuir.add_to_llvmir = stop


def launch_everything(widths, has_int8):
    import torch

    from samestep.mesh.slices import UNSLICED
    from samestep.ops.attention import Cache, Heads
    from samestep.ops.cuda import CudaOps
    from samestep.ops.portable.gpu_product import gpu_product

    ops, ids = CudaOps().invariant(), torch.zeros(64, dtype=torch.long)
    for name in widths:
        dtype = getattr(torch, name)
        zeros = functools.partial(torch.zeros, dtype=dtype, requires_grad=True)
        for width in widths[name]:
            qkv, gains, heads = zeros(64, 8 * width), (zeros(width),) * 2, Heads(4, 2, width, 1e-6)
            rotate = ops.rotary(0, 64, width, 1e4, qkv)
            ops.attention(qkv, gains, rotate, heads).sum().backward()
            with torch.no_grad():
                cache = Cache(*qkv.new_zeros(2, 1, 2, 64, width), ids[:1], ids[:1])
                ops.attention(qkv[:1], gains, rotate, heads, cache)
        for vocab_size, dim in ((65, 4096), (151936, 16)):
            table = zeros(vocab_size, dim)
            ops.cross_entropy(ops.embedding(table, ids), [table], ids, vocab_size, UNSLICED).backward()
        ops.swiglu(ops.linear(ops.rms_norm(zeros(64, 1024), zeros(1024), 1e-6), zeros(512, 1024)))
        ops.log_probs(zeros(64, 50257), ids)
        flat = torch.zeros(1024)
        ops.add_up(flat, (flat, (flat.to(dtype), flat.to(dtype))))
    for wide in (torch.float32, torch.float64):
        ops.segment_sums(ops.block_squares(flat, wide), torch.tensor([0, 1]))
    if has_int8:
        limb = torch.zeros(256, 256, dtype=torch.int8)
        gpu_product(limb, limb, limb, limb, torch.zeros(256, 1), torch.zeros(1, 256))


def main(names, whole):
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton._C.libtriton import amd, nvidia
    from triton.backends.amd.compiler import HIPBackend
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    from samestep.ops.cuda import gpu

    if not whole:
        stop_once_allotted(HIPBackend, amd)
        stop_once_allotted(CUDABackend, nvidia)

    def compile_only(kernel, grid, *args, **options):
        try:
            built = kernel.run(*args, grid=grid, warmup=True, **options)
            atomics = re.findall(r"\b(?:atom|red)\.|_atomic_", built.asm.get("ptx") or built.asm["amdgcn"])
            needs = {"shared": built.metadata.shared, "atomics": len(atomics)}
        except Allotted as early:
            needs = {
                key: early.args[0].get_int_attr(f"ttg.{key}") for key in ("shared", "tensor_memory_size")
            }
        print(
            json.dumps(
                {"gpu": triton.runtime.driver.active.get_current_device(), "kernel": kernel.__name__, **needs}
            )
        )

    triton.JITFunction.__getitem__ = lambda kernel, grid: functools.partial(compile_only, kernel, grid)
    for name in names:
        backend, architecture, warp, shared_kib = GPUS[name]
        # Triton keeps its kernels by device, so the GPU's name stands in for one.
        driver = Mock(
            **{
                "get_current_device.return_value": name,
                "get_current_target.return_value": GPUTarget(backend, architecture, warp),
            }
        )
        triton.runtime.driver.set_active(driver)
        gpu.INTERPRETER = gpu.Gpu(shared_kib, matrix_units=backend == "hip" or architecture >= 80)
        launch_everything({"bfloat16": [64]} if whole else WIDTHS, gpu.INTERPRETER.matrix_units)


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if word != "--whole"], "--whole" in sys.argv)
