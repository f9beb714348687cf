"""`samestep train` as a user meets it."""

import hashlib
import math
import os
import pty
import re
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest
from helpers import TINY, Command, Run, command, train, wait_for, words
from safetensors.torch import load_file

from samestep.config.presets import PRESETS


def test_it_learns_and_leaves_a_complete_run(tmp_path, corpus):
    run = train(
        tmp_path / "run", corpus, TINY, "--steps 120 --eval-every 40 --eval-batches 0 --lr 0.01 --ranks 2"
    )
    summary, rows = run.summary, run.rows
    assert [row["step"] for row in rows] == list(range(1, 121))
    assert [row["step"] for row in rows if "val_loss" in row] == [40, 80, 120]
    assert summary["val_loss"] == summary["best_val_loss"] == rows[-1]["val_loss"]
    shares = [count / corpus.stat().st_size for count in Counter(corpus.read_text()).values()]
    assert summary["val_loss"] < -sum(share * math.log(share) for share in shares)  # it uses the context
    assert (summary["vocab_size"], summary["corpus_tokens"]) == (256, corpus.stat().st_size)
    best = load_file(run.folder / "best" / "model.safetensors")
    assert summary["parameters"] == sum(tensor.numel() for tensor in best.values())
    expected = hashlib.sha256(b"".join(best[name].numpy().tobytes() for name in sorted(best))).hexdigest()
    assert summary["weights_sha256"] == expected and expected in run.result.out
    for phrase in ("core", "embedding", "4 micro-batches of 2", "tokens/s", "exchange", "best", "first"):
        assert phrase in run.result.out
    assert "\x1b" not in run.result.out and run.result.err == ""

    replay = train(tmp_path / "replay", "--config", run.folder / "config.toml", "--ranks 1")
    assert replay.bits == run.bits


def test_the_best_model_is_not_the_last_when_the_last_is_worse(tmp_path, corpus):
    short = tmp_path / "short.txt"
    short.write_text(corpus.read_text()[:500])
    target = tmp_path / "models" / "mine.safetensors"
    run = train(
        tmp_path / "run", short, TINY, "--steps 80 --eval-every 10 --lr 0.02 --ranks 1 --ckpt", target
    )
    best = min((row["val_loss"], row["step"]) for row in run.rows if "val_loss" in row)
    assert (run.summary["best_val_loss"], run.summary["best_step"]) == best and best[1] < 80
    assert target.is_file() and not (run.folder / "best").exists()


def test_with_no_corpus_and_no_folder(tmp_path):
    for number in "12":
        result = command("train", TINY, "--steps 1 --ranks 1", cwd=tmp_path)
        assert result.status == 0 and "pydoc" in result.err
        assert Run(tmp_path / "runs" / number).summary["corpus_tokens"] > 100_000


def test_without_validation(tmp_path, corpus):
    run = train(tmp_path / "run", corpus, TINY, "--val-tokens 0 --ranks 2")
    assert run.summary["val_loss"] is None and (run.folder / "best" / "model.safetensors").exists()


def test_a_real_tokenizer(tmp_path, corpus):
    from huggingface_hub import hf_hub_download

    try:
        tokenizer = Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    run = train(tmp_path / "run", tokenizer, corpus, TINY, "--val-tokens 40 --ranks 2")
    assert run.summary["vocab_size"] == 50257 and run.rows[-1]["loss"] < run.rows[0]["loss"]


BAD_FLAGS = {
    "--stpes 3": "--stpes",
    "--steps many": "--steps",
    "--steps 0": "--steps must be at least 1",
    "--lr nan": "--max-lr must be a finite number",
    "--lr 0.001 --min-lr 0.01": "--min-lr 0.01 is above",
    "--dropout 1": "--dropout must be",
    "--heads 5": "choose from 1, 2, 4, 8, 16, 32",
    "--kv-heads 3": "choose from 1, 2, 4",
    "--head-dim 7": "even --head-dim",
    "--slices 3": "choose from 1, 2, 4",
    "--slices 2 --tp 4": "choose from 1, 2",
    "--tp 2 --ranks 3": "--ranks from 2, 4, 6",
    "--zero 4": "--zero",
    "--val-tokens 5": "no validation window",
    "--val-tokens 9999999": "too short",
    "--seq 9999999 --val-tokens 0": "too short",
    "--vocab-size 10": "more than the model's --vocab-size",
    "--device cuda": "no GPU",
    "--t1 20": "add --rule eqprop",
    "--preset huge": "one of small",
    "--stop-after 0": "--stop-after must be",
    "--init nowhere/at/all": "nowhere",
    "--config missing.toml": "missing.toml",
    "--dim 65536 --heads 64 --layers 500": "of memory",
}


@pytest.mark.parametrize("flags", BAD_FLAGS)
def test_bad_flags(tmp_path, corpus, flags):
    result = command("train", corpus, TINY, flags, "--out", tmp_path / "run")
    assert result.status == 2 and BAD_FLAGS[flags] in result.err
    assert "Traceback" not in result.err and not (tmp_path / "run").exists()


BAD_CONFIGS = {
    "stpes = 3": "did you mean 'steps'",
    "steps = 'many'": "steps must be a whole number",
    "[step]\nsteps = true": "steps must be a whole number",
    "[train]\nsteps = 3": "unknown section",
    "optimizer = 'adam'": '"adamw"',
    "betas = [0.9]": "a list of 2",
    "lr = 0.1\nmax-lr = 0.2": "set twice",
    "steps = ": "not valid TOML",
    "format = 3": "upgrade samestep",
    "a = " + "[" * 5000: "not valid TOML",
}


