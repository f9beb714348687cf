"""Scripts in the styles that people write, each with a correct and a faulty twin. No option is given."""

import importlib.util
import shutil
from pathlib import Path

import pytest

from samestep.testing import check_script

CASES = Path(__file__).parent / "cases"


def case(script, fault, args="{}", unchecked=(), needs="torch"):
    missing = pytest.mark.skipif(not importlib.util.find_spec(needs), reason=f"no {needs}")
    return pytest.param(script, args, fault, list(unchecked), id=f"{script} {args}", marks=missing)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(CASES, tmp_path / "cases"))


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize(
    ("script", "args", "fault", "unchecked"),
    [
        case("ragged_mean_of_means.py", "gradients-differ"),
        case("hf_trainer_tokens.py", "gradients-differ", unchecked=["shuffle"], needs="transformers"),
        case("local_sgd.py", "replicas-differ", unchecked=["reduction", "gradients", "schedule", "weights"]),
        case("hydra_cuda.py", "same-samples", "+mode={}", needs="hydra"),
        case("-m pkg_entry.train", "same-samples"),
        case("dtensor_attention_cpu.py", "learning-rate-differs", unchecked=["samples"]),
        case("gpu_guard.py", "same-samples", "assert {}"),
        case("gpu_guard.py", "same-samples", "count {}"),
        case("cuda_idioms.py", "same-samples"),
        case("lightning_devices.py", "gradient-factor", needs="lightning"),
    ],
)
def test_the_twins_are_told_apart(script, args, fault, unchecked):
    ok = check_script(script, args.format("ok"))
    assert (ok.verdict, ok.not_checked) == ("passed", unchecked), "\n".join(ok.lines())
    bad = check_script(script, args.format("bad"))
    assert codes(bad) == [fault], "\n".join(bad.lines())


def test_the_sampler_is_judged_after_a_crash():
    ok, bad = (check_script("shuffle_after_crash.py", mode) for mode in ("ok", "bad"))
    assert codes(ok) == ["crash"]
    assert "set_epoch is called" in ok.checks["shuffle"].detail
    assert (codes(bad), bad.checks["shuffle"].status) == (["crash"], "not checked")  # it may be called later
    script = Path("shuffle_after_crash.py")
    script.write_text(script.read_text().replace("sampler.set_epoch(epoch)", "pass"))
    assert codes(check_script(script, "bad")) == ["crash", "same-order-every-epoch"]


@pytest.mark.parametrize(
    ("edits", "mode", "verdict", "words"),
    [
        ({"% 3": "% 12"}, "ok", "passed", "first at step 12"),
        ({"% 3": "% 12"}, "bad", "failed", "leave out 1 of 4"),
        ({"% 3": "% 500", "(30,": "(90,"}, "ok", "cannot tell", "raise --steps"),
        ({"% 3": "% 500"}, "ok", "failed", "gradients-not-reduced"),  # the script ends before it averages
        ({"/= ranks": "/= 1"}, "ok", "failed", "2 times the mean"),
    ],
)
def test_periodic_averaging(edits, mode, verdict, words):
    script = Path("local_sgd.py")
    for old, new in edits.items():
        script.write_text(script.read_text().replace(old, new))
    report = check_script(script, mode)
    text = " ".join(" ".join(report.lines()).split())
    assert (report.verdict, words in text) == (verdict, True), text
