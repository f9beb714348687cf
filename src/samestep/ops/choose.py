"""Which implementation of the operations a recipe names."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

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
    if not any(map(shutil.which, names)):
        return f"{' or '.join(names)} was not found; install one, or name it in ${variable}"
    if device == "cpu":
        return None
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed; install the version that your torch asks for"
    # Triton builds its launchers against Python. Debian's own scheme of paths points away from the headers.
    headers = {sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")}
    if not any(Path(folder, "Python.h").exists() for folder in headers):
        return "Python.h was not found; install Python's headers, which Debian and Ubuntu call python3-dev"
    return None
