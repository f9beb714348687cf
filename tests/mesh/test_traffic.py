"""The collectives move about as many bytes as the usual inexact ones, by the counts of benchmarks/collectives.py."""

import runpy
from pathlib import Path


def test_bytes_and_calls_on_64_ranks():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "collectives.py"))
    rows = {name.partition(":")[0]: (counter, usual) for name, counter, usual in benchmark["rows"](64)}
    buckets = benchmark["LAYERS"] + 1
    calls = {
        "weights": buckets,
        "gradients, 4 micro-batches a rank": buckets,
        "--tp, 1 of --slices a rank": 2,
    }
    for name, expected in calls.items():
        counter, usual = rows[name]
        assert counter.calls == expected and usual <= counter.moved <= 1.25 * usual, name
    norms = rows["norms"][0]
    assert norms.calls == 2 and 0 < norms.moved < 1e-4 * rows["weights"][1]
