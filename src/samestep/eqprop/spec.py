"""The equilibrium transformer as a kind of model. `transformer/objective.py` trains it."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import nn

from samestep.eqprop.config import DEFAULTS
from samestep.eqprop.transformer.model import EquilibriumConfig, EquilibriumTransformer
from samestep.models.spec import FirstWeights, ModelSpec, Options, Settings, seeded_by_name


class EquilibriumSpec(ModelSpec):
    Config = EquilibriumConfig
    title = "equilibrium transformer"
    defaults = DEFAULTS
    unused: ClassVar[Mapping[str, str]] = {
        "bf16": "the gradient is a small difference between two states, which bf16 rounds away",
        "tp": "its one block is not sliced; use more --ranks instead",
        "slices": "its one block is not sliced",
        "dropout": "noise would leave it no fixed point",
        "compile": "its solvers branch on their data",
        "recompute": "it keeps no activations to recompute",
        "flash": "use --sdpa for fused attention",
        "lora": "its block is not made of linear layers",
        **dict.fromkeys(("layers", "ffn", "kv_heads"), "it has one block, sized by --dim and --heads"),
        **dict.fromkeys(("tie", "rope_theta", "norm_eps"), "its block has no such part"),
    }
    fixed_flags = {"tp": 1, "slices": 1, "dropout": 0, "layers": 1} | dict.fromkeys(
        ("bf16", "compile", "recompute", "flash", "tie"), False
    )
    overridable_fields = ("t1", "eps")
    backpropagates = False

    def summary(self) -> str:
        return f"{self.title}, width {self.config.dim}, {self.config.heads} heads, context {self.seq}"

    def network(self, options: Options) -> tuple[nn.Module, FirstWeights]:
        with torch.device("meta"):
            model = EquilibriumTransformer(self.config)
        return model, seeded_by_name(model, options.seed)

    def activations(self, tokens: int, settings: Settings, device: str) -> int:
        # Two nudged copies with Anderson's history; or a graph for every step through time.
        block = 16 * self.config.dim + 2 * self.config.heads * self.seq
        return tokens * block * (self.config.t1 if settings["rule"] == "bptt" else 6)
