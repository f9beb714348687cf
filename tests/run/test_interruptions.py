"""A healthy run that is given a chance to save, saves or goes on."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from helpers import Command, Run, at, command, train, wait_for

from samestep.checkpoint import store
from samestep.checkpoint.saved import open_model
from samestep.run.trainer import Trainer


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reader_that_leaves(tmp_path, recipe, straight, ranks):
    def patch():
        reader, writer = os.pipe()
        os.close(reader)
        for stream in (1, 2):
            os.dup2(writer, stream)

    assert train(tmp_path / "run", *recipe, f"--ranks {ranks}", patch=patch).bits == straight.bits


def test_under_nohup_a_hang_up_is_ignored(tmp_path, recipe):
    def patch():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        at(3, 0, lambda trainer: os.killpg(0, signal.SIGHUP))()

    assert train(tmp_path / "run", *recipe, "--ranks 2", patch=patch).summary["step"] == 20


def test_time_spent_suspended_does_not_count(tmp_path, recipe, straight):
    def keep_the_other_waiting(trainer):
        time.sleep(0.3)
        (trainer.spec.out / "waiting").touch()
        os.killpg(0, signal.SIGSTOP)
        time.sleep(0.5)

    transports, patch = ("shared-memory", "no-shared-memory"), at(3, 1, keep_the_other_waiting)
    runs = [
        Command("train", *recipe, f"--ranks 2 --timeout 4 --{name} --out", tmp_path / name, patch=patch)
        for name in transports
    ]
    wait_for(lambda: all((tmp_path / name / "waiting").exists() for name in transports))
    time.sleep(5)
    for name, running in zip(transports, runs, strict=True):
        os.killpg(running.pid, signal.SIGCONT)
        assert running.wait().status == 0 and Run(tmp_path / name).bits == straight.bits


def delete(out):
    while out.exists():  # a save in the background may add a file meanwhile
        shutil.rmtree(out, ignore_errors=True)


def replace_with_another_run(out):
    delete(out)
    (out / "theirs").mkdir(parents=True)


ACCIDENTS = {
    "moved": (lambda out: out.rename(out.with_name("moved")), "moved", "has moved"),
    "deleted": (delete, "run", "is gone"),
    "emptied": (lambda out: [path.unlink() for path in out.glob("*.*")], "run", "is gone"),
    "replaced": (replace_with_another_run, "run.2", "is gone"),
}


@pytest.mark.parametrize(
    ("accident", "step"), [*((name, 9) for name in ACCIDENTS), ("moved", 7), ("deleted", 7)]
)
def test_a_folder_that_goes_away_ends_whole(tmp_path, recipe, straight, accident, step):
    """At step 7, the checkpoint of step 6 is being written."""
    act, name, warning = ACCIDENTS[accident]
    patch = at(step, 0, lambda trainer: act(tmp_path / "run"))
    result = train(tmp_path / "run", *recipe, "--ranks 2 --save-every 6 --stop-after 14", patch=patch).result
    assert warning in result.err and f"--out {tmp_path / name} --resume" in result.out
    assert [path.parent.name for path in tmp_path.glob("*/checkpoints")] == [name]
    assert train(tmp_path / name, "--resume --ranks 1").bits == straight.bits


@pytest.mark.parametrize("layout", ["--ranks 1", "--ranks 2", "--ranks 2 --zero 3"])
def test_training_goes_on_while_a_checkpoint_is_copied_and_written(tmp_path, recipe, layout):
    """The copy waits for the next step to begin, and the disk for three more. Neither lets them in."""

    def patch():
        begun = {step: threading.Event() for step in range(1, 21)}
        step, copied, write = Trainer.step, store._copied, store.write_tensors

        def slow_copy(state):
            assert begun[7].wait(60)
            time.sleep(0.3)
            return copied(state)

        Trainer.step = lambda self, *rest: begun[self.steps_done + 1].set() or step(self, *rest)
        store._copied, store.write_tensors = slow_copy, lambda *args: begun[10].wait(60) and write(*args)

    slow = train(tmp_path / "slow", *recipe, layout, "--save-every 6 --stop-after 11", patch=patch)
    saved = open_model(slow.folder / "checkpoints" / "step-00000006")
    assert (
        saved.sha256 == train(tmp_path / "six", *recipe, "--ranks 1 --stop-after 6").summary["weights_sha256"]
    )


SRUN = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_STEP_TASKS_PER_NODE": "2"}


def test_a_bare_srun_works_or_says_what_it_lacks(tmp_path, recipe, straight):
    arguments = "train", *recipe, "--out", tmp_path / "run"
    result = command(*arguments, env=SRUN | {"SLURM_PROCID": "0"})
    assert result.status == 2 and "export MASTER_ADDR" in result.err and not (tmp_path / "run").exists()
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "SAMESTEP_STORE": str(tmp_path / "store")}
    tasks = [Command(*arguments, env=SRUN | meeting | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]
    assert [task.wait().status for task in tasks] == [0, 0]
    assert Run(tmp_path / "run").bits == straight.bits and Run(tmp_path / "run").summary["ranks"] == 2
    # The batch script itself runs once.
    assert command(*arguments, "--resume", env={"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}).status == 0


@pytest.mark.parametrize(
    ("number", "state", "requeued"),
    [
        ("USR1", "RUNNING", True),
        ("TERM", "RUNNING", True),
        ("TERM", "COMPLETING", False),
        ("", "RUNNING", False),
    ],
)
def test_the_slurm_example_requeues_a_run_that_was_stopped(tmp_path, number, state, requeued):
    """With stand-ins for SLURM's commands. As under pre-emption, the script's own shell is signalled too."""
    (tmp_path / "summary.json").write_text(json.dumps({"stopped_by": f"SIG{number}" if number else None}))
    stand_ins = {
        "scontrol": 'echo "$*" >> scontrol.log; echo first',
        "squeue": f"echo {state}",
        "srun": f'kill -{number or 0} $PPID; echo "$*" > srun.log',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_CPUS_PER_TASK": "4"}
    script = Path(__file__).parents[2] / "examples" / "slurm.sh"
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["bash", script, "corpus.txt", "."], cwd=tmp_path, env=job | path, check=True)
    assert ("requeue 7" in (tmp_path / "scontrol.log").read_text()) == requeued
    assert "--cpus-per-task 4" in (tmp_path / "srun.log").read_text()
