"""Builds each Triton kernel for an A100 or an H100, with no GPU, and prints its PTX's count of atomics as JSON."""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from samestep.mesh.axis import Axis
from samestep.mesh.slices import Slices
from samestep.ops.attention import Heads
from samestep.ops.cuda import CudaOps

built = {}


def build_only(kernel, grid):
    def build(*args, **options):
        compiled = kernel.run(*args, grid=grid, warmup=True, **options)
        built[kernel.__name__] = len(re.findall(r"\b(atom|red)\.", compiled.asm["ptx"]))

    return build


def build_all(capability, dtype=torch.bfloat16, length=128, width=64):
    target = GPUTarget("cuda", capability, 32)
    fake = {
        "get_current_device": lambda: 0,
        "get_current_stream": lambda _: 0,
        "get_current_target": lambda: target,
    }
    triton.runtime.driver.set_active(SimpleNamespace(**fake))
    JITFunction.__getitem__ = build_only

    ops, ids = CudaOps(), torch.zeros(length, dtype=torch.long)
    table, gain = (torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in ((100, 4 * width), width))
    qkv = ops.embedding(table, ids)
    mixed = ops.attention(qkv, (gain, gain), ops.rotary(0, length, width, 1e4, qkv), Heads(2, 1, width, 1e-6))
    ops.cross_entropy(mixed, [table[:, : 2 * width]], ids, 100, Slices(1, Axis())).backward()
    flat = torch.zeros(1024)
    ops.add_up(flat, (flat, (flat.to(dtype), flat.to(dtype))))
    ops.segment_sums(ops.block_squares(flat, torch.float32), torch.tensor([0, 1]))


if __name__ == "__main__":
    build_all(int(sys.argv[1]))
    print(json.dumps(built))
