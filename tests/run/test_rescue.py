"""When a rank is lost, survivors that hold the whole state save it first."""

import os
import shlex
import signal

import pytest
import torch
from helpers import at, command, train

from samestep.mesh import axis
from samestep.optim.lamb import ShardedLamb


def die(trainer):
    os.kill(os.getpid(), signal.SIGKILL)


def saved_steps(out):
    return sorted(int(path.name[5:]) for path in (out / "checkpoints").glob("step-*"))


@pytest.mark.parametrize(("layout", "victim"), [("--ranks 3", 0), ("--ranks 2 --no-shared-memory", 1)])
def test_the_survivors_save_the_last_step(tmp_path, recipe, straight, layout, victim):
    out = tmp_path / "run"
    result = command("train", *recipe, layout, "--zero 0 --out", out, patch=at(8, victim, die))
    assert result.status == 1 and f"rank {victim} was killed" in result.err
    assert saved_steps(out) == [7]
    assert train(out, "--resume --ranks 1").bits == straight.bits


def test_a_whole_tensor_parallel_group_saves(tmp_path, recipe):
    out, recipe = tmp_path / "run", (*recipe, "--slices 2 --steps 6 --optimizer muon")
    assert command("train", *recipe, "--ranks 4 --tp 2 --zero 0 --out", out, patch=at(4, 1, die)).status == 1
    assert saved_steps(out) == [3]
    assert train(out, "--resume --ranks 1").bits == train(tmp_path / "straight", *recipe, "--ranks 1").bits


def test_a_shard_of_the_state_is_not_saved(tmp_path, recipe):
    assert (
        command("train", *recipe, "--ranks 2 --zero 1 --out", tmp_path / "run", patch=at(8, 1, die)).status
        == 1
    )
    assert saved_steps(tmp_path / "run") == []
    refused = command("train", "--from run --micro-batch 1 --out next --dry-run", cwd=tmp_path)
    assert refused.status == 2 and "run has no checkpoint" in refused.err
    assert command(shlex.split(refused.err.splitlines()[-1])[1:], cwd=tmp_path).status == 0


def test_half_an_update_is_not_saved(tmp_path, recipe):
    """LAMB has changed its moments by the time that it needs the other ranks for its norms."""

    def in_the_update(trainer):
        ShardedLamb._direction = lambda *args: die(trainer)

    flags = (*recipe, "--optimizer lamb --ranks 2 --zero 0 --out", tmp_path / "run")
    assert command("train", *flags, patch=at(8, 1, in_the_update)).status == 1
    assert saved_steps(tmp_path / "run") == []


def test_a_full_gpu_is_named_with_the_way_out_and_blames_no_other_rank(tmp_path, recipe):
    def fill_up(trainer):
        def all_gather(*args):
            raise torch.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free. More"
            )

        axis._all_gather_into = all_gather

    flags = (*recipe, "--ranks 2 --no-shared-memory --out", tmp_path / "run")
    result = command("train", *flags, patch=at(2, 1, fill_up))
    assert result.status == 1 and "rank 1 ran out of GPU memory (Tried to allocate 2.00 GiB" in result.err
    assert "--recompute" in result.err and "rank 0" not in result.err and "Traceback" not in result.err
