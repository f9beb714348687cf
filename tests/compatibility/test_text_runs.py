"""Runs on text that release 30bf384 stored. finished.json has what it logged when it finished them itself."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import command, train

from samestep.hf.locate import find_model

STORED = Path(__file__).parent / "text_runs"
FINISHED = json.loads((STORED / "finished.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))  # their paths are relative


@pytest.mark.parametrize("name", FINISHED)
def test_a_run_opens_and_continues(name):
    sha256 = json.loads(Path(name, "summary.json").read_text())["weights_sha256"]
    assert find_model(name).sha256 == sha256
    run = train(name, "--resume --ranks 2")
    # Only portable arithmetic has the release's bits on this platform.
    assert [row["loss"] for row in run.rows] == pytest.approx(FINISHED[name]["losses"], rel=1e-4)
    if run.summary["recipe"]["ops"] == "portable":
        assert run.summary["weights_sha256"] == FINISHED[name]["weights_sha256"]


def test_a_branch_of_a_branch_is_audited_replayed_and_branched_again():
    assert command("audit branch --ranks 1").status == 0
    replay = train("replay", "--config branch/config.toml --ranks 1")
    assert replay.summary["weights_sha256"] == FINISHED["branch"]["weights_sha256"]
    third = train("third", "--from branch --lr 0.02 --micro-batch 1 --ranks 1")
    assert third.summary["recipe"]["min_lr"] == 0.002  # it was a tenth of the old rate, too
    assert command("audit third --ranks 1").status == 0


def test_a_run_whose_files_are_read_otherwise_now_goes_on_as_a_branch():
    # The release guessed the encoding of such a file, and so had the ids of a.txt.
    Path("a.txt").write_bytes(Path("a.txt").read_text().encode("utf-16-le"))
    refused = command("train --resume --out portable")
    assert refused.status == 2 and "--encoding" in refused.err
    run = train("portable", "--resume --encoding utf-16-le --ranks 1")
    assert run.summary["weights_sha256"] == FINISHED["portable"]["weights_sha256"]

    Path("a.txt").write_bytes(Path("b.txt").read_bytes())
    refused = command("train --resume --out text")
    assert refused.status == 2 and "has been corrected" in refused.err
    assert command(shlex.split(refused.err.rpartition("  samestep ")[2]), "--ranks 1 --keep 2").status == 0
    assert command("audit text-continued --step 4 --ranks 1").status == 0
