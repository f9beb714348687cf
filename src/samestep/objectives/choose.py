"""The cross-entropy's gradient, by each `--rule`. `models/kinds.py` says which kinds of model each can train."""

from collections.abc import Callable
from typing import Any

from torch import nn

from samestep.engine.objective import Objective
from samestep.eqprop.transformer.objective import from_settings as equilibrium
from samestep.models.kinds import KINDS
from samestep.models.spec import ModelSpec, Settings
from samestep.objectives.cross_entropy import CrossEntropy

OBJECTIVES: dict[str, Callable[[ModelSpec, Any, Settings], Objective[Any]]] = {
    "backprop": CrossEntropy,
    "eqprop": equilibrium,
    "adjoint": equilibrium,
    "bptt": equilibrium,
}


def choose_objective(spec: ModelSpec, model: nn.Module, settings: Settings) -> Objective[Any]:
    """`settings` are the run's flags. They are empty if the model is only to be evaluated."""
    return OBJECTIVES[settings.get("rule", KINDS[spec.kind].rules[0])](spec, model, settings)
