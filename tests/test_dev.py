"""./dev, with stand-ins for Python and pip."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
# It passes the check of its version, and `-m venv --clear DIR` makes DIR anew.
NEW_PYTHON = """#!/bin/sh
[ "$1" = -m ] || exit 0
[ "$3" = --clear ] && rm -rf "$4" && mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && cp "$0" "$4/bin/pip"
"""


def test_a_venv_whose_python_is_too_old_is_made_again(tmp_path):
    for name in ("dev", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    old = tmp_path / ".venv" / "bin"
    old.mkdir(parents=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path / ".venv" / "dev.toml")
    for path, text in {
        old / "python": "#!/bin/sh\nexit 1",
        old / "pip": "",
        tmp_path / "new": NEW_PYTHON,
    }.items():
        path.write_text(text)
        path.chmod(0o755)

    def dev(python):
        return subprocess.run(
            [tmp_path / "dev", "true"], env=os.environ | {"PYTHON": str(python)}, capture_output=True
        )

    refused = dev(old / "python")
    assert refused.returncode == 2 and b"3.11" in refused.stderr and (old / "pip").exists()
    assert b"Setting up" in dev(tmp_path / "new").stderr and (old / "python").read_text() == NEW_PYTHON
    again = dev(tmp_path / "new")
    assert (again.returncode, again.stderr) == (0, b"")
