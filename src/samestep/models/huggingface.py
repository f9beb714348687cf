"""Any causal language model that `transformers` has, built by that library. No model's own code is run."""

import functools
import inspect
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from samestep.data.chat.template import import_transformers
from samestep.data.micro_batches import IGNORE
from samestep.errors import UsageError
from samestep.models import foreign
from samestep.models.spec import Cache, FirstWeights, ModelSpec, Options, Settings, log_probs_of

# Keys of a config.json that name code to fetch or other files to load.
NOT_OBEYED = ("auto_map", "attn_implementation", "experts_implementation", "transformers_weights")
MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
USUAL_POSITIONS = 1 << 20  # for a model whose config gives no limit


@dataclass(frozen=True)
class HuggingFaceConfig:
    vocab_size: int
    seq: int
    config_json: dict[str, Any]
    buffers: dict[str, list[float]] = field(default_factory=dict)  # those that the source stored, flat
    converted: bool = False  # its files name or arrange the tensors otherwise than the module does


def library_config(config_json: Mapping[str, Any], name: str) -> Any:
    """The config as an object of `transformers`, or the reason why it can build no causal model from it."""
    family = config_json.get("model_type")
    transformers = import_transformers(f"{name}, whose model_type is {family},")
    mapping = transformers.CONFIG_MAPPING
    if not isinstance(family, str) or family not in mapping:
        remedy = "samestep never runs a model's own code" if "auto_map" in config_json else "try a newer one"
        raise UsageError(
            f"{name} has the model_type {family!r}, which this transformers does not know; {remedy}"
        )
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(mapping[family], None)
    listed = config_json.get("architectures") or []
    others = [each for each in listed if not str(each).endswith(("ForCausalLM", "LMHeadModel"))]
    if causal is None or (others and causal.__name__ not in listed and not _multimodal_class(config_json)):
        raise UsageError(
            f"{name} is not a causal language model: it is {', '.join(map(str, listed)) or family}"
        )
    try:
        return mapping[family].from_dict(_obeyed(config_json))
    except Exception as error:  # the library's checks raise many kinds
        raise UsageError(f"transformers refuses the config.json of {name}: {error}") from error


def _multimodal_class(config_json: Mapping[str, Any]) -> Any:
    """The class that the files were saved from, if `AutoModelForCausalLM` would take only its text model.

    The whole is built, so that an export has the vision tower too.
    """
    transformers = import_transformers("this model")
    config = transformers.CONFIG_MAPPING[config_json["model_type"]]
    listed = config_json.get("architectures") or []
    if transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config].__name__ in listed:
        return None
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(config, None)
    return whole if whole and whole.__name__ in listed and "text_config" in config_json else None


def auto_class(config_json: Mapping[str, Any]) -> Any:
    transformers = import_transformers("this model")
    is_multimodal = _multimodal_class(config_json) is not None
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def _positions(config: Any) -> int:
    positions = getattr(config, "max_position_embeddings", None) or 0
    return positions if positions > 0 else USUAL_POSITIONS


def _obeyed(config: Any) -> Any:
    if isinstance(config, list):
        return [_obeyed(each) for each in config]
    if not isinstance(config, dict):
        return config
    if config.keys() == {"__float__"}:  # as transformers writes an infinity
        return float(config["__float__"])
    return {key: _obeyed(each) for key, each in config.items() if key not in NOT_OBEYED and key[:1] != "_"}


