"""Our transformer's shape as the config.json of Hugging Face's Llama, Qwen2 or Qwen3, in both directions."""

import json
import math
from typing import Any

from samestep.checkpoint.hf_files import CONFIG
from samestep.errors import UsageError
from samestep.models.config import TransformerConfig

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
SIZES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "layers": "num_hidden_layers",
    "ffn": "intermediate_size",
    "seq": "max_position_embeddings",
}
# What transformers takes for a size that a config leaves out. The other sizes are required.
DEFAULTS = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128, "num_key_value_heads": 32},
}
# Options that change the arithmetic: the values that we compute, and what any other would need.
OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "attention_bias": ((False,), "biases"),
    "mlp_bias": ((False,), "biases"),
    "hidden_act": (("silu", "swish"), "another activation than SiLU"),
    "use_sliding_window": ((False,), "sliding-window attention"),
    "partial_rotary_factor": ((1,), "rotary positions on part of a head"),
    "rope_interleaved": ((False,), "interleaved rotary positions"),
}
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Unsupported(UsageError):
    """The config is sound, but our own transformer would compute something else."""


def to_config_json(config: TransformerConfig, eos_id: int | None) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 and other tools read too."""
    family = "qwen3" if config.qk_norm else "qwen2" if config.qkv_bias else "llama"
    scaling = dict(zip(LLAMA3_ROPE, config.rope_scaling, strict=False))
    return {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        **{theirs: getattr(config, ours) for ours, theirs in SIZES.items()},
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": float(config.norm_eps),
        "rope_theta": float(config.rope_theta),
        **({"rope_scaling": {"rope_type": "llama3", **scaling}} if scaling else {}),
        "tie_word_embeddings": config.tie,
        "torch_dtype": "float32",
        # Left out, they would default to 1 and 2, which are ordinary tokens here.
        "bos_token_id": eos_id,
        "eos_token_id": eos_id,
    }


def from_config_json(spec: dict[str, Any], name: str) -> TransformerConfig:
    """Refuses whatever our model would compute differently."""
    family = _family(spec, name)
    # transformers 4 has rope_theta and rope_scaling; 5 puts both in rope_parameters.
    rope_key = "rope_scaling" if spec.get("rope_scaling") else "rope_parameters"
    rope = spec.get(rope_key) or {}
    scaled = isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "llama3"
    plain = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
    if (
        not isinstance(rope, dict)
        or not (scaled or rope.get("rope_type", rope.get("type", "default")) == "default")
        or rope.keys() - plain != set(LLAMA3_ROPE if scaled else ())
    ):
        raise _unsupported(name, rope_key, rope, "rotary positions that are scaled otherwise than Llama 3's")
    spec = {**DEFAULTS[family], **spec, **rope}
    for key, (supported, needs) in OPTIONS.items():
        if spec.get(key) is not None and spec[key] not in supported:
            raise _unsupported(name, key, spec[key], needs)
    # Qwen ignores sliding_window unless use_sliding_window is set.
    if family == "llama" and spec.get("sliding_window"):
        raise _unsupported(name, "sliding_window", spec["sliding_window"], "sliding-window attention")
    kinds = spec.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise _unsupported(name, "layer_types", kinds, "layers without full attention")

    def number(key: str, default: Any = None, kinds: tuple[type, ...] = (int,)) -> Any:
        value = default if spec.get(key) is None else spec[key]
        if type(value) not in kinds or not 0 < value < math.inf:
            wanted = "a positive number" if float in kinds else "a positive whole number"
            raise UsageError(f"{name}: {key} in {CONFIG} must be {wanted}, not {json.dumps(value)}")
        return value

    heads = number("num_attention_heads")
    derived = {"kv_heads": heads, "head_dim": number("hidden_size") // heads}
    config = TransformerConfig(
        **{ours: number(theirs, derived.get(ours)) for ours, theirs in SIZES.items()},
        qk_norm=family == "qwen3",
        tie=bool(spec.get("tie_word_embeddings")),
        rope_theta=float(number("rope_theta", 10_000, (int, float))),
        norm_eps=float(number("rms_norm_eps", 1e-6, (int, float))),
        qkv_bias=family == "qwen2",
        rope_scaling=tuple(number(key, None, (int, float)) for key in LLAMA3_ROPE) if scaled else (),
    )
    if scaled and config.rope_scaling[1] >= config.rope_scaling[2]:
        raise UsageError(f"{name}: in {CONFIG}, high_freq_factor must be above low_freq_factor")
    if config.heads % config.kv_heads or config.head_dim % 2:
        raise UsageError(
            f"{name}: in {CONFIG}, num_key_value_heads must divide num_attention_heads, and head_dim must be even"
        )
    return config


def _family(spec: dict[str, Any], name: str) -> str:
    family, listed = spec.get("model_type"), spec.get("architectures")
    known = ARCHITECTURES.get(str(family))
    if known and listed in (None, [], [known]):
        return str(family)
    raise _unsupported(name, "architectures", listed or family, "another architecture than Llama or Qwen")


def _unsupported(name: str, key: str, value: Any, needs: str) -> Unsupported:
    return Unsupported(
        f"{name} uses {needs} ({key} is {json.dumps(value)[:200]} in {CONFIG}), which samestep's own "
        "transformer does not have. Leave --kind out"
    )
