"""What a flag's name may have meant: a typo of one of ours, or another trainer's name for it.

The names are those of transformers and TRL, nanoGPT, torchtune, axolotl, LLaMA-Factory and Lightning. They are only
ever suggested, never taken, since few of them mean exactly the same.
"""

import difflib
from collections.abc import Callable, Collection
from dataclasses import dataclass

# Ours, and theirs. Where two of ours answer to one name, a command gets the first that it has.
RENAMED = {
    "out": "o output output_dir out_dir output_path save_dir default_root_dir",
    "from": "resume_from resume_from_checkpoint ckpt_path",
    "resume": "auto_resume_from_checkpoints",
    "corpus": "data data_dir data_path data_files dataset dataset_dir datasets train_file",
    "val": "validation_file eval_dataset test_datasets val_data",
    "tokenizer": "tokenizer_name tokenizer_path tokenizer_config",
    "text_field": "dataset_text_field text_column column",
    "chat_template": "template chat_template_path",
    "init": "model_name model_name_or_path base_model init_from pretrained checkpoint_dir",
    "dim": "n_embd hidden_size d_model embed_dim width",
    "heads": "n_head n_heads num_heads num_attention_heads",
    "kv_heads": "n_kv_head num_kv_heads num_key_value_heads",
    "layers": "n_layer n_layers num_layers num_hidden_layers depth",
    "ffn": "intermediate_size intermediate_dim d_ff",
    "seq": "block_size max_length max_seq_length max_seq_len seq_len sequence_len cutoff_len context_length context",
    "tie": "tie_word_embeddings tie_embeddings",
    "norm_eps": "rms_norm_eps",
    "lora": "lora_r lora_rank",
    "lora_targets": "lora_target lora_target_modules target_modules lora_attn_modules",
    "steps": "max_steps max_iters num_steps train_steps num_iterations iters",
    "epochs": "num_train_epochs num_epochs max_epochs n_epochs",
    "batch": "batch_size bs per_device_train_batch_size train_batch_size global_batch_size",
    "accum_steps": "gradient_accumulation_steps accumulate_grad_batches grad_accum",
    "micro_batch": "micro_batch_size",
    "seed": "data_seed seed_everything random_seed",
    "optimizer": "optim",
    "max_lr": "lr learning_rate peak_lr",
    "warmup": "warmup_steps warmup_iters num_warmup_steps lr_warmup_steps",
    "schedule": "lr_scheduler lr_scheduler_type scheduler",
    "wd": "weight_decay",
    "clip": "max_grad_norm grad_clip gradient_clip_val clip_grad_norm max_norm",
    "adam_eps": "adam_epsilon",
    "objective": "stage rl",
    "dpo_beta": "pref_beta rl_beta",
    "kl": "kl_coef kl_coeff",
    "reward": "reward_funcs reward_fn",
    "generations": "num_generations group_size grpo_samples",
    "max_new_tokens": "max_completion_length max_generated_tokens max_tokens",
    "flash": "flash_attn flash_attention",
    "compile": "torch_compile",
    "device": "accelerator",
    "ranks": "nproc nproc_per_node num_processes world_size devices gpus num_gpus",
    "tp": "tp_size tensor_parallel_size tensor_parallel_dim",
    "zero": "zero_stage",
    "recompute": "gradient_checkpointing activation_checkpointing enable_activation_checkpointing",
    "timeout": "ddp_timeout",
    "log_every": "logging_steps log_interval log_every_n_steps",
    "eval_every": "eval_steps eval_interval val_check_interval",
    "eval_batches": "eval_iters limit_val_batches",
    "save_every": "save_steps save_interval every_n_train_steps save_every_n_steps",
    "keep": "save_total_limit keep_last_n_checkpoints",
    "wandb": "wandb_project",
    "tensorboard": "use_tensorboard",
    # For sampling.
    "tokens": "n max_new_tokens max_tokens max_length",
    "temperature": "temp",
    "prompt": "p start",
    "system": "system_prompt",
}
# Theirs, and ours with its value. {} stands for theirs, where they give one.
REWRITTEN = {
    "load_in_4bit": ("quantize", "nf4"),
    "dataset_name": ("corpus", "hf://datasets/{}"),
    "quantization_bit": ("quantize", "nf{}"),
    "use_cpu": ("device", "cpu"),
    "cpu": ("device", "cpu"),
    "greedy": ("temperature", "0"),
}
# --beta is a flag of ours too, for eqprop. What TRL means by it, under each --objective.
TRL_BETA = {"dpo": "dpo_beta", "grpo": "kl"}
# Where ours does not mean quite the same.
REMARKS = {
    "batch": "which counts the sequences of all ranks together",
    "from": "which starts a new run there, while --resume continues the run in --out",
}
# Theirs that a command can do without, by the reason.
NEEDLESS = {
    "a run always does that": "do_train do_eval deterministic full_determinism always_save_checkpoint",
    "a run starts its own ranks": "local_rank backend ddp_backend ddp_find_unused_parameters",
    "each rank reads its own rows": "num_workers dataloader_num_workers preprocessing_num_workers dataset_num_proc",
    "only the replies of conversations are trained on": "assistant_only_loss completion_only_loss",
    "validation sizes its own batches": "per_device_eval_batch_size eval_batch_size",
}
# Theirs that no one flag of ours replaces, by what to do.
ADVICE = {
    "give --bf16 or --no-bf16, since there is no fp16": "fp16 dtype torch_dtype precision mixed_precision",
    "give --warmup in steps": "warmup_ratio",
    "give both as --betas 0.9 0.99": "beta1 beta2 adam_beta1 adam_beta2",
    "give --lora RANK to train an adapter": "use_peft use_lora finetuning_type adapter",
    "give --zero 1, 2 or 3 to shard the run": "deepspeed fsdp fsdp_config strategy",
    "give --tensorboard, or --wandb PROJECT": "report_to logger wandb_log",
    "give --eval-every and --save-every in steps": "eval_strategy evaluation_strategy save_strategy",
    "give --val FILES, or --val-tokens to hold out the corpus's end": "val_size val_set_size test_size",
    "a run never replaces another, so give a new --out, or --resume": "overwrite_output_dir overwrite",
}


