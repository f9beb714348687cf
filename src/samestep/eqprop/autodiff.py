"""A user's force and cost as the solvers need them, with their derivatives from autograd."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from samestep.eqprop.field import Cost, Field, Jacobian
from samestep.errors import UsageError
from samestep.graph import leaves

Function = Callable[[Tensor, Tensor], Tensor]


@dataclass
class AutoField(Field):
    """`function(z, x)` is the whole force, so G is what remains of it without the decay."""

    function: Function
    x: Tensor
    zeros: Tensor  # shaped like the state
    decay: float

    def start(self) -> Tensor:
        return self.zeros

    def feedback(self, z: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
            return self(z).add(z, alpha=self.decay)

    def force(self, z: Tensor, feedback: Tensor) -> Tensor:
        return feedback.sub(z, alpha=self.decay)

    def linearise(self, z: Tensor) -> Jacobian:
        return AutoJacobian(self, z)

    @torch.no_grad()
    def check(self) -> None:
        """Refuse a force that is not a function of one row's state and input."""
        modules = self.function.named_modules() if isinstance(self.function, nn.Module) else []
        for name, module in modules:
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
                raise UsageError(
                    f"the force's {name} is a BatchNorm, which ties each row to the others, and every row must "
                    "settle by itself. Use LayerNorm or GroupNorm"
                )
        z = torch.linspace(-1, 1, self.zeros.numel()).to(self.zeros).view_as(self.zeros)
        try:
            first, again = (self(z.clone()) for _ in range(2))
        except (RuntimeError, ValueError, IndexError) as error:
            raise UsageError(
                f"force(z, x) failed on z of shape {tuple(z.shape)} and x of shape {tuple(self.x.shape)}: {error}\n"
                "If that is not the state's shape, give one row's shape as `state`. "
                "To differentiate an energy within the force, use torch.func.grad"
            ) from error
        if not torch.equal(first.nan_to_num(), again.nan_to_num()):
            raise UsageError(
                "force(z, x) gave two results for the same z and x, so it has no state of rest. Take dropout, "
                "and anything else that is random or changes from call to call, out of it"
            )
        with torch.enable_grad():
            force = self(z.requires_grad_())
        if not force.requires_grad or not any(leaf is z for leaf in leaves([force])):
            raise UsageError(
                "force(z, x) has no derivative with respect to z, so no state of rest can be found or corrected. "
                "Compute it from z, without detach() or no_grad(); for an energy, use torch.func.grad"
            )

    def __call__(self, z: Tensor) -> Tensor:
        version = z._version
        force = self.function(z, _for_each_copy(self.x, z))
        if not isinstance(force, Tensor) or (force.shape, force.dtype) != (z.shape, z.dtype):
            raise UsageError(
                f"force(z, x) must return the force on each number of z, which is {_described(z)}, "
                f"but it returned {_described(force)}"
            )
        if z._version != version:
            raise UsageError("force(z, x) changed z in place, as inplace=True does. Leave z as it is")
        return force


class AutoJacobian(Jacobian):
    """Keeps the graph of one call of the force, and runs backwards through it for every product."""

    def __init__(self, field: Field, z: Tensor) -> None:
        self.field, self.z = field, z.detach().requires_grad_()
        with torch.enable_grad():
            self.output = field.feedback(self.z)
        self.value = self.output.detach()

    def select(self, rows: Tensor) -> Self:
        return type(self)(self.field.select(rows), self.z[rows])

    def transposed_times(self, u: Tensor) -> Tensor:
        # Autograd may hand back u itself, or a broadcast view.
        return torch.autograd.grad(self.output, self.z, u, retain_graph=True)[0].clone()

    def times(self, u: Tensor) -> Tensor:
        # Jᵀw is linear in w, so running backwards through it gives J, with no further call of the force.
        w, transposed = self._transposed
        return torch.autograd.grad(transposed, w, u, retain_graph=True)[0].clone()

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        w = torch.zeros_like(self.value, requires_grad=True)
        return w, torch.autograd.grad(self.output, self.z, w, create_graph=True)[0]


class AutoCost(Cost):
    """Every number that `function(z, targets)` returns counts as one target."""

    def __init__(self, function: Function, targets: Tensor, state: Tensor) -> None:
        self.function, self.targets = function, targets
        with torch.no_grad():
            self.counts = torch.full((len(state),), self(state).shape[1], device=state.device)

    def __call__(self, z: Tensor) -> Tensor:
        losses = self.function(z, _for_each_copy(self.targets, z))
        if not isinstance(losses, Tensor) or losses.shape[:1] != z.shape[:1]:
            raise UsageError(
                f"cost(z, targets) must return the losses of each of z's {len(z)} rows, not their sum or mean, "
                f"but it returned {_described(losses)}. Torch's losses need reduction='none'"
            )
        return losses.reshape(len(z), -1)

    @torch.enable_grad()
    def gradient(self, z: Tensor) -> Tensor:
        z = z.detach().requires_grad_()
        total = self(z.flatten(0, 1)).sum()
        gradient = torch.autograd.grad(total, z, allow_unused=True)[0] if total.requires_grad else None
        if gradient is None:
            raise UsageError(
                "cost(z, targets) has no gradient with respect to z, so it cannot nudge the state. "
                "Compute it from z, without argmax() or detach()"
            )
        return gradient


def _for_each_copy(tensor: Tensor, z: Tensor) -> Tensor:
    return tensor if len(tensor) == len(z) else tensor.repeat_interleave(len(z) // len(tensor), 0)


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
