import json
import os
import signal

import pytest
from helpers import at, command, train
from models.support import EXAMPLES


def recipe(files, objective, family, more):
    flags = [
        files / f"{objective}.jsonl",
        "--val",
        files / f"{objective}-val.jsonl",
        "--init",
        files / family,
    ]
    flags += ["--generations 3 --max-new-tokens 12 --kl 0.1"] * (objective == "grpo")
    return [
        *flags,
        f"--objective {objective} --steps 3 --batch 4 --max-lr 0.01 --eval-every 2 --save-every 1 {more}",
    ]


def rewards(files, objective):
    return ["--reward", f"{files}/rewards.py:letters", f"{files}/rewards.py:odd"] * (objective == "grpo")


def die(trainer):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("objective", "family", "more"),
    [
        ("dpo", "Llama", "--lora 2 --quantize nf4"),
        ("dpo", "GPT2", "--micro-batch 3"),
        ("grpo", "Llama", "--bf16"),
        ("grpo", "Llama", "--lora 2 --quantize nf4"),
        ("grpo", "GPT2", "--lora 2 --quantize nf4"),
    ],
)
def test_one_hash_on_any_layout_and_after_a_kill(files, tmp_path, objective, family, more):
    flags, code = recipe(files, objective, family, more), rewards(files, objective)
    alone = train(tmp_path / "alone", *flags, code, "--ranks 1")
    assert [row["step"] for row in alone.rows] == [0, 1, 2, 3]
    assert alone.rows[0]["val_loss"] == alone.summary["first_val_loss"]
    assert family != "Llama" or not any(row.get("logprob_gap") for row in alone.rows)

    killed = command("train", *flags, code, "--ranks 2 --out", tmp_path / "killed", patch=at(3, 1, die))
    assert killed.status == 1
    resumed = train(tmp_path / "killed", code, "--resume --ranks 3 --zero 3 --recompute")
    assert "resumed after step" in resumed.result.out
    assert resumed.bits == alone.bits
    assert command("audit", resumed.folder, code, "--ranks 1 --step 1 3").status == 0


def test_verify_passes_grpo_under_tensor_parallelism_too(files):
    flags = recipe(files, "grpo", "Llama", "--slices 2 --steps 2 --micro-batch 2 --max-new-tokens 4")
    report = json.loads(command("verify", *flags, rewards(files, "grpo"), "--json").out)
    assert report["verdict"] == "passed" and any("--tp 2" in row["name"] for row in report["rows"])


def test_kernels_that_round_by_the_batch_give_one_hash_too(files, tmp_path):
    flags = [*recipe(files, "grpo", "Llama", "--ops reference --steps 2"), rewards(files, "grpo")]
    one, three = (train(tmp_path / str(ranks), *flags, f"--ranks {ranks}") for ranks in (1, 3))
    assert one.bits == three.bits


def test_a_users_module_under_grpo(files, tmp_path):
    flags = [
        files / "grpo.jsonl",
        "--model",
        [f"{EXAMPLES}/sliding_attention.py:Net"],
        rewards(files, "grpo"),
    ]
    flags.append("--objective grpo --chat-template plain --steps 2 --batch 3 --max-new-tokens 5 --kl 0.1")
    assert (
        train(tmp_path / "a", *flags, "--ranks 1").bits
        == train(tmp_path / "b", *flags, "--ranks 2 --zero 3").bits
    )


def test_a_branch_keeps_its_parents_reference(files, tmp_path):
    parent = train(tmp_path / "parent", *recipe(files, "dpo", "Llama", "--ranks 2 --stop-after 2"))
    branch = train(tmp_path / "branch", "--from", parent.folder, "--dpo-beta 0.3 --micro-batch 2 --ranks 1")
    assert branch.rows[-1]["margin"] != 0
    again = train(tmp_path / "again", "--config", branch.folder / "config.toml", "--ranks 2 --zero 3")
    assert again.summary["weights_sha256"] == branch.summary["weights_sha256"]
    refused = command("train", "--from", parent.folder, "--objective cross-entropy --out", tmp_path / "other")
    assert refused.status == 2 and "--objective was dpo" in refused.err
