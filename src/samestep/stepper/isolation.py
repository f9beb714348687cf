"""Keeps a user's function from depending on which rank runs it, and on what that rank ran before.

Two things break that: a collective, whose result depends on what the other ranks are running at the
moment, and state outside the model that one micro-batch leaves for the next.
"""

import contextlib
import functools
import random
import threading
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.module import _global_forward_pre_hooks

from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.stepper.tensors import bytes_of

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
PLAIN = {bool, str, dict, set, OrderedDict, type(None)}
INTO_THE_MODEL = (
    "Keep that module in eval mode, or put it in the Stepper's model, frozen with requires_grad_(False), "
    "where its buffers move once a step"
)


@functools.cache
def _collectives() -> list[str]:
    """The operators under every collective, however it is imported or wrapped."""
    names = torch._C._dispatch_get_all_op_names()
    return [name[6:] for name in names if name.startswith("c10d::") and name != "c10d::check_for_nan"]


@contextlib.contextmanager
def no_collectives(mesh: Mesh) -> Iterator[None]:
    """Refuse the user's collectives before they start, since ranks with fewer micro-batches would never join."""
    if mesh.size == 1:
        yield
        return
    caller, key = threading.get_ident(), torch.DispatchKey.BackendSelect

    def guard(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        # On a GPU, the backward pass has a thread of its own. Other threads are no part of the function.
        inside = threading.get_ident() == caller or torch._C._current_graph_task_id() >= 0
        if inside and group is not mesh.world.group and group.size() > 1:
            raise UsageError(
                f"the function calls a collective ({name.strip('_')}), whose result depends on which micro-batches "
                "the other ranks are running. Remove it: the Stepper adds sums and counts over all ranks, and "
                "negatives must come from the micro-batch itself"
            )
        return getattr(torch.ops.c10d, name).default.redispatch(keys.remove(key), *args, **kwargs)

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in _collectives():
            library.impl(name, functools.partial(guard, name), key.name, with_keyset=True)
        yield


def variables_of(function: Any, depth: int = 2) -> dict[str, Any]:
    """What a function refers to by name, and what the user's functions among those refer to."""
    if isinstance(function, functools.partial):
        given = {f"argument {place}": value for place, value in enumerate(function.args)}
        return variables_of(function.func, depth) | given | function.keywords
    if isinstance(function, types.MethodType):
        return variables_of(function.__func__, depth) | getattr(function.__self__, "__dict__", {})
    if not isinstance(function, types.FunctionType):
        return dict(getattr(function, "__dict__", {}))
    code, scope = function.__code__, function.__globals__
    found = {name: scope[name] for name in code.co_names if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    for value in [*found.values()] if depth else ():
        if type(value) is types.FunctionType and value.__globals__ is scope:
            found = variables_of(value, depth - 1) | found
    return found


def _draws(generator: Any) -> tuple[int | None, Any]:
    """A generator's seed, where it is known, and its state."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed(), generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return None, repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return None, [np.asarray(part).tobytes() for part in generator.get_state()]
    return None, isinstance(generator, random.SystemRandom) or generator.getstate()


class OutsideState:
    """Notices state that micro-batches change and that `Buffers` does not put back.

    Buffers and weights of other modules, and private generators, are refused. A loose tensor or number gets a
    warning, since it may be a cache or a running total that the loss never reads.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._drifted: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # norm layers that ran in train mode
        self._mentioned: set[str] = set()
        self._seen: dict[int, nn.Module] = {}
        self._norms: set[int] = set()  # ids of those outside the model that keep running statistics
        self._watched: list[tuple[nn.Module, str, Tensor | int]] = []  # a buffer's copy or a weight's version
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")

    @contextlib.contextmanager
    def watching(self, function: Any, warn: Callable[[str], None]) -> Iterator[None]:
        """Check what `function` changes within the block."""
        self._seen, self._watched = {id(module): module for module in self._model.modules()}, []
        self._norms = set()
        for value in variables_of(function).values():
            if isinstance(value, nn.Module):
                self._watch(value)
        modules, drifted = [*self._seen.values()], len(self._drifted)
        before = _loose_state(function, modules)
        # Under a fixed key, since a new one each step would make compiled modules compile again.
        _global_forward_pre_hooks[-1] = self._before_forward
        try:
            yield
        finally:
            _global_forward_pre_hooks.pop(-1, None)
        self._check_modules()
        if len(self._drifted) > drifted:
            warn(
                "a norm layer outside the Stepper's model runs in train mode, so its running statistics follow "
                f"each rank's own micro-batches. {INTO_THE_MODEL}"
            )
        for (owner, name), (value, mark) in _loose_state(function, modules).items():
            old, old_mark = before.get((owner, name), (value, mark))
            if not isinstance(value, GENERATORS):
                if mark != old_mark and name not in self._mentioned:
                    self._mentioned.add(name)
                    warn(
                        f"micro-batches change {name}, so each rank has its own. If the loss reads it, the bits "
                        "depend on the ranks: update it outside the function. To total a metric, return it"
                    )
            elif value is old and mark[0] == old_mark[0] and mark != old_mark:
                raise UsageError(
                    f"the function draws from the generator {name}, so its noise depends on what each rank drew "
                    "before. Draw from the global generators of torch, numpy.random or random instead"
                )

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if id(module) not in self._seen:
            self._watch(module)
        if id(module) in self._norms and module.training:
            self._drifted.add(module)
        elif id(module) in self._norms and module in self._drifted:
            raise UsageError(
                f"the function reads the buffer running_mean of a {type(module).__name__} outside the Stepper's "
                f"model, which has followed this rank's own micro-batches in train mode. {INTO_THE_MODEL}"
            )

    def _watch(self, outside: nn.Module) -> None:
        for module in outside.modules():
            if id(module) not in self._seen:
                self._seen[id(module)] = module
                if isinstance(module, _NormBase) and module.track_running_stats:
                    self._norms.add(id(module))
                for name, buffer in module._buffers.items():
                    if buffer is not None and name not in module._non_persistent_buffers_set:
                        self._watched.append((module, name, bytes_of(buffer).clone()))
                for name, weight in module.named_parameters(recurse=False):
                    self._watched.append((module, name, _version(weight)))

    def _check_modules(self) -> None:
        watched, self._watched, self._seen = self._watched, [], {}
        for module, name, before in watched:
            now = getattr(module, name)
            if isinstance(before, int):
                kind, same = "weight", _version(now) == before
            else:
                kind, same = "buffer", now is not None and bytes_of(now).equal(before)
            if not same and isinstance(module, _NormBase) and kind == "buffer":
                self._drifted.add(module)  # harmless until it is read in eval mode
            elif not same:
                raise UsageError(
                    f"the function changes the {kind} {name} of a {type(module).__name__} outside the Stepper's "
                    "model, so it would follow each rank's own micro-batches. Change it outside the function, "
                    "alike on every rank"
                )


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _loose_state(function: Any, modules: list[nn.Module]) -> dict[tuple[int, str], tuple[Any, Any]]:
    """Numbers, tensors and generators in variables, attributes and non-persistent buffers, each with a mark."""
    owners: list[tuple[int, str, Any]] = [(0, "", variables_of(function).items())]
    for module in modules:
        if not hasattr(module, "_reductions"):  # torchmetrics joins its own state
            caches = [(name, module._buffers.get(name)) for name in module._non_persistent_buffers_set]
            owners.append((id(module), f"{type(module).__name__}.", chain(vars(module).items(), caches)))
    found: dict[tuple[int, str], tuple[Any, Any]] = {}
    for owner, prefix, items in owners:
        for name, value in items:
            if (kind := type(value)) in PLAIN:  # nearly all, so they are ruled out first
                continue
            if kind in (int, float):
                found[owner, prefix + name] = value, repr(value)
            elif issubclass(kind, Tensor) and value.grad_fn is None:  # else a result kept within one pass
                found[owner, prefix + name] = value, (id(value), _version(value))
            elif issubclass(kind, GENERATORS) and value is not torch.default_generator:
                found[owner, prefix + name] = value, _draws(value)
    return found
