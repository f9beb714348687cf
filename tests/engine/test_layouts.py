"""The promise: the same recipe gives the same bits on any layout."""

import pytest
from helpers import TINY, Run, on_two_then_three_ranks, torchrun, train

PRECISIONS = ["--no-bf16", "--bf16"]


@pytest.mark.parametrize("precision", [*PRECISIONS, "--no-bf16 --ops reference --flash"])
def test_any_rank_count(tmp_path, corpus, precision):
    # 5 micro-batches, the last short: no rank count but 1 divides them.
    recipe = (
        corpus,
        TINY,
        precision,
        "--batch 14 --micro-batch 3 --dropout 0.1 --kv-heads 2 --steps 4 --eval-every 2",
    )
    alone = train(tmp_path / "alone", *recipe, "--ranks 1")
    layouts = [
        "--ranks 2",
        "--ranks 3 --recompute",
        "--ranks 4 --zero 0",
        "--ranks 1 --recompute --save-every 2 --log-every 1",
        "--ranks 3 --no-shared-memory",
        "--ranks 2 --no-shared-memory --zero 0",
    ]
    for index, layout in enumerate(layouts):
        assert train(tmp_path / str(index), *recipe, layout).bits == alone.bits, layout
    assert train(tmp_path / "seed", *recipe, "--ranks 1 --seed 1").bits[0] != alone.bits[0]


def test_under_torchrun(tmp_path, corpus):
    recipe = (corpus, TINY, "--bf16 --dropout 0.1")  # the tests of restarts and of hosts have fp32
    result = torchrun(2, "-m samestep train", *recipe, "--out", tmp_path / "torchrun")
    assert result.status == 0, result.err
    assert result.out.count("sha256") == 1
    assert Run(tmp_path / "torchrun").bits == train(tmp_path / "alone", *recipe, "--ranks 1").bits


@pytest.mark.parametrize(
    "feature",
    [
        "--bf16 --ops reference --flash",
        "--no-bf16 --flash --no-qk-norm --schedule wsd --warmup 1",
        "--optimizer sgd --momentum 0.5 --threads 2",
        "--optimizer lamb --bias-correction lr",
        "--optimizer muon --seq 128 --val-tokens 600",  # attention in bands
        "--bf16 --micro-batch 3 --no-tie --vocab-size 5000",  # sparse, in blocks, and sent as bf16
        "--tokenizer bpe:300",
    ],
)
def test_each_feature_across_a_resume(tmp_path, corpus, feature):
    recipe = (corpus, TINY, "--dropout 0.1 --steps 4", feature)
    alone = train(tmp_path / "alone", *recipe, "--ranks 1")
    assert on_two_then_three_ranks(tmp_path / "moved", *recipe).bits == alone.bits


def test_only_the_product_of_batch_and_accumulation_matters(tmp_path, corpus):
    recipe = (corpus, TINY.replace("--micro-batch 2", ""), "--dropout 0.1")
    whole = train(tmp_path / "whole", *recipe, "--batch 16 --ranks 1")
    assert train(tmp_path / "split", *recipe, "--batch 8 --accum-steps 2 --ranks 2").bits == whole.bits


@pytest.mark.parametrize("layout", ["--zero 1", "--zero 0 --no-shared-memory"])
def test_gradients_that_travel_in_bf16(tmp_path, corpus, layout):
    # As they do when no rank has two micro-batches. The untied embedding's is sparse.
    recipe = (corpus, TINY, "--bf16 --micro-batch 3 --no-tie --vocab-size 9000 --steps 3")
    alone = train(tmp_path / "alone", *recipe, "--ranks 1")
    assert train(tmp_path / "spread", *recipe, "--ranks 4", layout).bits == alone.bits


def test_ranks_with_no_micro_batch_take_part(tmp_path, corpus):
    recipe = (corpus, TINY, "--micro-batch 8")
    alone = train(tmp_path / "alone", *recipe, "--ranks 1")
    for name, transport in (("shared", ""), ("gloo", "--no-shared-memory")):
        run = train(tmp_path / name, *recipe, "--ranks 3", transport)
        assert run.bits == alone.bits
        assert "no micro-batch is left for 2 ranks" in run.result.out


