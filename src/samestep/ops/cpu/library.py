"""Builds the C++ kernels of csrc/ once, and loads them.

They use no header of torch's or Python's, so one build serves every version of both.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import torch

from samestep.errors import UsageError
from samestep.files import cache_folder, replacing, sha256_of, write_text

SOURCES = Path(__file__).parent / "csrc"
COMPILERS = ("g++", "clang++")
# With no contraction, the source alone says which multiplies and adds are fused, so no compiler changes a bit.
FLAGS = (
    "-std=c++17",
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-exceptions",
    "-fvisibility=hidden",
    "-fno-schedule-insns",  # with which GCC spills a tile's registers on Arm
    "-Wno-psabi",
)
INSTRUCTIONS = {
    "AVX2": ("-mavx2", "-mfma"),
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"),
}
# Each function's arguments: pointers, integers and doubles.
SIGNATURES = {
    "use_openmp": "p",
    "linear": "ppipiiii",
    "nf4_linear": "ppipiii",
    "nf4_dequantize": "pipii",
    "rms_norm": "pppiidii",
    "rms_norm_backward": "pppppiidii",
    "swiglu": "ppiiii",
    "swiglu_backward": "pppiiii",
    "attention": "pp",
    "attention_backward": "ppppp",
    "block": "pppp",
    "log_probs": "pppiidii",
    "log_probs_backward": "pppppiidii",
}
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}


def native_flags() -> tuple[str, ...]:
    """For the vectors that torch itself uses here, which the platform's record names."""
    return INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ())


@functools.cache
def kernels() -> ctypes.CDLL:
    """The library for this processor. A fork inherits it."""
    return load(native_flags())


def load(flags: Sequence[str]) -> ctypes.CDLL:
    """Find or build the library: beside the bytecode if that folder is writable, and otherwise in the cache."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]*")))
    system = repr((FLAGS, tuple(flags), platform.system(), platform.machine(), platform.libc_ver()))
    name = f"kernels-{hashlib.sha256(sources + system.encode()).hexdigest()[:16]}.so"
    for folder in (SOURCES.with_name("__pycache__"), cache_folder() / "compiled"):
        with contextlib.suppress(OSError):
            return _open_or_build(folder / name, flags)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _open_or_build(Path(scratch, name), flags)
    except OSError as error:
        raise UsageError(
            f"samestep's CPU kernels could not be stored and loaded ({error}); "
            "set SAMESTEP_CACHE to a writable folder from which programs may run"
        ) from error


def _open_or_build(path: Path, flags: Sequence[str]) -> ctypes.CDLL:
    if not _is_intact(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):  # of ranks that start together, one builds
            if not _is_intact(path):
                with replacing(path) as draft:
                    _build(draft, flags)
                write_text(path.with_suffix(".sha256"), sha256_of(path))
    return _open(path)


def _is_intact(path: Path) -> bool:
    """Loading a library that was cut short would end the process."""
    try:
        return path.with_suffix(".sha256").read_bytes() == sha256_of(path).encode()
    except OSError:
        return False


def _build(path: Path, flags: Sequence[str]) -> None:
    compiler = os.environ.get("CXX") or next(filter(shutil.which, COMPILERS), COMPILERS[0])
    if not shutil.which(compiler):
        raise UsageError(f"{compiler} was not found; install a C++ compiler, or name one in $CXX")
    command = [compiler, *FLAGS, *flags, "-shared", "-fPIC", str(SOURCES / "kernels.cpp"), "-o", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0]).strip()
        raise UsageError(
            f"{compiler} could not build samestep's CPU kernels ({cause}); name another C++17 compiler in $CXX"
        )


def _open(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name, letters in SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in letters], None
    library.attention.restype = library.block.restype = ctypes.c_bool
    library.use_openmp(openmp_entry())
    return library


def openmp_entry() -> Any:
    """The function that starts a team of threads, in the runtime that torch has loaded; None if it has none."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def settings(x: torch.Tensor) -> tuple[bool, int]:
    """The last two arguments of most kernels: whether the numbers are bf16, and the threads."""
    return x.dtype is torch.bfloat16, torch.get_num_threads()


def require_like(x: torch.Tensor, other: torch.Tensor, shape: tuple[int, ...]) -> None:
    """The kernels take bare addresses, so what torch would have refused must be refused here."""
    if other.shape != shape or other.dtype is not x.dtype or not other.is_cpu:
        raise RuntimeError(
            f"expected {list(shape)} of {x.dtype} on the CPU, "
            f"but got {list(other.shape)} of {other.dtype} on {other.device}"
        )
