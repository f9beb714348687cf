"""Watch the tensors that a script slices or draws by itself: record them, or replace them with recorded ones.

That is how a script without a DataLoader gets its batches, and how noise gets into a model or a loss.
"""

import sys
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from samestep.check import stacks
from samestep.check.inside import digest, generators
from samestep.check.inside.patch import Call, around
from samestep.check.inside.recorder import Recorder
from samestep.check.inside.tape import Tape, freeze
from samestep.check.inside.updates import Updates
from samestep.check.record import Step

_DRAWS = {
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like"),
    *("normal", "bernoulli", "multinomial", "normal_", "bernoulli_", "uniform_"),
}
# They only move values. Arithmetic is left to the single process, since a fault may lie in it.
_SLICES = {
    *("__getitem__", "index_select", "narrow", "split", "chunk", "unbind", "view", "reshape"),
    *("tensor", "as_tensor", "stack", "cat", "to", "cuda"),
}
_DISPATCH = ("torch/overrides.py", "torch/_tensor.py")
_MOST_HASHES = 256
_MOST_ROWS = 4096
_MOST_ELEMENTS = 1 << 26


class Tensors(TorchFunctionMode):
    def __init__(self, recorder: Recorder, tape: Tape, updates: Updates) -> None:
        super().__init__()
        self.recorder, self.tape, self.updates = recorder, tape, updates
        self.shuffles: set[int] = set()  # hashes of what was drawn since the last backward pass
        self.noise: set[int] = set()

    def install(self) -> None:
        self.__enter__()
        around("from_numpy", torch)(lambda convert, array: self._sliced(convert(array), sys._getframe(2)))

        @around("__init__", torch.optim.Optimizer)
        def _(init: Call, *args: Any, **kwargs: Any) -> None:
            init(*args, **kwargs)
            self.noise.clear()  # so far it made weights and data, which are compared anyway

    def move_draws_to(self, step: Step) -> None:
        for kept, fresh in ((step.shuffles, self.shuffles), (step.noise, self.noise)):
            if len(kept) < _MOST_HASHES:
                kept |= fresh
            fresh.clear()

    def __torch_function__(self, func: Call, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DRAWS and self.recorder.active:
            return self._draw(lambda: func(*args, **kwargs), sys._getframe(1), in_place=name.endswith("_"))
        result = func(*args, **kwargs)
        if name in _SLICES:
            return self._sliced(result, sys._getframe(1))
        if name == "randperm" and _is_plain(result) and result.numel() >= 8:
            _note(result, self.shuffles)
        return result

    def _sliced(self, result: Any, caller: FrameType) -> Any:
        if self.recorder.forward_depth or not (name := self._source(caller)) or not stacks.is_users(name):
            return result
        # Later lines handle gradients, which must stay each process's own.
        if self.recorder.passes and name not in self.tape.sources and not self.tape.feeds(name):
            return result
        if type(result) is tuple:
            return tuple(self._exchange(name, "slice", each) for each in result)
        return self._exchange(name, "slice", result)

    def _draw(self, draw: Call, caller: FrameType, in_place: bool) -> Any:
        name = self._source(caller)
        if name and self.tape.feeds(name):
            with generators.undone():
                own = draw()
            if (fed := self._exchange(name, "draw", own)) is not own:
                return own.copy_(fed) if in_place and own.shape == fed.shape else fed
        own = draw()
        if name and self.tape.feed is None:
            self._exchange(name, "draw", own)
        if _is_plain(own) and own.numel():
            _note(own, self.noise)
        return own

    def _source(self, caller: FrameType) -> str | None:
        """A name for the calling expression, unless it runs in validation or in a loader."""
        if not (torch.is_grad_enabled() and self.recorder.active) or self.recorder.in_loader:
            return None
        while caller.f_code.co_filename.endswith(_DISPATCH) and caller.f_back:
            caller = caller.f_back
        return f"{caller.f_code.co_filename}:{caller.f_lineno}:{caller.f_lasti}"

    def _exchange(self, name: str, kind: str, own: Any) -> Any:
        """Record `own`, or return what replaces it."""
        if not _is_plain(own) or own.requires_grad or not own.dim():
            return own
        if self.tape.has_room(name):
            # Before there is an optimizer, most tensors are weights or whole datasets, drawn or not.
            kind, most = (kind, _MOST_ELEMENTS) if self.updates.optimizers else ("slice", _MOST_ELEMENTS >> 8)
            if 0 < own.numel() <= most and len(own) <= _MOST_ROWS:
                self.tape.record(name, kind, freeze(own), len(own), digest.tensor_hash(own))
            else:
                self.tape.record(name, kind, None, 0)
        elif self.tape.feeds(name):
            parts = self.tape.play(name)
            if parts and all((each.shape[1:], each.dtype) == (own.shape[1:], own.dtype) for each in parts):
                return self.tape.join(parts).to(own.device)
        return own


def _is_plain(value: object) -> bool:
    """Is it a tensor whose bytes can be read?"""
    if type(value) is not torch.Tensor or torch._C._are_functorch_transforms_active():
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)


def _note(values: torch.Tensor, hashes: set[int]) -> None:
    if len(hashes) < _MOST_HASHES:
        hashes.add(hash((values.numel(), digest.tensor_hash(values.detach().flatten()[:64]))))
