"""Watch the second half of a step: clipping, the optimizers, or weights that are changed by hand."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from samestep.check.inside import digest
from samestep.check.inside.patch import Call, around
from samestep.check.inside.recorder import Recorder

_ELEMENTWISE = {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta"}


class Updates:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.weights = recorder, recorder.weights
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.before: dict[str, np.ndarray] = {}  # with no optimizer: sketches of weights about to change

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            around(name, nn.utils)(self._clip)
        around("clip_grad_norm_", nn.utils.clip_grad)(self._clip)

        @around("__init__", Optimizer)
        def _(init: Call, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            self.optimizers[id(optimizer)] = optimizer

        @around("zero_grad", nn.Module)
        def _(zero_grad: Call, *args: Any, **kwargs: Any) -> None:
            self.notice_by_hand()
            zero_grad(*args, **kwargs)

        @around("update", torch.amp.GradScaler)
        def _(update: Call, scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
            scale = scaler.get_scale()
            update(scaler, *args, **kwargs)
            if scaler.get_scale() < scale:  # it overflowed, and the scaler skipped the update
                self.recorder.discard_step()

    def optimized(self) -> list[torch.Tensor]:
        return [tensor for optimizer in self.optimizers.values() for tensor in _parameters(optimizer)]

    def expect_by_hand(self, names: list[str]) -> None:
        """These tensors have gradients. If there is no optimizer, their next change is an update."""
        if not self.optimizers and "sharded" not in self.recorder.flags and not self.before:
            self.before = {name: digest.sketch(self.weights.tensors[name]) for name in names}

    def notice_by_hand(self) -> None:
        if self.optimizers or not self.before or not self.recorder.active:
            return
        tensors, step = self.weights.tensors, self.recorder.step
        with self.recorder.guard():
            if any(digest.sketch(tensors[n]).tobytes() != old.tobytes() for n, old in self.before.items()):
                self.recorder.flags.add("by hand")
                self.before = {}
                grads = self.weights.gradients(tensors.values())
                step.grads = grads if any(each.sketch.any() for each in grads.values()) else {}
                step.stepped = self.weights.values()

    def _clip(self, clip: Call, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if self.recorder.active:
            step = self.recorder.step
            with self.recorder.guard():
                if "sharded" in self.recorder.flags:
                    self.weights.add(parameters)
                step.unclipped = {**self.weights.gradients(parameters), **step.unclipped}
                step.clip_at = float(args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value", 1)))
        return clip(parameters, *args, **kwargs)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        recorder.step_depth += 1
        if recorder.step_depth > 1 or not recorder.active:  # an optimizer that wraps another
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with recorder.guard():
            if not callable(closure):
                return self._read(optimizer)
            if id(optimizer) in recorder.stepped_by:
                recorder.end_step()

        def watched() -> Any:
            loss = closure()
            if id(optimizer) not in recorder.stepped_by:
                with recorder.guard():
                    self._read(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    def _read(self, optimizer: Optimizer) -> None:
        """Record the gradients and the settings that `optimizer` is about to use."""
        recorder = self.recorder
        if id(optimizer) in recorder.stepped_by and not recorder.step.passes:
            recorder.end_step()  # a rule that makes gradients without autograd
        recorder.stepped_by.add(id(optimizer))
        step, parameters = recorder.step, _parameters(optimizer)
        if "sharded" in recorder.flags or not step.passes:
            self.weights.add(parameters)
        step.grads = {**self.weights.gradients(parameters), **step.grads}
        step.elementwise &= type(getattr(optimizer, "optim", optimizer)).__name__ in _ELEMENTWISE
        step.base_lr += _numbers(optimizer.defaults.get("lr"))
        for group in optimizer.param_groups:
            for key in ("lr", "weight_decay", "momentum", "betas", "eps"):
                step.settings[key] = sorted({*step.settings.get(key, []), *_numbers(group.get(key))})

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        recorder = self.recorder
        recorder.step_depth -= 1
        if recorder.step_depth == 0 and recorder.active:
            with recorder.guard():
                # With one optimizer for each tensor, reading all of them each time would be quadratic.
                only = _parameters(optimizer) if recorder.step.stepped else None
                recorder.step.stepped.update(self.weights.values(only))


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _numbers(value: Any) -> list[float]:
    values = value if isinstance(value, list | tuple) else [value]
    return [float(each) for each in values if isinstance(each, int | float | np.number | torch.Tensor)]