class HuggingFaceSpec(foreign.ForeignSpec):
    config: HuggingFaceConfig

    Config = HuggingFaceConfig
    title = "model of transformers"
    unused: ClassVar[Mapping[str, str]] = {
        **foreign.ForeignSpec.unused,
        **dict.fromkeys(foreign.OWN_SHAPE, "the config.json of --init decides that"),
    }

    @classmethod
    def of(cls, config_json: dict[str, Any], name: str) -> "HuggingFaceSpec":
        text = library_config(config_json, name).get_text_config()
        return cls(HuggingFaceConfig(text.vocab_size, _positions(text), config_json))

    @classmethod
    def from_flags(cls, settings: Settings, earlier: ModelSpec | None) -> ModelSpec:
        if earlier is None:
            raise UsageError("a model of kind huggingface needs --init, with its folder or its name")
        return super().from_flags(settings, earlier)

    @functools.cached_property
    def _text(self) -> Any:
        return library_config(self.config.config_json, "the model").get_text_config()

    @property
    def context(self) -> int:
        return _positions(self._text)

    @property
    def most_positions(self) -> float:
        """A table of positions ends, and rotary ones go on."""
        return math.inf if getattr(self._text, "rope_parameters", None) else self.context

    @property
    def probe_length(self) -> int:
        return min(self.seq, 4)

    def adaptable_layers(self) -> list[str]:
        # Mamba's fused kernels read out_proj's weight without calling it, and so PEFT refuses an adapter there.
        is_mamba = self.config.config_json["model_type"] in MAMBAS
        return [name for name in super().adaptable_layers() if not (is_mamba and name.endswith(".out_proj"))]

    def token_tables(self) -> list[str]:
        model: Any = self.skeleton
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        names = [name for end in ends for name, module in model.named_modules() if module is end]
        return [name for name in names if f"{name}.weight" in dict(model.named_parameters())]

    def causal_name(self, name: str) -> str:
        return name.replace("language_model.", "", 1) if self._is_multimodal else name

    @functools.cached_property
    def _is_multimodal(self) -> bool:
        return _multimodal_class(self.config.config_json) is not None

    def flags(self) -> dict[str, Any]:
        # The default learning rate and micro-batch follow the width and the depth.
        dim, layers = getattr(self._text, "hidden_size", 128), getattr(self._text, "num_hidden_layers", 4)
        return {"vocab_size": self.vocab_size, "seq": self.seq, "dim": dim, "layers": layers}

    def summary(self) -> str:
        return f"{type(self.skeleton).__name__} of transformers, context {self.seq}"

    def network(self, options: Options) -> tuple[nn.Module, FirstWeights]:
        config = library_config(self.config.config_json, "the model")
        auto = auto_class(self.config.config_json)
        with foreign.seeded(0), foreign.parameters_on_meta():
            try:
                model = auto.from_config(config, trust_remote_code=False, dtype=torch.float32)
            except Exception as error:
                raise UsageError(
                    f"transformers cannot build a model from this config.json: {error}"
                ) from error
        for name, values in self.config.buffers.items():
            buffer = model.get_buffer(name)
            buffer.copy_(torch.tensor(values, dtype=buffer.dtype).view_as(buffer))

        def first(name: str) -> Tensor:
            raise UsageError(f"the model's files lack the tensor {name}")

        return model.requires_grad_(), first

    @functools.cached_property
    def _arguments(self) -> Mapping[str, Any]:
        return inspect.signature(self.skeleton.forward).parameters

    def logits(self, model: nn.Module, ids: Tensor) -> Tensor:
        # Rows are padded on the right, which a causal model does not see, so they need no mask.
        return model(input_ids=ids, use_cache=False).logits

    def logits_and_penalty(
        self, model: nn.Module, ids: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor | float]:
        """The router's load-balancing loss, a mean over the micro-batch, counts once for each target."""
        if not self._router_weight:
            return super().logits_and_penalty(model, ids, targets)
        counted = targets != IGNORE
        unpadded = counted.flip(1).cumsum(1).flip(1) > 0
        output = model(input_ids=ids, attention_mask=unpadded.long(), use_cache=False)
        balance = getattr(output, "aux_loss", None)
        return output.logits, 0.0 if balance is None else self._router_weight * balance * counted.sum()

    @functools.cached_property
    def _router_weight(self) -> float:
        """0 unless the config asks for the router's loss."""
        if not getattr(self._text, "output_router_logits", False):
            return 0.0
        owners, names = (self.skeleton, self._text), ("router_aux_loss_coef", "aux_loss_coef")
        return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), 0.0)

    def loss(self, model: nn.Module, ids: Tensor, targets: Tensor) -> Tensor:
        ids = ids.contiguous()
        if model.training and self._router_weight:
            logits, penalty = self.logits_and_penalty(model, ids, targets)
            return foreign.summed_cross_entropy(logits, targets) + penalty
        logits, places = self._logits_for(model, ids, targets)
        return foreign.summed_cross_entropy(logits, targets[:, places])

    def log_probs(self, model: nn.Module, ids: Tensor, targets: Tensor, temperature: float) -> Tensor:
        logits, places = self._logits_for(model, ids.contiguous(), targets)
        found = log_probs_of(logits, targets[:, places], temperature)
        return found.new_zeros(targets.shape).index_copy(1, places, found)

    def _logits_for(self, model: nn.Module, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The logits that the targets need, which a prompt's are not, and their positions."""
        if "logits_to_keep" not in self._arguments:
            return self.logits(model, ids), torch.arange(ids.shape[1], device=ids.device)
        places = (targets != IGNORE).any(0).nonzero()[:, 0]
        return model(input_ids=ids, use_cache=False, logits_to_keep=places).logits, places

    def extend(self, model: nn.Module, ids: Tensor, cache: Cache) -> Tensor:
        if "past_key_values" not in self._arguments:
            return super().extend(model, ids, cache)
        output = model(input_ids=ids, past_key_values=cache.get("past"), use_cache=True)
        cache["past"] = output.past_key_values
        return output.logits[:, -1]

    def beside_weights(self, stored: Collection[str]) -> Mapping[str, Tensor | str]:
        return {name: self.skeleton.get_buffer(name) for name in self.config.buffers if name not in stored}
