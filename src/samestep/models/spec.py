"""`ModelSpec`: all that the rest of samestep knows about a model. `kinds.py` lists the implementations."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from samestep.engine.module import blocks_of
from samestep.errors import UsageError, retry
from samestep.mesh.slices import Slices
from samestep.models.kinds import KINDS, spec_class
from samestep.models.lora import TOKEN_ROWS, Lora, linear_layers
from samestep.models.quantized import quantize_layers
from samestep.ops.reference import Ops
from samestep.seeds import seed_of

Settings = Mapping[str, Any]  # flags by their underscore names
FirstWeights = Callable[[str], Tensor]  # a parameter's name -> its whole value before training
Cache = dict[Any, Any]  # whatever a model keeps between the tokens that it writes


@dataclass(frozen=True)
class Options:
    """How one rank wants a model built."""

    ops: Ops = field(default_factory=Ops)
    seed: int = 0
    recompute: bool = False
    sharded: bool = False  # the rank must never hold all the weights


@dataclass(frozen=True)
class ModelSpec(ABC):
    """One model's architecture, without its weights.

    A subclass sets `Config` and `title`, and writes `network`. The other methods expect of the
    network what `LanguageModel` has.
    """

    config: Any  # a `Config`
    lora: Lora | None = None
    quantized: tuple[str, ...] = ()  # the linear layers that are frozen in NF4, by their full names

    Config: ClassVar[Any]
    """A frozen dataclass of JSON values, among them `vocab_size` and `seq`. Checkpoints store it."""
    title: ClassVar[str]
    """What messages call it."""
    defaults: ClassVar[Settings] = {}
    """Its own defaults for flags."""
    unused: ClassVar[Mapping[str, str]] = {}
    """The flags that it cannot take, each with the reason."""
    fixed_flags: ClassVar[Settings] = {}
    """Unsupported flags, with the only value that each accepts."""
    overridable_fields: ClassVar[tuple[str, ...]] = ("seq",)
    """The fields of `Config` that may differ from those of the --init model."""
    backpropagates: ClassVar[bool] = True
    """Whether its gradient is autograd's for the cross-entropy of `logits`, which `verify` can then take itself."""
    tuned: ClassVar[bool] = False
    """Whether all its arithmetic goes through `Options.ops`, so that it can be portable and compiles well."""
    foreign: ClassVar[bool] = False
    """Whether samestep did not write the module, whose forward pass may then change its buffers."""
    is_users: ClassVar[bool] = False
    """Whether the user wrote the module, so that `engine/guards.py` must test it."""

    @classmethod
    def from_flags(cls, settings: Settings, earlier: "ModelSpec | None") -> "ModelSpec":
        """`earlier` is the model of --init or of the resumed run, and gives the fields that no flag does."""
        given = {each.name: settings[each.name] for each in fields(cls.Config) if each.name in settings}
        return cls(replace(earlier.config, **given) if earlier else cls.Config(**given))

    def flags(self) -> dict[str, Any]:
        """The settings that a run takes over when it starts from this model."""
        return asdict(self.config)

    @property
    def kind(self) -> str:
        path = f"{type(self).__module__}:{type(self).__name__}"
        return next(name for name, kind in KINDS.items() if kind.spec == path)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def seq(self) -> int:
        return self.config.seq

    @property
    def most_positions(self) -> float:
        return math.inf if "seq" in self.overridable_fields else self.seq

    @property
    def context(self) -> int:
        """The positions that the model was made for."""
        return self.seq

    def describe(self) -> dict[str, Any]:
        """As checkpoints and model files store it."""
        optional = {"lora": self.lora and asdict(self.lora), "quantized": self.quantized}
        return {"kind": self.kind, **asdict(self.config)} | {k: v for k, v in optional.items() if v}

    def summary(self) -> str:
        """One line for the plan that a run shows."""
        return f"{self.title}, context {self.seq}"

    def fingerprints(self) -> dict[str, str]:
        """What belongs in the recipe and is no flag."""
        return {}

    def with_code(self, target: str | None, changed: Callable[[str], None]) -> "ModelSpec":
        """A stored model, given the --model that the user has named now, if any.

        `changed` is told if that is not the code that the model was trained with.
        """
        if target:
            raise UsageError(
                f"this model is of kind {self.kind}, which needs no --model; leave it out", retry(model=None)
            )
        return self

    # Building.

    @abstractmethod
    def network(self, options: Options) -> tuple[nn.Module, FirstWeights]:
        """The module, with its parameters on the meta device, and where their first values come from."""

    def build(self, options: Options) -> tuple[nn.Module, FirstWeights]:
        """`network`, with the adapters of --lora and the 4-bit layers of --quantize, if there are any."""
        model, first = self.network(options)
        if self.lora:
            first = self.lora.attach(model, first, options)
        quantize_layers(model, self.quantized)
        return model, first

    @functools.cached_property
    def dense(self) -> "ModelSpec":
        """The same model with no layer in 4 bits, whose parameters have the shapes of its matrices."""
        return replace(self, quantized=()) if self.quantized else self

    @functools.cached_property
    def skeleton(self) -> nn.Module:
        """For names and shapes only. It is quick and takes no memory, however large the model."""
        return self.build(Options())[0]

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}  # without what is cached

    @property
    def can_build(self) -> bool:
        return True

    @property
    def can_recompute(self) -> bool:
        return "recompute" not in self.unused and bool(blocks_of(self.skeleton))

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the trained parameters, which are all that a checkpoint holds."""
        parameters = self.dense.skeleton.named_parameters()
        return {name: tuple(each.shape) for name, each in parameters if each.requires_grad}

    def buffer_names(self) -> Collection[str]:
        """Any of these that training moves are stored with the trained parameters."""
        return [name for name, _ in self.skeleton.named_buffers()]

    def is_embedding(self, name: str) -> bool:
        """True for token and position tables and the output head, which Muon leaves to AdamW."""
        model: Any = self.skeleton
        return name.endswith(TOKEN_ROWS) or model.is_embedding(name)

    def token_tables(self) -> list[str]:
        """The modules that have a row for each token: the embedding, and then the head unless it is tied."""
        return [
            name.removesuffix(".weight")
            for name, each in self.skeleton.named_parameters()
            if name.endswith(".weight") and self.is_embedding(name) and len(each) == self.vocab_size
        ]

    def adaptable_layers(self) -> list[str]:
        """The linear layers on which an adapter has an effect, without the head."""
        return [name for name, _ in linear_layers(self.skeleton) if not self.is_embedding(f"{name}.weight")]

    def sliced_dim(self, name: str) -> int | None:
        """The dim along which --slices cuts a parameter, or None if it is replicated."""
        return None

    def keep_slices(self, model: Any, slices: Slices) -> None:
        """Cut the module down to this rank's slices."""
        raise UsageError(
            f"a model of kind {self.kind} cannot be sliced; leave out --tp and --slices",
            retry(tp=1, slices=1),
        )

    # Computing.

    def compile(self, model: Any, settings: Settings) -> None:  # noqa: B027
        """Apply --compile to the module's blocks."""

    def is_capturable(self, model: Any) -> bool:
        """Whether `loss` and its backward pass can be a CUDA graph."""
        return False

    def loss(self, model: Any, ids: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy, summed over the targets that count."""
        return model.loss(ids, targets)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def logits(self, model: Any, ids: Tensor) -> Tensor:
        """[rows, length] ids -> [rows, length, vocab]."""
        return model(ids)

    def log_probs(self, model: Any, ids: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Each target's log-probability, [rows, length] in fp32, with 0 where one is negative."""
        return log_probs_of(self.logits(model, ids.contiguous()), targets, temperature)

    def ignores_neighbours(self, model: Any) -> bool:
        """Whether a row's logits have the same bits whichever other rows are computed with it."""
        return False

    def logits_and_penalty(self, model: Any, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits, and what the model adds to the summed cross-entropy when it is trained."""
        return self.logits(model, ids), 0.0

    def extend(self, model: Any, ids: Tensor, cache: Cache) -> Tensor:
        """[rows, vocab] logits after `ids`, which continue what `cache` (at first empty) has seen."""
        return model.extend(ids, cache)

    # Estimates, and what an export needs.

    def activations(self, tokens: int, settings: Settings, device: str) -> int:
        """About how many numbers a micro-batch of `tokens` keeps for its backward pass."""
        return 3 * tokens * self.vocab_size

    def flops_per_token(self) -> int | None:
        return None

    def beside_weights(self, stored: Collection[str]) -> Mapping[str, Tensor | str | None]:
        """What an export needs beyond the `stored` tensors.

        Each is a tensor, the name of the stored one that it copies, or None if only --model could make it.
        """
        return {}

    def causal_name(self, name: str) -> str:
        """A module's or a tensor's name in the model that `AutoModelForCausalLM` makes of these weights."""
        return name


def log_probs_of(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """`ModelSpec.log_probs`, from [rows, length, vocab] logits."""
    counted = targets >= 0
    found = Ops().log_probs(logits[counted], targets[counted], temperature)
    return found.new_zeros(targets.shape).masked_scatter(counted, found)


def seeded_by_name(model: Any, seed: int) -> FirstWeights:
    """For a `LanguageModel`: each tensor depends on the seed and its name alone."""
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    return lambda name: model.initial(
        name, shapes[name], torch.Generator().manual_seed(seed_of(seed, "init", name))
    )


def from_description(described: Mapping[str, Any], where: object) -> ModelSpec:
    """The inverse of `describe`. It runs none of the user's code."""
    try:
        config = {k: _frozen(v) for k, v in described.items() if k not in ("kind", "lora", "quantized")}
        lora = Lora(**{k: _frozen(v) for k, v in described["lora"].items()}) if "lora" in described else None
        cls = spec_class(described["kind"])
        return cls(cls.Config(**config), lora, tuple(described.get("quantized", ())))
    except (KeyError, TypeError) as error:
        raise UsageError(
            f"{where} holds a kind of model that this samestep does not know; upgrade it"
        ) from error


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
