import subprocess
import sys
from pathlib import Path


def test_a_short_soak():
    script = Path(__file__).parents[2] / "scripts" / "soak.py"
    done = subprocess.run(
        [sys.executable, script, "--kills", "10", "--seed", "1"], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.startswith("10 kills"), done.stdout + done.stderr
