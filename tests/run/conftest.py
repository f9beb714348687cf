import pytest
from helpers import TINY, train


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, corpus):
    """20 steps with dropout, and an epoch's end at step 12."""
    short = tmp_path_factory.mktemp("short") / "short.txt"
    short.write_text(corpus.read_text()[:1900])
    return short, TINY, "--steps 20 --dropout 0.1 --eval-every 5 --eval-batches 2"


@pytest.fixture(scope="session")
def straight(tmp_path_factory, recipe):
    return train(tmp_path_factory.mktemp("straight") / "run", *recipe, "--ranks 1")
