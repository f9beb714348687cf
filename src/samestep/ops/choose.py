"""Which implementation of the operations a recipe names."""

import os
import shutil

from samestep.errors import UsageError
from samestep.ops.cpu import CpuOps, library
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


def usable_ops(name: str, device: str, own_network: bool = False) -> str:
    """`name`, or "reference" where its kernels cannot be built."""
    return "reference" if name == "tuned" and missing_kernels(device, own_network) else name


def missing_kernels(device: str, own_network: bool) -> str | None:
    """What `--ops tuned` needs here and lacks. On a CPU only samestep's own network has compiled kernels."""
    if device != "cpu":
        missing = missing_compiler(device)
        return missing and f"a C compiler on a GPU, and {missing}"
    if not own_network:
        return None
    if missing := missing_compiler(device):
        return f"a C++ compiler, and {missing}"
    try:
        library.kernels()  # now, so that forked ranks inherit it
    except UsageError as error:
        return f"its C++ kernels, and {error}"
    return None


def missing_compiler(device: str) -> str | None:
    """Why nothing can be compiled for this device, if that is so."""
    variable, usual = ("CXX", library.COMPILERS) if device == "cpu" else ("CC", ("gcc", "clang"))
    names = (os.environ[variable],) if variable in os.environ else usual
    if any(map(shutil.which, names)):
        return None
    return f"{' or '.join(names)} was not found; install one, or name it in ${variable}"
