"""Cut a running script into steps, and record each.

A step is some backward passes, then some optimizer calls. It ends at the next backward pass, which shows
the weights that training really goes on with. In a script with no optimizer, weights that moved end it.
"""

import contextlib
import functools
import os
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from samestep.check import record
from samestep.check.inside import digest, weights
from samestep.check.inside.draws import Draws
from samestep.check.inside.loaders import Loaders
from samestep.check.inside.patch import around
from samestep.check.record import Digests, Facts, Input, Job, Pass, Step
from samestep.graph import leaves

Call = Callable[..., Any]

_MOST_PASSES = 64  # that keep their own gradients; earlier ones are added into the first
_MOST_CALLS = 256  # forward calls that may wait for a backward pass
_ELEMENTWISE = {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta"}


@dataclass
class _Forward:
    inputs: list[Input]
    noise: int  # the generators' state at its start
    batch_norm: bool = False
    used: bool = False


def _noise() -> int:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return digest.tensor_hash(torch.cat(states))


class Watcher:
    def __init__(self, job: Job, rank: int) -> None:
        self.job, self.rank, self.pid = job, rank, os.getpid()
        self.facts = Facts()
        self.weights = weights.Weights()
        self.loaders = Loaders(lambda: self.taken + 1 + bool(self.step.stepped))
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.step, self.taken = Step(), 0
        self.stepped_by: set[int] = set()
        self.forwards: list[_Forward] = []
        self.draws = Draws()
        self.local: dict[str, np.ndarray] = {}
        self.probes: dict[str, np.ndarray] = {}
        self.hooked: set[str] = set()
        self.batch_norm = self.finished = False
        self.forward_depth = self.backward_depth = self.step_depth = 0

    @property
    def active(self) -> bool:
        return not self.finished and os.getpid() == self.pid  # not in a DataLoader's worker

    def install(self) -> None:
        around("__call__", nn.Module)(self._call)
        around("backward", torch.autograd)(functools.partial(self._backward, "tensors"))
        around("grad", torch.autograd)(functools.partial(self._backward, "outputs"))
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            around(name, nn.utils)(self._clip)
        around("clip_grad_norm_", nn.utils.clip_grad)(self._clip)
        self.loaders.install()
        self.draws.install()

        @around("__init__", Optimizer)
        def _(init: Call, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            self.optimizers[id(optimizer)] = optimizer
            self.draws.noise.clear()  # so far it made weights and data, which are compared anyway

        @around("zero_grad", nn.Module)
        def _(zero_grad: Call, *args: Any, **kwargs: Any) -> None:
            if self.active:
                with self._guard():
                    self._notice_update_by_hand()
            zero_grad(*args, **kwargs)

        @around("update", torch.amp.GradScaler)
        def _(update: Call, scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
            scale = scaler.get_scale()
            update(scaler, *args, **kwargs)
            if scaler.get_scale() < scale:  # it overflowed, and the scaler skipped the update
                self.step, self.stepped_by = Step(), set()

        @around("register_comm_hook", DistributedDataParallel)
        def _(register: Call, ddp: nn.Module, state: object, hook: Call) -> None:
            if "16" in getattr(hook, "__name__", ""):
                self.facts.flags.add("low precision")
            register(ddp, state, hook)

        @around("__exit__", Join)
        def _(leave: Call, join: Join, kind: Any, *args: Any) -> None:
            # Ranks with uneven inputs count steps differently from here on.
            if kind is None and self.active:
                self.facts.flags.add("join")
                self.finish()
                self.job.done_file(self.rank).touch()
                leave(join, kind, *args)
                self._wait()

        @around("__init__", FullyShardedDataParallel)
        def _(*args: Any, **kwargs: Any) -> None:
            self.give_up(
                "FullyShardedDataParallel hides its weights in flat shards; fully_shard can be checked"
            )

    def finish(self, crashed: bool = False) -> None:
        if self.finished:
            return
        self.finished = True
        with self._guard():
            if not crashed:
                self._notice_update_by_hand()
            if self.step.stepped:
                self.step.last = True
                self._write_step()
            record.append(self.job.trace_file(self.rank), self.facts)  # the script's samplers may hang
            self.facts.epochs, self.facts.complete = self.loaders.epochs(), True
        record.append(self.job.trace_file(self.rank), self.facts)

    def give_up(self, reason: str) -> NoReturn:
        self.facts.unsupported = reason
        record.append(self.job.trace_file(self.rank), self.facts)
        os._exit(1)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """An error of ours must not look like the script's, nor be swallowed by it."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.give_up(f"the script could not be observed ({type(error).__name__}: {str(error)[:300]})")

    def _wait(self) -> NoReturn:
        # Not an exit: peers may still be reading what this rank sent.
        while True:
            time.sleep(60)

    def _call(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.backward_depth or not self.active:
            return call(module, *args, **kwargs)
        outermost = self.forward_depth == 0
        forward = None
        with self._guard():
            if outermost:
                self.batch_norm = False
                forward = self._before_forward(module, [args, kwargs])
            if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
                self.batch_norm = True
            if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
                self.facts.flags.add("low precision")
        self.forward_depth += 1
        try:
            output = call(module, *args, **kwargs)
        finally:
            self.forward_depth -= 1
        if forward is not None:
            forward.batch_norm = self.batch_norm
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
                        inputs.append(
                            Input(f"{place}:{tensor.dtype}:{tensor.dim()}", digest.row_hashes(tensor))
                        )
        return _Forward(inputs, _noise())

    def _backward(self, keyword: str, backward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not self.active or torch._C._are_functorch_transforms_active():
            return backward(*args, **kwargs)
        outputs = list(digest.tensors_in(args[0] if args else kwargs.get(keyword)))
        outermost = self.backward_depth == 0  # reentrant checkpointing nests them
        with self._guard():
            if outermost and not self.step_depth:
                self._notice_update_by_hand()
                self._end_step()
            self._track(outputs)
            noise = _noise()
        self.backward_depth += 1
        try:
            result = backward(*args, **kwargs)
        finally:
            self.backward_depth -= 1
        if outermost:
            with self._guard():
                self._end_pass(outputs, noise)
        return result

    def _track(self, outputs: list[torch.Tensor]) -> None:
        optimized = [
            p for each in self.optimizers.values() for group in each.param_groups for p in group["params"]
        ]
        if sharded := [tensor for tensor in optimized if isinstance(tensor, DTensor)]:
            # Autograd sees short-lived gathered copies, so these are read only around the optimizer.
            if "sharded" not in self.facts.flags:
                self.facts.flags.add("sharded")
                models = [each for each in weights.live_modules() if isinstance(each, FSDPModule)]
                if not models or any(tensor.device_mesh.ndim > 1 for tensor in sharded):
                    self.facts.flags.add("tensor parallel")
                if any(each.dtype.itemsize < 4 for each in leaves(outputs)):
                    self.facts.flags.add("low precision")
            return
        found, wanted = leaves(outputs), set(map(id, optimized))
        trained = [each for each in found if isinstance(each, nn.Parameter) or id(each) in wanted]
        if not trained and not optimized and not self.weights.tensors:
            trained = found  # bare tensors, updated by hand
        self._add(trained)
        for name, tensor in self.weights.tensors.items():
            if tensor.requires_grad and name not in self.hooked:
                self.hooked.add(name)
                tensor.register_hook(functools.partial(self._local_gradient, name))

    def _add(self, tensors: list[torch.Tensor]) -> None:
        for name in self.weights.add(tensors):
            tensor = self.weights.tensors[name]
            self.facts.start[name] = digest.digest(tensor)
            if tensor.dtype.itemsize < 4 or _rounds_fp32(tensor):
                self.facts.flags.add("low precision")

    def _local_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self.active:
            with self._guard():
                self.local[name] = self.local.get(name, 0.0) + digest.sketch(gradient)

    def _end_pass(self, outputs: list[torch.Tensor], noise: int) -> None:
        local, self.local = self.local, {}
        if not local and "sharded" not in self.facts.flags:
            return  # a gradient for an input, as in a gradient penalty
        # A hook is lost if its tensor is a view that is then changed in place.
        used = [each for each in self.forwards if each.used] or self.forwards[-1:]
        self.forwards = [each for each in self.forwards if not any(each is other for other in used)]
        scalar = len(outputs) == 1 and outputs[0].numel() == 1
        this = Pass(
            loss=float(digest.picks(outputs[0])[0]) if scalar else None,
            mean=scalar and _is_mean(outputs[0].grad_fn),
            calls=[each.inputs for each in used if each.inputs],
            local=local,
            random=any(each.noise != noise for each in used),
            batch_norm=any(each.batch_norm for each in used),
        )
        passes = self.step.passes
        passes.append(this)
        if len(passes) > _MOST_PASSES:
            oldest = passes[-_MOST_PASSES]
            for name, values in oldest.local.items():
                passes[0].local[name] = passes[0].local.get(name, 0.0) + values
            oldest.local = {}
        self.step.unclipped = {}
        self.draws.move_to(self.step.shuffles, self.step.noise)
        self.loaders.trained({len(each.rows) for call in this.calls for each in call})
        if not self.optimizers and "sharded" not in self.facts.flags and not self.probes:
            self.probes = {name: digest.sketch(self.weights.tensors[name]) for name in local}

    def _notice_update_by_hand(self) -> None:
        if self.optimizers or not self.probes:
            return
        tensors = self.weights.tensors
        if any(digest.sketch(tensors[name]).tobytes() != old.tobytes() for name, old in self.probes.items()):
            self.facts.flags.add("by hand")
            self.probes = {}
            grads = self._gradients(list(tensors.values()))
            self.step.grads = grads if any(each.sketch.any() for each in grads.values()) else {}
            self.step.stepped = self._weights()

    def _clip(self, clip: Call, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if self.active:
            with self._guard():
                if "sharded" in self.facts.flags:
                    self._add(parameters)
                self.step.unclipped = {**self._gradients(parameters), **self.step.unclipped}
                self.step.clip_at = float(
                    args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value", 1))
                )
        return clip(parameters, *args, **kwargs)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self.step_depth += 1
        if self.step_depth > 1 or not self.active:  # an optimizer that wraps another
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with self._guard():
            if callable(closure) and id(optimizer) in self.stepped_by:
                self._end_step()
            if not callable(closure):
                self._read_optimizer(optimizer)
                return None

        def watched() -> Any:
            loss = closure()
            if id(optimizer) not in self.stepped_by:
                with self._guard():
                    self._read_optimizer(optimizer)
            return loss

        return (
            ((args[0], watched, *args[2:]), kwargs)
            if len(args) > 1
            else (args, {**kwargs, "closure": watched})
        )

    def _read_optimizer(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self.stepped_by and not self.step.passes:
            self._end_step()  # a rule that makes gradients without autograd
        self.stepped_by.add(id(optimizer))
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if "sharded" in self.facts.flags or not self.step.passes:
            self._add(parameters)
        step = self.step
        step.grads = {**self._gradients(parameters), **step.grads}
        step.elementwise &= type(getattr(optimizer, "optim", optimizer)).__name__ in _ELEMENTWISE
        step.base_lr += _numbers(optimizer.defaults.get("lr"))
        for group in optimizer.param_groups:
            for key in ("lr", "weight_decay", "momentum", "betas", "eps"):
                step.settings[key] = sorted({*step.settings.get(key, []), *_numbers(group.get(key))})

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.step_depth -= 1
        if self.step_depth == 0 and self.active:
            with self._guard():
                mine = {id(each) for group in optimizer.param_groups for each in group["params"]}
                # With one optimizer for each tensor, reading all of them each time would be quadratic.
                self.step.stepped.update(self._weights(mine if self.step.stepped else None))

    def _gradients(self, tensors: list[torch.Tensor]) -> Digests:
        names = self.weights.names
        return {names[id(t)]: digest.digest(t.grad) for t in tensors if id(t) in names and t.grad is not None}

    def _weights(self, only: set[int] | None = None) -> Digests:
        return {
            name: digest.digest(tensor)
            for name, tensor in self.weights.tensors.items()
            if (tensor.requires_grad or name in self.hooked) and (only is None or id(tensor) in only)
        }

    def _write_step(self) -> None:
        step, self.step, self.stepped_by = self.step, Step(), set()
        step.settled = step.stepped if "sharded" in self.facts.flags else self._weights()
        record.append(self.job.trace_file(self.rank), step)
        if not self.taken:
            record.append(self.job.trace_file(self.rank), self.facts)  # in case this rank is killed
        self.taken += 1

    def _end_step(self) -> None:
        if not self.step.stepped:
            return
        self._write_step()
        if self.taken == self.job.steps:
            self.finish()
            self.job.done_file(self.rank).touch()
            self._wait()


def _is_mean(node: Any, depth: int = 8) -> bool:
    """Does the loss that this autograd node made consist of means, scaled and added?"""
    name = type(node).__name__
    if depth and name.startswith(("Add", "Mul", "Div", "Neg", "ToCopy")):
        return all(_is_mean(each, depth - 1) for each, _ in node.next_functions if each is not None)
    return name.startswith("Mean") or getattr(node, "_saved_reduction", None) == 1


def _numbers(value: Any) -> list[float]:
    values = value if isinstance(value, list | tuple) else [value]
    return [float(each) for each in values if isinstance(each, int | float | np.number | torch.Tensor)]


def _rounds_fp32(weight: torch.Tensor) -> bool:
    if weight.is_cuda:  # convolutions use TF32 by default
        return weight.dim() > 2 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul") == "bf16"
