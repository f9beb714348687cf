"""Buffers that a forward pass changes. Every micro-batch starts from the values that the step began with."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from samestep.errors import UsageError
from samestep.mesh.axis import Axis
from samestep.mesh.tree import tree_sum
from samestep.stepper.tensors import bytes_of, copy_from_first, digest

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _is_statistic(module: nn.Module, key: str) -> bool:
    return isinstance(module, _NormBase) and key in STATISTICS and module._buffers[key] is not None


def statistics_of(model: nn.Module) -> list[Tensor]:
    """The running statistics of all norm layers."""
    modules = model.modules()
    return [
        getattr(module, key) for module in modules for key in module._buffers if _is_statistic(module, key)
    ]


class Buffers:
    """The persistent buffers during one step, whose micro-batches have these numbers of `rows`.

    Running statistics move by the mean of the micro-batches' changes, added along the tree like a gradient.
    No such rule suits every other buffer, so those must be left alike by all micro-batches.
    """

    def __init__(self, model: nn.Module, rows: Sequence[int] = ()) -> None:
        self._rows, self._statistics = rows, statistics_of(model)
        self._starts = [buffer.clone() for buffer in self._statistics]
        self._changes: dict[int, Tensor] = {}  # of the statistics, flat, in each of this rank's micro-batches
        self._others: dict[str, tuple[nn.Module, str, Tensor | None, Tensor | None]] = {}
        for prefix, module in model.named_modules():
            for key, buffer in module._buffers.items():
                kept = key not in module._non_persistent_buffers_set and not getattr(
                    buffer, "is_sparse", False
                )
                if kept and not _is_statistic(module, key):
                    start = None if buffer is None else buffer.detach().clone()
                    self._others[f"{prefix}.{key}".lstrip(".")] = module, key, buffer, start
        # For each micro-batch, the hashes of the other buffers that it changed.
        self._outcomes: list[dict[str, str]] = []
        self._latest: dict[str, Tensor] = {}

    @property
    def others_changed(self) -> bool:
        return any(self._outcomes)

    def note_statistics(self, index: int) -> None:
        """Keep how far a micro-batch has moved them."""
        if self._statistics:
            self._changes[index] = self._moved() * self._rows[index]

    def _moved(self) -> Tensor:
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in self._starts), torch.float32)
        wide = [
            (now.to(dtype) - start.to(dtype) if now.is_floating_point() else (now - start).to(dtype))
            for now, start in zip(self._statistics, self._starts, strict=True)
        ]
        return torch.cat([change.reshape(-1) for change in wide])

    @torch.no_grad()
    def rewind(self) -> None:
        """Note what a micro-batch did to the buffers, and undo it."""
        for buffer, before in zip(self._statistics, self._starts, strict=True):
            buffer.copy_(before)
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
            assert original is not None
            # By value, since neither kernels nor writes through `.data` count as a new version.
            if not torch.equal(bytes_of(now), bytes_of(start)):
                self._latest[name] = now.clone()
            if name in self._latest or now is not original:
                module._buffers[key] = original.copy_(start)
        self._outcomes.append({name: digest([value]) for name, value in self._latest.items()})

    @torch.no_grad()
    def move_statistics(self, world: Axis) -> None:
        """Collective: by the micro-batches' mean change, unless that is not finite."""
        if not self._statistics:
            return
        count, rows, nothing = len(self._rows), sum(self._rows), torch.zeros_like(self._moved())
        # Padded to the longest share of any rank.
        mine = [*self._changes, *[-1] * (-(-count // world.size) - len(self._changes))]
        indices = world.all_gather(torch.tensor(mine)).flatten().tolist()
        changes = world.all_gather(torch.stack([self._changes.get(index, nothing) for index in mine]))
        found = dict(zip(indices, changes.flatten(0, 1), strict=True))
        total = tree_sum(
            {(index, index + 1): found.get(index, nothing) for index in range(count)}, (0, count)
        )
        if not total.isfinite().all():
            return
        sizes = [buffer.numel() for buffer in self._statistics]
        for buffer, change in zip(self._statistics, total.split(sizes), strict=True):
            if buffer.is_floating_point():
                buffer.copy_(buffer + change.view_as(buffer) / rows)
            else:  # rounded up: a step counts even if only some micro-batches used the layer
                buffer += (change.view_as(buffer).long() + rows - 1) // rows

    @torch.no_grad()
    def settle_others(self, world: Axis) -> None:
        """Collective: keep the values that every micro-batch left."""
        first, *rest = [outcome for theirs in world.gather_json(self._outcomes) for outcome in theirs]
        for outcome in rest:
            if odd := sorted(name for name in first | outcome if first.get(name) != outcome.get(name)):
                raise UsageError(
                    f"micro-batches leave different values in the buffer {odd[0]}, and there is no one way to join "
                    "them. Update it outside the function, alike on every rank; or, if the loss does not depend "
                    "on it, register it with persistent=False"
                )
        for name in first:
            buffer = self._others[name][2]
            assert buffer is not None
            if name in self._latest:
                buffer.copy_(self._latest[name])
            copy_from_first(world, buffer)  # for ranks that had no micro-batch
