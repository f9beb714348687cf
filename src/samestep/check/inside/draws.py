"""Note the random tensors that a script draws. They may reach the loss without passing through the model."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import _device_constructors

from samestep.check.inside import digest
from samestep.check.inside.patch import around

_MOST = 256
_NOISE = (
    "rand",
    "randn",
    "randint",
    "rand_like",
    "randn_like",
    "randint_like",
    "normal",
    "bernoulli",
    "multinomial",
)


class Draws:
    def __init__(self) -> None:
        self.shuffles: set[int] = set()
        self.noise: set[int] = set()

    def install(self) -> None:
        _device_constructors()  # `with torch.device(...)` keeps this list, which must hold the originals
        around("randperm", torch)(functools.partial(self._draw, self.shuffles, 8))
        for name in _NOISE:
            around(name, torch)(functools.partial(self._draw, self.noise, 1))

    def move_to(self, shuffles: set[int], noise: set[int]) -> None:
        for kept, fresh in ((shuffles, self.shuffles), (noise, self.noise)):
            if len(kept) < _MOST:
                kept |= fresh
            fresh.clear()

    @staticmethod
    def _draw(
        hashes: set[int], least: int, draw: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        values = draw(*args, **kwargs)
        if type(values) is torch.Tensor and values.numel() >= least and len(hashes) < _MOST:
            with contextlib.suppress(RuntimeError):  # on the meta device, or under vmap
                hashes.add(hash((values.numel(), digest.tensor_hash(values.detach().flatten()[:64]))))
        return values
