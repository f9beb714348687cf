"""Buffers that a forward pass changes. Every micro-batch starts from the values that the step began with."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from samestep.engine.tensors import as_bytes, copy_from_first, digest
from samestep.errors import UsageError
from samestep.mesh.axis import Axis
from samestep.mesh.tree import tree_sum

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class _Buffer(NamedTuple):
    module: nn.Module
    key: str
    tensor: Any  # None for a buffer that is registered but unset
    start: Any  # a copy from the beginning of the step


class Buffers:
    """A model's persistent buffers during a step: `begin`, `rewound` around each micro-batch, and `commit`.

    Running statistics move by the mean of the micro-batches' changes, added along the tree like a gradient.
    No such rule suits every other buffer, so those must be left alike by all micro-batches.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self.model = nn.Module() if model is None else model
        self.moved: set[str] = set()  # the buffers that no longer have their first values

    def begin(self, rows: Sequence[int] = ()) -> None:
        """Copy the buffers. `rows` is the size of each of the step's micro-batches."""
        self._rows = rows
        self._statistics: dict[str, _Buffer] = {}
        self._others: dict[str, _Buffer] = {}
        for prefix, module in self.model.named_modules():
            for key, tensor in module._buffers.items():
                if key in module._non_persistent_buffers_set or getattr(tensor, "is_sparse", False):
                    continue
                is_statistic = isinstance(module, _NormBase) and key in STATISTICS and tensor is not None
                start = None if tensor is None else tensor.detach().clone()
                group = self._statistics if is_statistic else self._others
                group[f"{prefix}.{key}".lstrip(".")] = _Buffer(module, key, tensor, start)
        self._versions = [(name, weight, weight._version) for name, weight in self.model.named_parameters()]
        self._changes: dict[int, Tensor] = {}  # of the statistics, flat, in each of this rank's micro-batches
        self._outcomes: list[
            dict[str, str]
        ] = []  # for each micro-batch, hashes of the others that it changed
        self._latest: dict[str, Tensor] = {}  # those that the last micro-batch changed, as it left them

    @contextlib.contextmanager
    def rewound(self, index: int | None = None) -> Iterator[None]:
        """Undo what the block does to the buffers. If it is micro-batch `index`, record that for `commit`."""
        try:
            yield
            if index is not None and self._statistics:
                self._changes[index] = self._change_of_statistics() * self._rows[index]
        finally:
            self._rewind()
        if index is not None:
            self._outcomes.append({name: digest([value]) for name, value in self._latest.items()})
        if changed := [name for name, weight, version in self._versions if weight._version != version]:
            raise UsageError(
                f"{changed[0]} was changed in place during a micro-batch, as by an Embedding's max_norm, so it "
                "would depend on what each rank has seen. Change it after the optimizer's step instead"
            )

    def _change_of_statistics(self) -> Tensor:
        statistics, changes = self._statistics.values(), []
        dtype = functools.reduce(
            torch.promote_types, (each.start.dtype for each in statistics), torch.float32
        )
        for _, _, now, start in statistics:
            change = now.to(dtype) - start.to(dtype) if now.is_floating_point() else (now - start).to(dtype)
            changes.append(change.reshape(-1))
        return torch.cat(changes)

    @torch.no_grad()
    def _rewind(self) -> None:
        for statistic in self._statistics.values():
            statistic.tensor.copy_(statistic.start)
        self._latest = {}
        for name, (module, key, original, start) in self._others.items():
            now = module._buffers.get(key)
            if now is None and start is None:
                continue
            if now is None or start is None or (now.shape, now.dtype) != (start.shape, start.dtype):
                raise UsageError(
                    f"the buffer {name} changed its shape or type in a micro-batch, so it would depend on what each "
                    "rank has seen. If it is only a cache, register it with persistent=False"
                )
            # By value, since neither kernels nor writes through `.data` count as a new version.
            if not torch.equal(as_bytes(now), as_bytes(start)):
                self._latest[name] = now.clone()
            if name in self._latest or now is not original:
                module._buffers[key] = original.copy_(start)

    @torch.no_grad()
    def commit(self, world: Axis) -> None:
        """Collective: move the buffers once, for the whole step."""
        if self._others:
            self._commit_others(world)
        if self._statistics:
            self._commit_statistics(world)

    def _commit_statistics(self, world: Axis) -> None:
        """Apply the mean change over all ranks' micro-batches, unless it is not finite."""
        count, rows, nothing = (
            len(self._rows),
            sum(self._rows),
            torch.zeros_like(self._change_of_statistics()),
        )
        padding = [-1] * (-(-count // world.size) - len(self._changes))  # to the longest share of any rank
        mine = [*self._changes, *padding]
        indices = world.all_gather(torch.tensor(mine)).flatten().tolist()
        changes = world.all_gather(torch.stack([self._changes.get(index, nothing) for index in mine]))
        found = dict(zip(indices, changes.flatten(0, 1), strict=True))
        total = tree_sum(
            {(index, index + 1): found.get(index, nothing) for index in range(count)}, (0, count)
        )
        if not total.isfinite().all():
            return
        buffers = [each.tensor for each in self._statistics.values()]
        for buffer, change in zip(buffers, total.split([each.numel() for each in buffers]), strict=True):
            if buffer.is_floating_point():
                buffer.copy_(buffer + change.view_as(buffer) / rows)
            else:  # rounded up: a step counts even if only some micro-batches used the layer
                buffer += (change.view_as(buffer).long() + rows - 1) // rows
        if total.any():
            self.moved.update(self._statistics)

    def _commit_others(self, world: Axis) -> None:
        """Keep the values that every micro-batch left."""
        first, *rest = [outcome for theirs in world.gather_json(self._outcomes) for outcome in theirs]
        for outcome in rest:
            if odd := sorted(name for name in first | outcome if first.get(name) != outcome.get(name)):
                raise UsageError(
                    f"micro-batches leave different values in the buffer {odd[0]}, and there is no one way to join "
                    "them. Update it outside the forward pass, alike on every rank; or, if the loss does not "
                    "depend on it, register it with persistent=False"
                )
        for name in first:
            buffer = self._others[name].tensor
            if name in self._latest:
                buffer.copy_(self._latest[name])
            copy_from_first(world, buffer)  # for ranks that had no micro-batch
        self.moved.update(first)

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the buffers that have moved, in name order. The model's constructor makes the rest again."""
        return {name: self.model.get_buffer(name).detach().clone() for name in sorted(self.moved)}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, value in state.items():
            self.model.get_buffer(name).copy_(value)
        self.moved = set(state)


def keep_statistics_in_fp32(model: nn.Module) -> None:
    """Let norm layers keep fp32 running statistics beside bf16 weights. In bf16, a slow average would stall."""
    for module in model.modules():
        if isinstance(module, _NormBase) and module.running_mean is not None:
            for statistic in (module.running_mean, module.running_var):
                if statistic is not None and statistic.dtype == torch.bfloat16:
                    statistic.data = statistic.float()
            module.register_forward_pre_hook(_widen_gains)
            module.register_forward_hook(_restore_gains, always_call=True)


def _widen_gains(module: Any, *_: Any) -> None:
    """The kernel wants the gain and the bias in the statistics' type. An attribute hides a parameter of its name."""
    for name, parameter in module._parameters.items():
        if parameter is not None:
            vars(module)[name] = parameter.to(module.running_mean.dtype)


def _restore_gains(module: nn.Module, *_: Any) -> None:
    for name in module._parameters:
        vars(module).pop(name, None)
