"""samestep's own transformer as a kind of model. It is the one with tuned kernels and --tp."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from samestep.errors import UsageError, count_of, retry
from samestep.mesh.slices import Slices
from samestep.models import sliced
from samestep.models.compiling import compile_blocks
from samestep.models.config import INHERITED, TransformerConfig
from samestep.models.prefixes import SharedPrefixes
from samestep.models.spec import FirstWeights, ModelSpec, Options, Settings, seeded_by_name
from samestep.models.transformer import Transformer
from samestep.ops.cpu.vocabulary import CHUNK_ELEMENTS
from samestep.ops.portable import PortableOps


class BuiltinSpec(ModelSpec):
    config: TransformerConfig

    Config = TransformerConfig
    title = "transformer"
    overridable_fields = ("seq", "dropout")
    tuned = True

    def flags(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self.config).items() if name not in INHERITED}

    def summary(self) -> str:
        config = self.config
        layers, heads = count_of(config.layers, "layer"), count_of(config.heads, "head")
        return f"{layers}, width {config.dim}, {heads}, context {config.seq}, ffn {config.ffn}"

    def network(self, options: Options) -> tuple[nn.Module, FirstWeights]:
        if self.config.qkv_bias and isinstance(options.ops, PortableOps):
            raise UsageError(
                "--ops portable does not define the biases that this model has; leave it out", retry(ops=None)
            )
        with torch.device("meta"):
            model = Transformer(self.config, options.ops, recompute=options.recompute)
        return model, seeded_by_name(model, options.seed)

    def sliced_dim(self, name: str) -> int | None:
        return sliced.SLICED_DIMS.get(name.split(".")[-2])

    def keep_slices(self, model: Transformer, slices: Slices) -> None:
        sliced.keep_slices(model, slices)

    def compile(self, model: Transformer, settings: Settings) -> None:
        if model.ops.gains_from_compiling:
            compile_blocks(model, sliced=settings["slices"] != 1)

    def is_capturable(self, model: Transformer) -> bool:
        return not model.ops.waits_for_device

    def log_probs(self, model: Transformer, ids: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return model.log_probs(ids, targets, temperature, SharedPrefixes.of(ids, targets))

    def ignores_neighbours(self, model: Transformer) -> bool:
        return model.ops.is_invariant(self.config.head_dim)

    def activations(self, tokens: int, settings: Settings, device: str) -> int:
        config, tp = self.config, settings["tp"]
        fused = settings["flash"] or (device == "cpu" and settings["ops"] == "tuned")
        scores = 0 if fused else config.heads * config.seq
        cut = (4 * config.heads + 4 * config.kv_heads) * config.head_dim + scores + 4 * config.ffn
        block = 6 * config.dim + cut // tp
        kept = (
            2 * block + config.layers * config.dim if settings["recompute"] else (config.layers + 1) * block
        )
        logits = min(tokens * config.vocab_size, CHUNK_ELEMENTS if device == "cpu" else 1 << 30)
        # The head's gradient exists twice while a chunk's, or the embedding's, is added to it.
        return tokens * kept + (logits + 2 * config.vocab_size * config.dim) // tp

    def flops_per_token(self) -> int | None:
        """Of the matrix products in a forward and a backward pass, with attention counted in full."""
        config = self.config
        inner = config.heads * config.head_dim
        block = config.dim * (2 * inner + 2 * config.kv_heads * config.head_dim + 3 * config.ffn)
        full = 6 * (config.layers * (block + 2 * inner * config.seq) + config.dim * config.vocab_size)
        return None if self.lora else full
