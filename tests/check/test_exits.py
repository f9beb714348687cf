"""Scripts that crash, hang, write files or cannot be checked."""

from pathlib import Path

import pytest

from samestep.testing import assert_script_passes, check_script

STEP = "    optimizer.step()\n"
COUNT_RUNS = """import os
open(f"run{os.getpid()}", "w").close()
dist.barrier()
runs = len(os.listdir())
"""


def at_third_step(code):
    return {STEP: f"{STEP}    if step == 2 and rank == 1:\n        {code}\n"}


def codes(report):
    return [finding.code for finding in report.findings]


def test_a_crash_is_blamed_on_the_rank_that_raised(script):
    report = check_script(script("plain", at_third_step("raise KeyError('no such batch')")))
    assert codes(report) == ["crash"]
    assert "Rank 1 crashed at plain.py:" in report.findings[0].message
    assert "KeyError: 'no such batch'" in report.output
    assert "inside/" not in report.output


@pytest.mark.parametrize(
    "code", ["torch.cuda.is_available() or 1\n{}['key']", "torch.ones(1).cuda()\nopen('missing.txt')"]
)
def test_the_scripts_own_error_is_not_put_down_to_the_missing_gpu(script, code):
    assert codes(check_script(script("plain", {"x, y = ": f"{code}\nx, y = "}))) == ["crash"]


def test_a_fault_on_the_cpu_path_is_not_excused_if_the_script_asks_for_gloo(script):
    wrap = "DistributedDataParallel(toy.mlp())"
    report = check_script(script("plain", {wrap: f"{wrap} if torch.cuda.is_available() else toy.mlp()"}))
    assert "gradients-not-reduced" in [finding.code for finding in report.findings]


def test_a_killed_rank_is_named(script):
    report = check_script(script("plain", at_third_step("import os; os.kill(os.getpid(), 9)")))
    assert codes(report) == ["crash"]
    assert "Rank 1 was killed by signal 9" in report.findings[0].message


def test_a_syntax_error_is_a_crash(script):
    report = check_script(script("plain", {"import toy": "import toy toy"}))
    assert codes(report) == ["crash"]
    assert "SyntaxError" in report.findings[0].message


def test_ranks_with_unequal_numbers_of_batches(script):
    report = check_script(script("plain", {"range(10)": "range(2 + rank)"}))
    assert codes(report) == ["collective-mismatch"]
    assert "Rank 0 ended" in report.findings[0].message


def test_collectives_of_unequal_size(script):
    report = check_script(script("plain", {STEP: f"{STEP}    dist.all_reduce(torch.ones(8 + 800 * rank))\n"}))
    assert codes(report) == ["collective-mismatch"]


def test_a_deadlock_shows_where_each_rank_waits(script):
    report = check_script(script("plain", at_third_step("dist.recv(torch.ones(1), 0)")))
    assert codes(report) == ["deadlock"]
    assert "in backward; rank 1 was at plain.py:" in report.findings[0].message
    assert "in recv" in report.findings[0].message


def test_a_slow_script_is_not_called_broken(script):
    report = check_script(script("plain", {"x, y = ": "import time; time.sleep(600)\nx, y = "}), timeout=1)
    assert report.exit_status == 3
    assert "--timeout" in report.doubts[0]


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"range(10)": "range(0)"}, "ended before"),
        ({"lr=1e-2": "lr=0.0"}, "no weight changed"),
        ({"loss.backward": "(loss * torch.nan).backward"}, "not finite"),
        ({'"gloo"': '"gloo", "tcp://127.0.0.1:1", world_size=8, rank=0'}, "world size of 8"),
        ({"x, y = ": "assert torch.ones(1).cuda().is_cuda\nx, y = "}, "asks for a GPU"),
        ({"x, y = ": "assert dist.get_world_size() == 8\nx, y = "}, "--ranks"),
        ({"DistributedDataParallel(toy": "dist.fsdp.FullyShardedDataParallel(toy"}, "flat shards"),
        (
            {
                'dist.init_process_group("gloo")': "",
                "dist.get_rank(), dist.get_world_size()": "0, 1",
                "DistributedDataParallel(toy.mlp())": "toy.mlp()",
            },
            "never called init_process_group",
        ),
        (
            {
                "manual_seed(0)": "manual_seed(rank)",
                "DistributedDataParallel(toy.mlp())": "torch.nn.Linear(12, 6 // world)",
            },
            "different parts of the model",
        ),
        (
            {"x, y = ": f"{COUNT_RUNS}x, y = ", "model(x[rows]),": "model(x[rows]) * runs,"},
            "does not repeat",
        ),
    ],
)
def test_cannot_tell(script, edits, words):
    report = check_script(script("plain", edits))
    assert report.verdict == "cannot tell", "\n".join(report.lines())
    assert words in report.doubts[0]


def test_a_reference_that_was_asked_for_must_run(script):
    report = check_script(script("sampler"), reference="--no-such-flag", steps=1)
    assert report.verdict == "cannot tell"
    assert "single process took no step" in report.doubts[0]


def test_resuming_from_the_ranks_checkpoint_is_no_fault(script):
    resume = "import os\nif os.path.exists('last.pt'):\n    model.load_state_dict(torch.load('last.pt'))\n"
    save = "    if rank == 0:\n        torch.save(model.state_dict(), 'last.pt')\n"
    report = assert_script_passes(script("plain", {"for step": f"{resume}for step", STEP: STEP + save}))
    assert report.files_written == ["last.pt"]
    assert "resumed from last.pt" in report.checks["gradients"].detail


def test_the_script_is_stopped_before_it_saves_its_result(script):
    report = assert_script_passes(
        script("plain", {"zero_grad()\n": "zero_grad()\ntorch.save(1, 'final.pt')\n"})
    )
    assert report.steps == 5
    assert not Path("final.pt").exists()


def test_strict_wants_every_check(script):
    noisy = script("plain", {"toy.mlp()": "toy.mlp(torch.nn.RReLU())"})
    missing = "6 of 8 checks made; not checked: gradients, weights"
    assert check_script(noisy, steps=1).lines()[-1] == f"passed: {missing}"
    with pytest.raises(AssertionError, match=f"cannot tell: {missing}"):
        assert_script_passes(noisy, steps=1, strict=True)
