"""Equilibrium propagation, for the equilibrium transformer and for a force of your own. See docs/guides/eqprop.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.eqprop.objective import Objective

__all__ = ["Objective"]


def __getattr__(name: str) -> Any:
    # Late, because `--help` imports this package's flags and must not wait for torch.
    if name == "Objective":
        return import_module("samestep.eqprop.objective").Objective
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
