"""A user's gradients on their way through the reducer and back into `.grad`."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.zero1 import LocalReducer
from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Partition
from samestep.mesh.shard import Shard
from samestep.stepper import checks
from samestep.stepper.buffers import Buffers
from samestep.stepper.evaluation import Row, means
from samestep.stepper.tensors import as_real

DENSE = math.inf  # as a count of sparse dims, so that the largest wins: sparse plus dense is dense


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad and p.numel()}


class Gradients:
    """For one set of trainable parameters. Making it and calling `compute` are collective."""

    def __init__(self, mesh: Mesh, model: nn.Module, micro_batches: int) -> None:
        self.mesh, self.model = mesh, model
        parameters = trainable(model)
        if not parameters:
            raise UsageError("every parameter of the model is frozen; set requires_grad on those to train")
        # The reducer sees stand-ins, so that complex gradients and running statistics pass as real gradients.
        self._carriers = [as_real(parameter.detach()) for parameter in parameters.values()]
        statistics = Buffers(model).statistics
        dtypes = [tensor.dtype for tensor in (*self._carriers, *statistics)]
        self._wide = functools.reduce(torch.promote_types, dtypes, torch.float32)
        length = max(1, sum(buffer.numel() for buffer in statistics))
        self._carriers.append(torch.zeros(length, dtype=self._wide, device=mesh.device))
        names = [*parameters, "running statistics"]
        shards = [Shard(name, tuple(each.shape)) for name, each in zip(names, self._carriers, strict=True)]
        partition = Partition(shards, mesh.size)
        self._parts = partition.computed(mesh.rank)
        carriers: Any = self._carriers
        self._reducer = LocalReducer(mesh, partition, carriers, micro_batches, sums=2)
        self._graph_checked = False
        self._metrics: list[Row] = []
        self._sparse_dims: list[float] = []
        self._present: dict[int, Tensor] = {}  # for sparse gradients, which indices have an entry

    def compute(
        self, run: Callable[[int], Any], rows: list[int], scaled: bool
    ) -> tuple[float, dict[str, float]]:
        """Set `.grad` from `run(index)` over micro-batches of these sizes. Returns the mean loss and metrics.

        If anything is not finite, the loss is NaN and there are no gradients. But a loss that was `scaled` by a
        GradScaler is returned as it is, with gradients that tell the scaler to skip the step.
        """
        parameters, buffers = trainable(self.model), Buffers(self.model)
        self._sparse_dims, self._present, self._metrics = [0] * len(parameters), {}, []
        self.model.zero_grad()
        for carrier in self._carriers:  # an error may have left some
            carrier.grad = None
        versions = [(name, p, p._version) for name, p in self.model.named_parameters()]

        def leaf(index: int) -> tuple[float, float]:
            if not rows[index]:
                return 0.0, 0.0
            try:
                sums = self._differentiate(run(index), parameters)
                if buffers.statistics:
                    self._carriers[-1].grad = buffers.changes(self._wide) * rows[index]
            finally:
                buffers.rewind()
            if changed := [name for name, parameter, version in versions if parameter._version != version]:
                raise UsageError(
                    f"{changed[0]} was changed in place during a micro-batch, as by an Embedding's max_norm, so it "
                    "would depend on what each rank has seen. Change it after the optimizer's step instead"
                )
            return sums

        self._reducer.accumulate(leaf)
        reduced = self._reducer.reduce([buffers.others_changed, bool(self._metrics), *self._sparse_dims])
        (loss, count), (others_changed, has_metrics, *sparse_dims) = (
            reduced.totals.tolist(),
            map(max, zip(*reduced.flags, strict=True)),
        )
        metrics: Any = means(self.mesh, self._metrics) if has_metrics else {}
        if count and not any(reduced.touched[:-1]):
            raise UsageError(
                "no parameter got a gradient. Return the loss as a tensor that is attached to the graph, without "
                "item(), detach() or no_grad(), or return the gradients as a third result"
            )
        *sums, moved = (part.values(reduced.gradient).view(part.shard.shape) for part in self._parts)
        finite = [moved.isfinite().all()]
        for place, parameter in enumerate(parameters.values()):
            if reduced.touched[place]:
                # With the parameter's own strides, which fused optimizers rely on.
                mean = torch.empty_like(parameter)
                finite.append(as_real(mean).copy_(sums[place].div_(count)).isfinite().all())
                dims = sparse_dims[place]
                parameter.grad = mean if dims == DENSE else self._sparse(place, mean, int(dims))
        # Every rank holds the same numbers, so all skip together.
        if not (math.isfinite(loss) and torch.stack(finite).all()) or (scaled and not count):
            for parameter in parameters.values():
                parameter.grad = torch.full_like(parameter, math.nan) if scaled else None
            return loss / (count or 1) if scaled else math.nan, metrics
        if others_changed:
            buffers.settle_others(self.mesh.world)
        if buffers.statistics:
            buffers.move_statistics(moved, sum(rows))
        return loss / count if count else 0.0, metrics

    def _differentiate(self, result: Any, parameters: dict[str, nn.Parameter]) -> tuple[float, float]:
        """Hand one micro-batch's gradients to the stand-ins, and return its loss and count."""
        loss, count, given = checks.unpack(result)
        if any(parameter.grad is not None for parameter in parameters.values()):
            raise UsageError(
                "the function filled `.grad` itself. Leave backward() to the Stepper, or return the gradients "
                "as a third result"
            )
        if isinstance(loss, Mapping):
            if "loss" not in loss:
                raise UsageError(
                    f'a dict of sums must have the one to train on under "loss", but has {[*loss]}'
                )
            self._metrics.append((checks.numbers_in(loss if count else dict.fromkeys(loss, 0)), count))
            loss = loss["loss"]
        total = checks.number("the loss", loss)
        if not count:  # its loss may be 0 × the NaN that a mean of nothing is
            return 0.0, 0.0
        if given is not None:
            self._assign(given)
        elif isinstance(loss, Tensor) and loss.requires_grad:
            if not self._graph_checked:
                checks.require_own_parameters(loss, self.model)
                self._graph_checked = True
            loss.backward()
        for place, parameter in enumerate(parameters.values()):
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if gradient.is_sparse:
                gradient = gradient.coalesce()
                self._presence(place, gradient, gradient.sparse_dim())[tuple(gradient.indices())] = True
            dims = gradient.sparse_dim() if gradient.is_sparse else DENSE
            self._sparse_dims[place] = max(self._sparse_dims[place], dims)
            self._carriers[place].grad = as_real(gradient).to(self._carriers[place].dtype)
        return total, count

    def _assign(self, given: Mapping[Any, Any]) -> None:
        known = dict(self.model.named_parameters(remove_duplicate=False))
        for name, gradient in given.items():
            if name not in known:
                raise UsageError(
                    f"a gradient was returned for {name!r}, which is not a name in the model's named_parameters()"
                )
            parameter = known[name]
            if gradient is None or not parameter.requires_grad:
                continue
            if not isinstance(gradient, Tensor) or gradient.shape != parameter.shape:
                what = tuple(gradient.shape) if isinstance(gradient, Tensor) else type(gradient).__name__
                raise UsageError(
                    f"the gradient of {name} must be a tensor of shape {tuple(parameter.shape)}, not {what}"
                )
            gradient = gradient.detach().to(parameter)
            # A tied parameter may be given a gradient under each of its names.
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    def _presence(self, place: int, like: Tensor, dims: int) -> Tensor:
        if place not in self._present:
            self._present[place] = torch.zeros(like.shape[:dims], dtype=torch.bool, device=like.device)
        return self._present[place]

    def _sparse(self, place: int, mean: Tensor, dims: int) -> Tensor:
        """Collective: sparse again. An entry that sums to zero stays, since SparseAdam steps on it."""
        present = self.mesh.world.all_gather(self._presence(place, mean, dims)).any(0)
        return torch.sparse_coo_tensor(
            present.nonzero().T, mean[present], mean.shape, is_coalesced=True, check_invariants=False
        )
