"""`--compile`: one graph for each kind of block, or of slice."""

import torch
from torch import nn

from samestep.models.transformer import Attention, Block, FeedForward, Transformer
from samestep.ops.reference import Ops


def compile_method(module: nn.Module, name: str, ops: Ops) -> None:
    """For training only: evaluation is too short to pay for graphs of its own."""
    function = getattr(module, name)
    compiled = ops.compile(function)
    setattr(
        module,
        name,
        lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else function)(*args, **kwargs),
    )


def compile_blocks(model: Transformer, sliced: bool) -> None:
    """Slices are compiled one by one, so that a graph is the same whichever rank holds it."""
    methods: dict[type, str] = {Attention: "attend", FeedForward: "forward"} if sliced else {Block: "forward"}
    for module in model.modules():
        if name := methods.get(type(module)):
            compile_method(module, name, model.ops)
