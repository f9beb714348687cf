"""`transformers.Trainer` with one hash on any number of ranks. Needs `pip install samestep[trainer]`.

torchrun --standalone --nproc-per-node 3 examples/hf_trainer.py
"""

import torch
from transformers import DataCollatorWithFlattening, LlamaConfig, LlamaForCausalLM, TrainingArguments

import samestep
from samestep.transformers import Trainer  # in place of transformers.Trainer


def counting(starts):
    """Rows of bytes such as "17 18 19 20", of two to seven numbers."""
    texts = (" ".join(map(str, range(start, start + 2 + start % 6))) for start in starts)
    return [{"input_ids": list(text.encode())} for text in texts]


def main(steps=40, out="runs/hf_trainer"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=128, attention_dropout=0.1, **sizes))
    arguments = TrainingArguments(
        out,
        per_device_train_batch_size=4,  # the micro-batch
        learning_rate=1e-2,
        max_steps=steps,
        logging_steps=10,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=DataCollatorWithFlattening(),
        train_dataset=counting(start for start in range(300) if start % 7),
        batch=24,  # over all ranks
    )
    trainer.train()
    val_loss = trainer.evaluate(counting(range(0, 300, 7)))["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"validation loss {val_loss:.4f}  weights {samestep.weights_sha256(model)}")
    return val_loss, samestep.weights_sha256(model)


if __name__ == "__main__":
    main()
