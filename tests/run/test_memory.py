"""The estimate against the buffers that a run really makes, and against the limits. Peaks are in benchmarks/."""

import shlex

import pytest
from helpers import TINY, command

from samestep.config.request import Request
from samestep.mesh import limits
from samestep.mesh.mesh import Mesh
from samestep.run import memory
from samestep.run.memory import estimate
from samestep.run.plan import resolve_run
from samestep.run.trainer import Trainer

TWENTY_BILLION = (
    "--dim 6144 --heads 48 --layers 44 --seq 2048 --vocab-size 50304 --batch 64 --val-tokens 0 "
    "--device cuda --ranks 8 --recompute --dry-run"
)


@pytest.mark.parametrize(("optimizer", "bf16"), [("adamw", True), ("sgd", False)])
def test_weights_state_and_saves_are_the_engines(corpus, optimizer, bf16):
    flags = {"corpus": (str(corpus),), "optimizer": optimizer, "bf16": bf16, "ranks": 1, "save_every": 1}
    spec = resolve_run(Request(flags))
    trainer, tensors = Trainer(spec, Mesh()), estimate(spec).tensors
    weights = {
        each.data_ptr(): each.nbytes
        for each in (trainer.engine.weights.working, trainer.engine.weights.master)
    }
    state = trainer.engine.state(trainer.engine.partition.unique_shards(0))
    saved = {kind: sum(values.nbytes for _, values in shards) for kind, shards in state.items()}
    assert tensors["weights"] == pytest.approx(sum(weights.values()), rel=0.03)  # blocks are padded
    assert tensors["saves"] == sum(saved.values()) == tensors["optimizer"] + saved["weights"]


def test_all_ranks_count_against_the_limit(tmp_path, corpus):
    flags = "--dim 1024 --layers 16 --seq 16 --batch 6 --micro-batch 2 --zero 0 --no-bf16 --steps 1"
    one = estimate(
        resolve_run(Request({"dim": 1024, "layers": 16, "seq": 16, "batch": 2, "ranks": 1, "steps": 1}))
    )

    def patch():
        limits.host_memory = lambda: int(one.host / 0.7)

    assert (
        command("train", corpus, flags, "--ranks 1 --batch 2 --dry-run", patch=patch, cwd=tmp_path).err == ""
    )
    planned = command("train", corpus, flags, "--ranks 3 --dry-run", patch=patch, cwd=tmp_path)
    assert planned.status == 0 and "warning: the ranks on this host need" in planned.err
    refused = command("train", corpus, flags, "--ranks 3", patch=patch, cwd=tmp_path)
    assert refused.status == 2 and "of memory" in refused.err and not list(tmp_path.iterdir())
    assert "same bits" in refused.err and refused.err.endswith(" --recompute --ranks 1\n")
    assert "It would fit with --recompute --ranks 1" in planned.err


def test_flags_that_cannot_make_a_run_fit_are_not_advised(tmp_path, corpus):
    def patch():
        limits.host_memory = lambda: 10**8

    result = command("train", corpus, "--dim 512 --batch 2 --ranks 1 --steps 1", patch=patch, cwd=tmp_path)
    assert result.status == 2 and "Even --recompute" in result.err
    assert "Try a smaller model" in result.err and "To fit" not in result.err


def test_a_resume_that_needs_smaller_micro_batches_is_offered_a_branch(tmp_path, recipe):
    def patch():
        memory._activations = lambda spec: 10**15 * (spec.micro_batch > 1)

    first = command("train", *recipe, "--micro-batch 2 --ranks 1 --stop-after 1 --out run", cwd=tmp_path)
    refused = command("train", "--out run --resume --ranks 1 --stop-after 2", patch=patch, cwd=tmp_path)
    assert (first.status, refused.status) == (0, 2)
    offered = command(shlex.split(refused.err.splitlines()[-1])[1:], patch=patch, cwd=tmp_path)
    assert offered.status == 0 and "branched after step 1" in offered.out


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/job/step\n", "job/step/memory.max": "max", "job/memory.max": "5000"},
        {"proc/self/cgroup": "3:cpu,cpuacct:/\n2:memory:/job\n", "memory/job/memory.limit_in_bytes": "5000"},
        {"proc/self/cgroup": "2:memory:/docker/unseen\n", "memory/memory.limit_in_bytes": "5000"},
    ],
)
def test_a_cgroups_limit_is_found(tmp_path, files):
    assert limits.host_memory(tmp_path) > 10**8
    for name, text in files.items():
        path = tmp_path / ("" if name.startswith("proc") else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert limits.host_memory(tmp_path) == 5000


@pytest.mark.parametrize(
    ("flags", "fits"), [("--zero 3", True), ("--zero 1", False), ("--zero 3 --gpu-memory 40", False)]
)
def test_a_run_is_planned_for_gpus_that_are_not_here(tmp_path, corpus, flags, fits):
    result = command("train", corpus, TWENTY_BILLION, flags, cwd=tmp_path)
    assert result.status == 0 and "8 ranks on cuda" in result.out and "bf16" in result.out
    assert "= 20," in result.out and ("a GPU has" not in result.err) == fits


@pytest.mark.parametrize(
    "flags",
    [
        "--layers 100000000 --dry-run",
        "--vocab-size 99999999999999999999",
        "--ranks 1000000000 --dry-run",
        "--batch 100000000000 --dry-run",
        "--val-tokens -5",
    ],
)
def test_absurd_sizes_are_refused(tmp_path, corpus, flags):
    result = command("train", corpus, TINY, flags, cwd=tmp_path)
    assert result.status == 2 and flags.split()[0] in result.err and len(result.err.splitlines()) == 1
