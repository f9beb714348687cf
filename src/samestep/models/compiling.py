"""`--compile`: one graph for each kind of block, or of slice."""

from collections.abc import Callable
from typing import Any

import torch

from samestep.models.transformer import Attention, Block, FeedForward, Transformer


def _for_training(function: Callable[..., Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
    # Evaluation is too short to pay for graphs of its own.
    return lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else function)(*args, **kwargs)


def compile_blocks(model: Transformer, sliced: bool) -> None:
    """Slices are compiled one by one, so that a graph is the same whichever rank holds it."""
    methods: dict[type, str] = {Attention: "attend", FeedForward: "forward"} if sliced else {Block: "forward"}
    for module in model.modules():
        if name := methods.get(type(module)):
            function = getattr(module, name)
            setattr(module, name, _for_training(function, model.ops.compile(function)))


def require_compiler(device: str) -> None:
    """`config.resolve` has checked this."""
