"""The promise on GPUs. These skip where there is none."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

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


def train(out, *args, launcher=()):
    argv = words([[*launcher, sys.executable], "-m samestep train", *args, "--out", out])
    done = subprocess.run(argv, env=VARIABLES, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return Run(out, Result(0, done.stdout, done.stderr))


def side_by_side(*jobs):
    """Most of a short run's time goes into starting it."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: train(*job), jobs))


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
    """NCCL lets two ranks share a GPU if it takes them to be on different hosts."""
    recipe = (corpus, TINY, "--device cuda --no-compile --dropout 0.1 --batch 10 --steps 4", flags)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--no-python",
        "sh",
        "-c",
    ]
    launcher += [
        'NCCL_HOSTID=host$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_DEBUG=VERSION exec "$@"',
        "sh",
    ]
    with ThreadPoolExecutor() as pool:
        spread = [
            pool.submit(train, tmp_path / str(index), *recipe, layout, launcher=launcher)
            for index, layout in enumerate(layouts)
        ]
        alone = train(tmp_path / "alone", *recipe, "--ranks 1")
    for run in spread:
        assert "NCCL version" in run.result().result.out and "share a GPU" not in run.result().result.err
        assert run.result().bits == alone.bits
