"""The two facts about a GPU from which tiles are chosen. Timing never is one, since tiles decide the bits."""

import functools
from typing import NamedTuple

import torch
import triton


class Gpu(NamedTuple):
    shared_kib: int  # that one program may have
    matrix_units: bool  # whether Triton can use them for bf16 and int8, which on NVIDIA needs capability 8

    def stages(self, wanted: int) -> int:
        """The depth of a kernel's pipeline. Each stage holds its own tiles in shared memory."""
        return min(wanted, 2) if self.is_tight else wanted

    @property
    def is_tight(self) -> bool:
        return self.shared_kib < 99  # the T4 and AMD's have 64


INTERPRETER = Gpu(227, True)


def current_gpu() -> Gpu:
    """The one on which Triton launches."""
    return _ask_driver(torch.cuda.current_device()) if torch.cuda.is_available() else INTERPRETER


@functools.cache
def _ask_driver(index: int) -> Gpu:
    shared = triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]
    return Gpu(shared // 1024, bool(torch.version.hip) or torch.cuda.get_device_capability(index)[0] >= 8)
