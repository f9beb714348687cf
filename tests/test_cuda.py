"""The promise on GPUs. These skip where there is none."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import PATIENCE, TINY, Result, Run, words

VARIABLES = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
if os.environ["TEST_CUDA_DEVICES"] != "all":
    VARIABLES["CUDA_VISIBLE_DEVICES"] = os.environ["TEST_CUDA_DEVICES"]


@pytest.fixture(scope="module")
def gpus():
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    if not torch.version.cuda or not (found := int(subprocess.check_output(count, env=VARIABLES))):
        pytest.skip("no GPU")
    return found


def python(*args, launcher=(), **variables):
    """Run Python with the GPUs in sight. It must succeed."""
    argv = words([[*launcher, sys.executable], *args])
    done = subprocess.run(
        argv, env=VARIABLES | variables, capture_output=True, text=True, timeout=2 * PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return Result(0, done.stdout, done.stderr)


def train(out, *args, **options):
    return Run(out, python("-m samestep train", *args, "--out", out, **options))


def side_by_side(*jobs):
    """Most of a short run's time goes into starting it."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: train(*job), jobs))


def test_the_default_step_has_one_hash(tmp_path, corpus, gpus):
    """Compiled, in graphs and on streams. Seven micro-batches make a lopsided tree."""
    recipe = (corpus, "--tokenizer char --layers 2 --batch 28 --micro-batch 4 --steps 8 --dropout 0.1")
    cold = {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
    }
    with ThreadPoolExecutor() as pool:
        cold_cache = pool.submit(train, tmp_path / "cold", *recipe, "--ranks 1", **cold)
        alone, stopped = side_by_side(
            (tmp_path / "alone", *recipe, "--ranks 1"),
            (tmp_path / "stopped", *recipe, "--ranks 2 --stop-after 3"),
        )
    others = side_by_side(
        (stopped.folder, "--resume --ranks 1"),
        (tmp_path / "eager", *recipe, "--ranks 1 --no-graphs --recompute"),
        (tmp_path / "sharded", *recipe, "--ranks 3 --zero 3"),
    )
    assert alone.summary["recipe"]["compile"] and alone.summary["recipe"]["ops"] == "tuned"
    assert [run.bits for run in (cold_cache.result(), *others)] == [alone.bits] * 4


def test_a_run_learns_and_audit_replays_it(tmp_path, corpus, gpus):
    run = train(tmp_path / "run", corpus, "--steps 300 --save-every 100 --ranks 1")
    assert run.summary["step"] == 300 and run.summary["val_loss"] < run.summary["first_loss"] / 3
    python("-m samestep audit", run.folder)


def test_verify_passes(corpus, gpus):
    python("-m samestep verify", corpus, TINY, "--device cuda --steps 3")


@pytest.mark.parametrize(
    "recipes",
    ["--no-compile", "--only readme", "--only lora", "--only muon", "--only lamb", "--only sgd"],
)
def test_portable_gives_the_golden_hashes(gpus, recipes):
    python(Path(__file__).parents[1] / "scripts" / "golden_hashes.py", recipes, "--device cuda")


@pytest.mark.parametrize("rule", ["--rule eqprop", "--rule adjoint", "--preset eqprop"])
def test_the_equilibrium_solvers_keep_their_bits_in_graphs(tmp_path, corpus, gpus, rule):
    recipe = (
        corpus,
        rule,
        "--dim 32 --heads 2 --seq 16 --batch 6 --micro-batch 2 --steps 4 --val-tokens 200",
    )
    graphed, eager, on_cpu = side_by_side(
        (tmp_path / "graphed", *recipe, "--ops tuned --ranks 1"),
        (tmp_path / "eager", *recipe, "--ops tuned --ranks 2 --no-graphs"),
        (tmp_path / "cpu", *recipe, "--device cpu --ranks 1"),
    )
    assert graphed.bits == eager.bits
    assert graphed.summary["val_loss"] == pytest.approx(on_cpu.summary["val_loss"], rel=0.01)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--optimizer muon --slices 2", "--ranks 2 --tp 2"),
        ("--optimizer lamb --no-bf16", "--ranks 2 --zero 2"),
        ("--optimizer sgd --momentum 0.5 --no-compile --no-tie", "--ranks 3 --zero 0"),
        ("--ops reference", "--ranks 2 --zero 3"),
    ],
)
def test_one_hash(tmp_path, corpus, gpus, flags, layout):
    """Ranks share the GPUs if there are too few."""
    recipe = (corpus, TINY, "--device cuda --dropout 0.1 --batch 13 --kv-heads 2", flags)
    alone, _ = side_by_side(
        (tmp_path / "alone", *recipe, "--ranks 1"),
        (tmp_path / "moved", *recipe, layout, "--recompute --stop-after 3"),
    )
    assert train(tmp_path / "moved", "--resume --ranks 1 --no-graphs").bits == alone.bits


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_gpu_agrees_with_the_cpus_reference_to_rounding(tmp_path, corpus, gpus, optimizer):
    recipe = (corpus, TINY, "--no-bf16 --ranks 1 --optimizer", optimizer)
    cpu, gpu = side_by_side(
        (tmp_path / "cpu", *recipe, "--device cpu --ops reference"),
        (tmp_path / "gpu", *recipe, "--device cuda"),
    )
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in gpu.rows] == pytest.approx([row[name] for row in cpu.rows], rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "layouts"),
    [
        ("--optimizer muon --slices 2", ["--zero 1", "--zero 3 --recompute", "--tp 2"]),
        (
            "--dim 1024 --heads 8 --layers 10 --ffn 2048",
            ["--zero 1"],
        ),  # several buckets, sent during backward
    ],
)
def test_one_hash_over_nccl(tmp_path, corpus, gpus, flags, layouts):
    recipe = (corpus, TINY, "--device cuda --no-compile --dropout 0.1 --batch 10 --steps 4", flags)
    variables = "NCCL_DEBUG=VERSION"
    if gpus == 1:  # NCCL lets two ranks share a GPU if it takes them to be on different hosts
        variables += " NCCL_HOSTID=host$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    launcher = [*torchrun, "sh", "-c", f'{variables} exec "$@"', "sh"]
    with ThreadPoolExecutor() as pool:
        spread = [
            pool.submit(train, tmp_path / str(index), *recipe, layout, launcher=launcher)
            for index, layout in enumerate(layouts)
        ]
        alone = train(tmp_path / "alone", *recipe, "--ranks 1")
    for run in spread:
        assert "NCCL version" in run.result().result.out and "share a GPU" not in run.result().result.err
        assert run.result().bits == alone.bits
