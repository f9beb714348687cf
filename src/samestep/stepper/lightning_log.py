"""A LightningModule's `self.log`, when `training_step` runs once for each micro-batch."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric

from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.objectives.function import number
from samestep.stepper.dropin import from_rank

REDUCTIONS: dict[str, Any] = {"sum": sum, "min": min, "max": max}  # beside the mean
State = list[dict[str, Any]]  # of a Metric, and of each Metric inside it


class StepLog:
    """Collects the micro-batches' calls of `self.log`, and makes one call for the whole batch on every rank."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._calls: list[dict[str, Any]] = []
        self._copies: dict[str, Metric] = {}  # by path in the module, for computing one step's value
        self._inputs: dict[int, Any] = {}  # by a Metric's id, the arguments of its last call
        self._states: list[tuple[str, State]] = []  # of those copies, after one micro-batch each

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Around one step's micro-batches."""

        def keep_inputs(metric: Any, args: Any, kwargs: Any) -> None:
            self._inputs[id(metric)] = args, kwargs

        self._calls, self._states = [], []
        with patch.object(self.module, "log", self._note), contextlib.ExitStack() as hooks:
            for metric in _metrics_in(self.module):
                hooks.enter_context(metric.register_forward_pre_hook(keep_inputs, with_kwargs=True))
            yield

    def _note(self, name: str, value: Any, prog_bar: bool = False, **options: Any) -> None:
        reduction = options.get("reduce_fx", "mean")
        options |= {"prog_bar": prog_bar, "reduce_fx": getattr(reduction, "__name__", reduction)}
        options |= {"sync_dist": True, "sync_dist_group": None, "rank_zero_only": False}
        if isinstance(value, Metric):
            path = next((path for path, each in self.module.named_modules() if each is value), None)
            if (path := options.get("metric_attribute") or path) is None:
                raise UsageError(f"the Metric logged as {name} must be an attribute of the module")
            if options.get("on_step") is not False and id(value) in self._inputs:
                self._states.append((path, self._state_after(path, *self._inputs.pop(id(value)))))
            value = path
        else:
            value = number(f"the value logged as {name}", value)
        size = options.pop("batch_size", None)
        weight = None if size is None else float(size)
        self._calls.append({"name": name, "value": value, "options": options, "weight": weight})

    def end_micro_batch(self, count: float) -> None:
        """Give the values that were logged without a batch_size the weight of their micro-batch's loss."""
        self._inputs.clear()
        for call in self._calls:
            if call["weight"] is None:
                call["weight"] = count

    def replay(self, mesh: Mesh) -> None:
        """Collective: log each name once, with its value for the whole batch."""
        by_name: dict[str, list[dict[str, Any]]] = defaultdict(list)
        everyones = mesh.world.gather_json((self._calls, bool(self._states)))
        for calls, _ in everyones:
            for call in calls:
                if call["weight"]:
                    by_name[call["name"]].append(call)
        states: dict[str, list[State]] = defaultdict(list)
        for rank, (_, has_states) in enumerate(everyones):
            if has_states:
                for path, state in from_rank(mesh, rank, self._states):
                    states[path].append(state)
        for path, parts in states.items():  # Lightning logs a Metric's `_forward_cache` as the step's value
            self.module.get_submodule(path)._forward_cache = self._value_of(path, parts)

        for name, calls in by_name.items():
            values, options = [call["value"] for call in calls], calls[0]["options"]
            weight = math.fsum(call["weight"] for call in calls)
            if isinstance(values[0], str):
                value = self.module.get_submodule(values[0])
            elif options["reduce_fx"] in REDUCTIONS:
                value = REDUCTIONS[options["reduce_fx"]](values)
            else:
                value = sum(call["value"] * call["weight"] for call in calls) / weight
            self.module.log(name, value, batch_size=weight, **options)

    def _empty_copy(self, path: str) -> Metric:
        if path not in self._copies:
            original = self.module.get_submodule(path)
            held = tree_leaves([vars(metric) for metric in _metrics_in(original)])
            # A tensor that is part of a graph cannot be copied.
            detached = {id(each): each.detach() for each in held if isinstance(each, Tensor) and each.grad_fn}
            self._copies[path] = deepcopy(original, detached)
        for metric in _metrics_in(self._copies[path]):
            # Not by `reset` alone, which would empty the lists of a state that has been kept.
            vars(metric).update(
                {name: [] for name, default in metric._defaults.items() if isinstance(default, list)}
            )
            metric.reset()
            metric.distributed_available_fn = bool  # so that it never syncs
        return self._copies[path]

    @torch.no_grad()
    def _state_after(self, path: str, args: Any, kwargs: Any) -> State:
        """The state that one micro-batch alone gives a Metric."""
        copy = self._empty_copy(path)
        copy.update(*args, **kwargs)
        return [metric.metric_state for metric in _metrics_in(copy)]

    def _value_of(self, path: str, parts: list[State]) -> Any:
        """Join the micro-batches' states as torchmetrics joins those of ranks, and compute the Metric."""
        copy = self._empty_copy(path)
        for metric, states in zip(_metrics_in(copy), zip(*parts, strict=True), strict=True):
            for name, reduce in metric._reductions.items():
                values = [state[name] for state in states]
                joined = [*itertools.chain(*values)] if isinstance(values[0], list) else torch.stack(values)
                setattr(metric, name, reduce(joined) if reduce and len(joined) else joined)
            metric._update_count = 1
        return copy.compute()


def _metrics_in(module: torch.nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, Metric)]
