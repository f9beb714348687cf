"""Suggestions, and the commands that refusals end with."""

import shlex

import pytest
from helpers import TINY, command

from samestep.cli.flags import Sources, parse_training


def offered(result):
    """The commands below an error, as a shell would split them."""
    assert result.status and "Traceback" not in result.err and "╭" not in result.err
    return [shlex.split(line)[1:] for line in result.err.splitlines() if line.startswith("  samestep ")]


MEANT = {
    "trian a --steps 3": "train a --steps 3",
    "train a --stpes 1e3 --dry": "train a --steps 1000 --dry-run",
    "train '$a b' --learning-rate 3e-4 --output_dir=\"it's\"": "train '$a b' --max-lr 3e-4 --out \"it's\"",
    "train --per_device_train_batch_size 4 --gradient_accumulation_steps 2 a": "train a --batch 4 --accum-steps 2",
    "train --num_train_epochs 1 --lora_r 8 --optim adamw_hf --do_eval": "train --epochs 1 --lora 8 --optimizer adamw",
    "train --bf16 False --gradient_checkpointing True a": "train a --no-bf16 --recompute",
    "train --max_iters=5 --block_size=8 --compile=False": "train --steps 5 --seq 8 --no-compile",
    "train batch_size=4 optimizer.lr=1e-3": "train --batch 4 --max-lr 1e-3",
    "train --trainer.max_steps 4 --dataset_name me/texts": "train --steps 4 --corpus hf://datasets/me/texts",
    "train --load_in_4bit True --num_generations 4": "train --quantize nf4 --generations 4",
    "verify --n_layer 1": "verify --layers 1",
    "sample --max_new_tokens 5 --greedy --prompt=-x -- -run": "sample --tokens 5 --temperature 0 --prompt=-x -- -run",
    "audit run --steps 3 4": "audit run --step 3 4",
    "report a --output b.html": "report a --out b.html",
    "check --nproc_per_node 3 a.py --nproc_per_node 1": "check --ranks 3 -- a.py --nproc_per_node 1",
}


@pytest.mark.parametrize("typed", MEANT)
def test_a_mistake_ends_with_the_command_that_was_meant(typed, tmp_path):
    result = command(shlex.split(typed), cwd=tmp_path)
    assert result.status == 2 and offered(result) == [shlex.split(MEANT[typed])]


UNMENDED = {
    "train --warmup_ratio 0.1 --stpes 3": "give --warmup in steps",
    "train --xyzzy": "--help-all` lists",
    "train --lr_scheduler_type linear": "one of cosine, wsd, constant",
    "train --lora": "needs a whole number",
    "train --no-steps": "no switch",
    "sample": "RUN is missing",
    "sample run hello": "'hello' is one argument too many",
    "train --stpes 3 --model-args api_key=hunter2": "did you mean --steps?",
    "train --stpes 3 --out \x1b[2J": "did you mean --steps?",
}


@pytest.mark.parametrize("typed", UNMENDED)
def test_no_command_is_offered_that_would_be_wrong_or_show_a_secret(typed, tmp_path):
    result = command(typed, cwd=tmp_path)
    assert result.status == 2 and UNMENDED[typed] in result.err
    assert not offered(result) and "hunter2" not in result.err


def test_words_that_only_look_like_flags_are_taken_as_they_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("lr=1", "true"):
        (tmp_path / name).touch()
    argv = "lr=1 --chat true year=2020 --seed -1 --betas=0.5 0.6 --val=v w --no_tie --lr 2 -- --a"
    _, flags, _ = parse_training(Sources, argv.split(), "train")
    assert flags.pop("corpus") == ("lr=1", "true", "year=2020", "w", "--a")
    assert flags == {"chat": True, "seed": -1, "betas": (0.5, 0.6), "val": ("v",), "tie": False, "max_lr": 2}


def test_a_config_file_with_another_trainers_key(tmp_path):
    (tmp_path / "a.toml").write_text("sequence_len = 8")
    assert "did you mean 'seq'?" in command("train --config a.toml", cwd=tmp_path).err


def test_verify_of_a_run_points_to_audit(run):
    audit, verify = offered(command("verify", run.folder))
    assert audit == ["audit", str(run.folder)] and verify == [
        "verify",
        "--config",
        str(run.folder / "config.toml"),
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "{corpus} --out {run}",
        "{corpus} --heads 5",
        "{corpus} --t1 20",
        "{corpus} --epochs 1",
        "{corpus} --val-tokens 5",
        "{corpus} --ops portable --bf16",
        "{corpus} --init {run} --layers 3",
        "{corpus} --model {run}",
        "more.csv --val-tokens 0 --seq 64 --fields prompt=q completion=a",
        "pairs.csv --val-tokens 0 --seq 64",
        "pairs.csv --val-tokens 0 --seq 64 --objective dpo --beta 0.2",
        "questions.csv --val-tokens 0 --seq 64",
    ],
)
def test_a_command_below_a_refusal_is_accepted(flags, run, corpus, tmp_path):
    (tmp_path / "questions.csv").write_text("The Question,its answer\n" + "Who?,Me\n" * 9)
    (tmp_path / "more.csv").write_text("q,a,context\n" + "Who?,Me,A long story\n" * 9)
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\n" + "Who?,Me,You\n" * 9)
    refused = command("train", TINY, flags.format(corpus=corpus, run=run.folder), "--dry-run", cwd=tmp_path)
    words = offered(refused)[0 if "--t1" in flags else -1]
    assert refused.status == 2 and command(words, cwd=tmp_path).status == 0
