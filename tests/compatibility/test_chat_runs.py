"""Runs on conversations that release 30bf384 stored. It trained chats-run on replies of weight 0 too."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import command, train

from samestep.hf.locate import find_model


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "chat_runs", tmp_path / "stored")


def test_a_run_whose_ids_are_the_same_resumes(stored):
    assert train(stored / "plain-run", stored / "plain.jsonl", "--resume --ranks 1").summary["step"] == 4


def test_an_adapter_opens_on_its_base(stored):
    saved = find_model(str(stored / "lora-run"), base=str(stored / "plain-run"))
    assert saved.sha256 == json.loads((stored / "lora-run" / "summary.json").read_text())["weights_sha256"]
    assert saved.merged().sha256 != saved.base.sha256
    assert (
        train(
            stored / "lora-run",
            stored / "plain.jsonl",
            "--resume --steps 3 --ranks 1 --init",
            stored / "plain-run",
        ).summary["step"]
        == 3
    )
    assert (stored / "lora-run" / "base.safetensors").is_file()


def test_a_run_whose_ids_differ_opens_and_says_how_to_go_on(stored):
    run, corpus = stored / "chats-run", stored / "chats.jsonl"
    assert command("eval", run, corpus, "--held-out --ranks 1").status == 0
    audit = command("audit", run, "--ranks 1 --corpus", corpus)
    assert audit.status == 3 and "has been corrected" in audit.out

    refused = command("train", corpus, "--resume --out", run)
    assert refused.status == 2 and "has been corrected" in refused.err
    advised = shlex.split(refused.err.rpartition("  samestep ")[2])
    assert command(advised, "--ranks 1 --stop-after 3").status == 0
    branch = train(stored / "chats-run-continued", "--resume --ranks 1")
    assert [row["step"] for row in branch.rows] == [1, 2, 3, 4]
    assert branch.rows[2]["targets"] < branch.rows[1]["targets"]
    assert command("audit", branch.folder, "--ranks 1 --step 4").status == 0
    assert "the hash will differ" in command("train --dry-run --config", branch.folder / "config.toml").err
