"""Two steps of plain SGD on all records, so that each change of the weights is a gradient."""

import json
import runpy

import datasets
import peft
import pytest
import torch
import transformers
import trl
from helpers import command, train
from models.support import SPECIALS
from safetensors.torch import load_file

RATE, STEPS = 0.05, 2
OURS = f"--optimizer sgd --max-lr {RATE} --schedule constant --warmup 0 --wd 0 --clip 0 --no-bf16"
OURS += f" --steps {STEPS} --batch 4 --micro-batch 3 --val-tokens 0 --ranks 1"
THEIRS = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
THEIRS |= {
    "max_steps": STEPS,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}
THEIRS |= {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "disable_dropout": True}


def records_of(path):
    return datasets.Dataset.from_list([json.loads(line) for line in path.read_text().splitlines()])


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder
    ), transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_training(run, first, trainer, figures):
    """`figures` maps our names to TRL's."""
    trainer.train()
    for row, theirs in zip(run.rows, trainer.state.log_history, strict=False):
        for name, other in {"loss": "loss", "grad_norm": "grad_norm", **figures}.items():
            assert row[name] == pytest.approx(theirs[other], rel=1e-4, abs=1e-5), (row["step"], name)
    exported = run.folder.parent / "exported"
    assert command("export", run.folder, exported).status == 0
    ours, model = load_file(exported / "model.safetensors"), trainer.model
    theirs, first = (
        (model.merge_and_unload() if isinstance(model, peft.PeftModel) else model).state_dict(),
        first.state_dict(),
    )
    moved = torch.cat([(theirs[name] - first[name]).flatten() for name in ours])
    apart = torch.cat([(theirs[name] - ours[name]).flatten() for name in ours])
    assert apart.norm() < 1e-4 * moved.norm()


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_dpo(files, tmp_path, family):
    run = train(
        tmp_path / "run", files / "dpo.jsonl", "--objective dpo --dpo-beta 0.02 --init", files / family, OURS
    )
    model, tokenizer = load(files / family)
    config = trl.DPOConfig(tmp_path / "trl", beta=0.02, per_device_train_batch_size=4, **THEIRS)
    trainer = trl.DPOTrainer(
        model, args=config, train_dataset=records_of(files / "dpo.jsonl"), processing_class=tokenizer
    )
    assert_same_training(run, load(files / family)[0], trainer, {"margin": "rewards/margins"})
    assert run.rows[0]["margin"] == 0 < run.rows[1]["margin"]
    assert run.rows[1]["accuracy"] == trainer.state.log_history[1]["rewards/accuracies"]


def test_dpo_of_an_adapter_is_held_to_that_adapter_and_not_to_its_base(files, tmp_path):
    model, tokenizer = load(files / "Llama")
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    run = train(tmp_path / "run", files / "dpo.jsonl", "--objective dpo --init", tmp_path / "adapter", OURS)
    first = peft.PeftModel.from_pretrained(load(files / "Llama")[0], tmp_path / "adapter").merge_and_unload()
    config = trl.DPOConfig(tmp_path / "trl", per_device_train_batch_size=4, **THEIRS)
    trainer = trl.DPOTrainer(
        adapted, args=config, train_dataset=records_of(files / "dpo.jsonl"), processing_class=tokenizer
    )
    assert_same_training(run, first, trainer, {"margin": "rewards/margins"})


@pytest.mark.parametrize(("family", "kl"), [("Llama", 0.0), ("Llama", 0.5), ("Mistral", 0.5)])
def test_grpo(files, tmp_path, family, kl):
    rewards = ["--reward", f"{files}/rewards.py:letters", f"{files}/rewards.py:odd"]
    flags = f"--objective grpo --generations 3 --max-new-tokens 9 --temperature 0.7 --kl {kl} --seed 346"
    run = train(tmp_path / "run", files / "grpo.jsonl", flags, rewards, "--init", files / family, OURS)
    drawn = []  # for each step, a prompt's ids -> those of its completions
    for step in range(1, STEPS + 1):
        rows = json.loads(command("inspect", run.folder, rewards, f"--step {step} --json --ranks 1").out)[
            "rows"
        ]
        drawn.append(
            {tuple(row["token_ids"]): [each["token_ids"] for each in row["completions"]] for row in rows}
        )
    assert all(len(set(map(tuple, group))) == 3 for step in drawn for group in step.values())
    # Where the padding token is drawn, TRL's gradient is not that of plain autograd.
    assert not any(
        SPECIALS.index("<pad>") in ids for step in drawn for group in step.values() for ids in group
    )

    class OnOurCompletions(trl.GRPOTrainer):
        def _generate_single_turn(self, prompts, *args, **options):
            return [drawn[self.state.global_step][tuple(ids)].pop() for ids in prompts], None, None

    model, tokenizer = load(files / family)
    functions = runpy.run_path(files / "rewards.py")
    config = trl.GRPOConfig(
        tmp_path / "trl",
        num_generations=3,
        temperature=0.7,
        beta=kl,
        per_device_train_batch_size=12,
        **THEIRS,
    )
    trainer = OnOurCompletions(
        model,
        [functions["letters"], functions["odd"]],
        config,
        records_of(files / "grpo.jsonl"),
        processing_class=tokenizer,
    )
    figures = {
        "reward": "reward",
        "reward/odd": "rewards/odd/mean",
        "completion_length": "completions/mean_length",
    }
    assert_same_training(run, load(files / family)[0], trainer, figures | ({"kl": "kl"} if kl else {}))
    gaps = [row["logprob_gap"] for row in run.rows]
    assert gaps == [0, 0] if family == "Llama" else 0 < max(gaps) < 1e-4
