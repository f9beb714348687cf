"""What the machine has. Kernels are chosen from these facts and from shapes, never from timing."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.errors import UsageError, retry

# Raised, for a type of device, by any commit whose kernels round differently.
ARITHMETIC = {"cpu": 2, "cuda": 3}

# Variables by which MKL, oneDNN, OpenBLAS, Triton and torch choose their kernels, or how threads cut a sum.
MATHS_SWITCHES = re.compile(
    r"MKL_(CBWR|ENABLE_INSTRUCTIONS|DEBUG_CPU_TYPE|NUM_STRIPES|DOMAIN_NUM_THREADS|THREADING_LAYER|BLAS_COMPUTE_MODE)"
    r"|(ONE|MKL)?DNNL?_(MAX_CPU_ISA|CPU_ISA_HINTS|DEFAULT_FPMATH_MODE)|OPENBLAS_CORETYPE|OMP_(DYNAMIC|THREAD_LIMIT)"
    r"|TORCH_(MKLDNN_MATMUL_\w+|LINEAR_FLATTEN_3D|BLAS_PREFER_\w+|CUDNN_SDPA_\w+)|DISABLE_ADDMM_CUDA_LT"
    r"|CUBLAS(LT_WORKSPACE_SIZE|_EMULAT\w+)|TORCHINDUCTOR_(MAX_AUTOTUNE|COORDINATE_DESCENT|CPP_|EMULATE_)\w*"
    r"|TORCHINDUCTOR_(USE_FAST_MATH|BATCH_INVARIANT|MIX_ORDER_REDUCTION)\w*|TRITON_(DEFAULT_FP_FUSION|F32_DEFAULT)"
)
imagined_gpu: float | None = None  # see `imagine_gpus`


def cores() -> int:
    """Physical cores that this process may use, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    count = len(allowed)
    with contextlib.suppress(OSError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({Path(siblings.format(cpu)).read_text() for cpu in allowed})
    with contextlib.suppress(OSError, ValueError):  # "max" means no quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def imagine_gpus(memory: float) -> None:
    """From now on, answer as a host with eight recent GPUs of this many bytes each. Only for making plans."""
    global imagined_gpu
    imagined_gpu = memory


def workers(device: str, threads: int = 1) -> int:
    """How many ranks this host can run at full speed."""
    if device == "cuda":
        return 8 if imagined_gpu else torch.cuda.device_count()
    return max(1, cores() // threads)


def gpu_memory() -> float:
    return imagined_gpu or torch.cuda.get_device_properties(0).total_memory


def device_type(wanted: str) -> str:
    if wanted == "cpu":
        return wanted
    if imagined_gpu:
        return "cuda"
    # Counting devices does not start CUDA, which would spoil a later fork.
    if gpus := torch.cuda.device_count():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if not torch.cuda.is_available():
                cause = " ".join(str(caught[0].message).split()) if caught else "no reason was given"
                raise UsageError(
                    f"torch sees a GPU but cannot use it ({cause}); update the driver, or use --device cpu",
                    retry(device="cpu"),
                )
        _require_kernels_for_gpu()
    if wanted == "cuda" and not gpus:
        raise UsageError(
            "--device cuda was given, but torch sees no GPU; use --device cpu", retry(device="cpu")
        )
    return wanted if wanted != "auto" else "cuda" if gpus else "cpu"


def _require_kernels_for_gpu() -> None:
    """A build of torch runs on GPUs of its oldest architecture and later ones."""
    built = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    major, minor = torch.cuda.get_device_capability()
    if built and 10 * major + minor < min(built):
        raise UsageError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()}, whose capability is "
            f"{major}.{minor}; install a build of torch for an older CUDA, or use --device cpu",
            retry(device="cpu"),
        )


@functools.cache
def _cpuinfo() -> dict[str, str]:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    return {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.split("\n"))
    }


