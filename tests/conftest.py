import compileall
import gc
import importlib.util
import os
import random

import pytest
from hypothesis import settings

# Before torch loads: tests run side by side, and ranks are forked from the test process.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "passive"  # under --threads, those that spin would starve the other ranks
# CUDA does not survive a fork. test_cuda.py gives the GPUs back to the commands that it starts.
os.environ.setdefault("TEST_CUDA_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
if not os.environ.get("TEST_KERNELS_ON_GPU"):  # which suits only tests/ops
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

settings.register_profile("samestep", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("samestep")


def pytest_configure():
    """Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the package again."""
    compileall.compile_dir(os.path.dirname(importlib.util.find_spec("samestep").origin), quiet=2)


def pytest_collection_finish():
    """The frameworks' objects live for ever. Collecting them is slow, and unshares the pages of every fork."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    """Keep tests out of the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["SAMESTEP_CACHE"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """About 20,000 characters of made-up prose with enough structure to learn."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlucm", k=draw.randint(2, 7))) for _ in range(60)]
    lines = [" ".join(draw.choices(words, k=8)).capitalize() + "." for _ in range(450)]
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture(scope="session")
def run(tmp_path_factory, corpus):
    """A finished run, which no test changes."""
    from helpers import TINY, train

    out = tmp_path_factory.mktemp("finished") / "run"
    return train(out, corpus, TINY, "--tokenizer bpe:300 --ranks 1 --eval-every 2 --save-every 2")


@pytest.fixture(scope="session")
def equilibrium_run(tmp_path_factory, corpus):
    from helpers import train

    flags = "--rule eqprop --dim 16 --heads 2 --seq 8 --batch 2 --steps 1 --t1 20 --val-tokens 100 --ranks 1"
    return train(tmp_path_factory.mktemp("finished") / "equilibrium", corpus, flags)
