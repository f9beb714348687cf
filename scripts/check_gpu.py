"""Check samestep's promise on this machine's GPUs, most important first, and print each result as it comes.

    python scripts/check_gpu.py [--out FOLDER] [--minutes 7.5] [--only WORD ...]

It needs the `dev` extra and a CUDA build of torch. With two GPUs or more, the NCCL checks cross between them.
Exits 1 unless every check passed. FOLDER gets results.txt, and pytest's output in output.txt.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
RUNS, MODELS = "tests/test_cuda.py::", "tests/models/test_cuda.py::"
KERNELS = "tests/ops/"  # these tests run in pytest's own process
# What is claimed, the tests that settle it, and how many of them run side by side.
CHECKS = [
    (
        "the default step has one hash over layouts and a resume",
        f"{RUNS}test_the_default_step_has_one_hash",
        1,
    ),
    ("every kernel agrees with the reference", f"{KERNELS}test_tuned.py -k cuda", 2),
    ("decoding has the bits of the training pass", f"{KERNELS}test_gpu_invariance.py", 3),
    ("--ops portable gives the golden hashes", f"{RUNS}test_portable_gives_the_golden_hashes", 6),
    ("NCCL gives one hash under ZeRO and --tp", f"{RUNS}test_one_hash_over_nccl", 2),
    ("a run learns, and audit replays it", f"{RUNS}test_a_run_learns_and_audit_replays_it", 1),
    ("each optimizer has one hash", f"{RUNS}test_one_hash", 2),
    ("fine-tuning, DPO, GRPO and --model have one hash", MODELS.rstrip(":"), 3),
    ("Stepper, the Trainer and Lightning have one hash", "tests/stepper/test_cuda.py", 1),
    ("eqprop keeps its bits in graphs", f"{RUNS}test_the_equilibrium_solvers_keep_their_bits_in_graphs", 3),
    ("verify passes", f"{RUNS}test_verify_passes", 1),
    ("a step agrees with the CPU's", f"{RUNS}test_a_gpu_agrees_with_the_cpus_reference_to_rounding", 1),
    ("check tells right scripts from wrong ones", "tests/check/test_cuda.py", 2),
]


def run_tests(tests: str, workers: int, deadline: float) -> tuple[str, str]:
    """Run pytest until the deadline, and return its verdict and its output."""
    if time.monotonic() > deadline:
        return "not reached", ""
    # One compiler process each, since the checks already fill the cores.
    variables = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if tests.startswith(KERNELS):
        variables["TEST_KERNELS_ON_GPU"] = "1"
    command = [sys.executable, "-m", "pytest", *tests.split(), "-vv", "--durations=0"]
    command += ["--numprocesses", str(workers if workers > 1 else 0)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=deadline - time.monotonic())[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "out of time", process.communicate()[0]
    if process.returncode:
        return "FAILED", output
    return "skipped" if re.search(r"\d+ skipped", output) else "passed", output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument(
        "--minutes", type=float, default=7.5, help="checks that have not ended by then are cut"
    )
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the checks whose claims have one of these words"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU; install a CUDA build of it")
    gpu, began = torch.cuda.get_device_properties(0), time.monotonic()
    # A check is up to a dozen processes, each with a context on the GPU.
    at_once = max(1, min(os.cpu_count() // 2, gpu.total_memory // (8 << 30)))
    options.out.mkdir(parents=True, exist_ok=True)
    verdicts = []
    with (
        (options.out / "results.txt").open("w", buffering=1) as results,
        (options.out / "output.txt").open("w", buffering=1) as outputs,
        ThreadPoolExecutor(at_once) as pool,
    ):

        def report(line: str) -> None:
            print(line, flush=True)
            print(line, file=results)

        report(f"{torch.cuda.device_count()} × {gpu.name}, torch {torch.__version__}")
        claims = {
            pool.submit(run_tests, tests, workers, began + 60 * options.minutes): claim
            for claim, tests, workers in CHECKS
            if any(word in claim for word in options.only)
        }
        for done in as_completed(claims):
            verdict, output = done.result()
            verdicts.append(verdict)
            report(f"{time.monotonic() - began:4.0f} s  {verdict:12}{claims[done]}")
            print(f"# {claims[done]}\n{output}", file=outputs)
    return int(set(verdicts) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
