"""Find the tensors that a script trains, and name them alike in every process."""

import gc
import weakref
from collections.abc import Iterable

import torch
from torch import nn

from samestep.check.inside import digest
from samestep.check.record import Digests, Facts

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}


def live_modules() -> list[nn.Module]:
    # `type`, because `isinstance` runs code of proxies and lazy imports.
    return [
        each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)
    ]


class Weights:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.trained: set[str] = set()  # names that have asked for a gradient, even if frozen since
        self.tensors: dict[str, torch.Tensor] = {}
        self.names: dict[int, str] = {}  # by id, which `tensors` keeps from being reused
        self.called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def values(self, only: Iterable[torch.Tensor] | None = None) -> Digests:
        """The trained tensors as they are now."""
        wanted = self.names.keys() if only is None else set(map(id, only))
        return {
            name: digest.digest(tensor)
            for name, tensor in self.tensors.items()
            if (tensor.requires_grad or name in self.trained) and id(tensor) in wanted
        }

    def gradients(self, tensors: Iterable[torch.Tensor]) -> Digests:
        names = self.names
        return {names[id(t)]: digest.digest(t.grad) for t in tensors if id(t) in names and t.grad is not None}

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        """Take in `tensors` and the other parameters of their models, frozen or not."""
        unknown = {id(tensor): tensor for tensor in tensors if id(tensor) not in self.names}
        modules = live_modules() if unknown else []

        def fit(module: nn.Module) -> tuple[int, bool, int]:
            # The model holds most of them, and is what the script calls. An EMA wrapper is only larger.
            held = sum(id(parameter) in unknown for parameter in nn.Module.parameters(module))
            return held, id(module) in self.called, -sum(1 for _ in module.modules())

        while unknown and modules:
            fits = [(fit(module), module) for module in modules]
            modules = [module for score, module in fits if score[0]]
            if modules:
                best = max(score for score, _ in fits)
                # Ties go by the order of `tensors`, since the collector's order varies.
                order = {key: place for place, key in enumerate(unknown)}
                model = min(
                    (module for score, module in fits if score == best),
                    key=lambda module: min(order.get(id(each), len(order)) for each in module.parameters()),
                )
                for name, parameter in model.named_parameters():
                    unknown.pop(id(parameter), None)
                    if not nn.parameter.is_lazy(parameter) and not parameter.is_meta:
                        self._name(
                            ".".join(part for part in name.split(".") if part not in _WRAPPERS), parameter
                        )
        for tensor in unknown.values():
            self._name(f"tensor{list(tensor.shape)}", tensor)

    def _name(self, wanted: str, tensor: torch.Tensor) -> None:
        if id(tensor) not in self.names:
            name, number = wanted, 1
            while name in self.tensors:
                number += 1
                name = f"{wanted}#{number}"
            self.tensors[name], self.names[id(tensor)] = tensor, name
            self.facts.start[name] = digest.digest(tensor)
            if tensor.dtype.itemsize < 4 or _rounds_fp32(tensor):
                self.facts.flags.add("low precision")


def _rounds_fp32(weight: torch.Tensor) -> bool:
    if weight.is_cuda:  # convolutions use TF32 by default
        return weight.dim() > 2 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul") == "bf16"
