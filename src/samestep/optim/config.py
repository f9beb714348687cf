"""The update's flags."""

from dataclasses import dataclass, field, replace
from typing import Literal

from samestep.errors import UsageError, require, retry


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer and its schedule."""

    ROLE = "recipe"

    optimizer: Literal["adamw", "lamb", "muon", "sgd"] = field(default="adamw", metadata={"role": "fixed"})
    """muon updates the hidden matrices, and leaves the rest to AdamW."""
    max_lr: float | None = None
    """Peak learning rate, also spelled --lr. Default: 3e-3 for AdamW and 6e-3 for Muon, both less above a width of
    128; 1e-2 for LAMB; 0.3 for SGD; a tenth of these with --init but no --lora; a further tenth for DPO, and a
    third for GRPO."""
    min_lr: float | None = None
    """Learning rate at the last step. Default: a tenth of --max-lr."""
    warmup: int | None = None
    """Steps of linear warm-up. Default: a twentieth of --steps, at least 5."""
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    """After warm-up. wsd stays at the peak and then falls linearly."""
    decay_fraction: float = 0.6
    """The share of --steps over which wsd falls."""
    wd: float = 0.1
    """Decoupled weight decay, on matrices only."""
    clip: float = 1.0
    """Largest global gradient norm; 0 for no clipping."""
    betas: tuple[float, float] = (0.9, 0.99)
    """Decay of the two moments in AdamW and LAMB."""
    adam_eps: float = 1e-8
    """Added to the root of the second moment in AdamW and LAMB."""
    momentum: float | None = None
    """For Muon and SGD. Default: 0.9 for Muon, 0 for SGD."""
    bias_correction: Literal["moments", "lr", "none"] = "moments"
    """What LAMB corrects: the moments (optax, timm, apex), the learning rate (ColossalAI), or nothing."""

    def __post_init__(self) -> None:
        require(self, ("max_lr", "min_lr", "warmup", "wd", "clip"), lambda value: value >= 0, "at least 0")
        require(self, ("clip",), lambda value: value == 0 or value >= 1e-20, "0, or at least 1e-20")
        require(self, ("adam_eps",), lambda value: value >= 1e-30, "at least 1e-30")
        require(self, ("decay_fraction",), lambda value: 0 < value <= 1, "above 0 and at most 1")
        require(self, ("momentum",), lambda value: 0 <= value < 1, "at least 0 and below 1")
        require(self, ("betas",), lambda pair: all(0 <= beta < 1 for beta in pair), "at least 0 and below 1")

    def resolved(self, steps: int, dim: int, caution: float = 1) -> "OptimConfig":
        """`caution` divides the default learning rate."""
        narrow = min(1.0, 128 / dim)
        usual = {"adamw": 3e-3 * narrow, "muon": 6e-3 * narrow**0.5, "lamb": 1e-2, "sgd": 0.3}[self.optimizer]
        max_lr = float(f"{usual / caution:.2g}") if self.max_lr is None else self.max_lr
        min_lr = float(f"{max_lr / 10:.12g}") if self.min_lr is None else self.min_lr
        if min_lr > max_lr:
            raise UsageError(
                f"--min-lr {min_lr:g} is above --max-lr {max_lr:g}; lower the one or raise the other",
                retry(min_lr=None),
            )
        return replace(
            self,
            max_lr=max_lr,
            min_lr=min_lr,
            warmup=max(steps // 20, 5) if self.warmup is None else self.warmup,
            momentum=(0.9 if self.optimizer == "muon" else 0.0) if self.momentum is None else self.momentum,
        )
