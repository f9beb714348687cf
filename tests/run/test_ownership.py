"""samestep replaces or removes only what it wrote, and only for the run that it was asked to continue."""

import shutil
import signal

import pytest
from helpers import Command, command, torchrun, train, wait_for

from samestep.checkpoint.manifest import complete


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def copy(tmp_path, straight):
    return shutil.copytree(straight.folder, tmp_path / "run")


def refused(folder, *arguments):
    before = contents(folder)
    result = command("train", *arguments, cwd=folder)
    assert result.status == 2 and result.says_one_thing and contents(folder) == before, result.err
    return result.err


def test_a_restart_does_not_resume_what_the_first_attempt_was_refused(recipe, copy):
    before = contents(copy)
    result = torchrun(1, "--max-restarts 1 -m samestep train", *recipe, "--steps 30 --out", copy)
    assert result.status != 0 and result.err.count("already holds a run") == 2 and contents(copy) == before


def test_the_users_files_stay(tmp_path, recipe):
    run = train(
        tmp_path / "run", *recipe, "--ranks 1 --stop-after 2 --ckpt", tmp_path / "m.safetensors"
    ).folder
    shutil.copytree(run / "checkpoints/step-00000002", run / "checkpoints/step-2")
    names = [".m.safetensors.bak", ".m.safetensors.old.partial", "run/.notes.partial"]
    names += [f"run/checkpoints/{name}/notes" for name in ("step-00000002", "step-00000001", ".step-mine")]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    (draft := tmp_path / ".m.safetensors.0123abcd.partial").write_text("left by a kill")
    train(run, "--resume --keep 1 --save-every 9")
    assert all((tmp_path / name).read_text() == "mine" for name in names) and not draft.exists()
    assert [path.name for path in complete(run / "checkpoints")] == ["step-00000020", "step-2"]


def test_a_run_whose_checkpoints_are_gone_is_not_started_again(copy):
    shutil.rmtree(copy / "checkpoints")
    assert "holds no checkpoint" in refused(copy, "--resume --out .")
    (copy / "summary.json").unlink()  # as if it had been killed
    assert "holds no checkpoint" in refused(copy, "--resume --out .")


def test_a_run_that_never_saved_starts_again(tmp_path, recipe):
    running = Command("train", *recipe, "--ranks 1 --steps 99999 --out", tmp_path / "run")
    wait_for((tmp_path / "run/best/model.safetensors").exists)
    running.process.kill()
    assert running.wait().status == -signal.SIGKILL
    assert [row["step"] for row in train(tmp_path / "run", "--resume --stop-after 2").rows] == [1, 2]


@pytest.mark.parametrize("inside", ["checkpoints/step-00000020", "checkpoints/new", "best"])
def test_no_run_starts_among_anothers_files(recipe, copy, inside):
    assert f"--out {copy} --resume" in refused(copy, *recipe, "--resume --out", inside)


@pytest.mark.parametrize("ckpt", ["new/metrics.jsonl", "new/checkpoints", "run/checkpoints/m.safetensors"])
def test_the_best_model_does_not_go_among_a_runs_files(tmp_path, recipe, copy, ckpt):
    assert "--ckpt" in refused(tmp_path, *recipe, "--out new --ckpt", ckpt)


def test_two_runs_do_not_share_a_best_model(tmp_path, recipe):
    flags = "--ranks 1 --eval-every 0 --ckpt", tmp_path / "m.safetensors"
    first = Command("train", *recipe, *flags, "--steps 999999 --out", tmp_path / "a")
    wait_for((tmp_path / "a/metrics.jsonl").exists)
    second = command("train", *recipe, *flags, "--out", tmp_path / "b")
    first.process.terminate()
    assert first.wait().status == 0 and second.status == 2 and "another --ckpt" in second.err
    assert [path.name for path in tmp_path.iterdir()] == ["a"]

    train(tmp_path / "b", *recipe, *flags, "--seed 1")
    assert "not this run's model" in refused(tmp_path, "--resume --out a")


@pytest.mark.parametrize("what", ["run/checkpoints/step-00000020", "run/checkpoints", "run", "run/best"])
def test_resume_as_other_trainers_spell_it(tmp_path, copy, what):
    assert f"samestep train --out {copy} --resume" in refused(tmp_path, "--resume", what)


@pytest.mark.parametrize("damage", [lambda text: "[" + text, lambda text: text[: text.index("[update]")]])
def test_a_damaged_config_gives_way_to_a_checkpoints_copy(tmp_path, recipe, straight, damage):
    config = train(tmp_path / "run", *recipe, "--ranks 1 --stop-after 9").folder / "config.toml"
    config.write_text(damaged := damage(config.read_text()))
    run = train(tmp_path / "run", "--resume --ranks 1")
    assert run.bits == straight.bits and "using the copy in" in run.result.err
    assert config.with_name("config.toml.damaged").read_text() == damaged


def test_a_spoiled_line_of_metrics_is_skipped(tmp_path, straight, copy):
    lines = (copy / "metrics.jsonl").read_text().splitlines(keepends=True)
    lines[3], lines[5] = "spoiled\n", lines[5].replace('"step": 6', '"step": 96')
    (copy / "metrics.jsonl").write_text("".join(lines))
    assert command("train --resume --out", copy).status == 0
    assert (copy / "metrics.jsonl").read_text() == "".join(lines)
    lines[5] = "{\n"
    (copy / "metrics.jsonl").write_text("".join(lines))
    for result in (command("report", copy, cwd=tmp_path), command("diff", copy, straight.folder)):
        assert result.status == 0 and "line 4" in result.err + result.out
