"""Each C++ kernel against the reference in float64, and against itself with other neighbours, at awkward shapes.

As a script it takes a number of threads and then the compiler's flags, so that it can run under a sanitizer.
"""

import random
import sys

import torch

from samestep.ops import nf4
from samestep.ops.attention import Cache, Heads
from samestep.ops.cpu import CpuOps, library
from samestep.ops.reference import BlockWeights, Ops

OPS = CpuOps().invariant()
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def check(function, dtype, *inputs):
    """Compare `function(ops, *inputs)` and its gradients with float64's. Returns them, the result first."""
    ours = [each.to(dtype).requires_grad_() for each in inputs]
    exact = [each.detach().double().requires_grad_() for each in ours]
    result, expected = function(OPS, *ours), function(Ops(), *exact)
    direction = torch.randn(result.shape).to(result.dtype)
    found = [result.detach(), *torch.autograd.grad(result, ours, direction)]
    wanted = [expected, *torch.autograd.grad(expected, exact, direction.double())]
    for index, (got, want) in enumerate(zip(found, wanted, strict=True)):
        # A gradient that is 0 in theory, as with one key, is rounding in practice.
        limit = TOLERANCES[dtype] * max(want.norm(), 0.3)
        assert got.shape == want.shape and (got - want).norm() <= limit, (
            index,
            [each.shape for each in ours],
        )
    return found


def by_rows(function, dtype, x, *rest):
    """`check`, and that any of the rows give the same bits by themselves."""
    found = check(function, dtype, x, *rest)
    for count in (1, 3, 9):
        with torch.no_grad():
            assert torch.equal(
                function(OPS, *(each.to(dtype) for each in (x[-count:], *rest))), found[0][-count:]
            )
    return found


def linear(draw, dtype):
    rows, inputs = draw.choice([1, 4, 7, 33, 65, 290]), draw.choice([1, 3, 20, 64, 130, 401])
    weights = [torch.randn(draw.choice([1, 15, 48, 101, 270]), inputs) for _ in range(draw.randint(1, 3))]
    if dtype == torch.bfloat16:  # the backward pass is torch's, and slow without bf16 instructions
        rows = min(rows, 65)
    return by_rows(lambda ops, *inputs: ops.linear(*inputs), dtype, torch.randn(rows, inputs), *weights)


