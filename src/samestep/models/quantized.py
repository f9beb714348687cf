"""Frozen linear layers whose matrices stay in 4 bits, and are dequantized for each product."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from samestep.models.lora import is_transposed
from samestep.models.transformer import Projection
from samestep.ops.nf4 import Packed, packed_bytes
from samestep.ops.reference import Ops

PACKED = "nf4"  # the name of the parameter that takes the place of `weight`
# Without the C++ kernels, which only our own transformer may count on.
_PLAIN_OPS = Ops()


class _Quantized(nn.Module):
    """Mixed into a linear layer, which keeps its bias, its adapter and its hooks."""

    nf4: Tensor
    bias: Tensor | None
    matrix_shape: tuple[int, int]  # outputs, inputs

    @property
    def weight(self) -> Tensor:
        """The bytes, as in a layer of bitsandbytes. Some models ask a weight for its device."""
        return self.nf4

    @property
    def packed(self) -> Packed:
        # Whoever casts all of a model's parameters has cast these too. Bytes survive that, even in bf16.
        return Packed(self.nf4.to(torch.uint8), *self.matrix_shape)

    def forward(self, x: Tensor) -> Tensor:
        y = _PLAIN_OPS.nf4_linear(x.reshape(-1, x.shape[-1]), self.packed).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def can_quantize(layer: nn.Module) -> bool:
    """A subclass may compute more than the product."""
    return type(layer) in (nn.Linear, Projection) or is_transposed(layer)


def quantize_layers(model: nn.Module, names: Iterable[str]) -> None:
    """Give these layers, which are on the meta device, a parameter of bytes in place of their `weight`."""
    for name in names:
        layer: Any = model.get_submodule(name)
        layer.matrix_shape = tuple(layer.weight.shape)[:: -1 if is_transposed(layer) else 1]
        del layer.weight
        data = torch.empty(packed_bytes(*layer.matrix_shape), dtype=torch.uint8, device="meta")
        layer.register_parameter(PACKED, nn.Parameter(data, requires_grad=False))
        layer.__class__ = type(type(layer).__name__, (_Quantized, type(layer)), {})
