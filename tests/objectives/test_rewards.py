import json
import re
import shlex
import shutil

import pytest
from helpers import command, train

from samestep.objectives import grpo

NEW = "--dim 32 --layers 1 --seq 16 --objective grpo --generations 4 --max-new-tokens 3"
NEW += " --batch 2 --steps 3 --val-tokens 0"
GOOD = "def score(completion_ids, **kwargs):\n    return [ids[0] % 5 for ids in completion_ids]\n"


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.csv").write_text(
        "prompt,kind\n" + "".join(f"{n}:,{n % 2}\n" for n in range(40))
    )
    return path


def reward(folder, source, name="reward.py"):
    (folder / name).write_text(source)
    return ["--reward", f"{folder / name}:score"]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_new_model_learns_a_task_and_fails_it_with_the_advantages_flipped(tmp_path, prompts, sign):
    """Odd prompts want a high byte next, and even ones a low one. Guessing gets a half."""
    source = "def score(completion_ids, kind):\n    print('hello')\n"
    source += "    return [(ids[0] >= 128) == (each == '1') for ids, each in zip(completion_ids, kind)]\n"
    code, plain = reward(tmp_path, source), grpo.advantages_of

    def flip():
        grpo.advantages_of = lambda rewards: [sign * each for each in plain(rewards)]

    flags = "--generations 8 --max-new-tokens 1 --batch 8 --micro-batch 8 --steps 100 --ranks 1"
    prompts.write_text("prompt,kind\n" + "".join(f"{n},{n % 2}\n" for n in range(200)))
    run = train(tmp_path / "run", prompts, NEW, flags, "--val-tokens 60", code, patch=flip)
    assert run.summary["val_reward"] > 0.9 if sign == 1 else run.summary["val_reward"] < 0.1
    assert {row["logprob_gap"] for row in run.rows} == {0}
    measured = json.loads(command("eval", run.folder, code, "--json --ranks 2").out)
    assert measured["reward"] == run.summary["val_reward"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("1 / 0", "raised ZeroDivisionError at .*reward.py, line 5"),
        ("raise SystemExit", "raised SystemExit"),
        ("return [1.0]", "returned 1 value for 4 completions"),
        ("return None", "returned null for 4 completions"),
        ("return [float('nan')] * 4", "returned NaN"),
        ("return ['1'] * 4", 'returned "1"'),
        (
            "return [random.random() for _ in range(4)]",
            "answered differently the second time for .*prompts.csv",
        ),
        ("return [time.monotonic()] * 4", "answered differently"),
        ("time.sleep(100)", "has not answered within 4 s"),
        ("re.match('(a+)+b', 'a' * 99)", "has not answered within 1 s"),
    ],
)
def test_a_faulty_reward_loses_no_step_and_may_be_mended(tmp_path, prompts, fault, words):
    source = "import random, re, time\n\ndef score(completion_ids, trainer_state, **kwargs):\n"
    source += f"    if trainer_state.global_step == 2:\n        {fault}\n" + GOOD.splitlines()[1]
    ranks = (
        "--ranks 2 --timeout 8"
        if "sleep" in fault
        else "--ranks 1 --timeout 2"
        if "match" in fault
        else "--ranks 1"
    )
    failed = command("train", prompts, NEW, reward(tmp_path, source), ranks, "--out", tmp_path / "run")
    assert failed.status == 1 and "Traceback" not in failed.err and "Step 2 is saved" in failed.err
    assert re.search(words, failed.err), failed.err

    code = reward(tmp_path, GOOD)
    resumed = train(tmp_path / "run", code, "--resume --ranks 1")
    assert resumed.bits == train(tmp_path / "undisturbed", prompts, NEW, code, "--ranks 1").bits
    assert command("audit", resumed.folder, code, "--ranks 1").status == 0


