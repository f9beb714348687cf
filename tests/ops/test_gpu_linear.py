"""On a GPU a block keeps no copy of its weights for the backward pass. CPU tensors show it too."""

import pytest
import torch
from gpus import cuda_ops

from samestep.models.config import TransformerConfig
from samestep.models.transformer import Block
from samestep.ops.attention import rotary
from samestep.ops.reference import Ops

CONFIG = TransformerConfig(vocab_size=8, dim=128, heads=2, kv_heads=1, head_dim=64, layers=1, ffn=384, seq=2)


def kept_over_weights(ops, compiled, frozen):
    """The bytes that a block saves beside its weights, over the bytes of those."""
    block, saved = Block(CONFIG, ops).requires_grad_(not frozen), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    x = torch.zeros(CONFIG.seq, CONFIG.dim, requires_grad=True)
    rotate = rotary(0, CONFIG.seq, CONFIG.head_dim, 1e4, x.dtype, x.device)
    # This backend has the partitioner with which Inductor decides what to save.
    forward = (
        torch.compile(block, backend="aot_eager_decomp_partition", fullgraph=True) if compiled else block
    )
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(x, rotate)
    own = {parameter.data_ptr(): parameter.nbytes for parameter in block.parameters()}
    return sum(size for address, size in saved.items() if address not in own) / sum(own.values())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_no_copy_of_the_weights_is_saved(compiled, frozen):
    ops = cuda_ops()
    ops.flash = False  # torch's attention, which runs on these tensors with or without a GPU
    assert kept_over_weights(ops, compiled, frozen) < 0.05


def test_a_plain_concatenation_is_saved():
    class Joining(Ops):
        def linear(self, x, *weights):
            return x @ torch.cat(weights).T

    assert kept_over_weights(Joining(), compiled=True, frozen=False) > 0.6
