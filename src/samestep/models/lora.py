"""Low-rank adapters: a frozen matrix W computes as W + (alpha / rank) B A. Names and files are PEFT's."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.errors import UsageError
from samestep.models.transformer import Projection, Weight
from samestep.seeds import seed_of


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    layers: tuple[str, ...]  # the adapted modules, by their full names
    transposed: bool  # they store [in, out], as GPT-2's do
    base: str  # where the frozen weights were found
    base_sha256: str

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def attach(
        self, model: nn.Module, first: Callable[[str], Tensor], options: Any
    ) -> Callable[[str], Tensor]:
        """Freeze `model` and add the adapters. Returns `first`, extended to them."""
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

        def extended(name: str) -> Tensor:
            if name not in shapes:
                return first(name)
            if name.endswith("lora_B.weight"):  # so that training starts from the base model itself
                return torch.zeros(shapes[name])
            generator = torch.Generator().manual_seed(seed_of(options.seed, "init", name))
            return options.ops.normal(
                shapes[name], 1 / math.sqrt(3 * shapes[name][1]), generator
            )  # PEFT's variance

        return extended

    def merged(self, name: str, base: Tensor, adapter: Callable[[str], Tensor]) -> Tensor:
        """The tensor `name` of the base model, with its adapter folded in if it has one."""
        layer = name.removesuffix(".weight")
        if layer not in self.layers:
            return base
        change = adapter(f"{layer}.lora_B.weight") @ adapter(f"{layer}.lora_A.weight") * self.scale
        return base + (change.t() if self.transposed else change)

    def peft_config(self) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": self.transposed,
            "target_modules": list(self.layers),
            "inference_mode": True,
        }


def _add_adapter(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    low = F.linear(inputs[0], layer.lora_A.weight) * layer.lora_scale
    return output + F.linear(low, layer.lora_B.weight)


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # transformers' linear layer with a transposed weight


def _linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        # nn.MultiheadAttention reads the weight of its output layer without calling it.
        uncalled = isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        if (isinstance(module, nn.Linear | Projection) and not uncalled) or _is_conv1d(module):
            yield name, module


def choose_layers(
    model: nn.Module, targets: Collection[str], is_embedding: Callable[[str], bool]
) -> tuple[tuple[str, ...], bool]:
    """The linear layers whose names end in one of `targets`, or all but the head; and whether they are transposed."""
    layers = {name: module for name, module in _linear_layers(model) if not is_embedding(f"{name}.weight")}
    if not layers:
        raise UsageError("--lora adapts linear layers, and this model has none but its output head")
    matches = {target: [name for name in layers if f".{name}".endswith(f".{target}")] for target in targets}
    if missing := [target for target, names in matches.items() if not names]:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        raise UsageError(
            f"--lora-targets {missing[0]} names no linear layer of the model; choose from {known}"
        )
    chosen = tuple(name for name in layers if not targets or any(name in names for names in matches.values()))
    transposed = {_is_conv1d(layers[name]) for name in chosen}
    if len(transposed) > 1:
        raise UsageError("--lora cannot adapt both Linear and Conv1D layers; name one sort in --lora-targets")
    return chosen, transposed.pop()
