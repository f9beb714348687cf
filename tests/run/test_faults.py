import errno
import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import Command, Run, at, command, torchrun, train, wait_for, words

from samestep import files
from samestep.checkpoint import store
from samestep.checkpoint.saved import open_model
from samestep.mesh import shared_memory
from samestep.objectives.cross_entropy import CrossEntropy
from samestep.run import job

TRANSPORTS = ["--shared-memory", "--no-shared-memory"]


def kill(number):
    return lambda trainer: os.kill(os.getpid(), number)


def alive(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


@pytest.mark.parametrize(
    ("number", "ranks"),
    [(signal.SIGINT, 2), (signal.SIGTERM, 3), (signal.SIGUSR1, 2), (signal.SIGHUP, 2), (signal.SIGXCPU, 1)],
)
def test_a_signal_saves_and_says_how_to_go_on(tmp_path, recipe, straight, number, ranks):
    def send(trainer):
        # Ctrl-C reaches the whole group; a scheduler signals the launcher.
        os.killpg(0, number) if number == signal.SIGINT else os.kill(os.getpgid(0), number)
        time.sleep(0.3)

    run = train(tmp_path / "my run", *recipe, f"--ranks {ranks}", patch=at(7, 0, send))
    assert 7 <= run.summary["step"] < 20 and run.summary["stopped_by"] == number.name
    assert f"samestep train --out '{run.folder}' --resume" in run.result.out
    assert open_model(run.folder).step == run.summary["step"]
    assert train(run.folder, "--resume --ranks 1").bits == straight.bits


def test_a_signal_to_one_rank_stops_all(tmp_path, recipe):
    assert (
        train(tmp_path / "run", *recipe, "--ranks 3", patch=at(7, 2, kill(signal.SIGTERM))).summary["step"]
        == 8
    )


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_dead_rank_is_named(tmp_path, recipe, transport):
    # The timeout is longer than the test's patience, so it is not what ends the others.
    flags = "--ranks 3 --timeout 9999 --out"
    result = command(
        "train", *recipe, transport, flags, tmp_path / "run", patch=at(7, 1, kill(signal.SIGKILL))
    )
    assert result.status == 1 and result.err.startswith("error: rank 1 was killed by SIGKILL")


@pytest.mark.parametrize(
    ("layout", "hang"),
    [
        ("--ranks 3", kill(signal.SIGSTOP)),
        ("--ranks 4 --tp 2 --no-shared-memory", lambda trainer: time.sleep(9999)),
    ],
)
def test_a_silent_rank_is_named(tmp_path, recipe, layout, hang):
    result = command("train", *recipe, layout, "--timeout 4 --out", tmp_path / "run", patch=at(3, 2, hang))
    assert result.status == 1 and result.err.startswith("error: rank 2 "), result.err


def test_a_crash_shows_its_traceback_and_rank(tmp_path, recipe):
    result = command(
        "train", *recipe, "--ranks 2 --out", tmp_path / "run", patch=at(3, 1, lambda trainer: 1 / 0)
    )
    assert result.status == 1 and "rank 1 crashed" in result.err and "ZeroDivisionError" in result.err


def test_a_killed_launcher_leaves_no_ranks(tmp_path, recipe):
    running = Command(
        "train", *recipe, "--ranks 3 --out", tmp_path / "run", patch=at(3, 0, lambda t: time.sleep(9999))
    )
    wait_for((tmp_path / "run" / "metrics.jsonl").exists)
    ranks = psutil.Process(running.pid).children()
    second = command("train", *recipe, "--resume --out", tmp_path / "run")
    running.process.kill()
    assert len(ranks) == 3 and running.wait().status == -signal.SIGKILL
    wait_for(lambda: not alive(ranks), 30)
    assert second.status == 2 and "another run is using" in second.err


def test_restarts_continue_from_the_last_checkpoint(tmp_path, recipe, straight):
    patch = at(12, 1, kill(signal.SIGKILL), once=tmp_path / "killed")
    run = train(tmp_path / "run", *recipe, "--ranks 2 --max-restarts 1 --save-every 3", patch=patch)
    assert "restart 1 of 1" in run.result.err and "resumed after step" in run.result.out
    assert run.bits == straight.bits
    again = command(
        "train", *recipe, "--ranks 2 --max-restarts 2 --out", tmp_path / "b", patch=at(2, 1, kill(9))
    )
    assert again.status == 1 and "restart 2 of 2" in again.err


def test_restarts_under_torchrun(tmp_path, recipe, straight):
    script = tmp_path / "mortal.py"
    script.write_text("""
import os
from samestep.cli.main import run
from samestep.run.trainer import Trainer
plain = Trainer.step
def step(self, flags=()):
    if self.mesh.rank == 1 and (os.environ["TORCHELASTIC_RESTART_COUNT"], self.steps_done) in (("0", 8), ("1", 15)):
        os.kill(os.getpid(), 9)
    return plain(self, flags)
Trainer.step = step
run()
""")
    result = torchrun(
        2, "--max-restarts 2", script, "train", *recipe, "--save-every 3 --out", tmp_path / "run"
    )
    assert result.status == 0 and result.out.count("resumed after step") == 2, result.err
    assert Run(tmp_path / "run").bits == straight.bits


def poison(steps):
    """NaN in one gradient of one micro-batch, so on one rank."""

    def patch():
        plain = CrossEntropy.gradients

        def gradients(self, batch):
            if batch.step not in steps or batch.index != 3:
                return plain(self, batch)
            with self.model.model.norm.weight.register_hook(lambda grad: grad * math.nan):
                return plain(self, batch)

        CrossEntropy.gradients = gradients

    return patch


def test_a_non_finite_step_is_skipped_by_all(tmp_path, recipe):
    alone, spread = (train(tmp_path / str(n), *recipe, f"--ranks {n}", patch=poison({4, 5})) for n in (1, 3))
    assert alone.bits == spread.bits and spread.summary["val_loss"] < spread.summary["first_loss"]
    assert [row["step"] for row in spread.rows if row.get("skipped")] == [4, 5]
    assert "step 4 has a non-finite" in spread.result.err


def test_several_non_finite_steps_end_the_run(tmp_path, recipe, straight):
    flags = "--ranks 2 --save-every 1 --keep 1 --out"
    result = command("train", *recipe, flags, tmp_path / "run", patch=poison(range(8, 99)))
    assert result.status == 1 and "5 steps in a row" in result.err and "step 7 is intact" in result.err
    assert train(tmp_path / "run", "--resume --ranks 1").bits == straight.bits


def test_a_kill_in_the_middle_of_a_save(tmp_path, recipe, straight):
    def patch():
        plain = store.write_tensors

        def write_tensors(tensors, path):
            sha256 = plain(tensors, path)
            if "12" in path.parent.name and path.name == "rank1-1.safetensors":
                os.truncate(path, 50)
                os.killpg(0, signal.SIGKILL)
            return sha256

        store.write_tensors = write_tensors

    assert (
        command("train", *recipe, "--ranks 2 --save-every 6 --out", tmp_path / "run", patch=patch).status
        == -9
    )
    run = train(tmp_path / "run", "--resume --ranks 3")
    assert run.bits == straight.bits and "resumed after step 6" in run.result.out
    assert not list(run.folder.rglob("*.partial"))


def test_a_disk_that_is_full_for_one_rank(tmp_path, recipe, straight):
    def patch():
        plain = store.write_tensors

        def write_tensors(tensors, path):
            if "12" in path.parent.name and path.name.startswith("rank1"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return plain(tensors, path)

        store.write_tensors = write_tensors

    result = command(
        "train", *recipe, "--ranks 2 --save-every 6 --keep 1 --out", tmp_path / "run", patch=patch
    )
    assert result.status == 1 and "No space left" in result.err and result.says_one_thing
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-00000006"]
    assert train(tmp_path / "run", "--resume --ranks 1").bits == straight.bits


def test_a_really_full_disk(tmp_path, recipe, straight):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run("unshare --mount true", shell=True).returncode:
        pytest.skip("cannot make a namespace in which to mount a small disk")
    argv = words(
        [[sys.executable], "-m samestep train", *recipe, "--ranks 2 --save-every 4 --keep 9 --out disk/run"]
    )
    script = 'mount -t tmpfs -o size=900k none disk && { "$@"; status=$?; cp -r disk/run run; exit $status; }'
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *argv], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and "No space left" in done.stderr and "Traceback" not in done.stderr
    run = train(tmp_path / "run", "--resume --ranks 1")
    assert run.bits == straight.bits and "resumed after step" in run.result.out and run.result.err == ""


@pytest.mark.parametrize("what", ["seed", "corpus", "version"])
def test_ranks_that_disagree_are_stopped_at_the_start(tmp_path, recipe, corpus, what):
    extra = {"seed": [*recipe, "--seed 1"], "corpus": [corpus, *recipe[1:]], "version": recipe}[what]
    place = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "SAMESTEP_STORE": str(tmp_path / "store")}
    older = (lambda: setattr(job, "__version__", "0.0")) if what == "version" else None
    ranks = [
        Command("train", *recipe, "--out", tmp_path / "run", env=place | {"RANK": "0"}),
        Command("train", *extra, "--out", tmp_path / "run", env=place | {"RANK": "1"}, patch=older),
    ]
    for result in [rank.wait() for rank in ranks]:
        assert result.status == 2 and "ranks 0 and 1 disagree" in result.err and what in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("layout", ["--zero 0", "--tp 2", "--ranks 4 --tp 2 --zero 3"])
