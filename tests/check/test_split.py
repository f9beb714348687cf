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


def augmented(order):
    return {
        SAMPLER: f"sampler = {order}[rank::{WORLD}].tolist()",
        "    sampler.set_epoch(epoch)\n": "",
        "model = ": "torch.manual_seed(rank)\nmodel = ",
        "(x), y).backward": "(x + torch.randn_like(x)), y).backward",
    }


def repeated(seed):
    return f"torch.randperm(511, generator=torch.Generator().manual_seed({seed})).repeat_interleave(3)[:510]"


@pytest.mark.parametrize(
    "order",
    [
        "torch.arange(511).repeat_interleave(2)",
        repeated(0),
        "torch.randint(511, (2000,), generator=torch.Generator().manual_seed(rank))",
    ],
    ids=["twice each", "three times each, cut short", "drawn with replacement"],
)
def test_repeating_samples_on_purpose_is_no_overlap(script, order):
    report = check_script(script("sampler", augmented(order)), steps=1)
    assert (report.verdict, report.not_checked) == ("passed", []), "\n".join(report.lines())


def test_repeated_augmentation_seeded_by_rank(script):
    report = check_script(script("sampler", augmented(repeated("rank"))), steps=1)
    assert [finding.code for finding in report.findings] == ["same-samples"], "\n".join(report.lines())
    assert "1 to 4 times" in report.findings[0].message


@pytest.mark.parametrize(("rows", "codes"), [("", []), ("[rank::world]", ["samples-differ"])])
def test_tensor_parallel_ranks_need_one_batch_even_if_the_script_cannot_run_alone(script, rows, codes):
    edits = {
        "import toy": "import toy\nfrom torch.distributed.tensor import init_device_mesh, parallel as tp",
        "torch.manual_seed(0)": "assert world % 2 == 0\ntorch.manual_seed(0)",
        "DistributedDataParallel(toy.mlp())": (
            "tp.parallelize_module(toy.mlp(), init_device_mesh('cpu', (world,)), "
            "{'0': tp.ColwiseParallel(), '2': tp.RowwiseParallel()})"
        ),
        "[rank::world]": rows,
        # The script's own DTensors are its own affair.
        "for step": (
            "torch.distributed.tensor.DTensor.from_local(local_tensor=x + rank, "
            "device_mesh=model[0].weight.device_mesh)\nfor step"
        ),
    }
    report = check_script(script("plain", edits), steps=2)
    assert [finding.code for finding in report.findings if finding.check == "samples"] == codes
    assert report.verdict == ("failed" if codes else "passed")
