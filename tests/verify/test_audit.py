import json
import os
import shutil

import pytest
import torch
from helpers import TINY, command, train

from samestep import files
from samestep.checkpoint.manifest import seal
from samestep.mesh import hardware
from samestep.run.checkpointer import Checkpointer

FLAGS = f"{TINY} --layers 1 --batch 3 --micro-batch 3 --val-tokens 100 --dropout 0.1 --slices 2"
FLAGS += " --save-every 2 --eval-every 3 --eval-batches 1 --ranks 1"


@pytest.fixture(scope="module")
def original(tmp_path_factory, corpus):
    return train(tmp_path_factory.mktemp("audited") / "run", corpus, FLAGS, "--ops portable").folder


@pytest.fixture(scope="module")
def other(tmp_path_factory, corpus):
    return train(
        tmp_path_factory.mktemp("audited") / "other", corpus, FLAGS, "--ops portable --seed 1"
    ).folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def audit(run, *flags, **options):
    """The exit status, the first step that differs, and the reason."""
    result = command("audit", run, "--json --ranks 1", *flags, **options)
    assert result.out, result.err
    report = json.loads(result.out)
    assert report["verdict"] == {0: "same", 1: "different", 3: "cannot tell"}[result.status]
    return result.status, report["first_difference"], report["reason"]


def checkpoint(run, step):
    return run / "checkpoints" / f"step-{step:08d}"


def edit_log(run, change):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    change(rows)
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def reseal(folder, change=lambda manifest: None):
    """As a forger would, so that the checkpoint matches its own hashes again."""
    manifest = json.loads((folder / "manifest.json").read_text())
    for name, entry in manifest["files"].items():
        entry["sha256"] = files.sha256_of(folder / name)
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(seal(manifest)))


def elsewhere():
    describe = hardware.describe
    hardware.describe = lambda device: describe(device) | {"device": "another processor"}


@pytest.mark.parametrize("layout", ["--ranks 2 --tp 2 --recompute", "--ranks 3 --zero 2"])
def test_an_honest_run_passes_on_any_layout_and_is_not_touched(original, layout):
    def listing():
        return {path: path.stat().st_mtime_ns for path in [original, *original.rglob("*")]}

    before = listing()
    assert audit(original, layout, patch=elsewhere) == (0, None, "6 steps replayed, bit for bit")
    assert listing() == before


def test_only_the_stretches_asked_for_are_replayed(copy):
    edit_log(copy, lambda rows: rows[0].update(loss=1.0))
    result = command("audit", copy, "--ranks 1 --step 4 5")
    assert result.status == 0
    assert result.out.split("\n")[:3] == [f"{'steps 3 to 4':24}same", f"{'steps 5 to 6':24}same", ""]
    assert audit(copy, "--step 2")[:2] == (1, 1)


@pytest.mark.parametrize(("name", "step"), [("loss", 3), ("grad_norm", 1), ("lr", 6), ("val_loss", 3)])
def test_an_edited_number_is_caught_at_its_step(copy, name, step):
    edit_log(copy, lambda rows: rows[step - 1].update({name: rows[step - 1][name] * (1 + 2**-50)}))
    status, first, reason = audit(copy)
    assert (status, first) == (1, step) and f"the log has {name}" in reason


@pytest.mark.parametrize("name", ["weights_sha256", "val_loss", "train_loss"])
def test_an_edited_summary_is_caught(copy, name):
    summary = json.loads((copy / "summary.json").read_text())
    (copy / "summary.json").write_text(json.dumps(summary | {name: 1.5}))
    status, first, reason = audit(copy, "--step 6")
    assert (status, first) == (1, 6) and f"the summary has {name}" in reason


def test_a_swapped_best_model_is_caught(copy, other):
    shutil.copy(other / "best" / "model.safetensors", copy / "best")
    status, first, reason = audit(copy)
    assert status == 1 and first in (3, 6) and "the best model has weights_sha256" in reason


def test_a_best_model_that_was_edited_is_not_passed_over(copy):
    path = copy / "best" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    status, _, reason = audit(copy)
    assert status == 3 and "best model" in reason and "is damaged" in reason


def test_a_log_with_a_gap_proves_nothing(copy):
    edit_log(copy, lambda rows: rows.pop(2))
    assert audit(copy) == (3, None, "steps 3 to 4: nothing differs, but the log lacks step 3")


@pytest.mark.parametrize(
    "stretch", ["--step 3", "--step 5 --ranks 2"], ids=["ending there", "starting there"]
)
@pytest.mark.parametrize("swap", ["another run's", "another step's", "one file", "one file, resealed"])
def test_a_swapped_checkpoint_is_caught_at_its_step(copy, other, swap, stretch):
    if "file" in swap:
        shutil.copy(checkpoint(other, 4) / "rank0-0.safetensors", checkpoint(copy, 4))
    else:
        shutil.rmtree(checkpoint(copy, 4))
        shutil.copytree(checkpoint(other, 4) if "run" in swap else checkpoint(copy, 2), checkpoint(copy, 4))
    if "resealed" in swap:
        reseal(checkpoint(copy, 4))
    status, first, reason = audit(copy, stretch)
    assert (status, first) == (1, 4) and "step-00000004" in reason