def test_a_replica_that_differs_is_not_saved(tmp_path, recipe, layout):
    def corrupt(trainer):
        parts = trainer.engine.partition.updated(trainer.mesh.rank)
        last = [part for part in parts if part.shard.slices == 1][-1]  # under ZeRO-3, in a block
        last.values(trainer.engine.weights.master)[0] += 0.5

    flags = "--ranks 2 --save-every 5 --out"
    result = command("train", *recipe, flags, tmp_path / "run", layout, patch=at(7, 1, corrupt))
    assert result.status == 1 and re.search("replica of \\S+ on rank 1 differs", result.err)
    assert open_model(tmp_path / "run").step == 5


def test_without_room_for_shared_memory(tmp_path, recipe, straight):
    def patch():
        plain = os.ftruncate

        def ftruncate(descriptor, size):
            if size != shared_memory.Mailbox.bytes_for(2) and "memfd" in os.readlink(
                f"/proc/self/fd/{descriptor}"
            ):
                Path(tmp_path / "refused").touch()
                raise OSError(errno.ENOMEM, "no room")
            plain(descriptor, size)

        os.ftruncate = ftruncate

    assert train(tmp_path / "run", *recipe, "--ranks 2", patch=patch).bits == straight.bits
    assert (tmp_path / "refused").exists() or shared_memory.host_id() is None


