"""`samestep diff`."""

import json
import shutil

import pytest
from helpers import TINY, command, train

from samestep.checkpoint.saved import open_model

RECIPE = f"{TINY} --layers 1 --no-bf16 --ranks 1 --warmup 3 --save-every 2"


@pytest.fixture(scope="module")
def first(tmp_path_factory, corpus):
    return train(tmp_path_factory.mktemp("diff") / "first", corpus, RECIPE).folder


def diff(*runs, status):
    result = command("diff --json", *runs)
    assert result.status == status, result.out + result.err
    return json.loads(result.out)


def test_another_layout_is_the_same_run(tmp_path, corpus, first):
    other = train(tmp_path / "b", corpus, RECIPE, "--ranks 2 --eval-every 3 --eval-batches 1 --save-every 3")
    report = diff(first, other.folder, status=0)
    assert (report["format"], report["verdict"], report["equal_checkpoints"]) == (1, "same", [6])
    assert (report["recipe"], report["platform"], report["layout"]) == ({}, {}, {"ranks": [1, 2]})


def test_where_two_recipes_part(tmp_path, corpus, first):
    other = train(tmp_path / "b", corpus, RECIPE, "--schedule constant").folder
    report = diff(first, other, status=1)
    assert report["recipe"] == {"schedule": ["cosine", "constant"]}
    assert (report["metrics"]["step"], list(report["metrics"]["columns"])) == (4, ["lr"])
    gap = report["tensor"]
    assert (report["equal_checkpoints"], gap["step"], gap["kind"]) == ([2], 4, "weights")
    a, b = (open_model(run / "checkpoints/step-00000004").tensor(gap["name"]) for run in (first, other))
    assert gap["relative"] == pytest.approx(((a - b).norm() / a.norm()).item(), rel=1e-4)
    assert gap["largest"] == (a - b).abs().max().item()
    text = command("diff", first, other).out
    assert "--schedule cosine | constant" in text and text.endswith("different: the runs part at step 4\n")


def test_other_shapes_on_another_platform(tmp_path, corpus, first):
    report = diff(first, train(tmp_path / "b", corpus, RECIPE, "--ffn 64 --threads 2").folder, status=1)
    assert report["platform"] == {"threads": [1, 2]} and report["metrics"]["step"] == 1


def test_weights_that_differ_under_equal_metrics(tmp_path, corpus):
    a, b = (train(tmp_path / wd, corpus, RECIPE, "--stop-after 1 --wd", wd).folder for wd in ("0", "1"))
    report = diff(a, b, status=1)
    assert report["metrics"] is None and report["tensor"]["step"] == 1
    shutil.rmtree(b / "checkpoints")
    report = diff(a, b, status=1)
    assert (report["hash_step"], report["reason"]) == (1, "the runs part at step 1")
    row = json.loads((b / "metrics.jsonl").read_text())
    del row["hash"]  # as the first release logged it
    (b / "metrics.jsonl").write_text(json.dumps(row) + "\n")
    assert diff(a, b, status=1)["reason"] == "the final weights differ"


def test_a_shorter_run_cannot_tell_until_it_is_continued(tmp_path, corpus, first):
    other = train(tmp_path / "b", corpus, RECIPE, "--stop-after 4").folder
    assert "nothing differs up to step 4" in diff(first, other, status=3)["reason"]
    train(other, "--resume --stop-after 6")
    assert diff(first, other, status=0)["equal_checkpoints"] == [2, 4, 6]


def test_a_damaged_checkpoint_is_no_evidence(tmp_path, first):
    other = shutil.copytree(first, tmp_path / "b")
    (other / "summary.json").unlink()
    assert diff(first, other, status=0)["weights_sha256"][1] is None
    (other / "checkpoints/step-00000006/rank0-0.safetensors").write_bytes(b"")
    assert "is damaged" in diff(first, other, status=3)["notes"][0]


def test_a_folder_that_is_no_run(tmp_path, first):
    result = command("diff", first, tmp_path / "\x1b[31m")
    assert result.status == 2 and "is not a run folder" in result.err and "\x1b" not in result.err
