"""A user's module, adapters and conversations on a GPU. These skip where there is none."""

from pathlib import Path

import pytest
from helpers import command
from test_cuda import gpus, side_by_side, train  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples"
STEP = "--seq 64 --batch 4 --micro-batch 2 --steps 4 --ranks 1"


def test_a_users_module_and_its_adapter(gpus, corpus, tmp_path):  # noqa: F811
    flags = (corpus, STEP, f"--val-tokens 200 --model {EXAMPLES}/sliding_attention.py:Net")
    plain, recomputed = side_by_side((tmp_path / "a", *flags), (tmp_path / "b", *flags, "--recompute"))
    assert plain.bits == recomputed.bits
    flags = (*flags, "--lora 2 --init", plain.folder)
    plain, recomputed = side_by_side((tmp_path / "c", *flags), (tmp_path / "d", *flags, "--recompute"))
    assert plain.bits == recomputed.bits


@pytest.mark.parametrize("ragged", [False, True])
def test_an_adapter_on_the_tuned_kernels(gpus, run, corpus, tmp_path, ragged):  # noqa: F811
    if ragged:
        pytest.importorskip("transformers")
    data = f"{EXAMPLES}/pirate.jsonl --chat-template plain" if ragged else f"{corpus} --val-tokens 200"
    flags = (data, STEP, "--lora 2 --lr 0.03 --no-compile --init", run.folder)
    eager, graphed, on_cpu = side_by_side(
        (tmp_path / "a", *flags, "--no-graphs --recompute"),
        (tmp_path / "b", *flags),
        (tmp_path / "c", *flags, "--device cpu --no-bf16"),
    )
    assert eager.bits == graphed.bits
    for name in ("loss", "grad_norm"):
        assert eager.rows[-1][name] == pytest.approx(on_cpu.rows[-1][name], rel=0.05)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_fine_tuning_a_model_of_transformers_on_conversations(gpus, run, tmp_path, family):  # noqa: F811
    """A Llama runs as our own transformer, and GPT-2 as the library's class."""
    transformers = pytest.importorskip("transformers")
    assert command("export", run.folder, tmp_path / "base").status == 0  # for its tokenizer
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 320}
    config = transformers.AutoConfig.for_model(family, **shape, bos_token_id=None, eos_token_id=None)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    flags = (f"{EXAMPLES}/pirate.jsonl --chat-template plain --batch 4 --micro-batch 2 --steps 4", "--lora 2")
    flags = (*flags, "--init", tmp_path / "base")
    alone, stopped = side_by_side(
        (tmp_path / "alone", *flags, "--ranks 1"),
        (tmp_path / "moved", *flags, "--ranks 2 --zero 3 --stop-after 2"),
    )
    assert train(stopped.folder, "--resume --ranks 1").bits == alone.bits


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_post_training(gpus, run, tmp_path, objective):  # noqa: F811
    pytest.importorskip("transformers")
    (data := tmp_path / "data.csv").write_text(
        "prompt,chosen,rejected\n" + "".join(f"ea {n},to,in\n" for n in range(20))
    )
    (tmp_path / "reward.py").write_text(
        "def odd(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n"
    )
    reward = f"--reward {tmp_path}/reward.py:odd" if objective == "grpo" else ""
    flags = (
        data,
        f"--objective {objective} --batch 4 --micro-batch 1 --steps 4 --lora 2",
        reward,
        "--init",
        run.folder,
    )
    alone, stopped = side_by_side(
        (tmp_path / "alone", *flags, "--ranks 1"),
        (tmp_path / "moved", *flags, "--ranks 2 --zero 3 --stop-after 2"),
    )
    assert train(stopped.folder, reward, "--resume --ranks 1").bits == alone.bits
    assert not any(row.get("logprob_gap") for row in alone.rows)
