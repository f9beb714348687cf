import pytest

from samestep.data import decode
from samestep.data.config import DataConfig
from samestep.data.corpus import prepare


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, with an empty cache outside it."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def remarks():
    return []


@pytest.fixture
def corpus_of(remarks):
    def run(*corpus, given=None, **options):
        return prepare(DataConfig(tuple(map(str, corpus)), **options), remarks.append, given)

    return run


@pytest.fixture
def text_of(corpus_of):
    """The text that training would see."""
    return lambda *corpus, **options: bytes(corpus_of(*corpus, **options).tokens.tolist()).decode()


@pytest.fixture
def small_blocks(monkeypatch):
    """Put block edges inside characters and between CR and LF."""
    monkeypatch.setattr(decode, "BLOCK", 7)