def nf4_linear(draw, dtype):
    rows, inputs = draw.choice([1, 4, 7, 65]), draw.choice([1, 3, 20, 64, 130, 401])
    x, matrices = torch.randn(rows, inputs), []
    for outputs in draw.choices([1, 15, 48, 101, 270], k=draw.randint(1, 3)):
        scales = torch.rand(-(-outputs * inputs // 64))
        codes = torch.randint(256, (32 * len(scales),), dtype=torch.uint8)
        matrices.append(nf4.Packed(nf4.join(codes, scales), outputs, inputs))
    found = by_rows(lambda ops, x: ops.nf4_linear(x, *matrices), dtype, x)
    assert torch.equal(OPS.linear(x.to(dtype), nf4.stacked(matrices, found[0])), found[0])
    return found


def rms_norm(draw, dtype):
    x = torch.randn(draw.choice([1, 7, 150]), draw.choice([2, 7, 16, 100, 576]))
    return by_rows(lambda ops, x, gain: ops.rms_norm(x, gain, 0.01), dtype, x, torch.randn(x.shape[1]))


def swiglu(draw, dtype):
    both = torch.randn(draw.choice([1, 7, 150]), 2 * draw.choice([1, 7, 16, 100])) * draw.choice([1, 50])
    return by_rows(lambda ops, both: ops.swiglu(both), dtype, both)


def log_probs(draw, dtype):
    logits = torch.randn(draw.choice([1, 12]), draw.choice([1, 5, 64, 1024, 3001])) * draw.choice([1, 10])
    targets, temperature = torch.randint(-1, logits.shape[1], (len(logits),)), draw.choice([0, 0.7, 2])
    return by_rows(
        lambda ops, logits: ops.log_probs(logits, targets[-len(logits) :], temperature), dtype, logits
    )


def _heads(draw):
    keys = draw.choice([1, 2])
    heads = Heads(keys * draw.choice([1, 3]), keys, draw.choice([2, 10, 32, 72]), 0.01)
    return heads, [1 + torch.randn(heads.width) / 4 for _ in range(draw.choice([0, 2]))]


def attention(draw, dtype):
    rows, length, (heads, gains) = draw.choice([1, 2]), draw.choice([1, 5, 64, 131]), _heads(draw)
    qkv = torch.randn(rows * length, (heads.queries + 2 * heads.keys) * heads.width)

    def attend(ops, qkv, *gains, positions=length, cache=None):
        return ops.attention(qkv, gains, ops.rotary(0, positions, heads.width, 100.0, qkv), heads, cache)

    found = check(attend, dtype, qkv, *gains)
    # The same through a cache that is full of rubbish, in pieces of any length.
    capacity, slots, pieces = length + -length % 64, torch.tensor([2, 0][:rows]), []
    stored = [100 * torch.randn(3, heads.keys, capacity, heads.width).to(dtype) for _ in range(2)]
    edges = sorted({0, draw.randrange(length), length - 1, length})
    for start, piece in zip(edges, qkv.view(rows, length, -1).tensor_split(edges[1:-1], 1), strict=False):
        cache = Cache(*stored, slots, torch.full((rows,), start))
        inputs = (each.to(dtype) for each in (piece.flatten(0, 1), *gains))
        pieces.append(attend(OPS, *inputs, positions=capacity, cache=cache).unflatten(0, (rows, -1)))
    assert torch.equal(torch.cat(pieces, 1).flatten(0, 1), found[0])
    return found


def block(draw, dtype):
    (heads, gains), length, dim, ffn = (
        _heads(draw),
        draw.choice([2, 19]),
        draw.choice([21, 32]),
        draw.choice([9, 48]),
    )
    inner, shared = heads.queries * heads.width, heads.keys * heads.width
    shapes = (
        (dim,),
        (inner, dim),
        (shared, dim),
        (shared, dim),
        (dim, inner),
        (dim,),
        (ffn, dim),
        (ffn, dim),
        (dim, ffn),
    )
    tensors = [torch.randn(shape) * shape[-1] ** -0.5 + (len(shape) == 1) for shape in shapes]
    inputs = [each.to(dtype) for each in (torch.randn(2 * length, dim), *tensors, *gains)]

    def run(ops, x, *tensors, method=None):
        rotate = ops.rotary(0, length, heads.width, 100.0, x)
        return (method or type(ops).block)(ops, x, BlockWeights.of(tensors), rotate, heads)

    found = check(run, dtype, *inputs) if dtype == torch.float32 else [run(OPS, *inputs)]
    with torch.no_grad():
        assert torch.equal(run(OPS, *inputs), found[0])
        assert torch.equal(run(OPS, *inputs, method=Ops.block), found[0])
    return found


KERNELS = [linear, nf4_linear, rms_norm, swiglu, log_probs, attention, block]


def sweep(kernel, cases=12):
    """Returns each case's result and gradients."""
    draw = random.Random(kernel.__name__)
    torch.manual_seed(0)
    return [kernel(draw, dtype) for dtype in TOLERANCES for _ in range(cases)]


if __name__ == "__main__":
    library.native_flags = lambda: sys.argv[2:]
    assert library.openmp_entry(), "the kernels would run on one thread"
    for kernel in KERNELS:
        runs = []
        for threads in sorted({1, int(sys.argv[1])}):
            torch.set_num_threads(threads)
            runs.append(sweep(kernel))
        # The gradients of the products are the vendor's.
        ours = slice(1) if kernel in (linear, nf4_linear, block) else slice(None)
        for first, last in zip(runs[0], runs[-1], strict=True):
            assert all(map(torch.equal, first[ours], last[ours])), kernel.__name__
    print("passed")
