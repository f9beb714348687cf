"""A LightningModule's `self.log`, when `training_step` runs once for each micro-batch."""

import math
from typing import Any

from torchmetrics import Metric

from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.stepper import checks

REDUCTIONS: dict[str, Any] = {"sum": sum, "min": min, "max": max}  # beside the mean


class StepLog:
    """Collects the micro-batches' calls of `self.log`, and makes one call for the whole batch on every rank."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._calls: list[dict[str, Any]] = []

    def note(self, name: str, value: Any, prog_bar: bool = False, **options: Any) -> None:
        reduction = options.get("reduce_fx", "mean")
        options |= {"prog_bar": prog_bar, "reduce_fx": getattr(reduction, "__name__", reduction)}
        options |= {"sync_dist": True, "sync_dist_group": None, "rank_zero_only": False}
        if isinstance(value, Metric):
            path = next((path for path, each in self.module.named_modules() if each is value), None)
            if (value := options.get("metric_attribute") or path) is None:
                raise UsageError(f"the Metric logged as {name} must be an attribute of the module")
        else:
            value = checks.number(f"the value logged as {name}", value)
        weight = options.pop("batch_size", None)
        self._calls.append(
            {
                "name": name,
                "value": value,
                "options": options,
                "weight": None if weight is None else float(weight),
            }
        )

    def weigh(self, count: float) -> None:
        """Values logged without a batch_size weigh as much as their micro-batch's loss."""
        for call in self._calls:
            call["weight"] = count if call["weight"] is None else call["weight"]

    def replay(self, mesh: Mesh) -> None:
        """Collective."""
        by_name: dict[str, list[dict[str, Any]]] = {}
        for theirs in mesh.world.gather_json(self._calls):
            for call in theirs:
                if call["weight"]:
                    by_name.setdefault(call["name"], []).append(call)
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