def test_sgd_is_divided_once_and_scheduled_once(tmp_path, corpus):
    recipe = (corpus, TINY, "--optimizer sgd --clip 0 --momentum 0.5 --warmup 10 --steps 14 --layers 1")
    alone, *others = (train(tmp_path / str(n), *recipe, f"--ranks {n}") for n in (1, 2, 4))
    assert all(run.bits == alone.bits for run in others)
    rates = [row["lr"] for row in alone.rows]
    assert rates.index(max(rates)) == 9


def test_sizes_that_the_ranks_do_not_divide(tmp_path, corpus):
    recipe = (corpus, TINY, "--vocab-size 50257 --batch 10 --micro-batch 4 --steps 3 --no-tie")
    assert (
        train(tmp_path / "3", *recipe, "--ranks 3").bits == train(tmp_path / "1", *recipe, "--ranks 1").bits
    )


def test_two_threads_a_rank(tmp_path, corpus):
    recipe = (corpus, TINY, "--threads 2 --dim 96 --ffn 700 --optimizer lamb --steps 3")
    assert (
        train(tmp_path / "3", *recipe, "--ranks 3").bits == train(tmp_path / "1", *recipe, "--ranks 1").bits
    )


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [("adamw", "--bf16"), ("lamb", "--no-bf16"), ("muon", "--no-bf16"), ("muon", "--bf16")],
)
def test_tensor_parallelism_and_zero(tmp_path, corpus, optimizer, precision):
    recipe = (corpus, TINY, precision, f"--optimizer {optimizer} --slices 4 --clip 0.1 --dropout 0.1")
    recipe += ("--tokenizer char --ffn 150 --steps 3 --eval-every 2",)  # neither divides by four
    alone = train(tmp_path / "alone", *recipe, "--ranks 1")
    assert all(row["grad_norm"] > 0.1 for row in alone.rows)
    transport = "--no-shared-memory" if precision == "--no-bf16" else ""
    for tp in (1, 4, 2):
        assert (
            train(tmp_path / str(tp), *recipe, f"--ranks 4 --tp {tp} --zero 1", transport).bits == alone.bits
        )
    train(tmp_path / "moved", *recipe, "--ranks 4 --tp 2 --zero 0 --recompute --stop-after 2")
    assert train(tmp_path / "moved", "--resume --ranks 3").bits == alone.bits


def test_slices_that_are_no_power_of_two(tmp_path, corpus):
    recipe = (corpus, TINY, "--dim 48 --heads 12 --kv-heads 6 --slices 6 --no-tie --steps 3")
    alone = train(tmp_path / "alone", *recipe, "--ranks 1")
    for tp in (2, 3):
        assert train(tmp_path / str(tp), *recipe, f"--ranks {tp} --tp {tp}").bits == alone.bits


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "muon"])
def test_slices_agree_with_the_whole_to_rounding(tmp_path, corpus, optimizer):
    recipe = (corpus, TINY, f"--no-bf16 --optimizer {optimizer} --ranks 1 --dropout 0.1")
    whole, sliced = (train(tmp_path / str(count), *recipe, f"--slices {count}") for count in (1, 4))
    assert whole.bits[0] != sliced.bits[0]
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in sliced.rows] == pytest.approx(
            [row[name] for row in whole.rows], rel=2e-5
        )


def test_replicated_weights_do_not_drift(tmp_path, corpus):
    # Each save compares the replicas, the QK-norm's gains among them.
    recipe = (corpus, TINY, "--steps 20 --layers 1 --batch 2 --no-bf16 --save-every 10")
    run = train(tmp_path / "tp", *recipe, "--ranks 2 --tp 2")
    assert "--slices was not given, so it is 2" in run.result.out
    assert run.bits == train(tmp_path / "alone", *recipe, "--ranks 1 --slices 2").bits
