"""--ops portable as a whole: one hash on every processor and layout that this machine can pose as."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY, command, train

from samestep.config.flags import TrainConfig
from samestep.config.resolve import resolve
from samestep.mesh import hardware
from samestep.ops import portable

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "golden_hashes.py"
golden = runpy.run_path(str(SCRIPT))
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
SCALAR = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
}
needs_avx2 = pytest.mark.skipif(not portable.products.X86_VECTORS, reason="this processor has no AVX2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the run that the recipe "lora" starts from."""
    folder = tmp_path_factory.mktemp("golden")
    train(folder / "adamw", golden["arguments"]("adamw", folder), "--ranks 1")
    return folder


def in_a_new_process(*args, env):
    """torch reads these variables once, so a fork would not do."""
    done = subprocess.run(
        [sys.executable, *args], env=os.environ | env, capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, "--ranks 1") for name in golden["RECIPES"]),
        ("adamw", "--ranks 2 --zero 0 --recompute"),
        ("adamw", "--ranks 3 --zero 3"),
        ("lora", "--ranks 2"),
        ("lora", "--ranks 3 --zero 3"),
        ("muon", "--ranks 2 --tp 2"),
        ("muon", "--ranks 3 --zero 2"),
        ("lamb", "--ranks 2 --tp 2 --no-shared-memory"),
        ("lamb", "--ranks 3"),
        ("sgd", "--ranks 3"),
    ],
)
def test_every_layout_gives_the_golden_hashes(tmp_path, folder, name, layout):
    run = train(tmp_path / "run", golden["arguments"](name, folder), layout)
    assert golden["hashes_of"](run.folder) == golden["GOLDEN"][name]


@pytest.mark.parametrize(
    ("env", "threads"),
    [
        pytest.param(AVX2, "2", id="AVX2", marks=needs_avx2),
        pytest.param(SCALAR, "1", id="no vectors"),
        # torch's int8 product may then saturate, though the processor has VNNI.
        pytest.param({"ONEDNN_MAX_CPU_ISA": "AVX2"}, "2", id="oneDNN held back"),
    ],
)
def test_other_instructions_and_threads_give_the_golden_hashes(env, threads):
    assert in_a_new_process(SCRIPT, "--threads", threads, env=env).count("same") == len(golden["GOLDEN"])


def test_compiling_gives_the_golden_hashes():
    assert "same" in in_a_new_process(SCRIPT, "--only", "adamw", "--compile", "--threads", "2", env={})


@needs_avx2
def test_the_kernel_is_the_definition_with_avx2_too():
    tests = "tests/ops/test_portable_arithmetic.py"
    assert " passed" in in_a_new_process("-m", "pytest", tests, "-k", "cpu_kernel", env=AVX2)


@pytest.mark.parametrize("page", ["docs/explanation/portable.md"])
def test_the_docs_show_the_golden_hash(page):
    text = (ROOT / page).read_text()
    assert golden["RECIPES"]["readme"] in text and golden["GOLDEN"]["readme"][0] in text


def elsewhere():
    describe = hardware.describe
    hardware.describe = lambda device: describe(device) | {"device": f"machine {os.getpid()}", "torch": "9.9"}


def test_a_run_moves_to_unlike_machines_with_no_warning_and_no_changed_bit(tmp_path, folder):
    flags = golden["arguments"]("adamw", folder)
    first = train(tmp_path / "run", flags, "--ranks 1 --stop-after 2").summary["recipe"]
    run = train(tmp_path / "run", "--resume --ranks 2 --threads 2", patch=elsewhere)
    assert "warning" not in run.result.err
    assert golden["hashes_of"](run.folder) == golden["GOLDEN"]["adamw"]
    assert run.summary["recipe"] == first and first["portable_version"] == 1 and "compile" not in first


def test_no_default_of_the_recipe_depends_on_the_device(monkeypatch):
    def defaults(device, ops):
        monkeypatch.setattr(hardware, "device_type", lambda wanted: device)
        monkeypatch.setattr(hardware, "has_bf16", lambda device: device == "cuda")
        config = resolve(TrainConfig.of({"ops": ops, "seq": 256, "batch": 64}), pytest.fail)
        return config.settings("model", "step", "update"), config.kernels.bf16, config.kernels.flash

    assert defaults("cpu", "portable") == defaults("cuda", "portable")
    assert defaults("cpu", "reference") != defaults("cuda", "reference")


@pytest.mark.parametrize(
    ("flag", "name"), [("--bf16", "--bf16"), ("--flash", "--flash"), ("--rule eqprop", "equilibrium")]
)
def test_what_it_does_not_define_is_refused_by_name(tmp_path, corpus, flag, name):
    result = command("train", corpus, "--ops portable", flag, "--out", tmp_path / "run")
    assert result.status == 2 and "--ops portable cannot take" in result.err and name in result.err
    assert not (tmp_path / "run").exists()


def test_a_process_that_flushes_subnormals_is_refused(tmp_path, corpus):
    flags = corpus, TINY, "--ops portable --ranks 1 --out", tmp_path / "run"
    result = command("train", *flags, patch=lambda: torch.set_flush_denormal(True))
    assert result.status == 2 and "subnormal" in result.err


def test_a_run_keeps_its_arithmetic_and_its_version(tmp_path, corpus):
    run = train(tmp_path / "run", corpus, TINY, "--ops portable --ranks 1 --stop-after 1").folder
    result = command("train --resume --ops tuned --out", run)
    assert result.status == 2 and "--ops was portable, now tuned" in result.err
    newer = {"patch": lambda: setattr(portable, "VERSION", 2)}
    result = command("train --resume --out", run, **newer)
    assert result.status == 2 and "portable-version was 1, now 2" in result.err
    assert command("audit", run, **newer).status == 3
