"""Low-rank adapters: a frozen matrix W computes as W + (alpha / rank) B A. Names are PEFT's.

An adapter may also train some tokens' rows of the embedding and of the output head.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.models.transformer import Projection, Weight
from samestep.seeds import seed_of

TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it replaces the rows


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    layers: tuple[str, ...]  # the adapted modules, by their full names
    transposed: bool  # they store [in, out], as GPT-2's do
    base: str  # where the frozen weights were found
    base_sha256: str
    tokens: dict[str, list[int]] = field(default_factory=dict)  # a table's module -> its trained rows

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def attach(
        self, model: nn.Module, first: Callable[[str], Tensor], options: Any
    ) -> Callable[[str], Tensor]:
        """Freeze `model` and add the adapters. Returns `first`, extended to their matrices."""
        model.requires_grad_(False)
        shapes: dict[str, tuple[int, int]] = {}
        for name in self.layers:
            layer: Any = model.get_submodule(name)
            outputs, inputs = layer.weight.shape[:: -1 if self.transposed else 1]
            with torch.device("meta"):
                layer.lora_A, layer.lora_B = Weight(self.rank, inputs), Weight(outputs, self.rank)
            layer.lora_scale = self.scale
            shapes |= {
                f"{name}.lora_A.weight": (self.rank, inputs),
                f"{name}.lora_B.weight": (outputs, self.rank),
            }
            if not isinstance(layer, Projection):  # ours are computed several at once, by `project`
                layer.register_forward_hook(_add_adapter)
        for name, ids in self.tokens.items():
            _train_rows(model, model.get_submodule(name), ids)

        def extended(name: str) -> Tensor:
            if name not in shapes:
                return first(name)
            if name.endswith("lora_B.weight"):  # so that training starts from the base model itself
                return torch.zeros(shapes[name])
            generator = torch.Generator().manual_seed(seed_of(options.seed, "init", name))
            deviation = 1 / math.sqrt(3 * shapes[name][1])  # as in PEFT
            return options.ops.normal(shapes[name], deviation, generator)

        return extended

    def merged(self, name: str, base: Tensor, adapter: Callable[[str], Tensor]) -> Tensor:
        """The tensor `name` of the base model, with its adapter folded in if it has one."""
        layer = name.removesuffix(".weight")
        if layer in self.tokens:
            return base.index_copy(0, torch.tensor(self.tokens[layer]), adapter(f"{layer}.{TOKEN_ROWS}"))
        if layer not in self.layers:
            return base
        change = adapter(f"{layer}.lora_B.weight") @ adapter(f"{layer}.lora_A.weight") * self.scale
        return base + (change.t() if self.transposed else change)


def _add_adapter(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    low = F.linear(inputs[0], layer.lora_A.weight) * layer.lora_scale
    return output + F.linear(low, layer.lora_B.weight)


def is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # transformers' linear layer with a transposed weight


def linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Those with a weight of their own, into which an adapter can be merged. A parametrized one has none."""
    for name, module in model.named_modules():
        is_linear = isinstance(module, nn.Linear | Projection) or is_transposed(module)
        if is_linear and not nn.utils.parametrize.is_parametrized(module):
            yield name, module


class _TokenRows(nn.Module):
    ids: Tensor

    def __init__(self, ids: list[int], dim: int) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        self.trainable_tokens_delta = nn.Parameter(torch.empty(len(ids), dim, device="meta"))


class _ReplaceRows(torch.autograd.Function):
    """`index_copy`, for a table whose gradient may be sparse."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        return table.index_copy(0, ids, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, grad.index_select(0, *ctx.saved_tensors).to_dense()


class _WithTrainedRows(nn.Module):
    """Mixed into a module, so that its `weight` reads as the frozen table with the trained rows in it.

    torch's own parametrizations do the same, but rename the frozen parameter.
    """

    token_adapter: _TokenRows

    @property
    def weight(self) -> Tensor:
        table, rows = self._parameters["weight"], self.token_adapter
        assert table is not None
        return table if table.is_meta else _ReplaceRows.apply(table, rows.ids, rows.trainable_tokens_delta)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._parameters[name] = param  # torch's would first read `weight`, while the rows may still be unset


def _train_rows(model: nn.Module, table: Any, ids: list[int]) -> None:
    """In this module, and in any whose weight is tied to it."""
    frozen = table.weight
    table.token_adapter = rows = _TokenRows(ids, frozen.shape[1])
    for module in [each for each in model.modules() if each._parameters.get("weight") is frozen]:
        if module is not table:
            vars(module)["token_adapter"] = rows  # not as a submodule, so that the rows have one name
        module.__class__ = type(type(module).__name__, (_WithTrainedRows, type(module)), {})


def fold_token_rows(model: nn.Module) -> None:
    """Put the trained rows into their tables for good. That changes no bit, and saves a copy at each use."""
    for module in model.modules():
        if isinstance(module, _WithTrainedRows):
            module._parameters["weight"] = nn.Parameter(module.weight, requires_grad=False)
            module.__class__ = type(module).__bases__[1]
