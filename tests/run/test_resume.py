import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import command, train

from samestep.checkpoint.manifest import seal
from samestep.mesh import hardware
from samestep.run import loop


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def test_on_four_then_three_then_one_rank(tmp_path, recipe, straight):
    first = train(tmp_path / "run", *recipe, "--resume --ranks 4 --stop-after 7")
    assert first.summary["step"] == 7
    assert f"samestep train --out {tmp_path / 'run'} --resume --ranks 4\n" in first.result.out
    train(tmp_path / "run", *recipe, "--resume --ranks 3 --zero 0 --stop-after 14")
    (tmp_path / "run").rename(tmp_path / "moved")
    last = train(tmp_path / "moved", "--resume --ranks 1 --recompute")
    assert last.bits == straight.bits and last.result.err == ""
    for name in ("first_loss", "best_val_loss", "best_step"):
        assert last.summary[name] == straight.summary[name]
    assert train(tmp_path / "moved", "--resume").bits == straight.bits  # a finished run stays finished


def test_a_changed_recipe_is_refused_by_name(tmp_path, recipe):
    run = train(tmp_path / "run", *recipe, "--ranks 1 --stop-after 3")
    before = (run.folder / "config.toml").read_text(), run.rows
    changes = {
        "--seed 5 --lr 0.1": ["--seed was 0, now 5", "--max-lr was 0.003, now 0.1"],
        "--dim 64": ["--dim was 32, now 64"],
        "--steps 10": ["--steps was 20, now 10"],
        "--accum-steps 2": ["--batch was 8, now 16"],
        "--micro-batch 4": ["--micro-batch was 2, now 4"],
        "--tokenizer char": ["the tokenizer has changed"],
        "--rule eqprop": ["--rule was backprop, now eqprop"],
        "--tp 2": ["must divide the recipe's --slices 1"],
    }
    for flags, phrases in changes.items():
        result = command("train --resume --out", run.folder, flags)
        assert result.status == 2 and all(phrase in result.err for phrase in phrases), result.err
    assert before == ((run.folder / "config.toml").read_text(), run.rows)
    train(run.folder, "--resume --batch 4 --accum-steps 2 --stop-after 4")


def test_changed_text_is_refused_and_moved_text_is_not(tmp_path, recipe, straight):
    text = Path(shutil.copy(recipe[0], tmp_path / "a.txt"))
    train(tmp_path / "run", text, *recipe[1:], "--ranks 1 --stop-after 3")
    stamp = text.stat()
    text.write_bytes(b"#" + text.read_bytes()[1:])
    os.utime(text, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    result = command("train --resume --out", tmp_path / "run")
    assert result.status == 2 and "the corpus has changed" in result.err
    assert train(tmp_path / "run", recipe[0], "--resume --ranks 1").bits == straight.bits


def test_more_steps_and_another_platform_are_mentioned(tmp_path, recipe, straight):
    shutil.copytree(straight.folder, tmp_path / "run")

    def elsewhere():
        here = hardware.describe
        hardware.describe = lambda device: here(device) | {"torch": "9.9"}

    run = train(tmp_path / "run", "--resume --steps 25 --ranks 1", patch=elsewhere)
    assert "--steps rises from 20 to 25" in run.result.err and "now 9.9" in run.result.err
    assert [row["step"] for row in run.rows] == list(range(1, 26)) and run.rows[20]["lr"] > run.rows[19]["lr"]


def test_cadence_and_retention(tmp_path, recipe):
    run = train(tmp_path / "steps", *recipe, "--ranks 2 --save-every 3 --keep 2")
    assert checkpoints(run.folder) == ["step-00000018", "step-00000020"]
    run = train(tmp_path / "time", *recipe, "--ranks 2", patch=lambda: setattr(loop, "SAVE_SECONDS", 0))
    assert checkpoints(run.folder) == ["step-00000018", "step-00000019", "step-00000020"]


def flip_a_bit(checkpoint):
    path = checkpoint / "rank1-1.safetensors"
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def edit_manifest(checkpoint, edit, sealed):
    contents = json.loads((checkpoint / "manifest.json").read_text())
    edit(contents)
    (checkpoint / "manifest.json").write_text(json.dumps(seal(contents) if sealed else contents))


DAMAGE = {
    "flipped bit": flip_a_bit,
    "truncated": lambda checkpoint: os.truncate(checkpoint / "rank0-0.safetensors", 100),
    "missing file": lambda checkpoint: (checkpoint / "rank1-0.safetensors").unlink(),
    "truncated manifest": lambda checkpoint: os.truncate(checkpoint / "manifest.json", 100),
    "altered manifest": lambda c: edit_manifest(c, lambda m: m.update(step=9), sealed=False),
    "gap": lambda c: edit_manifest(c, lambda m: m["files"].pop("rank1-2.safetensors"), sealed=True),
}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, recipe):
    return train(
        tmp_path_factory.mktemp("stopped") / "run", *recipe, "--ranks 2 --save-every 6 --stop-after 12"
    ).folder


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, stopped, straight, damage):
    shutil.copytree(stopped, tmp_path / "run")
    DAMAGE[damage](tmp_path / "run" / "checkpoints" / "step-00000012")
    with (tmp_path / "run" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 13, "lo')
    run = train(tmp_path / "run", "--resume --ranks 2")
    assert "step-00000012 is damaged" in run.result.err and "resumed after step 6" in run.result.out
    assert run.bits == straight.bits and "step-00000012.damaged" in checkpoints(run.folder)


def test_with_no_intact_checkpoint_nothing_is_overwritten(tmp_path, stopped):
    shutil.copytree(stopped, tmp_path / "run")
    for checkpoint in (tmp_path / "run" / "checkpoints").iterdir():
        flip_a_bit(checkpoint)
    result = command("train --resume --out", tmp_path / "run")
    assert result.status == 1 and "no checkpoint" in result.err
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == (stopped / "metrics.jsonl").read_text()


def test_a_newer_format_is_not_taken_for_damage(tmp_path, stopped):
    shutil.copytree(stopped, tmp_path / "run")
    edit_manifest(
        tmp_path / "run" / "checkpoints" / "step-00000012", lambda m: m.update(format=3), sealed=True
    )
    result = command("train --resume --out", tmp_path / "run")
    assert result.status == 2 and "Upgrade samestep" in result.err


def test_colleagues_can_read_a_run_where_the_umask_lets_them(tmp_path, recipe):
    run = train(tmp_path / "run", *recipe, "--ranks 2", patch=lambda: os.umask(0o027))
    written = list(run.folder.rglob("*.safetensors"))
    assert len(written) > 2 and {path.stat().st_mode & 0o777 for path in written} == {0o640}