def test_a_stored_run_runs_only_the_code_that_the_command_names(tmp_path, prompts):
    marker = tmp_path / "ran"
    code = reward(tmp_path, f"open({str(marker)!r}, 'w').close()\n{GOOD}")
    run = train(tmp_path / "run", prompts, NEW, code, "--ranks 1 --stop-after 2 --val-tokens 9")
    marker.unlink()
    for words in (
        ["train", "--resume", "--out", run.folder],
        ["train", "--from", run.folder, "--out", tmp_path / "branch"],
        ["train", "--config", run.folder / "config.toml", "--out", tmp_path / "again"],
        ["verify", "--config", run.folder / "config.toml"],
        ["audit", run.folder],
        ["inspect", run.folder],
        ["eval", run.folder],
    ):
        refused = command(words)
        assert refused.status == 2 and "--reward" in refused.err and not marker.exists(), words

    shown = command("inspect", run.folder, code, "--step 2 --ranks 1").out
    assert "reward  advantage  completion" in shown and "prompts.csv, prompt" in shown
    moved = ["--reward", f"{shutil.copy(tmp_path / 'reward.py', tmp_path / 'moved.py')}:score"]
    assert not train(run.folder, moved, "--resume --ranks 1").summary["recipe"]["earlier"]


def test_another_reward_is_a_branch_whose_audit_needs_both(tmp_path, prompts):
    first, second = reward(tmp_path, GOOD), reward(tmp_path, GOOD.replace("5", "3"), "other.py")
    run = train(tmp_path / "run", prompts, NEW, first, "--ranks 1 --stop-after 2")
    refused = command("train", second, "--resume --ranks 1 --out", run.folder)
    assert refused.status == 2 and "--reward was score@" in refused.err
    assert command(shlex.split(refused.err.splitlines()[-1])[1:]).status == 0

    branch = tmp_path / "run-continued"
    assert command("audit", branch, first, second, "--ranks 1").status == 0
    doubtful = command("audit", branch, second, "--ranks 1")
    assert doubtful.status == 3 and "other.py:score has changed since" in doubtful.out

    log = branch / "metrics.jsonl"
    log.write_text(log.read_text().replace('"reward": ', '"reward": 1', 1))
    assert command("audit", branch, first, second, "--ranks 1").status == 1


def test_a_changed_column_is_another_corpus(tmp_path, prompts):
    code = reward(tmp_path, GOOD)
    run = train(tmp_path / "run", prompts, NEW, code, "--ranks 1 --stop-after 1")
    prompts.write_text(prompts.read_text().replace("7:,1", "7:,0"))
    assert "the corpus has changed" in command("train", code, "--resume --out", run.folder).err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--temperature 0", "completions must differ"),
        ("--generations 1", "from 2 to"),
        ("--dpo-beta 0.2", "no effect without --objective dpo"),
        ("--objective cross-entropy", "no effect without --objective grpo"),
        ("--ops portable", "cannot take --ops portable"),
        ("--dropout 0.1", "cannot take --dropout"),
        ("--seq 3", "prompts.csv, line .*no room for a completion"),
    ],
)
def test_refusals(tmp_path, prompts, flags, words):
    refused = command("train", prompts, NEW, reward(tmp_path, GOOD), flags, "--out", tmp_path / "run")
    assert refused.status == 2 and re.search(words, refused.err) and not (tmp_path / "run").exists()


def test_a_reward_that_fails_in_the_last_validation(tmp_path, prompts):
    flags = (prompts, NEW, "--val-tokens 9 --ranks 1")
    faulty = reward(
        tmp_path, GOOD.replace("ids[0]", "completion_ids[1][0] * 0 + ids[0]")
    )  # it has one completion
    assert "Step 3 is saved" in command("train", *flags, faulty, "--out", tmp_path / "run").err
    resumed = train(tmp_path / "run", code := reward(tmp_path, GOOD), "--resume --ranks 1")
    assert resumed.bits[:2] == train(tmp_path / "undisturbed", *flags, code).bits[:2]
    assert [row["step"] for row in resumed.rows] == [1, 2, 3] and resumed.summary["best_step"] == 3


def test_a_branch_cannot_turn_the_kl_term_on(tmp_path, prompts):
    code = reward(tmp_path, GOOD)
    run = train(tmp_path / "run", prompts, NEW, code, "--ranks 1 --stop-after 1")
    refused = command("train", "--from", run.folder, code, "--kl 0.1 --out", tmp_path / "branch")
    assert refused.status == 2 and "has not kept its first weights" in refused.err
