"""The drop-ins for transformers' Trainer and TRL's SFTTrainer and DPOTrainer."""

import os
import runpy
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # before the hub is imported: TRL reports its use otherwise

import datasets
import peft
import pytest
import torch
import transformers
import trl
from stepper.support import in_a_group
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from samestep import RunError, UsageError, weights_sha256
from samestep.transformers import Trainer
from samestep.trl import DPOTrainer, SFTTrainer

TIMINGS = ("runtime", "per_second", "preparation_time", "flos")


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(32, (count, 12), generator=generator)
    labels = tokens.masked_fill(
        torch.arange(12) >= torch.randint(2, 13, (count, 1), generator=generator), -100
    )
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def llama(dropout):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, attention_dropout=dropout, **sizes))


def gpt2(dropout):
    torch.manual_seed(0)
    drops = {"attn_pdrop": dropout, "embd_pdrop": dropout, "resid_pdrop": dropout}
    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=12, n_embd=16, n_layer=1, n_head=2, **drops))


def lora(dropout):
    return peft.get_peft_model(llama(dropout), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=dropout))


def accuracy(outcome):
    guesses, labels = outcome.predictions[:, :-1], outcome.label_ids[:, 1:]
    return {"accuracy": (guesses == labels).sum() / (labels != -100).sum(), "rows": len(labels)}


def arguments(out, kind=transformers.TrainingArguments, **changes):
    """With a batch of 16, an epoch of 38 rows ends in a step of 6, which leaves ranks idle."""
    settings = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 3, "num_train_epochs": 2}
    settings |= {
        "learning_rate": 1e-2,
        "warmup_steps": 2,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    settings |= {
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "report_to": [],
    }
    return kind(str(out), **settings | changes)


def outcome(trainer):
    logs = [{k: v for k, v in row.items() if not k.endswith(TIMINGS)} for row in trainer.state.log_history]
    return weights_sha256(trainer.model), [row for row in logs if "train_loss" not in row]


def train(out, model=gpt2, dropout=0.1, kind=Trainer, batch=16, resume=None, callbacks=None, **changes):
    trainer = kind(
        model=model(dropout),
        args=arguments(out, **changes),
        train_dataset=rows(38),
        eval_dataset=rows(13, seed=1),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        callbacks=callbacks,
        **({"batch": batch} if batch else {}),
    )
    trainer.train(resume and str(resume))
    return outcome(trainer)


def assert_close(ours, theirs):
    assert len(ours) == len(theirs) > 5
    for mine, stock in zip(ours, theirs, strict=True):
        assert mine == pytest.approx(stock, rel=2e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"include_num_input_tokens_seen": "all", "load_best_model_at_end": True},
        {"model": lora, "bf16": True, "gradient_checkpointing": True, "dataloader_drop_last": True},
    ],
)
def test_one_hash_and_one_log_on_any_ranks_and_across_a_resume(tmp_path, options):
    expected = in_a_group(1, train, tmp_path / "1", **options)
    assert in_a_group(2, train, tmp_path / "2", **options) == expected
    assert in_a_group(3, train, tmp_path / "3", resume=tmp_path / "2/checkpoint-2", **options) == expected
    assert [row["eval_rows"] for row in expected[1] if "eval_rows" in row][-1] == 13 - (
        "bf16" in options
    )  # drop_last


@pytest.mark.parametrize("model", [gpt2, llama])
def test_it_follows_the_stock_trainer_in_one_process(tmp_path, model):
    stock = {"kind": transformers.Trainer, "batch": None, "per_device_train_batch_size": 16}
    common = {"model": model, "dropout": 0.0, "include_num_input_tokens_seen": "all", "save_strategy": "no"}
    assert_close(
        in_a_group(3, train, tmp_path, **common)[1], in_a_group(1, train, tmp_path, **stock, **common)[1]
    )


