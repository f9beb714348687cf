"""The global generators of torch, NumPy and Python, which a user's code may draw from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from samestep.mesh import hardware
from samestep.seeds import seed_of

CPU = torch.device("cpu")


def seed(device: torch.device, *position: int | str) -> None:
    # A seed each: all three are Mersenne twisters, which one seed would make draw alike.
    for each in {CPU, device}:
        hardware.generator(each).manual_seed(seed_of(*position))
    np.random.seed(seed_of(*position, "numpy") % 2**32)
    random.seed(seed_of(*position, "python"))


def get_state(device: torch.device) -> dict[str, Any]:
    states = {each.type: hardware.generator(each).get_state() for each in (CPU, device)}
    return {**states, "numpy": np.random.get_state(), "python": random.getstate()}


def set_state(device: torch.device, state: dict[str, Any]) -> None:
    for each in {CPU, device}:
        if each.type in state:
            hardware.generator(each).set_state(state[each.type])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    state = get_state(device)
    try:
        yield
    finally:
        set_state(device, state)
