"""LAMB as an ordinary `torch.optim.Optimizer`, for whole, hand-split and DTensor parameters."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.mesh.axis import Axis
from samestep.mesh.tree import tree_sum
from samestep.optim.lamb_rule import (
    BiasCorrection,
    adam_direction,
    moment_corrections,
    step_size,
    trust_ratios,
)


def _is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")  # importing the class takes a second


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if _is_dtensor(tensor) else tensor


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _square_sum(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1).double()
    return torch.dot(flat, flat)


def _add_over(values: Tensor, groups: Iterable[dist.ProcessGroup]) -> Tensor:
    for group in groups:
        rows = Axis(group).all_gather(values)
        values = tree_sum({(rank, rank + 1): row for rank, row in enumerate(rows)}, (0, len(rows)))
    return values


class Lamb(torch.optim.Optimizer):
    """Adam's update with decoupled weight decay, scaled for each tensor by ‖weight‖ / ‖update‖.

    `bias_correction=True` corrects the moments, as optax, timm and apex do; `"lr"` corrects the learning
    rate, as ColossalAI does; `False` corrects nothing. The norms are those of whole tensors: DTensor
    parameters need no set-up, and hand-split ones need `setup_distributed`. A step makes one collective
    for each group or mesh axis. State is at least fp32 and norms are float64, whatever the parameters are.
    """

    _process_groups: tuple[dist.ProcessGroup, ...] = ()

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        bias_correction: BiasCorrection = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "bias_correction": bias_correction})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = self.defaults | param_group
        for name in ("lr", "eps", "weight_decay"):
            if not settings[name] >= 0:
                raise ValueError(f"{name} must be at least 0, not {settings[name]}")
        if len(settings["betas"]) != 2 or not all(0 <= beta < 1 for beta in settings["betas"]):
            raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {settings['betas']}")
        if not isinstance(settings["bias_correction"], bool) and settings["bias_correction"] != "lr":
            raise ValueError(
                f'bias_correction must be True, False or "lr", not {settings["bias_correction"]!r}'
            )
        super().add_param_group(param_group)
        self._checked = False

    def setup_distributed(
        self, tp_group: dist.ProcessGroup | None = None, dp_group: dist.ProcessGroup | None = None
    ) -> None:
        """Take plain parameters as this rank's pieces of tensors that are split over these groups.

        Every rank must list its pieces of the same tensors in the same order; a piece may be empty or
        padded with zeros. Replicated tensors need no marking: copies scale both norms alike, and cancel.
        """
        self._process_groups = tuple(group for group in (tp_group, dp_group) if group is not None)
        self._checked = False

    def _require_same_count(self, count: int, device: torch.device) -> None:
        """Once, since ranks that sent different lengths would abort or hang."""
        for group in self._process_groups:
            counts = Axis(group).all_gather(torch.tensor([count], device=device)).flatten().tolist()
            if len(set(counts)) > 1:
                raise ValueError(f"every rank must give Lamb a piece of every tensor, but they have {counts}")
        self._checked = True

    def _direction(self, parameter: Tensor, group: dict[str, Any]) -> Tensor:
        gradient: Any = parameter.grad
        if gradient.is_sparse or parameter.is_complex():
            raise RuntimeError("Lamb supports neither sparse gradients nor complex parameters")
        if _is_dtensor(gradient) and gradient.placements != parameter.placements:  # type: ignore[attr-defined]
            gradient = gradient.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]
        state, dtype = self.state[parameter], _wide(parameter.dtype)
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(parameter, dtype=dtype)
            state["exp_avg_sq"] = torch.zeros_like(parameter, dtype=dtype)
        state["step"] = int(state["step"]) + 1
        moments = _local(state["exp_avg"]), _local(state["exp_avg_sq"])
        # With eps 0, an element that has never had a gradient would be 0 / 0.
        eps = max(group["eps"], torch.finfo(dtype).tiny)
        corrections = moment_corrections(state["step"], group["betas"], group["bias_correction"])
        direction = adam_direction(_local(gradient).to(dtype), *moments, group["betas"], eps, corrections)
        if group["weight_decay"]:
            direction += _local(parameter).to(dtype) * group["weight_decay"]
        return direction

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Parameters without a gradient keep their place, so that all ranks' messages line up.
        families: dict[Any, list[tuple[Tensor, dict[str, Any]]]] = {}
        for group in self.param_groups:
            for parameter in group["params"]:
                families.setdefault(getattr(parameter, "device_mesh", None), []).append((parameter, group))
        for mesh, members in families.items():
            device = _local(members[0][0]).device
            if mesh is None and not getattr(self, "_checked", False):
                self._require_same_count(len(members), device)
            directions = [None if p.grad is None else self._direction(p, group) for p, group in members]
            nothing = torch.zeros((), dtype=torch.float64, device=device)
            squares = torch.stack(
                [_square_sum(_local(parameter)).to(device) for parameter, _ in members]
                + [
                    nothing if direction is None else _square_sum(direction).to(device)
                    for direction in directions
                ]
            )
            squares = _add_over(squares, self._process_groups if mesh is None else mesh.get_all_groups())
            ratios = trust_ratios(*squares.view(2, -1).cpu())
            for (parameter, group), direction, ratio in zip(
                members, directions, ratios.tolist(), strict=True
            ):
                if direction is not None:
                    count = self.state[parameter]["step"]
                    size = step_size(float(group["lr"]), count, group["betas"], group["bias_correction"])
                    _local(parameter).sub_(direction.mul_(ratio * size))
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # The base class has rounded the moments to each parameter's type.
        keys = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        parameters = chain.from_iterable(group["params"] for group in self.param_groups)
        for key, parameter in zip(keys, parameters, strict=True):
            for kind, saved in state_dict["state"].get(key, {}).items():
                if kind in ("exp_avg", "exp_avg_sq"):
                    self.state[parameter][kind] = saved.to(
                        parameter.device, _wide(parameter.dtype), copy=True
                    )
