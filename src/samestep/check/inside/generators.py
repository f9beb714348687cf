"""The global random generators. A change in their state shows that something drew from them."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from samestep.check.inside import digest


def torch_state() -> int:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return digest.tensor_hash(torch.cat(states))


def python_state() -> int:
    """Of `random` and of NumPy."""
    _, words, position, *_ = np.random.get_state()
    return hash((random.getstate(), np.asarray(words).tobytes(), position))


@contextlib.contextmanager
def undone() -> Iterator[None]:
    """Leave torch's generators as they were."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        yield
