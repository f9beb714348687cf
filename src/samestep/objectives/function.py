"""A user's function, from a micro-batch to (sum, count), as the engine's objective."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import register_dataclass

from samestep.data.micro_batches import MicroBatch
from samestep.engine.objective import Objective, Sums
from samestep.errors import UsageError
from samestep.graph import leaves
from samestep.mesh.axis import Axis
from samestep.mesh.tree import tree_sum

METRIC = "sum of "  # before a user's own name for a sum, which may be "targets"


@dataclass(frozen=True)
class Samples:
    """One micro-batch of a user's dataset, and where it stands."""

    collated: Any
    rows: int
    step: int = 0  # from 0
    index: int = 0
    first_row: int = 0


register_dataclass(Samples)


class FunctionObjective(Objective[Samples]):
    """Calls `function`, which the user may change at each step, and keeps the metrics that it returns.

    `parameters` are the trained ones. In place of a function there may be an `Objective` on (inputs, targets).
    """

    foreign = True

    def __init__(
        self, model: nn.Module, parameters: dict[str, nn.Parameter], single_backward: bool = False
    ) -> None:
        self.model, self.parameters, self.single_backward = model, parameters, single_backward
        self.function: Any = None
        self.running: Samples | None = None  # the micro-batch that `function` was last given
        self._graph_checked = False

    def prepare(self, step: int) -> None:
        if isinstance(self.function, Objective):
            require_own_parameters(self.function.model.parameters(), self.model)
        self._metrics: list[tuple[int, dict[str, float]]] = []  # a micro-batch's index, and its sums
        for parameter in self.model.parameters():
            parameter.grad = None

    def gradients(self, batch: Samples) -> Sums:
        self.running = batch
        by_objective = isinstance(self.function, Objective)
        loss, count = self._by_objective(batch) if by_objective else self._by_function(batch)
        return {"loss": loss, "targets": count}

    def evaluate(self, batch: Samples) -> dict[str, float]:
        self.running = batch
        sums, count, _ = unpack(self.function(batch.collated))
        if not count:  # its sum may be 0 × the NaN that a mean of nothing is
            return {}
        if isinstance(sums, Mapping):
            return _metrics_in(sums) | {"targets": count}
        return {"loss": number("the sum", sums), "targets": count}

    def finish(self, world: Axis, step: int) -> dict[str, float]:
        """Collective: add all ranks' metrics along the tree, and return their means by the user's names."""
        everyones = world.gather_json(self._metrics)
        rows = [sums for _, sums in sorted(row for theirs in everyones for row in theirs)]
        totals = {
            name: tree_sum({(i, i + 1): sums.get(name, 0.0) for i, sums in enumerate(rows)}, (0, len(rows)))
            for name in dict.fromkeys(name for sums in rows for name in sums)
        }
        if isinstance(self.function, Objective):
            self.function.finish_step(step + 1, totals)
        return means_of(totals)

    @property
    def has_metrics(self) -> bool:
        """Whether this rank has anything for `finish`."""
        return bool(self._metrics)

    def _by_objective(self, batch: Samples) -> tuple[float, float]:
        """An `Objective` fills `.grad` itself, and counts steps from 1."""
        if not (isinstance(batch.collated, list | tuple) and len(batch.collated) == 2):
            raise UsageError(
                f"{type(self.function).__name__} needs each micro-batch to be a pair (inputs, targets), "
                f"not a {type(batch.collated).__name__}"
            )
        inputs, targets = batch.collated
        given = self.function.gradients(
            MicroBatch(inputs, targets, batch.step + 1, batch.index, batch.first_row)
        )
        sums = {name: number(name, given.get(name, 0.0)) for name in self.function.sums}
        self._metrics.append((batch.index, sums))
        return sums["loss"], sums["targets"]

    def _by_function(self, batch: Samples) -> tuple[Tensor | float, float]:
        loss, count, given = unpack(self.function(batch.collated))
        if any(parameter.grad is not None for parameter in self.parameters.values()):
            raise UsageError(
                "the function filled `.grad` itself. Leave backward() to the Stepper, or return the gradients "
                "as a third result"
            )
        if isinstance(loss, Mapping):
            if "loss" not in loss:
                raise UsageError(
                    f'a dict of sums must have the one to train on under "loss", but has {[*loss]}'
                )
            sums = _metrics_in(loss if count else dict.fromkeys(loss, 0))
            self._metrics.append((batch.index, sums | {"targets": count}))
            loss = loss["loss"]
        # A tensor is not read here, or a GPU would stand idle until its backward pass was queued.
        lazy = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_cuda
        total = loss.detach() if lazy else number("the loss", loss)
        if not count:  # its loss may be 0 × the NaN that a mean of nothing is
            return 0.0, 0.0
        if given is not None:
            self._assign(given)
        elif isinstance(loss, Tensor) and loss.requires_grad:
            if not self._graph_checked:
                require_own_parameters(leaves([loss]), self.model)
                self._graph_checked = True
            loss.backward()
        return total, count

    def _assign(self, given: Mapping[Any, Any]) -> None:
        """Put gradients that the function returned, by parameter name, in `.grad`."""
        known = dict(self.model.named_parameters(remove_duplicate=False))
        for name, gradient in given.items():
            if name not in known:
                raise UsageError(
                    f"a gradient was returned for {name!r}, which is not a name in the model's named_parameters()"
                )
            parameter = known[name]
            if gradient is None or not parameter.requires_grad:
                continue
            if self.single_backward:
                raise UsageError(
                    "zero=2 and 3 send gradients during the backward pass, so with your own use zero=1"
                )
            if not isinstance(gradient, Tensor) or gradient.shape != parameter.shape:
                what = tuple(gradient.shape) if isinstance(gradient, Tensor) else type(gradient).__name__
                raise UsageError(
                    f"the gradient of {name} must be a tensor of shape {tuple(parameter.shape)}, not {what}"
                )
            gradient = gradient.detach().to(parameter)
            # A tied parameter may be given a gradient under each of its names.
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient


