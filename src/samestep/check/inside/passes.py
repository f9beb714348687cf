"""Watch the first half of a step: what the model is given, and each rank's own gradients."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.check.inside import digest, generators, weights
from samestep.check.inside.loaders import Loaders
from samestep.check.inside.patch import Call, around
from samestep.check.inside.recorder import Recorder
from samestep.check.inside.tensors import Tensors
from samestep.check.inside.updates import Updates
from samestep.check.record import Input, Pass
from samestep.graph import leaves

_MOST_PASSES = 64  # that keep their own gradients; earlier ones are added into the first
_MOST_CALLS = 256  # forward calls that may wait for a backward pass


@dataclass(eq=False)
class _Forward:
    """One call of a module from outside any other."""

    inputs: list[Input]
    generators: int  # their state at its start
    batch_norms: set[str] = field(default_factory=set)
    used: bool = False


class Passes:
    def __init__(self, recorder: Recorder, updates: Updates, loaders: Loaders, tensors: Tensors) -> None:
        self.recorder, self.updates, self.loaders, self.tensors = recorder, updates, loaders, tensors
        self.flags, self.weights = recorder.flags, recorder.weights
        self.forwards: list[_Forward] = []
        self.batch_norms: set[str] = set()  # the kinds that the running call has gone through
        self.local: dict[str, np.ndarray] = {}
        self.backward_depth = 0

    def install(self) -> None:
        around("__call__", nn.Module)(self._call)
        around("backward", torch.autograd)(functools.partial(self._backward, "tensors"))
        around("grad", torch.autograd)(functools.partial(self._backward, "outputs"))
        if (feed := self.recorder.job.feed) and feed.batch_norm_parts > 1:
            around("batch_norm", torch)(functools.partial(_batch_norm_in_parts, feed.batch_norm_parts))

    def _call(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder, forward = self.recorder, None
        if self.backward_depth or not recorder.active:
            return call(module, *args, **kwargs)
        with recorder.guard():
            if recorder.forward_depth == 0:
                self.batch_norms = set()
                forward = self._before_forward(module, [args, kwargs])
            if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
                self.batch_norms.add("sync" if isinstance(module, nn.SyncBatchNorm) else "local")
            if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
                self.flags.add("low precision")
        recorder.forward_depth += 1
        try:
            output = call(module, *args, **kwargs)
        finally:
            recorder.forward_depth -= 1
        if forward is not None:
            self.forwards = [*self.forwards[-_MOST_CALLS:], forward]
            # Only calls that a backward pass goes through are training: validation may share its data.
            for tensor in digest.tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: setattr(forward, "used", True))
        return output

    def _before_forward(self, module: nn.Module, arguments: object) -> _Forward | None:
        trainable = any(parameter.requires_grad for parameter in nn.Module.parameters(module))
        if not torch.is_grad_enabled():
            if trainable:
                self.loaders.evaluated()
            return None
        inputs = []
        if trainable:
            self.weights.called[id(module)] = module
            for place, tensor in enumerate(digest.tensors_in(arguments)):
                is_data = tensor.grad_fn is None and not isinstance(tensor, nn.Parameter | DTensor)
                # Tensors under torch.func's transforms, and nested ones, have no bytes to read.
                if is_data and not tensor.is_nested and tensor.dim() and tensor.numel():
                    with contextlib.suppress(RuntimeError):
                        slot = f"{place}:{tensor.dtype}:{tensor.dim()}"
                        inputs.append(Input(slot, digest.row_hashes(tensor), tensor.numel() // len(tensor)))
        return _Forward(inputs, generators.torch_state(), self.batch_norms)

    def _backward(self, keyword: str, backward: Call, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        if not recorder.active or torch._C._are_functorch_transforms_active():
            return backward(*args, **kwargs)
        outputs = list(digest.tensors_in(args[0] if args else kwargs.get(keyword)))
        outermost = self.backward_depth == 0  # reentrant checkpointing nests them
        with recorder.guard():
            if outermost and not recorder.step_depth:
                self.updates.notice_by_hand()
                recorder.end_step()
            self._track(outputs)
            state = generators.torch_state()
        feed = recorder.job.feed
        if feed and feed.loss_divisor > 1 and outermost and keyword == "tensors" and args:
            args = ([each / feed.loss_divisor for each in outputs], *args[1:])
        self.backward_depth += 1
        try:
            result = backward(*args, **kwargs)
        finally:
            self.backward_depth -= 1
        if outermost:
            with recorder.guard():
                self._end_pass(outputs, state)
        return result

    def _track(self, outputs: list[torch.Tensor]) -> None:
        """Find the weights that this backward pass trains, and listen for their gradients."""
        optimized = self.updates.optimized()
        if sharded := [tensor for tensor in optimized if isinstance(tensor, DTensor)]:
            # Autograd sees short-lived gathered copies, so these are read only around the optimizer.
            if "sharded" not in self.flags:
                self.flags.add("sharded")
                models = [each for each in weights.live_modules() if isinstance(each, FSDPModule)]
                if not models or any(tensor.device_mesh.ndim > 1 for tensor in sharded):
                    self.flags.add("tensor parallel")
                if any(each.dtype.itemsize < 4 for each in leaves(outputs)):
                    self.flags.add("low precision")
            return
        found, wanted = leaves(outputs), set(map(id, optimized))
        trained = [each for each in found if isinstance(each, nn.Parameter) or id(each) in wanted]
        if not trained and not optimized and not self.weights.tensors:
            trained = found  # bare tensors, updated by hand
        self.weights.add(trained)
        for name, tensor in self.weights.tensors.items():
            if tensor.requires_grad and name not in self.weights.trained:
                self.weights.trained.add(name)
                tensor.register_hook(functools.partial(self._local_gradient, name))

    def _local_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self.recorder.active:
            with self.recorder.guard():
                self.local[name] = self.local.get(name, 0.0) + digest.sketch(gradient)

    def _end_pass(self, outputs: list[torch.Tensor], state: int) -> None:
        local, self.local = self.local, {}
        if not local and "sharded" not in self.flags:
            return  # a gradient for an input, as in a gradient penalty
        # A hook is lost if its tensor is a view that is then changed in place.
        used = [each for each in self.forwards if each.used] or self.forwards[-1:]
        self.forwards = [each for each in self.forwards if each not in used]
        scalar = len(outputs) == 1 and outputs[0].numel() == 1
        this = Pass(
            loss=float(digest.picks(outputs[0])[0]) if scalar else None,
            mean=scalar and _is_mean(outputs[0].grad_fn),
            calls=[each.inputs for each in used if each.inputs],
            local=local,
            random=any(each.generators != state for each in used) or self.loaders.drew_since_batch(),
            batch_norms=set().union(*(each.batch_norms for each in used)),
        )
        step = self.recorder.step
        _append(step.passes, this)
        self.recorder.passes += 1
        step.unclipped = {}
        self.tensors.move_draws_to(step)
        self.loaders.trained({len(each.rows) for call in this.calls for each in call})
        self.updates.expect_by_hand(list(local))


def _append(passes: list[Pass], this: Pass) -> None:
    passes.append(this)
    if len(passes) > _MOST_PASSES:
        oldest = passes[-_MOST_PASSES]
        for name, values in oldest.local.items():
            passes[0].local[name] = passes[0].local.get(name, 0.0) + values
        oldest.local = {}


def _batch_norm_in_parts(parts: int, normalize: Call, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Take the statistics of each rank's rows on their own, as the ranks did."""
    return torch.cat([normalize(part, *args, **kwargs) for part in x.chunk(parts)])


def _is_mean(node: Any, depth: int = 8) -> bool:
    """Does the loss that this autograd node made consist of means, scaled and added?"""
    name = type(node).__name__
    if depth and name.startswith(("Add", "Mul", "Div", "Neg", "ToCopy")):
        return all(_is_mean(each, depth - 1) for each, _ in node.next_functions if each is not None)
    return name.startswith("Mean") or getattr(node, "_saved_reduction", None) == 1
