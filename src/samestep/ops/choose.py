"""Which implementation of the operations a recipe names."""

import os
import shutil

from samestep.ops.cpu import CpuOps
from samestep.ops.portable import PortableOps
from samestep.ops.reference import Ops


def choose_ops(name: str, device: str, flash: bool = False, compiled: bool = False) -> Ops:
    """`name` is a value of --ops."""
    if name == "reference":
        return Ops(flash)
    if name == "portable":
        return PortableOps(compiled)
    if device == "cuda":
        from samestep.ops.cuda import CudaOps  # imports Triton

        return CudaOps(flash)
    return CpuOps(flash)


def usable_ops(name: str, device: str) -> str:
    """`name`, or "reference" where its kernels cannot be built."""
    return "reference" if name == "tuned" and device == "cuda" and missing_compiler(device) else name


def missing_compiler(device: str) -> str | None:
    """Why nothing can be compiled for this device, if that is so."""
    variable, usual = ("CXX", ("g++", "clang++")) if device == "cpu" else ("CC", ("gcc", "clang"))
    names = (os.environ[variable],) if variable in os.environ else usual
    if any(map(shutil.which, names)):
        return None
    return f"{' or '.join(names)} was not found; install one, or name it in ${variable}"