def test_a_short_run_in_which_no_step_was_finite_is_an_error(tmp_path, recipe):
    result = command("train", *recipe, "--steps 3 --ranks 1 --out", tmp_path / "run", patch=poison({1, 2, 3}))
    assert result.status == 1 and "non-finite for 3 steps in a row" in result.err
    assert not (tmp_path / "run" / "summary.json").exists()


@pytest.mark.parametrize(
    ("ranks", "file"), [(1, "rank0-1.safetensors"), (2, "rank1-0.safetensors"), (1, "manifest")]
)
def test_a_disk_that_fills_in_the_middle_of_a_checkpoint_loses_nothing(
    tmp_path, recipe, straight, ranks, file
):
    def fill_up():
        plain = files.sync

        def sync(path):
            """Half of the file has reached the disk."""
            if "step-00000010" in str(path) and file in path.name:
                os.truncate(path, path.stat().st_size // 2)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            plain(path)

        files.sync = sync

    out, flags = tmp_path / "run", f"--ranks {ranks} --zero 1 --save-every 5 --keep 1"
    result = command("train", *recipe, flags, "--out", out, patch=fill_up)
    assert result.status == 1 and "No space left" in result.err and "Traceback" not in result.err
    assert [path.name for path in (out / "checkpoints").iterdir()] == [
        "step-00000005"
    ]  # and no draft takes room
    assert train(out, "--resume --ranks 1").bits == straight.bits
