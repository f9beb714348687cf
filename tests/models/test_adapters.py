"""Adapters that go on being trained, keep their base, learn new tokens, and load in PEFT."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from helpers import TINY, command, train
from models.support import (
    END,
    PIRATE,
    SIZES,
    chat_tokenizer,
    conversations,
    load,
    loss_on_replies,
    publish_chat,
)

import samestep
from samestep.config.request import Request
from samestep.errors import UsageError
from samestep.hf.locate import find_model
from samestep.run.plan import resolve_run

SHORT = "--batch 4 --micro-batch 2 --steps 3 --lr 0.01 --no-bf16 --val-tokens 0"
IDS = torch.tensor([[1, 40, 41, END, 1, 300, 77, END]])


def logits(model):
    with torch.no_grad():
        output = model.eval()(IDS)
    return getattr(output, "logits", output)


def assert_same(first, second):
    torch.testing.assert_close(logits(first), logits(second), atol=1e-4, rtol=0)


def through_peft(run, folder):
    """The run's adapter on the base that it names, with no help from samestep."""
    result = command("export", run, folder, "--adapter")
    assert result.status == 0, result.err
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


def planned(source, **flags):
    return resolve_run(Request({"corpus": (str(PIRATE),), "init": str(source), **flags}))


def publish_model(folder, kind, auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(kind, **options)).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return publish_chat(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def tuned(source, tmp_path_factory):
    flags = "--lora 2 --lora-alpha 3 --lora-targets q_proj --ranks 1 --init"
    return train(tmp_path_factory.mktemp("tuned") / "run", PIRATE, SHORT, flags, source).folder


@pytest.mark.parametrize(("family", "tied"), [("Llama", True), ("Olmo2", False)])
def test_a_stop_token_that_the_base_never_learnt_is_trained(family, tied, tmp_path):
    model = load(publish_chat(tmp_path / "source", family, tie_word_embeddings=tied))
    with torch.no_grad():
        model.lm_head.weight[END] = 1.01 * model.lm_head.weight[5]
    model.save_pretrained(tmp_path / "source")
    flags = (PIRATE, SHORT, "--lora 2 --init", tmp_path / "source")
    run = train(tmp_path / "run", *flags, "--ranks 1")
    assert "the rows of <|im_end|>," in run.result.out
    train(tmp_path / "moved", *flags, "--ranks 2 --zero 3 --stop-after 2")
    assert train(tmp_path / "moved", "--resume --ranks 3 --zero 1").bits == run.bits

    ours = samestep.load(run.folder)[0]
    changed = (ours.state_dict()["model.embed_tokens.weight"] != model.model.embed_tokens.weight).any(1)
    assert changed.nonzero().flatten().tolist() == [END]
    assert_same(through_peft(run.folder, tmp_path / "adapter"), ours)
    assert_same(samestep.load(tmp_path / "adapter")[0], ours)


def test_peft_takes_the_same_step_on_the_tokens_of_a_new_template(tmp_path):
    base = publish_chat(tmp_path / "base", tie_word_embeddings=True, eos_token_id=0)
    (tmp_path / "chatml.jinja").write_text((base / "chat_template.jinja").read_text())
    (base / "chat_template.jinja").unlink()
    flags = "--batch 30 --steps 2 --optimizer sgd --lr 0.5 --wd 0 --clip 0 --warmup 0 --schedule constant --no-bf16"
    flags += " --val-tokens 0 --ranks 1 --save-every 1 --lora 2 --chat-template"
    run = train(tmp_path / "run", PIRATE, flags, tmp_path / "chatml.jinja", "--init", base)
    assert "the rows of <|im_start|> <|im_end|>," in run.result.out
    command("export", min((run.folder / "checkpoints").iterdir()), tmp_path / "adapter", "--adapter")
    theirs = peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter", is_trainable=True)
    loss_on_replies(theirs, conversations())[0].backward()
    torch.optim.SGD([each for each in theirs.parameters() if each.requires_grad], 0.5).step()
    assert_same(theirs, samestep.load(run.folder)[0])


def test_a_model_that_knows_its_template_trains_no_rows(source):
    assert planned(source, lora=2).model.lora.tokens == {}


@pytest.mark.parametrize("flags", ["", "--lora 4 --lora-targets v_proj"])
def test_init_goes_on_with_an_adapter_on_the_first_base(source, tuned, flags, tmp_path):
    still = train(tmp_path / "still", PIRATE, SHORT, flags, "--lr 0 --ranks 1 --init", tuned)
    assert_same(samestep.load(still.folder)[0], samestep.load(tuned)[0])
    train(tmp_path / "run", PIRATE, SHORT, flags, "--ranks 2 --stop-after 2 --init", tuned)
    run = train(tmp_path / "run", "--resume --ranks 3")
    assert train(tmp_path / "again", "--config", run.folder / "config.toml", "--ranks 1").bits == run.bits
    theirs = through_peft(run.folder, tmp_path / "adapter")
    config = theirs.peft_config["default"]
    assert (config.base_model_name_or_path, config.r) == (str(source), 4 if flags else 2)
    assert_same(theirs, samestep.load(run.folder)[0])


def test_an_adapter_is_merged_only_when_asked(tuned):
    assert planned(tuned, lora=0).model.lora is None
    with pytest.raises(UsageError, match="cannot hold the adapter"):
        planned(tuned, lora=1)


def test_adapters_that_peft_wrote(source, tmp_path):
    options = {
        "r": 4,
        "target_modules": ["q_proj", "v_proj"],
        "init_lora_weights": False,
        "task_type": "CAUSAL_LM",
    }
    theirs = peft.get_peft_model(load(source), peft.LoraConfig(**options, use_rslora=True))
    theirs.save_pretrained(tmp_path / "adapter")
    beside = shutil.copytree(source, tmp_path / "beside")
    theirs.save_pretrained(beside)
    assert_same(samestep.load(tmp_path / "adapter")[0], theirs)
    assert_same(samestep.load(beside)[0], transformers.AutoModelForCausalLM.from_pretrained(beside))
    assert len(planned(tmp_path / "adapter").model.lora.layers) == 4
    run = train(tmp_path / "run", PIRATE, SHORT, "--ranks 1 --init", beside)
    assert_same(through_peft(run.folder, tmp_path / "out"), samestep.load(run.folder)[0])

    peft.get_peft_model(load(source), peft.LoraConfig(**options, use_dora=True)).save_pretrained(
        tmp_path / "dora"
    )
    with pytest.raises(UsageError, match="use_dora"):
        find_model(str(tmp_path / "dora"))


def test_an_adapter_outlives_the_run_that_is_its_base(corpus, tmp_path):
    base = train(tmp_path / "base", corpus, TINY, "--tokenizer bpe:320 --steps 2 --keep 1 --ranks 1").folder
    flags = (corpus, "--lora 2 --steps 3 --batch 4 --seed 1 --ranks 1 --init", base)
    straight = train(tmp_path / "straight", *flags)
    train(tmp_path / "run", *flags, "--stop-after 1")
    train(base, "--resume --steps 4")
    run = train((tmp_path / "run").rename(tmp_path / "moved"), "--resume --ranks 1")
    assert run.bits == straight.bits
    assert command("audit", run.folder, "--ranks 1").status == 0
    assert_same(through_peft(run.folder / "best", tmp_path / "adapter"), samestep.load(run.folder)[0])


TEXT = SIZES | {"vocab_size": 408, "eos_token_id": END, "head_dim": 8}
QWEN3_5 = {
    "text_config": TEXT
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    | {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
    | {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
    | {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
    },
    "auto": transformers.AutoModelForImageTextToText,
}
MAMBA2 = {"vocab_size": 408, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "chunk_size": 16}
UNUSUAL = {
    "mamba2": MAMBA2 | {"num_heads": 2, "head_dim": 16, "n_groups": 1},  # an infinity in its config
    "llama4_text": TEXT
    | {"intermediate_size_mlp": 32, "num_local_experts": 2},  # a router that returns a tuple
    "qwen3_5": QWEN3_5,  # a vision tower
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_every_adapted_layer_learns_and_peft_loads_it(kind, tmp_path):
    source = publish_model(tmp_path / "source", kind, **UNUSUAL[kind])
    run = train(tmp_path / "run", PIRATE, SHORT, "--lora 2 --ranks 1 --init", source)
    saved = find_model(str(run.folder))
    assert all(tensor.any() for _, tensor in saved.tensors())
    assert_same(through_peft(run.folder, tmp_path / "adapter"), saved.merged().build())
    assert saved.merged().shapes == find_model(str(source)).shapes


def test_the_routers_loss_is_added_where_the_config_asks_for_it(tmp_path):
    source = publish_chat(tmp_path / "source", "Mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": conversations()[0]}))
    flags = "--batch 1 --steps 1 --optimizer sgd --lr 0.5 --wd 0 --clip 0 --warmup 0 --schedule constant --no-bf16"
    run = train(tmp_path / "run", tmp_path / "a.jsonl", flags, "--ranks 1 --init", source)

    theirs, tokenizer = load(source).train(), chat_tokenizer()
    prompt = len(
        tokenizer.apply_chat_template(conversations()[0][:1], add_generation_prompt=True)["input_ids"]
    )
    ids = tokenizer.apply_chat_template(conversations()[0], return_tensors="pt")["input_ids"][:, :-1]
    labels = ids[:, 1:].where(torch.arange(1, ids.shape[1]) >= prompt, -100)
    output = theirs(input_ids=ids[:, :-1], labels=labels, shift_labels=labels)
    assert output.aux_loss > 1 and run.summary["first_loss"] == pytest.approx(output.loss.item(), abs=1e-5)
    output.loss.backward()
    torch.optim.SGD(theirs.parameters(), 0.5).step()
    assert_same(theirs, samestep.load(run.folder)[0])