@dataclass(frozen=True)
class Meaning:
    ours: str | None = None  # the flag to give instead
    value: str = "{}"  # its value, where {} stands for the one that was given
    remark: str = ""
    needless: bool = False

    def hint(self, spell: Callable[[str], str]) -> str:
        """`spell` writes a flag's name as the user must."""
        if not self.ours:
            return self.remark
        value = "" if "{}" in self.value else f" {self.value}"
        return f"did you mean {spell(self.ours)}{value}{f', {self.remark}' if self.remark else ''}?"


def trains(known: Collection[str]) -> bool:
    """Whether these are the flags of `train` or `verify`."""
    return "max_lr" in known


def _their_names(known: Collection[str]) -> dict[str, Meaning]:
    meanings: dict[str, Meaning] = {}
    if trains(known):
        for remark, names in ADVICE.items():
            meanings |= dict.fromkeys(names.split(), Meaning(remark=remark))
        for reason, names in NEEDLESS.items():
            meanings |= dict.fromkeys(
                names.split(), Meaning(remark=f"leave it out, since {reason}", needless=True)
            )
    for ours, names in reversed(RENAMED.items()):
        if ours in known:
            meanings |= dict.fromkeys(names.split(), Meaning(ours, remark=REMARKS.get(ours, "")))
    return meanings | {
        name: Meaning(ours, value) for name, (ours, value) in REWRITTEN.items() if ours in known
    }


def meaning_of(name: str, known: Collection[str]) -> Meaning | None:
    """Guess which of the `known` flags was meant. Names have underscores, and `trainer.max_steps` counts by its end."""
    name = name.lower().rpartition(".")[2]
    meanings = _their_names(known) | {each: Meaning(each) for each in known}
    if name in meanings:
        return meanings[name]
    begun = [each for each in known if len(name) > 2 and each.startswith(name)]
    close = begun if len(begun) == 1 else difflib.get_close_matches(name, meanings, n=1, cutoff=0.75)
    return meanings[close[0]] if close else None
