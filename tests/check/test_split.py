"""Faults in how the data is split among ranks, which lie beyond the watched steps."""

import pytest

from samestep.testing import check_script

WORLD = "dist.get_world_size()"
SAMPLER = "sampler = DistributedSampler(dataset, seed=7)"
NO_SAMPLER = {", sampler=sampler": ""}
UNEVEN = {
    SAMPLER: f"dataset = TensorDataset(*(t[rank::{WORLD}][: 200 + 40 * rank] for t in toy.data()))\n{SAMPLER}"
}


def subset(indices):
    return {SAMPLER: f"dataset = torch.utils.data.Subset(dataset, {indices})\n{SAMPLER}"}


@pytest.mark.parametrize(
    ("edits", "code"),
    [
        pytest.param(subset(f"range(rank, 510, {WORLD})"), "samples-missed", id="split twice"),
        pytest.param({"seed=7": f"2 * {WORLD}"}, "samples-missed", id="too many replicas"),
        pytest.param(
            subset("range(rank * 100, rank * 100 + 300)") | NO_SAMPLER, "same-samples", id="overlap"
        ),
        pytest.param(
            subset("torch.randperm(511, generator=torch.Generator().manual_seed(rank))[:400]"),
            "same-samples",
            id="a training split seeded by rank",
        ),
        pytest.param(UNEVEN | NO_SAMPLER, "uneven-batches", id="parts of unequal length"),
    ],
)
def test_is_found(script, edits, code):
    report = check_script(script("sampler", edits), steps=1)
    assert [finding.code for finding in report.findings] == [code], "\n".join(report.lines())


def test_workers_that_each_read_the_whole_stream(script):
    report = check_script(script("ragged", {"[worker.id :: worker.num_workers]": ""}), "stream", steps=3)
    assert [finding.code for finding in report.findings] == ["same-samples"]
    assert "get_worker_info" in report.findings[0].remedy


def test_unequal_parts_in_a_loop_that_may_stop_early_get_a_note(script):
    stop = {"        optimizer.zero": "        if len(x) > 99:\n            break\n        optimizer.zero"}
    report = check_script(script("sampler", UNEVEN | NO_SAMPLER | stop), steps=1)
    assert report.verdict == "passed"
    assert "30 on rank 1 and 25 on rank 0" in report.notes[0]


def test_repeated_augmentation_is_no_overlap(script):
    edits = {
        SAMPLER: f"sampler = torch.arange(511).repeat_interleave(2)[rank::{WORLD}].tolist()",
        "    sampler.set_epoch(epoch)\n": "",
        "model = ": "torch.manual_seed(rank)\nmodel = ",
        "(x), y).backward": "(x + torch.randn_like(x)), y).backward",
    }
    report = check_script(script("sampler", edits), steps=1)
    assert (report.verdict, report.not_checked) == ("passed", []), "\n".join(report.lines())