def test_swapped_moments_are_caught_though_the_weights_are_right(copy, other):
    shutil.copy(checkpoint(other, 6) / "rank0-2.safetensors", checkpoint(copy, 6))
    reseal(checkpoint(copy, 6))
    status, first, reason = audit(copy, "--step 6")
    assert (status, first) == (1, 6) and "exp_avg_sq" in reason


def test_a_corpus_may_move_but_not_change(tmp_path, corpus):
    mine = shutil.copy(corpus, tmp_path / "mine.txt")
    run, text = train(tmp_path / "run", mine, FLAGS, "--ops portable --steps 2").folder, corpus.read_text()
    moved = mine.rename(tmp_path / "moved.txt")
    status, _, reason = audit(run)
    assert status == 3 and "--corpus" in reason
    assert audit(run, "--corpus", moved)[0] == 0

    mine.write_text(text.replace("e", "a"))
    status, first, reason = audit(run)
    assert (status, first) == (1, 1) and "the corpus has changed" in reason
    mine.write_text("X" + text[1:])  # in a window that no step reads
    status, first, reason = audit(run)
    assert (status, first) == (1, None) and "the corpus has changed" in reason


def test_an_edited_config_is_caught(copy):
    (copy / "config.toml").write_text((copy / "config.toml").read_text().replace("wd = 0.1", "wd = 0.2"))
    status, first, reason = audit(copy)
    assert (status, first) == (1, 1) and "--wd was 0.1, now 0.2" in reason


def test_the_hash_names_the_step_at_which_one_bit_flipped(tmp_path, corpus):
    def flip_a_bit():
        def before_update(self, step):
            if step == 3:  # in the row of an id that the corpus lacks, so that no loss shows it
                self.trainer.engine.weights.master[:1].view(torch.int32).bitwise_xor_(8)

        Checkpointer.before_update = before_update

    run = train(tmp_path / "run", corpus, FLAGS, "--no-tie --save-every 0", patch=flip_a_bit)
    status, first, reason = audit(run.folder)
    assert (status, first) == (1, 3) and "the log has hash" in reason


def test_without_portable_only_the_same_platform_can_tell(run):
    assert audit(run.folder, "--ranks 2")[0] == 0
    status, _, reason = audit(run.folder, patch=elsewhere)
    assert status == 3 and "another processor" in reason and "--ops portable" in reason
    assert audit(run.folder, "--threads 2")[0] == 3


def test_a_run_that_changed_on_the_way_is_followed(tmp_path, corpus):
    run = train(tmp_path / "run", corpus, FLAGS, "--steps 3 --warmup 1 --keep 9", patch=elsewhere).folder
    train(run, "--resume --steps 6 --threads 2 --eval-batches 2 --eval-every 1 --ranks 1")
    assert audit(run)[0] == 3
    assert audit(run, "--step 4 6")[0] == 0
    assert audit(run, "--step 1 3", patch=elsewhere)[0] == 0


def test_steps_after_the_last_checkpoint_are_replayed_too(copy):
    shutil.rmtree(checkpoint(copy, 6))
    os.remove(copy / "summary.json")
    assert audit(copy, "--step 6") == (0, None, "2 of the run's 6 steps replayed, bit for bit")
    edit_log(copy, lambda rows: rows[4].update(hash="0" * 16))
    assert audit(copy, "--step 6")[:2] == (1, 5)


def test_only_the_first_stretch_needs_the_first_weights(tmp_path, corpus, copy):
    flags = "--ops portable --steps 4 --save-every 2 --batch 4 --val-tokens 100 --seed 5 --ranks 1"
    run = train(tmp_path / "run", corpus, flags, "--init", copy).folder
    assert audit(run)[0] == 0
    moved = copy.rename(tmp_path / "moved")
    status, _, reason = audit(run)
    assert status == 3 and "--init" in reason
    assert audit(run, "--step 3")[0] == audit(run, "--init", moved)[0] == 0


def test_the_equilibrium_model_is_audited_too(equilibrium_run):
    assert audit(equilibrium_run.folder)[0] == 0


def test_bad_usage(original, run, tmp_path):
    for args, cause in [
        ((tmp_path,), "is not a run folder"),
        ((original, "--step 7"), "has steps 1 to 6"),
        ((original, "--corpus", tmp_path / "absent.txt"), "absent.txt does not exist"),
        ((run.folder, "--compile"), "part of this run's recipe"),
    ]:
        result = command("audit", *args)
        assert result.status == 2 and cause in result.err