@pytest.mark.parametrize("text", BAD_CONFIGS, ids=lambda text: text[:20])
def test_bad_config_files(tmp_path, corpus, text):
    (tmp_path / "c.toml").write_text(text)
    result = command("train", corpus, "--config", tmp_path / "c.toml", "--out", tmp_path / "run")
    assert result.status == 2 and BAD_CONFIGS[text] in result.err and len(result.err.splitlines()) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_flags_beat_a_config_file_that_beats_a_preset(tmp_path, corpus, encoding):
    (tmp_path / "c.toml").write_text(
        "layers = 3\r\nsteps = 1e2\r\n[model]\r\ndim = 64\r\n", encoding=encoding
    )
    result = command("train", corpus, "--preset small --layers=5 --dry-run --config", tmp_path / "c.toml")
    assert "5 layers, width 64" in result.out and "100 steps" in result.out and "12 sequences" in result.out


def test_bad_corpora_and_folders(tmp_path, corpus):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("abc")
    for name, cause in (("missing.txt", "missing.txt"), ("empty.txt", "empty"), ("short.txt", "too short")):
        result = command("train", tmp_path / name, "--out", tmp_path / "run")
        assert result.status == 2 and cause in result.err and not (tmp_path / "run").exists()
    assert "cannot use" in command("train", corpus, TINY, "--out", tmp_path / "short.txt").err

    run = train(tmp_path / "run", corpus, TINY, "--ranks 1")
    before = {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}
    again = command("train", corpus, TINY, "--out", run.folder)
    assert again.status == 2 and "--resume" in again.err
    other = command("train", corpus, TINY, "--out", tmp_path / "other", "--ckpt", run.folder / "best")
    assert other.status == 2 and "another --ckpt" in other.err
    assert before == {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("preset", PRESETS)
def test_dry_run(tmp_path, corpus, preset):
    result = command("train", corpus, "--tokenizer byte --dry-run --preset", preset, cwd=tmp_path)
    assert result.status == 0 and "of tensors a rank" in result.out and "micro-batch" in result.out
    assert not list(tmp_path.iterdir())


def test_the_plan_and_the_result_say_only_what_applies(tmp_path, corpus, run):
    plan = command("train", corpus, TINY, "--steps 2000000 --dry-run", cwd=tmp_path).out
    assert re.search(r"; 1\d,\d\d\d epochs\n +so many that the model may learn it by heart", plan)
    assert "by heart" not in run.result.out
    assert "tokens/s" in run.result.out and "exchange" not in run.result.out  # on one rank


def test_compile_without_a_compiler(tmp_path, corpus):
    result = command("train", corpus, "--compile --out", tmp_path / "run", env={"CXX": "no-such-compiler"})
    assert result.status == 2 and "needs a compiler" in result.err


def test_help_does_not_wait_for_torch():
    commands = "train verify diff check eval sample export report"
    code = f"""
import sys
from samestep.cli.main import main
for name in {commands.split()}:
    try:
        assert main([name, '--help']) == 0
    except SystemExit as stop:
        assert not stop.code
assert 'torch' not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "--micro-batch" in done.stdout, done.stderr


def test_a_terminal_gets_a_bar(tmp_path, corpus):
    ours, theirs = pty.openpty()
    argv = words([[sys.executable], "-m samestep train", corpus, TINY, "--ranks 2 --out", tmp_path / "run"])
    process = subprocess.Popen(
        argv, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "CI": ""}
    )
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError):  # how a terminal says that the other side has closed
        while chunk := os.read(ours, 4096):
            shown += chunk
        raise OSError
    assert process.wait() == 0 and "━" in shown.decode() and b"tokens/s" in shown


def test_two_runs_at_once_listen_on_loopback_only(tmp_path, corpus):
    runs = [
        Command("train", corpus, TINY, "--ranks 2 --steps 100000 --out", tmp_path / name) for name in "ab"
    ]
    try:
        wait_for(lambda: all((tmp_path / name / "metrics.jsonl").exists() for name in "ab"))
        family = [p for run in runs for p in (psutil.Process(run.pid), *psutil.Process(run.pid).children())]
        listening = [c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"]
        assert listening and set(listening) <= {"127.0.0.1", "::1"}
    finally:
        for run in runs:
            run.process.terminate()
    assert [run.wait().status for run in runs] == [0, 0]


def test_a_host_name_that_does_not_resolve(tmp_path, corpus):
    if not hasattr(os, "geteuid") or subprocess.run("unshare --uts true", shell=True).returncode:
        pytest.skip("cannot make a namespace in which to change the host name")

    def rename():
        import ctypes

        assert ctypes.CDLL(None).unshare(0x04000000) == 0  # a host name of this process's own
        socket.sethostname("nowhere.invalid")

    assert train(tmp_path / "run", corpus, TINY, "--ranks 2", patch=rename).result.err == ""


@pytest.mark.parametrize("name", ["config.toml", "tokenizer.json"])
@pytest.mark.parametrize("resume", ["", "--resume"])
def test_the_users_own_files_are_not_overwritten(tmp_path, corpus, name, resume):
    (tmp_path / name).write_text("steps = 3\n")
    result = command("train", corpus, TINY, resume, "--out", tmp_path)
    assert result.status == 2 and f"would overwrite its {name}" in result.err
    assert (tmp_path / name).read_text() == "steps = 3\n"
