"""Every tuned kernel against the reference in float64, forward and backward.

Without a GPU, the Triton kernels run in Triton's interpreter. It has no bf16, so fp16 stands in for it.
"""

import pytest
import torch
from gpus import DEVICE, cuda_ops

from samestep.mesh.axis import Axis
from samestep.mesh.partition import BLOCK
from samestep.mesh.slices import Slices
from samestep.mesh.tree import bracketed, split_evenly, tree_sum
from samestep.ops.attention import Heads
from samestep.ops.cpu import CpuOps
from samestep.ops.reference import Ops

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture(params=["cpu fp32", "cpu 16 bits", "cuda fp32", "cuda 16 bits"])
def tuned(request):
    """(ops, device, dtype)."""
    kind, _, precision = request.param.partition(" ")
    ops, device = (CpuOps(), "cpu") if kind == "cpu" else (cuda_ops(), DEVICE)
    short = torch.float16 if kind == "cuda" and device == "cpu" else torch.bfloat16
    torch.manual_seed(0)
    return ops, device, torch.float32 if precision == "fp32" else short


def compare(tuned, function, *inputs):
    """`function(ops, *inputs)` and its gradients along a random direction."""
    ops, device, dtype = tuned
    ours = [each.to(device, dtype, copy=True).requires_grad_() for each in inputs]
    exact = [each.detach().cpu().double().requires_grad_() for each in ours]
    result, expected = function(ops, *ours), function(Ops(), *exact)
    direction = torch.randn(expected.shape).to(result.dtype)
    found = [result, *torch.autograd.grad(result, ours, direction.to(device))]
    wanted = [expected, *torch.autograd.grad(expected, exact, direction.double())]
    for index, (got, want) in enumerate(zip(found, wanted, strict=True)):
        assert got.shape == want.shape
        assert (got.to_dense().cpu() - want).norm() <= TOLERANCES[dtype] * want.norm(), index


def test_linear(tuned):
    compare(
        tuned,
        lambda ops, *inputs: ops.linear(*inputs),
        torch.randn(9, 20),
        torch.randn(7, 20),
        torch.randn(5, 20),
    )


def test_rms_norm(tuned):
    compare(tuned, lambda ops, x, gain: ops.rms_norm(x, gain, 0.1), torch.randn(9, 20), torch.randn(20))


def test_swiglu(tuned):
    compare(tuned, lambda ops, both: ops.swiglu(both), torch.randn(9, 20) * 3)


@pytest.mark.parametrize(
    ("rows", "length", "queries", "keys", "width", "normed"),
    [(2, 5, 4, 2, 8, True), (1, 256, 1, 1, 64, True), (2, 64, 2, 2, 32, False), (1, 150, 3, 1, 20, True)]
    + [(1, 200, 2, 1, 128, True), (1, 70, 1, 1, 256, True)] * (DEVICE == "cuda"),
)
def test_attention(tuned, rows, length, queries, keys, width, normed):
    def attend(ops, qkv, *gains):
        return ops.attention(
            qkv, gains, ops.rotary(0, length, width, 100.0, qkv), Heads(queries, keys, width, 0.1)
        )

    gains = [1 + torch.randn(width) / 4 for _ in range(2 * normed)]
    compare(tuned, attend, torch.randn(rows * length, (queries + 2 * keys) * width), *gains)


@pytest.mark.parametrize(("vocab_size", "dim"), [(5, 40), (1030, 8)])
def test_embedding(tuned, vocab_size, dim):
    ids = torch.cat([torch.randint(vocab_size - 1, (50,)), torch.full((300,), 2)])[torch.randperm(350)]
    compare(
        tuned, lambda ops, table: ops.embedding(table, ids.to(table.device)), torch.randn(vocab_size, dim)
    )


def test_a_frequent_tokens_gradient_is_added_in_fp32(tuned):
    ops, device, dtype = tuned
    for each in (ops, Ops()):
        table = torch.zeros(3, 8, dtype=dtype, device=device, requires_grad=True)
        each.embedding(table, torch.ones(3000, dtype=torch.long, device=device)).sum().backward()
        assert (
            table.grad[1].tolist() == torch.full((8,), 3000.0).to(dtype).tolist()
        )  # in 16 bits it would stall


@pytest.mark.parametrize(("vocab_size", "slices"), [(64, 1), (101, 1), (101, 3), (9000, 1)])
def test_cross_entropy(tuned, monkeypatch, vocab_size, slices):
    for kind in ("cpu", "cuda"):
        monkeypatch.setattr(f"samestep.ops.{kind}.vocabulary.CHUNK_ELEMENTS", 8 * vocab_size)
    targets = torch.cat([torch.tensor([0, -100, vocab_size - 1]), torch.randint(vocab_size, (16,))])

    def loss(ops, x, head):
        heads = [head[start:stop] for start, stop in split_evenly(vocab_size, slices)]
        if type(ops) is Ops:  # whole, so that slicing is checked too
            heads = [head]
        return ops.cross_entropy(x, heads, targets.to(x.device), vocab_size, Slices(len(heads), Axis()))

    compare(tuned, loss, torch.randn(19, 8), torch.randn(vocab_size, 8) / 2)


def test_the_references_loss_is_torchs():
    x, head, targets = torch.randn(9, 8), torch.randn(11, 8), torch.tensor([0, 10, -100, 3, 4, 5, 6, 7, 7])
    ours = Ops().cross_entropy(x, head.split([4, 4, 3]), targets, 11, Slices(3, Axis()))
    torch.testing.assert_close(ours, torch.nn.functional.cross_entropy(x @ head.T, targets, reduction="sum"))


@pytest.mark.parametrize("count", [1, 2, 7])
def test_the_tree_is_added_to_the_bit(tuned, count):
    ops, device, dtype = tuned
    leaves = {(i, i + 1): (torch.randn(2 * BLOCK) * 4.0 ** (i % 5)).to(device, dtype) for i in range(count)}
    leaves[0, 1] = out = leaves[0, 1].float()
    expected = tree_sum({node: leaf.float().clone() for node, leaf in leaves.items()}, (0, count))
    ops.add_up(out, bracketed(leaves, (0, count)))
    assert torch.equal(out, expected)


def test_norms(tuned):
    ops, device, _ = tuned
    flat, edges = torch.randn(5, BLOCK), torch.tensor([0, 1, 1500, 1503])
    for dtype, tolerance in ((torch.float32, 1e-6), (torch.float64, 1e-13)):
        squares = ops.block_squares(flat.view(-1).to(device), dtype).cpu()
        torch.testing.assert_close(squares, flat.double().square().sum(1), rtol=tolerance, atol=0)
        assert ops.block_squares(flat[3].to(device), dtype).item() == squares[3]  # wherever the shard was cut
    values = torch.rand(1503, dtype=torch.float64)
    expected = torch.stack([piece.sum() for piece in values.split(edges.diff().tolist())])
    torch.testing.assert_close(ops.segment_sums(values.to(device), edges.to(device)).cpu(), expected)
    torch.testing.assert_close(ops.root_of_sum(values.to(device)).cpu(), values.sum().sqrt())