def test_the_stock_trainer_gives_several_hashes(tmp_path):
    def stock(ranks):
        options = {"gradient_accumulation_steps": 4 // ranks, "save_strategy": "no", "eval_strategy": "no"}
        return train(tmp_path, kind=transformers.Trainer, batch=None, **options)[0]

    assert in_a_group(1, stock, 1) != in_a_group(2, stock, 2)


def test_the_example_learns_with_one_hash(tmp_path):
    main = runpy.run_path(Path(__file__).parents[1] / "examples" / "hf_trainer.py")["main"]
    loss, weights = in_a_group(1, main, 10, tmp_path)
    assert loss < 4 and in_a_group(2, main, 10, tmp_path) == (loss, weights)  # by chance, 4.85


class Weighted(Trainer):
    """Overrides as people write them: a mean of its own, a gather, and a look at the inputs."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss * len(self.accelerator.gather(inputs["labels"])) / self.args.world_size
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        assert inputs["input_ids"].shape[1] == 12
        return super().training_step(model, inputs, num_items_in_batch)


def test_a_subclass_sees_micro_batches_as_in_one_process(tmp_path):
    options = {"kind": Weighted, "save_strategy": "no"}
    assert in_a_group(3, train, tmp_path, **options) == in_a_group(1, train, tmp_path, **options)


def test_predictions_come_in_order(tmp_path):
    def predict(kind, **batch):
        output = kind(model=gpt2(0.1), args=arguments(tmp_path, eval_strategy="no"), **batch).predict(
            rows(13)
        )
        return output.predictions.tolist(), output.label_ids.tolist(), output.metrics["test_loss"]

    assert in_a_group(2, predict, Trainer, batch=16) == in_a_group(1, predict, transformers.Trainer)


def numbers_tokenizer():
    words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")


def fine_tune(out, kind=SFTTrainer, dropout=0.1, resume=None, **options):
    tokenizer = numbers_tokenizer()
    texts = [
        {"text": " ".join(map(str, row["labels"][row["labels"] > 1].tolist())) + " 2 "} for row in rows(38)
    ]
    data, batch = datasets.Dataset.from_list(texts), {"batch": 16} if kind is SFTTrainer else {}
    args = arguments(out, trl.SFTConfig, **options)
    trainer = kind(llama(dropout), args, None, data, data.take(7), processing_class=tokenizer, **batch)
    trainer.train(resume and str(resume))
    return outcome(trainer)


def test_trl(tmp_path):
    expected = in_a_group(1, fine_tune, tmp_path / "1")
    assert in_a_group(3, fine_tune, tmp_path / "3") == expected
    assert in_a_group(2, fine_tune, tmp_path / "2", resume=tmp_path / "3/checkpoint-4")[0] == expected[0]
    stock = in_a_group(1, fine_tune, tmp_path, trl.SFTTrainer, 0.0, gradient_accumulation_steps=4)[1]
    ours = in_a_group(2, fine_tune, tmp_path, dropout=0.0)[1]
    assert {"entropy", "num_tokens", "mean_token_accuracy"} < ours[0].keys()
    assert_close(
        *([row | {"epoch": 0} for row in log] for log in (ours, stock))
    )  # it counts in micro-batches


def prefer(out, kind=DPOTrainer, way="full", dropout=0.1, resume=None, reference=llama, **options):
    """With a batch of 8, an epoch of 20 pairs ends in a step of 4."""
    texts = [" ".join(map(str, [2, *row["labels"][row["labels"] > 1].tolist(), ""])) for row in rows(60)]
    data = datasets.Dataset.from_dict({"prompt": texts[:20], "chosen": texts[20:40], "rejected": texts[40:]})
    given = {
        "full": lambda: {"model": llama(dropout), "ref_model": reference(dropout)},
        "new adapter": lambda: {
            "model": llama(dropout),
            "peft_config": peft.LoraConfig(task_type="CAUSAL_LM"),
        },
        "own adapter": lambda: {"model": lora(dropout)},
    }[way]() | ({"batch": 8} if kind is DPOTrainer else {})
    args = arguments(out, trl.DPOConfig, **{"per_device_train_batch_size": 2, "eval_steps": 3} | options)
    trainer = kind(
        args=args,
        train_dataset=data,
        eval_dataset=data.take(7),
        processing_class=numbers_tokenizer(),
        **given,
    )
    trainer.train(resume and str(resume))
    return outcome(trainer)


@pytest.mark.parametrize(
    "options", [{"disable_dropout": False, "precompute_ref_log_probs": True}, {"way": "own adapter"}]
)
def test_dpo_has_one_hash_and_one_log_on_any_ranks_and_across_a_resume(tmp_path, options):
    expected = in_a_group(1, prefer, tmp_path / "1", **options)
    assert in_a_group(3, prefer, tmp_path / "3", **options) == expected
    resumed = in_a_group(2, prefer, tmp_path / "2", resume=tmp_path / "3/checkpoint-4", **options)
    assert resumed[0] == expected[0]


@pytest.mark.parametrize("options", [{}, {"way": "new adapter", "precompute_ref_log_probs": True}])
def test_dpo_follows_the_stock_trainer(tmp_path, options):
    options = options | {"dropout": 0.0, "save_strategy": "no"}
    stock = in_a_group(1, prefer, tmp_path, trl.DPOTrainer, gradient_accumulation_steps=4, **options)[1]
    ours = in_a_group(2, prefer, tmp_path, **options)[1]
    assert {"rewards/margins", "rewards/accuracies", "logps/chosen"} < ours[0].keys()
    assert abs(ours[-2]["rewards/margins"]) > 1e-3 and len(ours) == len(stock) == 8
    for mine, theirs in zip(ours, stock, strict=True):  # it counts epochs in micro-batches
        assert mine | {"epoch": 0} == pytest.approx(theirs | {"epoch": 0}, rel=1e-4, abs=1e-5)


def test_dpo_refuses_a_reference_that_moves(tmp_path):
    def by_rank(dropout):
        (model := llama(dropout)).lm_head.weight.data += 1 + int(os.environ["RANK"])
        return model

    with pytest.raises(UsageError, match="sync_ref_model: no checkpoint holds"):
        in_a_group(1, prefer, tmp_path, sync_ref_model=True)
    with pytest.raises(UsageError, match="ref_model differs between ranks"):
        in_a_group(2, prefer, tmp_path, reference=by_rank)
    in_a_group(1, prefer, tmp_path, max_steps=2)
    with pytest.raises(UsageError, match="the hash of the reference model was"):
        in_a_group(1, prefer, tmp_path, reference=by_rank, resume=tmp_path / "checkpoint-2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps: it counts per device"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"optim": "galore_adamw_layerwise"}, "during the backward pass"),
        ({"train_sampling_strategy": "batch_rebalance"}, r"batch sampler \(BatchRebalanceSampler\)"),
        ({"batch": 2}, "4 cannot exceed 2"),
    ],
)
def test_settings_that_cannot_be_exact_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        in_a_group(1, train, tmp_path, **options)


def test_a_resume_with_another_batch_is_refused(tmp_path):
    in_a_group(1, train, tmp_path, max_steps=2)
    with pytest.raises(UsageError, match="batch was 16, now 8"):
        in_a_group(1, train, tmp_path, batch=8, resume=tmp_path / "checkpoint-2")


class OnFirstRankOnly(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **others):
        model.transformer.ln_f.bias.data += state.is_world_process_zero


def test_ranks_that_have_parted_are_not_saved(tmp_path):
    with pytest.raises(RunError, match=r"differs between ranks 0 and 1\. Callbacks"):
        in_a_group(2, train, tmp_path, callbacks=[OnFirstRankOnly])
    assert not [*tmp_path.iterdir()]


def test_grouping_by_length_gives_the_stock_trainers_rows_with_any_micro_batch(tmp_path):
    def losses(kind, micro_batch, **batch):
        data = [{"input_ids": row["labels"][row["labels"] >= 0]} for row in rows(72)]

        def pad(rows):
            ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True, -100)
            return {"input_ids": ids.clamp(min=0), "labels": ids}

        options = {"train_sampling_strategy": "group_by_length", "eval_strategy": "no", "save_strategy": "no"}
        args = arguments(tmp_path, per_device_train_batch_size=micro_batch, **options)
        trainer = kind(llama(0.0), args, pad, data, **batch)
        trainer.train()
        return [row["loss"] for row in outcome(trainer)[1]]

    stock = in_a_group(1, losses, transformers.Trainer, 8)
    for micro_batch in (2, 4):
        assert in_a_group(1, losses, Trainer, micro_batch, batch=8) == pytest.approx(stock, rel=2e-4)


def test_a_resume_on_another_frozen_base_is_refused(tmp_path):
    def on_another_base(dropout):
        (model := lora(dropout)).get_input_embeddings().weight[3] += 1
        return model

    in_a_group(1, train, tmp_path, lora, max_steps=2)
    with pytest.raises(
        UsageError, match=r"the frozen weight \S+embed_tokens.weight is not what that run had"
    ):
        in_a_group(1, train, tmp_path, on_another_base, resume=tmp_path / "checkpoint-2")


def test_a_trainer_that_lacks_a_method_that_we_override_is_refused_at_import(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_inner_training_loop")
    with pytest.raises(ImportError, match="has no _inner_training_loop"):
        runpy.run_path(sys.modules[Trainer.__module__].__file__)
