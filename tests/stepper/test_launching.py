"""The examples, and the ways in which a job can start."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from helpers import PATIENCE, torchrun
from stepper.support import network, on, same_on_any_ranks

import samestep

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


def python(*args):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    ("name", "steps", "has_learnt"),
    [
        ("classifier", 20, lambda accuracy: accuracy > 0.7),  # by chance, 0.25
        ("transformers_model", 10, lambda loss: loss < 3),  # by chance, 4.85
        ("distill", 40, lambda accuracy: accuracy > 0.6),  # by chance, 0.1
        ("custom_rule", 60, lambda error: error < 0.1),  # by chance, 0.25
    ],
)
def test_each_example_gives_one_hash_on_1_2_and_3_ranks(name, steps, has_learnt):
    figure, _ = same_on_any_ranks(example(name), steps)
    assert has_learnt(figure)


def test_torchrun_continues_what_one_process_began(tmp_path):
    main = example("classifier")
    main(2, tmp_path)
    arguments = "--local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    result = torchrun(2, arguments, EXAMPLES / "classifier.py", "--steps 4 --out", tmp_path)
    assert result.status == 0, result.err
    assert result.out.count(main(4)[1]) == 1
    assert (tmp_path / "step-00000004").exists()


def test_a_process_group_of_the_users_own_is_used_and_left_alone(tmp_path):
    main = example("custom_rule")

    def run():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank, size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=size)
        result = samestep.launch(main, 3, ranks=5)
        ranks = samestep.Stepper(network(), [0], batch=2, micro_batch=1).ranks
        dist.barrier()
        dist.destroy_process_group()
        return result, ranks

    assert on(2, run) == [(main(3), 2)] * 2


SCRIPT = """
import torch, samestep

def main(model):
    data, collate = torch.arange(24.0).view(6, 4), lambda rows: torch.stack(rows)  # which pickle cannot send
    stepper = samestep.Stepper(model, data, batch=6, micro_batch=2, threads=2, collate=collate, workers=1)
    torch.ones(1 << 20).sum()  # in a forked rank, this would wait for threads that are gone
    for step in range(3):
        stepper.backward(lambda rows: (model(rows).sin().sum(), len(rows)), step)
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    return stepper.ranks, samestep.weights_sha256(model)

if __name__ == "__main__":
    torch.set_num_threads(2)
    torch.ones(1 << 20, requires_grad=True).sin().sum().backward()
    model = torch.nn.Linear(4, 2)
    print(*samestep.launch(main, model, ranks=2), *samestep.launch(main, model, ranks=1))
"""


def test_launch_after_threads_and_autograd_gives_each_rank_its_own_arguments(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    many, on_many, one, on_one = python(tmp_path / "script.py").split()
    assert (many, one) == ("2", "1")
    assert on_many == on_one


def test_the_package_exports_its_names_without_importing_torch():
    assert (
        python("-c", "import sys, samestep; samestep.UsageError; print('torch' in sys.modules)") == "False\n"
    )
    assert all(getattr(samestep, name) for name in samestep.__all__)
