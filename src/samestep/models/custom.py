"""`--model FILE.py:NAME`: the user's own module, from ids [rows, length] to logits [rows, length, vocab]."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samestep.errors import UsageError
from samestep.files import cache_folder
from samestep.mesh.hardware import one_thread
from samestep.models import constants, foreign, spill, user_code
from samestep.models.spec import FirstWeights, ModelSpec, Options, Settings


@dataclass(frozen=True)
class CustomConfig:
    vocab_size: int
    seq: int
    name: str  # FILE.py:NAME as the run was given it; shown to the user, never run
    model_args: tuple[str, ...]
    source_sha256: str
    seed: int  # of the constructor, which makes the buffers and frozen parameters again at each load
    tied: dict[str, str] = field(default_factory=dict)  # a further name -> the one that is stored
    constants: tuple[str, ...] = ()  # the entries of its `state_dict` that the constructor makes again
    fingerprint: dict[str, Any] | None = None  # of the frozen weights and buffers, if it has any


@dataclass(frozen=True)
class CustomSpec(foreign.ForeignSpec):
    code: str | None = None  # the --model that the user has named in this very command

    Config = CustomConfig
    title = "module of your own"
    is_users = True
    unused: ClassVar[Mapping[str, str]] = {
        **foreign.ForeignSpec.unused,
        **dict.fromkeys(foreign.OWN_SHAPE, "give the module its settings with --model-args KEY=VALUE"),
        "quantize": "its constructor makes all weights whole; use bitsandbytes' layers with the Stepper",
    }

    @classmethod
    def from_flags(cls, settings: Settings, earlier: ModelSpec | None) -> ModelSpec:
        if not (code := settings["model"]):
            if earlier:  # enough to look at a run, and not to take a step
                return earlier
            raise UsageError("a model of kind custom needs --model FILE.py:NAME")
        seed = earlier.config.seed if earlier else settings["seed"]
        sizes = settings["vocab_size"], settings["seq"]
        config = CustomConfig(*sizes, code, settings["model_args"] or (), user_code.fingerprint(code), seed)
        model = cls(config, code=code).skeleton
        frozen = [
            name for name, each in model.named_parameters(remove_duplicate=False) if not each.requires_grad
        ]
        if not any(each.requires_grad for each in model.parameters()):
            raise UsageError(f"--model {code} has no parameter to train")
        config = replace(
            config,
            tied=foreign.tied_names(model, with_buffers=True),
            constants=(*foreign.stored_buffers(model), *frozen),
        )
        # `with_code` has compared an earlier model's fingerprint with what its constructor makes now.
        known = earlier and earlier.config.model_args == config.model_args and earlier.config.fingerprint
        return cls(replace(config, fingerprint=known or cls(config, code=code)._fingerprint()), code=code)

    def _fingerprint(self) -> dict[str, Any] | None:
        if not constants.constants_of(self.skeleton):
            return None
        with one_thread():  # ranks are forked later, and a pool of threads would not survive that
            with spill.Spill(cache_folder()):
                model = self._construct()
            return constants.fingerprint(constants.constants_of(model))

    def buffer_names(self) -> Collection[str]:
        return self.config.constants  # so that no code need run; the frozen parameters among them never move

    def flags(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab_size, "seq": self.seq, "model_args": self.config.model_args}

    def summary(self) -> str:
        return f"{' '.join([self.config.name, *self.config.model_args])}, context {self.seq}"

    def fingerprints(self) -> dict[str, str]:
        frozen = {"frozen_state": self.config.fingerprint["sha256"]} if self.config.fingerprint else {}
        return super().fingerprints() | {"source": self.config.source_sha256} | frozen

    def with_code(self, target: str | None, changed: Callable[[str], None]) -> ModelSpec:
        if not target:
            return self
        before = self.config
        spec = replace(self, config=replace(before, source_sha256=user_code.fingerprint(target)), code=target)
        if spec.config.source_sha256 != before.source_sha256:
            changed(f"{target} is not the source that this model was trained with, or it has changed since")
            return replace(spec, config=replace(spec.config, fingerprint=None))
        if before.fingerprint and not constants.is_same(
            before.fingerprint, now := spec._fingerprint() or constants.fingerprint({})
        ):
            changed(f"{target} makes other frozen weights or buffers than this model was trained with")
            return replace(spec, config=replace(spec.config, fingerprint=now))
        return spec

    @property
    def can_build(self) -> bool:
        return bool(self.code)

    def _construct(self) -> nn.Module:
        config = self.config
        if not self.code:
            raise user_code.not_named(config.name)
        arguments = {"vocab_size": config.vocab_size, **user_code.parse_arguments(config.model_args)}
        with foreign.seeded(0):
            make = user_code.load(self.code, config.source_sha256)
        call = f"{self.code.rpartition(':')[2]}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"
        with foreign.seeded(config.seed), user_code.blamed(f"calling {call}"):
            model = make(**arguments)
        if not isinstance(model, nn.Module):
            raise UsageError(f"--model {self.code} must give a torch.nn.Module, not {type(model).__name__}")
        if lazy := [name for name, each in model.named_parameters() if nn.parameter.is_lazy(each)]:
            raise UsageError(
                f"--model {self.code} leaves the shape of {lazy[0]} open; give the layer its sizes"
            )
        for name, weight in model.named_parameters():
            if not weight.is_floating_point():
                raise UsageError(
                    f"--model {self.code} has the {weight.dtype} parameter {name}, but samestep's optimizers keep real "
                    "fp32 weights. Store complex weights with torch.view_as_real, and integers in a buffer"
                )
        return model

    @functools.cached_property
    def skeleton(self) -> nn.Module:
        if self.code:  # outside the context below, which is not for whatever the file makes as it is imported
            with foreign.seeded(0):
                user_code.load(self.code, self.config.source_sha256)
        try:
            with foreign.parameters_on_meta():
                model = self._construct()
        except UsageError:  # perhaps only because it reads its weights; if not, this raises it again
            return self.build(Options(sharded=True))[0]
        if self.lora:
            self.lora.attach(model, model.get_parameter, Options())
        return model

    def network(self, options: Options) -> tuple[nn.Module, FirstWeights]:
        with spill.Spill(cache_folder()) if options.sharded else contextlib.nullcontext():
            model = self._construct()
        values = {name: parameter.detach() for name, parameter in model.named_parameters()}
        foreign.replace_parameters(model, lambda name, parameter: foreign.meta_twin(parameter))

        def first(name: str) -> Tensor:
            whole = values[name].to("cpu", torch.float32, copy=options.sharded)
            spill.release(values[name])
            return whole

        return model, first

    def precision(self, model: nn.Module) -> contextlib.AbstractContextManager[Any]:
        return _mixed_precision(next(model.parameters()))

    def logits(self, model: nn.Module, ids: Tensor) -> Tensor:
        with user_code.blamed(f"running on ids of shape {list(ids.shape)}"), self.precision(model):
            output = model(ids)
        logits, wanted = getattr(output, "logits", output), [*ids.shape, self.vocab_size]
        if not isinstance(logits, Tensor) or list(logits.shape) != wanted:
            got = (
                f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            )
            raise UsageError(
                f"--model {self.code} must return logits of shape [rows, length, vocab_size], here {wanted}, "
                f"and it returned {got}"
            )
        if not logits.is_floating_point():
            raise UsageError(
                f"--model {self.code} must return logits of a floating-point type, not {logits.dtype}"
            )
        return logits

    def backward(self, loss: Tensor) -> None:
        with user_code.blamed("taking its gradient"):
            loss.backward()

    def beside_weights(self, stored: Collection[str]) -> Mapping[str, Tensor | str | None]:
        """So that the module's `load_state_dict` finds every name."""
        names = self.config.constants
        state = self._construct().state_dict() if names and self.code else {}
        made = {name: state.get(name) for name in names if name not in stored}
        return made | {alias: name for alias, name in self.config.tied.items() if name in stored}


class _NormsFollowInput(TorchFunctionMode):
    """Autocast expects fp32 weights, and on a CPU its norms refuse a bf16 gain beside an fp32 input."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.layer_norm, F.group_norm, F.rms_norm):
            return func(*args, **kwargs or {})

        def cast(value: Any) -> Any:
            return value.to(args[0].dtype) if isinstance(value, Tensor) else value

        return func(*map(cast, args), **{key: cast(value) for key, value in (kwargs or {}).items()})


@contextlib.contextmanager
def _mixed_precision(weight: Tensor) -> Iterator[None]:
    """With bf16 weights, let the fp32 tensors that the module makes for itself meet them."""
    if weight.dtype != torch.bfloat16:
        yield
        return
    with torch.autocast(weight.device.type, torch.bfloat16, cache_enabled=False), _NormsFollowInput():
        yield
