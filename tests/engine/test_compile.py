import importlib
import shutil

import pytest
from helpers import TINY, train

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="--compile needs a C++ compiler")


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        # Two shapes of micro-batch: one process meets both, and the last rank only the short one.
        ("--bf16 --batch 5 --micro-batch 2", "--ranks 3 --recompute"),
        ("--no-bf16 --slices 2", "--ranks 2 --tp 2 --recompute"),
    ],
)
def test_compiled_runs_have_the_same_bits_on_any_layout(tmp_path, corpus, recipe, layout):
    importlib.import_module("torch._inductor.compile_fx")  # once, and not in every rank
    recipe = (corpus, TINY, "--dropout 0.1 --steps 4 --ops reference", recipe)
    alone = train(tmp_path / "alone", *recipe, "--compile --ranks 1")
    train(tmp_path / "moved", *recipe, "--compile --ranks 1 --stop-after 2")
    assert train(tmp_path / "moved", "--resume", layout).bits == alone.bits
    eager = train(tmp_path / "eager", *recipe, "--ranks 1")
    assert eager.bits[0] != alone.bits[0]
    assert [row["loss"] for row in alone.rows] == pytest.approx([row["loss"] for row in eager.rows], rel=2e-3)
