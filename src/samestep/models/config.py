"""The shape of a transformer: as flags that may leave things open, and as the model needs it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from samestep.errors import UsageError, flag, require, retry
from samestep.models.kinds import KINDS

# The fields of TransformerConfig that no flag sets: they come with an --init model.
INHERITED = ("qkv_bias", "rope_scaling")
NEEDS = {
    "lora": "init",
    "lora_alpha": "lora",
    "lora_targets": "lora",
    "quantize": "lora",
    "model_args": "model",
}


@dataclass(frozen=True)
class TransformerConfig:
    vocab_size: int
    dim: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: int
    ffn: int
    seq: int
    dropout: float = 0.0
    qk_norm: bool = True
    tie: bool = True
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-6
    qkv_bias: bool = False  # as in Qwen2
    rope_scaling: tuple[float, ...] = ()  # as in Llama 3: see `ops.attention.rotary`


@dataclass(frozen=True)
class ModelConfig:
    """The network. With --init, the defaults of its shape are that model's."""

    ROLE = "fixed"

    dim: int | None = None
    """Width, which is heads × head-dim. Default: 128, or that of --init."""
    heads: int | None = None
    """Attention heads. Default: from the width."""
    kv_heads: int | None = None
    """Key and value heads, for grouped-query attention. Default: as many as --heads."""
    head_dim: int | None = None
    """Width of a head. Default: from the width, 32 or 64."""
    layers: int = 4
    """Blocks. Default: 4, or that of --init."""
    ffn: int | None = None
    """Feed-forward columns. Default: about 8/3 of the width."""
    seq: int = field(default=64, metadata={"role": "recipe"})
    """Context length in tokens. Default: 64; with --init that model's, but at most 512 for one from Hugging Face;
    for conversations, more if the longest needs it."""
    dropout: float = field(default=0.0, metadata={"role": "recipe"})
    """Dropout on each block's two branches."""
    qk_norm: bool = True
    """Normalise queries and keys, as Qwen3 does. Without it the model is Llama. Default: on, or that of --init."""
    tie: bool = True
    """Use the embedding as the output head. Default: on, or that of --init."""
    rope_theta: float = field(default=10_000.0, metadata={"role": "recipe"})
    """Base of the rotary positions. Default: 10000, or that of --init."""
    norm_eps: float = field(default=1e-6, metadata={"role": "recipe"})
    """Added to the mean square in RMSNorm. Default: 1e-6, or that of --init."""
    vocab_size: int | None = None
    """Rows of the embedding. Default: as many as the tokenizer needs."""
    init: str | None = None
    """Start from these weights: a run, a model file, an adapter, a Hugging Face folder, NAME or NAME@REVISION."""
    lora: int | None = None
    """Freeze the --init model, and train adapters of this rank; 0 trains all weights. Default: 0, or the rank
    of an adapter that --init names."""
    lora_alpha: float | None = None
    """The adapters are scaled by this over their rank. Default: twice the rank."""
    lora_targets: tuple[str, ...] | None = None
    """The linear layers to adapt, by the ends of their names, such as q_proj. Default: all but the head."""
    quantize: Literal["nf4", "none"] | None = None
    """Keep the frozen linear layers of --lora in 4 bits, as QLoRA does. Default: none, or that of --init."""
    model: str | None = None
    """FILE.py:NAME, your own nn.Module or a function that makes one. It is called with vocab_size=."""
    model_args: tuple[str, ...] | None = field(default=None, metadata={"role": "recipe"})
    """More arguments for --model, each as KEY=VALUE."""
    kind: Literal[tuple(KINDS)] | None = None  # type: ignore[valid-type]
    """Who builds the network. Default: as --rule, --model and --init imply."""

    def __post_init__(self) -> None:
        sizes = ("dim", "heads", "kv_heads", "head_dim", "layers", "ffn", "seq", "vocab_size")
        require(self, sizes, lambda value: value >= 1, "at least 1")
        require(self, ("lora",), lambda value: value >= 0, "at least 0")
        # Far above any model that has been trained, and low enough that its shapes can be listed at once.
        require(self, ("layers",), lambda value: value <= 10_000, "at most 10,000")
        require(self, ("seq", "vocab_size"), lambda value: value < 1 << 31, "below 2**31")
        widths = ("dim", "heads", "kv_heads", "head_dim", "ffn", "lora")
        require(self, widths, lambda value: value <= 1 << 20, "at most 2**20")
        require(self, ("dropout",), lambda value: 0 <= value < 1, "at least 0 and below 1")
        require(self, ("rope_theta", "norm_eps", "lora_alpha"), lambda value: value > 0, "above 0")
        for name, needed in NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                raise UsageError(
                    f"{flag(name)} has no effect without {flag(needed)}; add that, or leave it out",
                    retry(**{name: None}),
                )

    def resolved(self, warn: Callable[[str], None]) -> "ModelConfig":
        """With every size filled in. Only a model from --init may have a width other than the product."""
        dim, heads, head_dim = self.dim, self.heads, self.head_dim
        if dim is None:
            head_dim = head_dim or (32 if heads else None)
            dim = (heads or 4) * head_dim if head_dim else 128
        if heads and head_dim:
            if dim != heads * head_dim and not self.init:
                warn(
                    f"--dim {dim} contradicts --heads {heads} × --head-dim {head_dim}; using {heads * head_dim}"
                )
                dim = heads * head_dim
        elif given := heads or head_dim:
            if dim % given:
                flag = "--heads" if heads else "--head-dim"
                raise UsageError(
                    f"{flag} {given} does not divide --dim {dim}; choose from {divisors(dim)}",
                    retry(**{"heads" if heads else "head_dim": nearest_divisor(dim, given)}),
                )
            heads, head_dim = heads or dim // given, head_dim or dim // given
        else:
            usual = 64 if dim >= 512 else min(32, dim // 4)
            even = [size for size in range(2, min(dim, 256) + 1, 2) if dim % size == 0]
            if not even:
                raise UsageError(
                    f"--dim {dim} is odd, and rotary positions need heads of even width", retry(dim=dim + 1)
                )
            head_dim = min(even, key=lambda size: max(size, usual) / max(1, min(size, usual)))
            heads = dim // head_dim
        if head_dim % 2:
            raise UsageError(
                f"heads of width {head_dim} are odd, and rotary positions need an even --head-dim"
            )
        kv_heads = self.kv_heads or heads
        if heads % kv_heads:
            raise UsageError(
                f"--kv-heads {kv_heads} does not divide {heads} heads; choose from {divisors(heads)}",
                retry(kv_heads=nearest_divisor(heads, kv_heads)),
            )
        ffn = self.ffn or -(-dim * 8 // 96) * 32
        alpha = self.lora_alpha or (2.0 * self.lora if self.lora else None)
        return replace(
            self, lora_alpha=alpha, dim=dim, heads=heads, head_dim=head_dim, kv_heads=kv_heads, ffn=ffn
        )


def divisors(number: int) -> str:
    return ", ".join(
        str(candidate) for candidate in range(1, min(number, 4096) + 1) if number % candidate == 0
    )


def nearest_divisor(number: int, wanted: int) -> int:
    """The largest that is no more than `wanted`."""
    return next(candidate for candidate in range(min(number, wanted), 0, -1) if number % candidate == 0)
