"""The references' update, from `torch.optim` and the formulas. It uses nothing of samestep's but the flags."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.optim.config import OptimConfig


def norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(each, dtype=torch.float64).item() for each in tensors))


def scheduled_rate(config: OptimConfig, step: int, steps: int) -> float:
    peak, floor, warmup = config.max_lr or 0.0, config.min_lr or 0.0, config.warmup or 0
    if step <= warmup:
        return float(np.interp(step, [0, warmup], [0, peak]))
    if config.schedule == "cosine":
        return floor + (peak - floor) * math.cos(np.interp(step, [warmup, steps], [0, math.pi / 2])) ** 2
    if config.schedule == "wsd":
        return float(
            np.interp(step, [max(warmup, steps * (1 - config.decay_fraction)), steps], [peak, floor])
        )
    return peak


class _Lamb(torch.optim.Optimizer):
    """torch has none."""

    def __init__(self, groups: list[dict[str, Any]], config: OptimConfig) -> None:
        super().__init__(groups, {})
        self.config, self.count = config, 0

    def step(self, closure: Any = None) -> Any:
        self.count += 1
        (beta1, beta2), correction = self.config.betas, self.config.bias_correction
        first, second = 1 - beta1**self.count, 1 - beta2**self.count
        scale = math.sqrt(second) / first if correction == "lr" else 1.0
        if correction != "moments":
            first = second = 1.0
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                mean = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * weight.grad
                square = state["exp_avg_sq"] = (
                    beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * weight.grad**2
                )
                update = mean / first / ((square / second).sqrt() + self.config.adam_eps)
                update += group["weight_decay"] * weight
                trust = norm([weight]) / norm([update]) if weight.any() and update.any() else 1.0
                weight -= group["lr"] * scale * trust * update


class PlainUpdate:
    def __init__(
        self, config: OptimConfig, parameters: dict[str, nn.Parameter], is_embedding: Callable[[str], bool]
    ) -> None:
        self.config, self.parameters = config, parameters
        self.by_muon = {
            name: weight
            for name, weight in parameters.items()
            if config.optimizer == "muon" and weight.dim() == 2 and not is_embedding(name)
        }
        rest = [weight for name, weight in parameters.items() if name not in self.by_muon]
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in rest if weight.dim() > 1], "weight_decay": config.wd},
            {"params": [weight for weight in rest if weight.dim() < 2], "weight_decay": 0.0},
        ]
        momentum = config.momentum or 0.0
        self.optimizers: list[torch.optim.Optimizer]
        if config.optimizer == "lamb":
            self.optimizers = [_Lamb(groups, config)]
        elif config.optimizer == "sgd":
            self.optimizers = [torch.optim.SGD(rest, momentum=momentum)]
        else:
            self.optimizers = [torch.optim.AdamW(groups, betas=config.betas, eps=config.adam_eps)]
        if matrices := list(self.by_muon.values()):
            self.optimizers.append(
                torch.optim.Muon(
                    matrices, weight_decay=config.wd, momentum=momentum, adjust_lr_fn="match_rms_adamw"
                )
            )

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip the gradients and update the weights. Returns the norm before clipping."""
        weights = [weight for weight in self.parameters.values() if weight.grad is not None]
        total = norm(weight.grad for weight in weights if weight.grad is not None)
        if self.config.clip and total > self.config.clip:
            # torch adds 1e-6 to the norm, which would show under a small --clip.
            nn.utils.clip_grads_with_norm_(weights, self.config.clip, torch.tensor(total - 1e-6))
        if self.config.optimizer == "sgd":  # torch's SGD would put the decay through the momentum
            for weight in weights:
                weight.mul_(1 - lr * self.config.wd * (weight.dim() > 1))
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
        return total

    def state(self, kind: str, name: str) -> Tensor | None:
        """By samestep's name for the kind of state."""
        weight, key = self.parameters[name], "momentum_buffer" if kind == "momentum" else kind
        return next((each.state[weight].get(key) for each in self.optimizers if weight in each.state), None)
