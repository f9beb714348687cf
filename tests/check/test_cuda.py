"""`check` on a machine with GPUs. These skip where there is none.

With one GPU, the ranks run on the CPU under a CUDA build of torch. With two, they keep CUDA and NCCL.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from samestep.testing import check_script

CASES = Path(__file__).parent / "cases"
FSDP2 = {
    "import toy": "import toy\nfrom torch.distributed.fsdp import fully_shard",
    '"gloo")': ")\ntorch.cuda.set_device(dist.get_rank())",
    "toy.data()": "(each.cuda() for each in toy.data())",
    "DistributedDataParallel(toy.mlp()": "fully_shard(toy.mlp().cuda()",
}


@pytest.fixture(scope="module")
def visible():
    """The GPUs that conftest.py hid."""
    if not torch.version.cuda:
        pytest.skip("no GPU")
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": os.environ["TEST_CUDA_DEVICES"]}
    if os.environ["TEST_CUDA_DEVICES"] == "all":
        del variables["CUDA_VISIBLE_DEVICES"]
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    if not (found := int(subprocess.check_output(count, env=variables))):
        pytest.skip("no GPU")
    return variables.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found))))


@pytest.fixture(autouse=True)
def gpus(visible, script, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    return len(visible.split(","))


def assert_all_pass(report, gpus):
    text = "\n".join(report.lines())
    assert (report.verdict, report.not_checked) == ("passed", []), text
    assert ("fewer GPUs than ranks" in text) == (gpus < 2), text


@pytest.mark.parametrize(("name", "args"), [("cuda_idioms.py", []), ("gpu_guard.py", ["count"])])
def test_the_twins_are_told_apart(name, args, gpus):
    assert_all_pass(check_script(CASES / name, [*args, "ok"]), gpus)
    bad = check_script(CASES / name, [*args, "bad"])
    assert [finding.code for finding in bad.findings] == ["same-samples"], "\n".join(bad.lines())


@pytest.mark.parametrize(("name", "edits"), [("gpu_calls", None), ("tutorial", None), ("plain", FSDP2)])
def test_correct_scripts_pass(script, name, edits, gpus):
    assert_all_pass(check_script(script(name, edits)), gpus)


def test_a_factor_is_found(script):
    report = check_script(script("gpu_calls", {"scale(loss)": "scale(loss * world)"}))
    assert report.lines()[-1] == "failed: gradient-factor", "\n".join(report.lines())
