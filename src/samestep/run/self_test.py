"""Before a GPU's first run: test the path that the run would take, and fall back to the next safe one if it fails.

`self_test_steps.py` is the test. It runs in a process of its own, since a bad kernel leaves CUDA unusable.
"""

import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock

from samestep import files
from samestep.config.flags import Settings
from samestep.config.request import Request
from samestep.errors import RunError, UsageError, flag_words, retry
from samestep.mesh import hardware
from samestep.mesh.rendezvous import current_job
from samestep.run import run_folder
from samestep.run.plan import Notify, resolve_run
from samestep.run.spec import RunSpec

# What to give up, from the cheapest loss on. Graphs are layout, and the rest is recipe.
FALLBACKS: tuple[Settings, ...] = (
    {},
    {"graphs": False},
    {"compile": False},
    {"compile": False, "graphs": False},
    {"compile": False, "ops": "reference"},
)
OUT_OF_MEMORY = 3  # the test's exit status when other programs fill the GPU, which says nothing of the path
PATIENCE_SECONDS = 600


def resolve_tested(
    request: Request, notify: Notify = lambda text: None, warn: Notify = lambda text: None
) -> RunSpec:
    """`resolve_run`, on a path that has passed the self-test if the run is on a GPU."""
    spec = resolve_run(request, notify, warn)
    if spec.device != "cuda":
        return spec
    # What was asked for by name, or has been trained with, is never swapped for something that rounds differently.
    continued = spec.parent or (spec.resume and spec.out and run_folder.holds_run(spec.out))
    named = request.base | request.flags
    changes = safe_changes(path_of(spec), ("ops", "compile") if continued else named, notify, warn)
    return resolve_run(replace(request, flags=request.flags | changes)) if changes else spec


def path_of(spec: RunSpec) -> Settings:
    """The flags that decide which of samestep's kernels a run launches, and how."""
    settings = spec.config.settings()
    path = {name: settings[name] for name in ("ops", "compile", "graphs", "bf16", "flash", "head_dim")}
    # Any other model takes only our sums and our update.
    return path if spec.model.tuned else path | {"compile": False, "flash": True, "head_dim": 64}


def safe_changes(path: Settings, fixed: Container[str], notify: Notify, warn: Notify) -> Settings:
    """The first of `FALLBACKS` with which `path` passes. It may change none of `fixed` but the graphs."""
    first_fault = None
    for fallback in FALLBACKS:
        changes = {name: value for name, value in fallback.items() if path[name] != value}
        if fault := fault_of(path | changes, notify):
            first_fault = first_fault or fault
            continue
        if not changes:
            return {}
        spelled = " ".join(word for name, value in changes.items() for word in flag_words(name, value))
        failure = f"this GPU failed samestep's self-test: {first_fault}"
        if any(name in fixed for name in changes.keys() - {"graphs"}):
            raise UsageError(
                f"{failure}. It passes with {spelled}, which is another recipe; start a new run so"
            )
        warn(f"{failure}. The run takes {spelled}, which passes")
        return changes
    raise RunError(
        f"this GPU failed samestep's self-test, even on torch's own kernels: {fault}. Use --device cpu",
        retry(device="cpu"),
    )


def fault_of(path: Settings, notify: Notify) -> str | None:
    """What fails on this path, if anything. It is tested once for each platform, and remembered."""
    job = current_job()
    device = torch.device("cuda", job.local_rank % torch.cuda.device_count() if job else 0)
    facts = hardware.describe(device) | {"threads": 1, "triton": _triton_version(), "path": path}
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
    record = files.cache_folder() / "self-tests" / f"{key}.json"
    record.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(record.with_suffix(".lock")):  # ranks that start together wait for the first
        if not record.exists():
            notify(f"testing samestep's kernels on this {facts['device']}, once")
            files.write_text(record, json.dumps(facts | {"fault": run_test(path, device)}, indent=2))
    return _read_fault(record)


def _read_fault(record: Path) -> str | None:
    fault = json.loads(record.read_bytes())["fault"]
    return fault and f"{fault} (delete {record} to test again)"


def _triton_version() -> str:
    """Triton's package has other names in torch's nightly and ROCm builds."""
    names = ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")
    return " ".join(each.version for name in names for each in importlib.metadata.distributions(name=name))


def run_test(path: Settings, device: torch.device) -> str | None:
    """Run the test in a new process, and return its last words if it fails."""
    variables = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    command = [sys.executable, "-m", "samestep.run.self_test_steps", json.dumps(path), str(device)]
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    try:
        done = subprocess.run(
            command, env=variables, capture_output=True, errors="replace", timeout=PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"a few small steps did not end within {PATIENCE_SECONDS} s"
    if done.returncode == OUT_OF_MEMORY:
        raise RunError(
            f"{device} has no memory left even for samestep's self-test; end the programs that fill it"
        )
    if not done.returncode:
        return None
    return done.stdout.strip().rpartition("\n")[2] or f"a small step crashed with status {done.returncode}"
