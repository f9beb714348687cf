import subprocess
import sys
from pathlib import Path


def test_a_short_soak():
    script = Path(__file__).parents[2] / "scripts" / "soak.py"
    done = subprocess.run(
        [sys.executable, script, "--kills", "6", "--seed", "1"], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.startswith("6 kills"), done.stdout + done.stderr


def test_hosts_join_leave_and_die_under_torchrun():
    script = Path(__file__).parents[2] / "scripts" / "elastic_soak.py"
    done = subprocess.run(
        [sys.executable, script, "--events", "4", "--seed", "1"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == [
        "join",
        "join",
        "kill",
        "leave",
        "after",
    ]
