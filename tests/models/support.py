"""Tiny random models and a chat tokenizer, saved as transformers saves them."""

import functools
import json
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

EXAMPLES = Path(__file__).parents[2] / "examples"
PIRATE = EXAMPLES / "pirate.jsonl"
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<pad>", "<s>", "<|header|>"]
END, START = SPECIALS.index("<|im_end|>"), SPECIALS.index("<s>")
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 2048}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "Llama": SIZES
    | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0}},
    "Qwen2": SIZES,
    "Mistral": SIZES | {"sliding_window": 4},
    "Gemma3Text": SIZES | {"head_dim": 8, "sliding_window": 4},
    "Olmo2": SIZES,
    "Phi3": SIZES,
    "GPT2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "Mixtral": SIZES | {"num_local_experts": 3},
}


def conversations():
    return [json.loads(line)["messages"] for line in PIRATE.read_text("utf-8").splitlines()]


@functools.cache
def chat_tokenizer():
    made = tokenizers.Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIALS, initial_alphabet=alphabet)
    made.train_from_iterator(
        [f"{m['role']}\n{m['content']}" for each in conversations() for m in each], trainer
    )
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    special = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, chat_template=CHATML, model_max_length=2048, **special
    )


def publish_chat(folder, family="Llama", **options):
    ids = {"bos_token_id": START, "eos_token_id": END, "pad_token_id": SPECIALS.index("<pad>")}
    config = getattr(transformers, f"{family}Config")(**FAMILIES[family] | ids | options, vocab_size=408)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # large enough that a wrong position, window or bias shows in the loss
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def loss_on_replies(model, chats, tokenizer=None):
    """By transformers alone, from a copy of CHATML that marks the replies."""
    reply = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    marked = CHATML.replace(
        "{{ m.content }}<|im_end|>", reply + "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '' }}"
    )
    total = count = 0
    for chat in chats:
        row = (tokenizer or chat_tokenizer()).apply_chat_template(
            chat, chat_template=marked, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        targets = int(row["assistant_masks"].sum())
        labels = row["input_ids"].where(row["assistant_masks"].bool(), -100)
        total, count = (
            total + model(input_ids=row["input_ids"], labels=labels).loss * targets,
            count + targets,
        )
    return total / count, count
