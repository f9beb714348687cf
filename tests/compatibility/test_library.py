"""What commit 30bf384 stored for a user's own loop and for the drop-ins still opens, and continues as it did."""

import json
import shutil
from pathlib import Path

import pytest
from compatibility import library_runs
from stepper.support import in_a_group

STORED = Path(__file__).parent / "library"


@pytest.mark.filterwarnings("ignore:.*platform")
@pytest.mark.parametrize("name", ["own_optimizer", "muon", "trainer", "strategy"])
def test_it_continues_as_that_commit_did(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    in_a_group(1, getattr(library_runs, name), folder, 4)  # so that today's record of an old run is read too
    found = in_a_group(1, getattr(library_runs, name), folder, 6)
    # That commit's weights after six steps. The test's platform may differ, so not to the bit.
    for tensor, expected in json.loads((STORED / "weights.json").read_text())[name].items():
        assert found[tensor] == pytest.approx(expected, abs=1e-4)
