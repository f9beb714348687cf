"""A user's function as the engine's objective."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from samestep.engine.objective import MicroBatch, Objective
from samestep.errors import UsageError
from samestep.graph import leaves
from samestep.mesh.axis import Axis
from samestep.stepper import checks
from samestep.stepper.buffers import Buffers
from samestep.stepper.evaluation import Row, totals_of


class UserObjective(Objective):
    """Calls the function of the current step, and keeps what the engine does not add: buffers and metrics.

    `parameters` are the trained ones. A step is `begin`, the engine's calls of `gradients`, and `end`.
    """

    def __init__(
        self, model: nn.Module, parameters: dict[str, nn.Parameter], single_backward: bool = False
    ) -> None:
        self.model, self.parameters, self.single_backward = model, parameters, single_backward
        self._graph_checked = False

    def begin(self, function: Any, rows: list[int]) -> None:
        """`rows` is the size of each of the step's micro-batches."""
        if isinstance(function, Objective):
            checks.require_own_parameters(function.model.parameters(), self.model)
        self._function, self._rows, self.buffers = function, rows, Buffers(self.model, rows)
        self._metrics: list[Row] = []
        self._versions = [(name, p, p._version) for name, p in self.model.named_parameters()]
        for _, parameter, _ in self._versions:
            parameter.grad = None

    def gradients(self, batch: MicroBatch) -> dict[str, Any]:
        if not self._rows[batch.index]:
            return {}
        try:
            loss, count = (
                self._by_rule(batch) if isinstance(self._function, Objective) else self._by_function(batch)
            )
            self.buffers.note_statistics(batch.index)
        finally:
            self.buffers.rewind()
        if changed := [name for name, parameter, version in self._versions if parameter._version != version]:
            raise UsageError(
                f"{changed[0]} was changed in place during a micro-batch, as by an Embedding's max_norm, so it "
                "would depend on what each rank has seen. Change it after the optimizer's step instead"
            )
        return {"loss": loss, "targets": count}

    def loss(self, batch: MicroBatch) -> Tensor:
        raise NotImplementedError("Stepper.evaluate takes a function of its own")

    def flags(self) -> list[float]:
        """What `end` must hear from all ranks. They travel with the gradients."""
        return [self.buffers.others_changed, bool(self._metrics)]

    def end(self, world: Axis, step: int, flags: list[float], skipped: bool) -> dict[str, float]:
        """Collective: move the buffers, and return the means of any metrics. `flags` are the largest of all ranks."""
        others_changed, has_metrics = flags[:2]
        if others_changed and not skipped:
            self.buffers.settle_others(world)
        if not skipped:
            self.buffers.move_statistics(world)
        function, self._function = self._function, None
        if not has_metrics:
            return {}
        totals: Any
        totals, count = totals_of(world, self._metrics)
        if isinstance(function, Objective):
            function.finish_step(step + 1, totals)
            return {}
        return {name: total / (count or 1) for name, total in totals.items()}

    def _by_rule(self, batch: MicroBatch) -> tuple[float, float]:
        """An `Objective` fills `.grad` itself, and counts steps from 1."""
        if not (isinstance(batch.inputs, list | tuple) and len(batch.inputs) == 2):
            raise UsageError(
                f"{type(self._function).__name__} needs each micro-batch to be a pair (inputs, targets), "
                f"not a {type(batch.inputs).__name__}"
            )
        inputs, targets = batch.inputs
        given = self._function.gradients(
            MicroBatch(inputs, targets, batch.step + 1, batch.index, batch.first_row)
        )
        sums = {name: checks.number(name, given.get(name, 0.0)) for name in self._function.sums}
        self._metrics.append((batch.index, sums, sums["targets"]))
        return sums["loss"], sums["targets"]

    def _by_function(self, batch: MicroBatch) -> tuple[Tensor | float, float]:
        loss, count, given = checks.unpack(self._function(batch.inputs))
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
            self._metrics.append(
                (batch.index, checks.numbers_in(loss if count else dict.fromkeys(loss, 0)), count)
            )
            loss = loss["loss"]
        # A tensor is not read here, or a GPU would stand idle until its backward pass was queued.
        lazy = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_cuda
        total = loss.detach() if lazy else checks.number("the loss", loss)
        if not count:  # its loss may be 0 × the NaN that a mean of nothing is
            return 0.0, 0.0
        if given is not None:
            self._assign(given)
        elif isinstance(loss, Tensor) and loss.requires_grad:
            if not self._graph_checked:
                checks.require_own_parameters(leaves([loss]), self.model)
                self._graph_checked = True
            loss.backward()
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


def largest(flags: list[list[float]]) -> list[float]:
    """[ranks, flags] -> [flags]."""
    return [max(column) for column in zip(*flags, strict=True)]


def require_gradients(count: float, touched: list[bool]) -> None:
    if count and not any(touched):
        raise UsageError(
            "no parameter got a gradient. Return the loss as a tensor that is attached to the graph, without "
            "item(), detach() or no_grad(), or return the gradients as a third result"
        )