def _metrics_in(sums: Mapping[Any, Any]) -> dict[str, float]:
    return {f"{METRIC}{name}": number(repr(name), value) for name, value in sums.items()}


def means_of(totals: Mapping[str, float]) -> dict[str, float]:
    """The means of a function's dict of sums, by the user's names. Empty if it returned a lone sum."""
    count = totals.get("targets") or 1
    return {
        name.removeprefix(METRIC): total / count for name, total in totals.items() if name.startswith(METRIC)
    }


def number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value.detach())
    if isinstance(value, numbers.Real):
        return float(value)
    what = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise UsageError(f"{name} must be one number, the sum over the micro-batch, not {what}")


def unpack(result: Any) -> tuple[Any, float, Mapping[Any, Any] | None]:
    """Split what a user's function returned into its sum, its count and any gradients."""
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise UsageError(
            "the function must return (sum, count): the loss summed over the micro-batch's targets, and how many "
            f"there are. It returned {type(result).__name__}. For a mean over n targets, return (mean * n, n)"
        )
    count = number("the count", result[1])
    if not 0 <= count < math.inf:
        raise UsageError(f"the count of targets must be finite and at least 0, not {count}")
    if len(result) == 3 and not isinstance(result[2], Mapping):
        raise UsageError(
            "the function's third result must be a dict of gradients by parameter name, "
            f"not {type(result[2]).__name__}"
        )
    return result[0], count, result[2] if len(result) == 3 else None


def require_own_parameters(used: Iterable[Tensor], model: nn.Module) -> None:
    """A parameter outside the model would be left with the gradient of one rank's micro-batches."""
    own = set(map(id, model.parameters()))
    for leaf in used:
        if isinstance(leaf, nn.Parameter) and leaf.requires_grad and id(leaf) not in own:
            raise UsageError(
                f"the loss depends on a parameter of shape {tuple(leaf.shape)} that is not in the Stepper's model. "
                "Put all that is trained in one module, such as a ModuleList, and freeze the rest with "
                "requires_grad_(False)"
            )


def require_gradients(count: float, touched: list[bool]) -> None:
    if count and not any(touched):
        raise UsageError(
            "no parameter got a gradient. Return the loss as a tensor that is attached to the graph, without "
            "item(), detach() or no_grad(), or return the gradients as a third result"
        )
