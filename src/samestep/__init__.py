"""Train on PyTorch with the same bits on any layout, and prove it."""

from typing import TYPE_CHECKING, Any

from samestep.errors import RunError, SamestepError, UsageError
from samestep.version import __version__

if TYPE_CHECKING:
    from samestep.run.api import Run, load, sample, train
    from samestep.stepper.model import weights_sha256
    from samestep.stepper.ranks import launch
    from samestep.stepper.stepper import Stepper

__all__ = [
    "Run",
    "RunError",
    "SamestepError",
    "Stepper",
    "UsageError",
    "__version__",
    "launch",
    "load",
    "sample",
    "train",
    "weights_sha256",
]

_LATE = {
    "Stepper": "stepper.stepper",
    "launch": "stepper.ranks",
    "weights_sha256": "stepper.model",
    "Run": "run.api",
    "train": "run.api",
    "load": "run.api",
    "sample": "run.api",
}


def __getattr__(name: str) -> Any:
    # Late, because `--help` comes through here and must not wait for torch.
    if name in _LATE:
        from importlib import import_module

        return getattr(import_module(f"samestep.{_LATE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
