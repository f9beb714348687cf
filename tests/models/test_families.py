"""Models of other families, fine-tuned and given back whole."""

import json
import shutil
import sys

import peft
import pytest
import torch
import transformers
from helpers import command, train
from models.support import END, FAMILIES, PIRATE, START, conversations, load, loss_on_replies, publish_chat
from safetensors.torch import load_file, save_file

import samestep
from samestep.generate.text import TextGenerator, until
from samestep.hf.locate import find_model

SHORT = "--seq 128 --batch 5 --micro-batch 2 --steps 3 --lr 0.01"
NO_DROPOUT = {"GPT2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)}
IDS = torch.arange(6, 54).view(2, 24) * 7


def export(*args):
    result = command("export", *args)
    assert result.status == 0, result.err
    return result


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_that_of_transformers_and_all_else_comes_back(family, tmp_path):
    source = publish_chat(tmp_path / "source", family, **NO_DROPOUT.get(family, {}))
    assert find_model(str(source)).spec.kind == (
        "transformer" if family in ("Llama", "Qwen2") else "huggingface"
    )
    tokenizer, before = transformers.AutoTokenizer.from_pretrained(source), load(source)
    texts = {path.name: path.read_bytes() for path in source.iterdir() if path.suffix != ".safetensors"}
    keys = load_file(source / "model.safetensors").keys()
    flags = "--batch 30 --micro-batch 8 --steps 1 --warmup 0 --lr 0.01 --val-tokens 0 --no-bf16 --seq 200 --ranks 1"
    run = train(tmp_path / "run", PIRATE, flags, "--init", source)
    assert run.summary["first_loss"] == pytest.approx(
        loss_on_replies(before, conversations(), tokenizer)[0].item(), abs=1e-5
    )

    shutil.rmtree(source)
    assert run.summary["weights_sha256"] in export(run.folder / "best", tmp_path / "hf").out
    assert {name: (tmp_path / "hf" / name).read_bytes() for name in texts} == texts
    assert load_file(tmp_path / "hf" / "model.safetensors").keys() == keys
    after = load(tmp_path / "hf")
    assert type(after) is type(before)
    loss, targets = loss_on_replies(after, conversations(), tokenizer)
    measured = json.loads(command("eval", run.folder, PIRATE, "--json --ranks 1").out)
    assert measured["tokens"] == targets and measured["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert loss < run.summary["first_loss"]


@pytest.mark.parametrize("lora", ["", "--lora 2"])
@pytest.mark.parametrize("family", ["Qwen2", "GPT2"])  # our own model, and one of transformers with dropout
def test_one_hash_on_any_layout_and_across_a_resume(family, lora, tmp_path):
    flags = (PIRATE, SHORT, lora, "--init", publish_chat(tmp_path / "source", family))
    alone = train(tmp_path / "alone", *flags, "--ranks 1")
    train(tmp_path / "moved", *flags, "--ranks 2 --zero 3 --recompute --stop-after 2")
    assert train(tmp_path / "moved", "--resume --ranks 3 --zero 3 --no-recompute").bits == alone.bits
    assert (
        json.loads(command("eval", alone.folder, "--json --ranks 2").out)["loss"] == alone.summary["val_loss"]
    )


def test_biases_and_scaled_positions_are_sliced(tmp_path):
    source = publish_chat(tmp_path / "source", "Qwen2", rope_parameters=FAMILIES["Llama"]["rope_parameters"])
    flags = (PIRATE, SHORT, "--no-bf16 --init", source)
    whole, sliced = (
        train(tmp_path / "a", *flags, "--ranks 1"),
        train(tmp_path / "b", *flags, "--ranks 1 --slices 2"),
    )
    assert train(tmp_path / "c", *flags, "--ranks 2 --tp 2").bits == sliced.bits
    assert sliced.summary["val_loss"] == pytest.approx(whole.summary["val_loss"], abs=1e-3)


@pytest.mark.parametrize(("family", "targets"), [("Llama", "q_proj mlp.down_proj"), ("GPT2", "c_proj")])
def test_peft_loads_the_adapter_and_takes_the_same_step(family, targets, tmp_path):
    source = publish_chat(tmp_path / "source", family, **NO_DROPOUT.get(family, {}))
    flags = "--batch 30 --steps 2 --optimizer sgd --lr 0.5 --wd 0 --clip 0 --warmup 0 --schedule constant --no-bf16"
    flags += f" --val-tokens 0 --seq 200 --ranks 1 --save-every 1 --lora 4 --lora-alpha 12 --lora-targets {targets}"
    run = train(tmp_path / "run", PIRATE, flags, "--init", source)
    first, last = sorted((run.folder / "checkpoints").iterdir())
    assert all(".lora_" in name for name in json.loads((last / "manifest.json").read_text())["tensors"])
    export(first, tmp_path / "adapter", "--adapter")
    theirs = peft.PeftModel.from_pretrained(load(source), tmp_path / "adapter", is_trainable=True)

    loss, _ = loss_on_replies(theirs, conversations())
    assert run.rows[1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    loss.backward()
    torch.optim.SGD([each for each in theirs.parameters() if each.requires_grad], 0.5).step()
    export(run.folder, tmp_path / "merged")
    for ours in (load(tmp_path / "merged")(IDS).logits, samestep.load(run.folder)[0](IDS)):
        torch.testing.assert_close(getattr(ours, "logits", ours), theirs(IDS).logits, atol=1e-4, rtol=0)


def test_an_adapter_knows_its_base(tmp_path):
    source = publish_chat(tmp_path / "source")
    flags = (PIRATE, SHORT, "--ranks 1 --init", source)
    straight = train(tmp_path / "straight", *flags, "--lora 2")
    run = train(tmp_path / "run", *flags, "--lora 2 --stop-after 1")
    assert "--lora was 2, now 4" in command("train --resume --lora 4 --out", run.folder).err
    assert "choose from q_proj" in command("train", *flags, "--lora 2 --dry-run --lora-targets proj").err
    assert "without --init" in command("train", PIRATE, "--lora 2 --dry-run").err

    moved = shutil.copytree(source, tmp_path / "moved")
    weights = load_file(moved / "model.safetensors")
    save_file(weights | {"model.norm.weight": torch.ones(32)}, source / "model.safetensors")
    for words in (("train --resume --out", run.folder), ("export", run.folder, tmp_path / "hf")):
        result = command(*words)
        assert result.status == 2 and "does not have the weights" in result.err
    export(run.folder, tmp_path / "hf", "--base", moved)
    assert train(run.folder, "--resume --init", moved).bits == straight.bits


def test_bf16_in_shards(tmp_path):
    source = publish_chat(tmp_path / "source", "Mistral")
    export(source, tmp_path / "hf", "--bf16 --shard-gb 3e-5")
    sizes = [
        sum(each.nbytes for each in load_file(path).values()) for path in (tmp_path / "hf").glob("model-*")
    ]
    assert len(sizes) > 2 and max(sizes) <= 30_000
    torch.testing.assert_close(
        load(tmp_path / "hf").state_dict(), load(source).bfloat16().state_dict(), atol=0, rtol=0
    )
    assert find_model(str(tmp_path / "hf")).shapes == find_model(str(source)).shapes


def test_a_models_own_code_never_runs(tmp_path):
    source = publish_chat(tmp_path / "source", "Phi3")
    (source / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    hooks = {"auto_map": {name: "code.Thing" for name in ("AutoConfig", "AutoModelForCausalLM")}}
    config = json.loads((source / "config.json").read_text()) | hooks
    for changes, status in [({}, 0), ({"model_type": "mine"}, 2)]:
        (source / "config.json").write_text(json.dumps(config | changes))
        result = command("train", PIRATE, "--dry-run --init", source)
        assert result.status == status and ("never runs" in result.err) == bool(status)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["Llama", "Olmo2"])
def test_a_tuned_model_answers_in_style_and_stops(family, tmp_path):
    chats = [chat for chat in conversations() if len(chat) > 2]
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    flags = "--batch 2 --micro-batch 2 --steps 90 --lr 0.02 --no-bf16 --ranks 1 --init"
    run = train(tmp_path / "run", tmp_path / "chats.json", flags, publish_chat(tmp_path / "source", family))

    def typing():
        (tmp_path / "typed").write_text("".join(f"{m['content']}\n" for m in chats[0] if m["role"] == "user"))
        sys.stdin = (tmp_path / "typed").open()

    replies = [message["content"] for message in chats[0] if message["role"] == "assistant"]
    assert command("chat", run.folder, "--temperature 0", patch=typing).out.splitlines() == replies
    prompt = f"<|im_start|>user\n{chats[0][0]['content']}<|im_end|>\n<|im_start|>assistant\n"
    assert (
        command("sample", run.folder, "--temperature 0 --prompt", [prompt]).out == f"{prompt}{replies[0]}\n"
    )
    writer = TextGenerator(find_model(str(run.folder)), "cpu")
    assert writer.prompt_ids("a")[0] == START and writer.prompt_ids("<s>a") == writer.prompt_ids("a")
    assert END in writer.stops


def test_an_end_of_turn_of_several_tokens_ends_a_reply():
    assert "".join(until(["a<", "b<|e", "nd|>c"], "<|end|>")) == "a<b"
    assert "".join(until(["a<", "|e"], "<|end|>")) == "a<|e"
