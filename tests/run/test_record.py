"""Whatever decides the bits is recorded, refused, or named in a warning."""

import shutil
import tomllib

import pytest
from helpers import TINY, Command, command, train


@pytest.fixture(scope="module")
def models(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("models")
    return [train(folder / str(seed), corpus, TINY, f"--steps 1 --ranks 1 --seed {seed}") for seed in (1, 2)]


def test_an_extended_run_replays_from_its_config(tmp_path, corpus):
    flags = corpus, TINY, "--warmup 2 --ranks 1"
    train(tmp_path / "run", *flags)
    train(tmp_path / "run", "--resume --steps 8 --stop-after 7 --ranks 2")
    run = train(tmp_path / "run", "--resume --steps 10 --threads 2 --ranks 1")
    config = run.folder / "config.toml"
    phases = [{"until": 6, "steps": 6, "threads": 1}, {"until": 7, "steps": 8, "threads": 1}]
    assert (
        run.summary["recipe"]["earlier"] == tomllib.loads(config.read_text())["record"]["earlier"] == phases
    )

    train(tmp_path / "replay", "--config", config, "--ranks 2 --stop-after 3")
    replay = train(tmp_path / "replay", "--resume --ranks 3")
    assert replay.bits[:2] == run.bits[:2] and replay.summary["recipe"] == run.summary["recipe"]
    assert [row["lr"] for row in replay.rows] == [row["lr"] for row in run.rows]

    straight = train(tmp_path / "straight", *flags, "--steps 10")
    assert straight.bits[0] != run.bits[0] and straight.summary["recipe"] != run.summary["recipe"]
    # A flag holds from the first step.
    other = train(tmp_path / "other", "--config", config, "--steps 6 --threads 1")
    assert other.summary["recipe"]["earlier"] == [] and other.bits[2][:5] == run.bits[2][:5]


def test_ranks_that_see_other_weights_at_one_path_are_stopped(tmp_path, corpus, models):
    place = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "SAMESTEP_STORE": str(tmp_path / "store")}
    arguments = "train", corpus, TINY, "--init best --out", tmp_path / "run"
    ranks = [Command(*arguments, env=place | {"RANK": str(n)}, cwd=models[n].folder) for n in (0, 1)]
    for result in [rank.wait() for rank in ranks]:
        assert result.status == 2 and "disagree: --init" in result.err
    assert not (tmp_path / "run").exists()


def test_a_resume_keeps_its_first_weights(tmp_path, corpus, models):
    first = shutil.copytree(models[0].folder / "best", tmp_path / "first")
    run = train(tmp_path / "run", corpus, TINY, "--ranks 1 --stop-after 2 --init", first)
    assert run.summary["recipe"]["init"] == models[0].summary["weights_sha256"]
    config = (run.folder / "config.toml").read_text()
    for folder in (run.folder, models[0].folder):  # begun from other weights, and from none
        refused = command("train --resume --out", folder, "--init", models[1].folder)
        assert refused.status == 2 and "cannot resume with --init" in refused.err
    assert (run.folder / "config.toml").read_text() == config

    moved = first.rename(tmp_path / "moved")
    train(run.folder, "--resume --stop-after 3 --init", first)  # a requeued job does not read them again
    train(run.folder, "--resume --init", moved)
    replay = train(tmp_path / "replay", "--config", run.folder / "config.toml")
    assert replay.bits == run.bits and replay.result.err.count("warning") == 0

    shutil.copy(models[1].folder / "best" / "model.safetensors", moved)
    assert (
        "other weights" in command("train --dry-run --config", run.folder / "config.toml", cwd=tmp_path).err
    )


@pytest.mark.parametrize(("seed", "warned"), [(1, True), (0, False)])
def test_batches_that_come_again_are_mentioned(tmp_path, corpus, models, seed, warned):
    result = command("train", corpus, f"--dry-run --seed {seed} --init", models[0].folder, cwd=tmp_path)
    assert result.status == 0 and ("another --seed" in result.err) == warned


@pytest.mark.parametrize("switch", ["MKL_CBWR=COMPATIBLE", "ONEDNN_MAX_CPU_ISA=AVX2"])
def test_a_maths_switch_is_part_of_the_platform(tmp_path, corpus, switch):
    flags = corpus, TINY, "--ranks 1 --resume"
    plain = train(tmp_path / "run", *flags, "--stop-after 2").summary["platform"]
    run = train(tmp_path / "run", *flags, env=dict([switch.split("=")]))
    assert switch in run.summary["platform"]["switches"] and switch in run.result.err
    assert run.summary["platform"]["earlier"] == [{"until": 2, "switches": plain["switches"]}]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--batch 2", "accum_steps"),
        ("--heads 8", "head_dim"),
        ("--dim 128", "head_dim"),
        ("--layers 1", None),
    ],
)
def test_a_key_that_a_flag_displaces_is_named(tmp_path, corpus, flags, named):
    (tmp_path / "c.toml").write_text("batch = 4\naccum_steps = 8\nheads = 4\nhead_dim = 16\n")
    result = command("train", corpus, "--dry-run --config c.toml", flags, cwd=tmp_path)
    kept = named == "head_dim" and "width 128, 8 heads" in result.out
    assert result.status == 0 and (kept or named in result.err if named else result.err == "")
