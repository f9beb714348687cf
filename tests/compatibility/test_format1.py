"""What release 7a89e27 stored still opens. The files in format1/ were written by that release."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from helpers import command, train

from samestep.checkpoint.model_file import weights_sha256
from samestep.checkpoint.saved import open_model
from samestep.data import cache
from samestep.data.config import DataConfig
from samestep.data.corpus import prepare
from samestep.run.stored import StoredRun

STORED = Path(__file__).parent / "format1"
CLASSIFIER = Path(__file__).parents[2] / "examples" / "classifier.py"


@pytest.mark.parametrize(("name", "losses"), [("run", "losses.json"), ("eqprop-run", "eqprop-losses.json")])
def test_a_run_opens_and_continues(tmp_path, name, losses):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    stored = json.loads((folder / "summary.json").read_text())
    for path in (folder, folder / "best"):
        weights = open_model(path).build().state_dict()
        assert weights_sha256(sorted(weights.items())) == stored["weights_sha256"]
    run = train(folder, STORED / "corpus.txt", "--resume --ranks 3")
    # What the release logged next. The test's platform may differ, so not to the bit.
    expected = json.loads((STORED / losses).read_text())
    assert [row["loss"] for row in run.rows] == pytest.approx(expected, rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*platform")
def test_a_stepper_checkpoint_opens_and_continues(tmp_path, capsys):
    folder, main = shutil.copytree(STORED / "stepper", tmp_path / "saved"), runpy.run_path(CLASSIFIER)["main"]
    assert main(3, folder)[1] == "6340aed44d911ba81f01b7bcf22a3ee60b85ba8f24bfd846fbaf0cc7d43f1720"
    main(6, folder)
    assert "step 6  loss 1.3407" in capsys.readouterr().out


def test_a_token_cache_is_used_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(shutil.copytree(STORED / "cache", tmp_path / "cache")))
    monkeypatch.setattr(cache, "write", lambda *args: pytest.fail("the corpus was tokenized again"))
    corpus = prepare(DataConfig(corpus=(str(STORED / "corpus.txt"),), tokenizer="char"))
    assert corpus.tokenizer.decode(corpus.tokens.tolist()) == (STORED / "corpus.txt").read_text()


def test_an_equilibrium_run_keeps_its_block_and_its_solver(tmp_path):
    folder = shutil.copytree(STORED / "eqprop-run", tmp_path / "run")
    for flag in ("--rotary", "--qk-gain 2", "--warm-start"):
        refused = command("train", STORED / "corpus.txt", "--resume --out", folder, flag)
        assert refused.status == 2 and f"{flag.split()[0]} was" in refused.err
    recipe = train(folder, STORED / "corpus.txt", "--resume --ranks 1").summary["recipe"]
    kept = {"damping": 0.5, "memory": 5, "warm_start": False, "tf32": False, "rotary": False, "gated": False}
    assert {name: recipe[name] for name in kept} == kept


def test_a_platform_without_a_revision_has_the_first():
    assert '"arithmetic"' not in (STORED / "run" / "summary.json").read_text()
    run = StoredRun(STORED / "run")
    assert run.platform["arithmetic"] == run.newest["platform"]["arithmetic"] == 1
