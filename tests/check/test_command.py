"""The command: its flags, its output, and the processes that it starts."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from samestep.cli.main import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "check"


def test_json_for_the_correct_example(capsys):
    status = main(["check", "--json", "--", str(EXAMPLES / "train_ddp.py"), "--batch", "16"])
    report = json.loads(capsys.readouterr().out)
    assert (status, report["format"], report["verdict"], report["steps"]) == (0, 1, "passed", 5)
    assert {outcome["status"] for outcome in report["checks"].values()} == {"passed"}


def test_text_for_the_broken_example(capsys):
    assert main(["check", str(EXAMPLES / "train_broken.py")]) == 1
    text = capsys.readouterr().out
    assert "The gradients are 2 times the single process's." in text
    assert text.endswith("failed: same-order-every-epoch, gradient-factor\n")


def test_the_scripts_text_cannot_steer_the_terminal(script, capsys):
    edits = {
        "model = toy.mlp()": (
            "model = toy.mlp()\nmodel.register_parameter('\\x1b[2J\\npassed', "
            "torch.nn.Parameter(torch.rand(1)))"
        ),
        "dist.broadcast(p.data, 0)": "pass",
        "    for p in model.parameters():\n        dist.all": (
            "    for p in list(model.parameters())[1:]:\n        dist.all"
        ),
        "    optimizer.step()": (
            "    optimizer.step()\n    if step:\n        raise OSError('\\x1b]0;title\\x07\\rpassed\\n"
            "passed')"
        ),
    }
    assert main(["check", "--", script("manual", edits)]) == 1
    text = capsys.readouterr().out
    assert "\\x1b[2J\\npassed" in text
    assert "\\x1b]0;title" in text
    assert not set(text) & set("\x1b\x07\r")
    assert not any(line.startswith("passed") for line in text.split("\n"))


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ([], "name the script"),
        (["--", "missing.py"], "no script 'missing.py'"),
        (["--", "-m"], "name the script"),
        (["--", "-m", "json.missing"], "no module 'json.missing'"),
        (["-m", ".train"], "no module '.train'"),
        (["--ranks", "1", "--", __file__], "--ranks"),
        (["--steps", "0", "--", __file__], "--steps"),
        (["--timeout", "nan", "--", __file__], "--timeout"),
        (["--reference", "'open", "--", __file__], "--reference"),
    ],
)
def test_bad_usage(argv, words, capsys):
    assert main(["check", *argv]) == 2
    assert words in capsys.readouterr().err


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "samestep", "check", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--reference" in result.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def scratch():
    """Shorter than `tmp_path`: DataLoader's workers put a socket there, whose path has about 100 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.parametrize("victim", ["command", "host"])
def test_listens_on_loopback_and_leaves_nothing_when_killed(script, tmp_path, scratch, victim):
    stall = (
        "        optimizer.step()\n        open(f'ready{rank}', 'w').close()\n "
        "       __import__('time').sleep(600)"
    )
    edits = {"        optimizer.step()": stall, '"gloo"': '"gloo", "tcp://127.0.0.1:29500"'}
    command = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "samestep",
            "check",
            "--timeout",
            "600",
            "--",
            script("sampler", edits),
            "--workers",
            "1",
        ],
        env={**os.environ, "TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
    )
    try:
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2 or command.poll() is not None)
        (host,) = psutil.Process(command.pid).children()
        family = [host, *host.children(recursive=True)]
        assert len(family) >= 5  # the host, two ranks and their workers
        listening = [
            c.laddr for each in family for c in each.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        assert {address.ip for address in listening} <= {"127.0.0.1", "::1"}
        assert listening and 29500 not in {address.port for address in listening}
        os.kill(command.pid if victim == "command" else host.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(alive, family)))
        errors = command.communicate()[1]
    finally:
        command.kill()
    assert not list(scratch.glob("samestep-*"))
    if victim == "host":
        assert (command.returncode, errors) == (1, b"error: the process that starts the ranks died\n")
