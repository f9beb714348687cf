"""PEFT's files for a LoRA adapter, read and written."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from samestep.checkpoint import hf_files
from samestep.checkpoint.saved import SavedModel
from samestep.checkpoint.tensor_file import TensorFile
from samestep.data import hub
from samestep.data.tokenizer import Tokenizer, load
from samestep.errors import UsageError
from samestep.files import read_whole
from samestep.models.lora import TOKEN_ROWS, Lora, is_transposed, linear_layers
from samestep.models.spec import ModelSpec

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EXPORTED_BASE = "base"  # the folder inside an exported adapter for a base that transformers could not load
PREFIX = "base_model.model."
# Options of PEFT under which an adapter is more than W + (alpha / rank) B A on the base as it was published.
_OTHER_ARITHMETIC = (
    *("use_dora", "use_qalora", "lora_bias", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *("layer_replication", "target_parameters", "alora_invocation_tokens", "loftq_config", "arrow_config"),
)
_MERGE_IT = "Merge it with PEFT's merge_and_unload, and give the merged model"


def read_adapter_config(folder: Path) -> dict[str, Any]:
    return hf_files.parse({ADAPTER_CONFIG: read_whole(folder / ADAPTER_CONFIG)}, ADAPTER_CONFIG)


def named_base(config: dict[str, Any]) -> str | None:
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    return f"{name}@{revision}" if name and revision and hub.is_name(name) else name


def adapter_config(spec: ModelSpec, base: str) -> dict[str, Any]:
    """`base` is a folder, or a name on the hub with its commit."""
    lora = spec.lora
    assert lora
    name, _, revision = base.partition("@") if hub.is_name(base) else (base, "", "")
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision or None,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": lora.transposed,
        "target_modules": list(map(spec.causal_name, lora.layers)),
        "inference_mode": True,
    }
    if lora.tokens:
        config["trainable_token_indices"] = {
            spec.causal_name(table): ids for table, ids in lora.tokens.items()
        }
    return config


class PeftAdapter(SavedModel):
    """An adapter that PEFT or `export --adapter` wrote. Its folder's tokenizer and template win over the base's."""

    def __init__(self, folder: Path, name: str, base: SavedModel) -> None:
        self.path, self.name, self.base = folder, name, base
        own = hf_files.read(folder)
        self._has_tokenizer = hf_files.TOKENIZER in own
        self.hf_files = {**base.hf_files, **own}
        try:
            self._file = TensorFile(folder / ADAPTER_WEIGHTS)
        except OSError as error:
            raise UsageError(
                f"{name} has no readable {ADAPTER_WEIGHTS} ({error}). A pickle such as adapter_model.bin is never "
                "loaded, since it can run code; if you trust it, load it in PEFT and call save_pretrained"
            ) from error
        modules = [module for module, _ in base.spec.skeleton.named_modules()]
        self._modules = {base.spec.causal_name(each): each for each in modules} | {
            each: each for each in modules
        }
        self._keys = {self._our_name(key): key for key in self._file.shapes}
        self.spec = replace(base.spec, lora=self._lora(read_adapter_config(folder), base))
        stored = {name: self._file.shapes[key] for name, key in self._keys.items()}
        if odd := stored.items() ^ self.shapes.items():
            raise UsageError(
                f"{name} is no plain LoRA adapter for {base.name}: its tensor {min(odd)[0]} is missing, unknown or of "
                f"another shape. Check its base. If that is right: {_MERGE_IT}"
            )

    def _our_name(self, key: str) -> str:
        name = key.removeprefix(PREFIX)
        for ending in (".lora_A.weight", ".lora_B.weight", f".{TOKEN_ROWS}"):
            if name.endswith(ending) and (module := self._modules.get(name.removesuffix(ending))):
                return module + ending
        return name

    def _lora(self, config: dict[str, Any], base: SavedModel) -> Lora:
        unusual = [key for key in _OTHER_ARITHMETIC if config.get(key)]
        if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
            unusual.append("init_lora_weights")  # the others change the base's weights
        if config.get("peft_type") != "LORA":
            unusual.insert(0, "peft_type")
        if unusual:
            key = unusual[0]
            raise UsageError(
                f"{self.name} has {key} = {config.get(key)}, and samestep has plain LoRA alone. {_MERGE_IT}"
            )
        rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
        if type(rank) is not int or rank < 1 or type(alpha) not in (int, float) or not 0 < alpha < math.inf:
            raise UsageError(
                f"r and lora_alpha in the {ADAPTER_CONFIG} of {self.name} must be positive numbers"
            )
        layers = {
            name: module
            for name, module in linear_layers(base.spec.skeleton)
            if f"{name}.lora_A.weight" in self._keys and not base.spec.is_embedding(f"{name}.weight")
        }
        ids = config.get("trainable_token_indices") or {}
        tables = base.spec.token_tables()
        by_ending = ids if isinstance(ids, dict) else {tables[0]: ids}
        tokens = {
            table: list(rows)
            for table in tables
            for ending, rows in by_ending.items()
            if table.endswith(ending) or base.spec.causal_name(table).endswith(ending)
        }
        alpha *= math.sqrt(rank) if config.get("use_rslora") else 1.0  # which divides by the root of the rank
        transposed = any(map(is_transposed, layers.values()))
        return Lora(rank, alpha, tuple(layers), transposed, base.published or base.name, base.sha256, tokens)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        assert self.base
        return load(str(self.path / hf_files.TOKENIZER)) if self._has_tokenizer else self.base.tokenizer

    @property
    def usual_seq(self) -> int:
        assert self.base
        return self.base.usual_seq

    def tensor(self, name: str) -> Tensor:
        return self._file.tensor(self._keys[name]).float()
