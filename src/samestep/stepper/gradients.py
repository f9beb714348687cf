"""For a user who keeps the optimizer: the engine adds the gradients, and their mean is left in `.grad`."""

import math

import torch
from torch import Tensor, nn

from samestep.engine.accumulator import Accumulator
from samestep.engine.objective import Sums
from samestep.engine.tensors import as_real
from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Partition
from samestep.mesh.shard import Shard
from samestep.objectives.function import FunctionObjective, Samples, require_gradients
from samestep.stepper.feed import Feed
from samestep.stepper.model import trainable

DENSE = math.inf  # as a count of sparse dims, so that the largest wins: sparse plus dense is dense


def _marks(parameters: dict[str, nn.Parameter]) -> list[tuple[int, torch.dtype, torch.Size]]:
    return [(id(parameter), parameter.dtype, parameter.shape) for parameter in parameters.values()]


class _RealGradients(FunctionObjective):
    """Hands the gradients to real stand-ins, so that complex ones pass too, and notes which were sparse."""

    def __init__(self, model: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__(model, parameters)
        self.stand_ins = [as_real(parameter.detach()) for parameter in parameters.values()]

    def prepare(self, step: int) -> None:
        super().prepare(step)
        self.sparse_dims: list[float] = [0] * len(self.parameters)
        self._present: dict[int, Tensor] = {}  # for sparse gradients, which indices have an entry
        for stand_in in self.stand_ins:  # an error may have left some
            stand_in.grad = None

    def gradients(self, batch: Samples) -> Sums:
        sums = super().gradients(batch)
        for place, parameter in enumerate(self.parameters.values()):
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if gradient.is_sparse:
                gradient = gradient.coalesce()
                self.presence(place, gradient, gradient.sparse_dim())[tuple(gradient.indices())] = True
            dims = gradient.sparse_dim() if gradient.is_sparse else DENSE
            self.sparse_dims[place] = max(self.sparse_dims[place], dims)
            self.stand_ins[place].grad = as_real(gradient).to(self.stand_ins[place].dtype)
        return sums

    def presence(self, place: int, like: Tensor, dims: int) -> Tensor:
        if place not in self._present:
            self._present[place] = torch.zeros(like.shape[:dims], dtype=torch.bool, device=like.device)
        return self._present[place]


class Gradients:
    """For one set of trainable parameters. Making it and calling `compute` are collective."""

    def __init__(self, mesh: Mesh, model: nn.Module, feed: Feed) -> None:
        self.mesh, self.parameters = mesh, trainable(model)
        if not self.parameters:
            raise UsageError("every parameter of the model is frozen; set requires_grad on those to train")
        self._marks = _marks(self.parameters)
        self.objective = _RealGradients(model, self.parameters)
        stand_ins = self.objective.stand_ins
        shards = [
            Shard(name, tuple(each.shape)) for name, each in zip(self.parameters, stand_ins, strict=True)
        ]
        self.accumulator = Accumulator(
            mesh, Partition(shards, mesh.size), stand_ins, self.objective, feed, seed=feed.source.seed
        )

    def fits(self, model: nn.Module) -> bool:
        """Whether the model still trains the same parameters, with the same shapes and types."""
        now = trainable(model)
        return [*now] == [*self.parameters] and self._marks == _marks(now)

    def compute(self, step: int, scaled: bool) -> tuple[float, dict[str, float]]:
        """Set each `.grad`, and return the mean loss and metrics.

        If anything is not finite, the loss is NaN and there are no gradients. But a loss that was `scaled` by a
        GradScaler is returned as it is, with gradients that tell the scaler to skip the step.
        """
        self.accumulator.accumulate(step)
        reduced = self.accumulator.reducer.reduce([self.objective.has_metrics, *self.objective.sparse_dims])
        loss, count = reduced.totals.tolist()
        votes = [max(column) for column in zip(*reduced.votes, strict=True)]
        require_gradients(count, reduced.touched)

        extremes = [torch.zeros((), device=self.mesh.device)]
        parts, sparse_dims = self.accumulator.reducer.parts, votes[1:]
        for place, parameter in enumerate(self.parameters.values()):
            if reduced.touched[place]:
                # With the parameter's own strides, which fused optimizers rely on.
                mean, total = torch.empty_like(parameter), parts[place].values(reduced.gradient)
                extremes += torch.div(
                    total.view(parts[place].shard.shape), count, out=as_real(mean)
                ).aminmax()
                dims = sparse_dims[place]
                parameter.grad = mean if dims == DENSE else self._sparse(place, mean, int(dims))
        # Every rank holds the same numbers, so all skip together.
        finite = math.isfinite(loss) and torch.stack(extremes).isfinite().all()
        skipped = not finite or (scaled and not count)
        if skipped:
            for parameter in self.parameters.values():
                parameter.grad = torch.full_like(parameter, math.nan) if scaled else None
        else:
            self.accumulator.buffers.commit(self.mesh.world)
        metrics = self.objective.finish(self.mesh.world, step) if votes[0] else {}
        return math.nan if skipped and not scaled else loss / (count or 1), metrics

    def _sparse(self, place: int, mean: Tensor, dims: int) -> Tensor:
        """Collective: sparse again. An entry that sums to zero stays, since SparseAdam steps on it."""
        present = self.mesh.world.all_gather(self.objective.presence(place, mean, dims)).any(0)
        return torch.sparse_coo_tensor(
            present.nonzero().T, mean[present], mean.shape, is_coalesced=True, check_invariants=False
        )