def has_bf16(device: str) -> bool:
    """Whether bf16 products have their own instructions. Without them bf16 is the slow path."""
    if device == "cuda":
        return bool(imagined_gpu) or torch.cuda.get_device_capability()[0] >= 8
    features = (_cpuinfo().get("flags") or _cpuinfo().get("Features", "")).split()
    return torch.backends.mkldnn.is_available() and bool({"avx512_bf16", "amx_bf16", "bf16"} & {*features})


def onednn_beats_blas() -> bool:
    """MKL does not use AVX-512 on AMD processors, and oneDNN does."""
    return (
        _cpuinfo().get("vendor_id") == "AuthenticAMD"
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )


def describe(device: torch.device) -> dict[str, str | int]:
    """The platform: what may change the bits although it is no part of the recipe."""
    if device.type == "cuda":
        model = torch.cuda.get_device_name(device)
    else:
        name = _cpuinfo().get("model name") or platform.processor() or platform.machine()
        # Virtual machines give many generations one name.
        generation = ".".join(_cpuinfo()[key] for key in ("cpu family", "model") if key in _cpuinfo())
        model = " ".join(filter(None, (name, generation, torch.backends.cpu.get_cpu_capability())))
    facts: dict[str, str | int] = {
        "device": model,
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
    }
    switches = sorted(
        f"{name}={value}" for name, value in os.environ.items() if MATHS_SWITCHES.fullmatch(name)
    )
    facts["switches"] = " ".join(switches) or "none"
    facts["arithmetic"] = ARITHMETIC[device.type]
    if device.type == "cuda":
        tf32 = (
            torch.backends.cuda.matmul.fp32_precision == "tf32"
            or os.environ.get("NVIDIA_TF32_OVERRIDE") == "1"
        )
        facts |= {"tf32": tf32, "cublas": os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")}
    return facts


def platform_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each fact that differs. One that was not recorded is not known to."""
    return [
        f"{key} was {before[key]}, now {value}"
        for key, value in now.items()
        if before.get(key, value) != value
    ]


def pin(device: torch.device, threads: int) -> None:
    """Make this process's arithmetic repeatable."""
    torch.set_num_threads(threads)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # It would pick each product's kernel by timing. The variable overrules the call.
        os.environ.pop("PYTORCH_TUNABLEOP_ENABLED", None)
        torch.cuda.tunable.enable(False)
        torch.cuda.set_device(device)
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = False


def forbid_tf32() -> None:
    """Keep fp32 products in fp32 on a GPU, whatever the environment asks for. Must precede the first product."""
    # Removed and not set to 0, which would also overrule a recipe that asks for TF32 in places.
    os.environ.pop("NVIDIA_TF32_OVERRIDE", None)
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For work on shards: threads would cut it at places that depend on the shard's length."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def keep_freed_memory() -> None:
    """Stop glibc from giving each large tensor's pages back, only to fault them in again next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def peak_flops(device: torch.device) -> float | None:
    """The maker's dense bf16 peak, for the GPUs where MFU is logged."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    peaks = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}
    return next((peak for model, peak in peaks.items() if model in name), None)


def generator(device: torch.device) -> torch.Generator:
    """The one that torch's random functions use on this device."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def new_generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device)


def upload(source: Tensor, into: Tensor) -> Tensor:
    """Copy a CPU tensor to a device. Through pinned memory, a GPU's copy waits for neither side."""
    return into.copy_(source.pin_memory() if into.is_cuda else source, non_blocking=True)


def download(source: Tensor) -> Callable[[], Tensor]:
    """Queue a copy to the CPU. The result waits for it, and for nothing that was queued later."""
    if not source.is_cuda:
        return lambda: source
    copy, done = source.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait


class Stopwatch:
    """Adds up the time spent in `with` blocks, by the GPU's clock or the host's."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._marks: list[Any] = []

    def _mark(self, *_: object) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter())
        if self._on_gpu:
            self._marks[-1].record()

    __enter__ = __exit__ = _mark

    def read(self) -> float:
        """Seconds since the last reading. A GPU must have got past those blocks."""
        laps, self._marks = zip(self._marks[::2], self._marks[1::2], strict=True), []
        return sum(start.elapsed_time(stop) / 1e3 if self._on_gpu else stop - start for start, stop in laps)
