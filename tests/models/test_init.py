import json
import os
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from helpers import command, on_two_then_three_ranks, train
from safetensors.torch import load_file, save_file

from samestep.data.tokenizer import ByteTokenizer
from samestep.errors import UsageError
from samestep.hf.locate import find_model

SHORT = "--batch 4 --micro-batch 2 --steps 4 --seq 16 --val-tokens 200 --ranks 1"
SMOL = "HuggingFaceTB/SmolLM2-135M"
IDS = torch.arange(48).view(2, 24) * 5


def publish(folder, family="Llama", dtype=torch.float32, shard="1GB", **options):
    """A random model as transformers saves it, with more embedding rows than its tokenizer has ids."""
    sizes = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, initializer_range=0.2, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for gain in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            gain.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (folder / "tokenizer.json").write_text(ByteTokenizer().to_json())
    return folder


def configure(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def restock(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def logit_gap(source, ids=IDS, dtype=torch.float32):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    with torch.no_grad():
        saved = find_model(str(source))
        return (theirs(ids).logits - saved.spec.logits(saved.build().to(dtype), ids)).abs().max()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("published"), tie_word_embeddings=True)


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published, tmp_path / "model")


@pytest.mark.parametrize(
    "options",
    [
        {"rope_theta": 500.0, "rms_norm_eps": 1e-2},
        {"dtype": torch.bfloat16, "shard": "10KB"},
        {"family": "Qwen3", "head_dim": 16, "tie_word_embeddings": True, "dtype": torch.float16},
    ],
)
def test_logits_match(tmp_path, options):
    publish(tmp_path, **options)
    assert ("shard" in options) == (tmp_path / "model.safetensors.index.json").exists()
    assert logit_gap(tmp_path) < 1e-4


def test_a_config_of_transformers_4(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 300, "rope_scaling": None}))
    restock(folder, lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}))
    assert find_model(str(folder)).config.rope_theta == 300
    assert logit_gap(folder) < 1e-4


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_head_that_is_stored_too(folder, factor):
    restock(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] * factor}))
    assert find_model(str(folder)).config.tie == (factor == 1)
    assert logit_gap(folder) < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"hidden_act": "gelu"},
        {"family": "Qwen3", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ],
)
def test_what_we_would_compute_differently_goes_to_transformers(tmp_path, changes):
    publish(tmp_path, **changes)
    assert find_model(str(tmp_path)).spec.kind == "huggingface" and logit_gap(tmp_path) < 1e-5
    with pytest.raises(UsageError, match="own transformer does not have"):
        find_model(str(tmp_path), kind="transformer")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "t5", "architectures": None}, "not a causal"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"intermediate_size": 64}, "gate_proj.weight of shape"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head"),
        ({"mlp_bias": True}, "lacks the tensor model.layers.0.mlp.down_proj.bias"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(folder, changes, named):
    configure(folder, **changes)
    with pytest.raises(UsageError, match=named):
        find_model(str(folder))


def test_weights_that_cannot_be_used(folder):
    weights = folder / "model.safetensors"
    with pytest.raises(UsageError, match="give its folder"):
        find_model(str(weights))
    restock(folder, lambda t: t.update({"model.norm.weight": torch.ones(32, dtype=torch.int8)}))
    with pytest.raises(UsageError, match="I8"):
        find_model(str(folder))
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(UsageError, match="Download it again"):
        find_model(str(folder))
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(UsageError, match="Pickled"):
        find_model(str(folder))
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(UsageError, match="its own folder"):
        find_model(str(folder))


def test_the_hub_is_asked_only_for_what_is_needed(tmp_path, monkeypatch):
    snapshot, asked = publish(tmp_path / "abc", shard="40KB"), []

    def download(name, allow_patterns, **options):
        asked.extend(path.name for each in allow_patterns for path in snapshot.glob(each))
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    (snapshot / "pytorch_model.bin").touch()
    (snapshot / "modeling.py").touch()
    assert find_model("someone/model").config.dim == 32
    assert {path.name for path in snapshot.iterdir()} - set(asked) == {"pytorch_model.bin", "modeling.py"}

    asked.clear()
    configure(snapshot, quantization_config={"bits": 4})
    with pytest.raises(UsageError, match="quantized"):
        find_model("someone/model")
    with pytest.raises(UsageError, match="does not exist"):
        find_model("abc/mistyped")
    assert not any(name.endswith(".safetensors") for name in asked)


def test_fine_tuning_replays_and_resumes_without_its_source(folder, corpus, tmp_path):
    straight = train(tmp_path / "straight", corpus, SHORT, "--init", folder)
    assert straight.summary["vocab_size"] == 272
    before = json.loads(command("eval", folder, corpus, "--json --seq 16 --ranks 1").out)
    after = json.loads(command("eval", straight.folder, corpus, "--json --ranks 1").out)
    assert after["loss"] < before["loss"]

    assert on_two_then_three_ranks(tmp_path / "moved", corpus, SHORT, "--init", folder).bits == straight.bits
    train(tmp_path / "parts", "--config", straight.folder / "config.toml", "--stop-after 2")
    shutil.rmtree(folder)
    resumed = train(tmp_path / "parts", corpus, SHORT, "--ranks 2 --resume --init", folder)
    assert resumed.summary["weights_sha256"] == straight.summary["weights_sha256"]


def test_the_context_defaults_to_a_usable_one_and_the_shape_is_fixed(folder, corpus):
    assert "context 512" in command("train", corpus, "--dry-run --init", folder).out
    for flags, named in [("--dim 64", "--dim 64 contradicts"), ("--tokenizer char", "not the tokenizer")]:
        result = command("train", corpus, flags, "--dry-run --init", folder)
        assert result.status == 2 and named in result.err
    (folder / "tokenizer.json").unlink()
    assert "name one with --tokenizer" in command("train", corpus, "--dry-run --init", folder).err
    assert command("train", corpus, "--tokenizer byte --dry-run --init", folder).status == 0
    assert "no tokenizer.json" in command("sample", folder).err


def test_a_run_starts_from_another(run, corpus, tmp_path):
    still = train(tmp_path / "still", corpus, SHORT, "--lr 0 --slices 2 --init", run.folder)
    assert "step 6" in still.result.err
    assert still.summary["weights_sha256"] == run.summary["weights_sha256"]


def test_smollm2_imports():
    try:
        saved = find_model(SMOL)
    except UsageError as error:
        if "fetching it from Hugging Face failed" not in str(error):
            raise
        pytest.skip(f"{SMOL} is not available: {error}")
    ids = torch.tensor([saved.tokenizer.encode("The capital of France is Paris, and 東京 is in Japan.")])
    # In fp32, rounding alone moves this model's logits by more than 1e-4.
    assert logit_gap(saved.path, ids, torch.float64) < 1e-4


@pytest.mark.skipif(not os.environ.get("TEST_LARGE"), reason="writes 4 GB; set TEST_LARGE=1")
def test_smollm2_fine_tunes_to_one_hash(corpus, tmp_path):
    hashes = set()
    for ranks in (1, 2):
        flags = f"--init {SMOL} --batch 2 --micro-batch 1 --seq 8 --steps 2 --val-tokens 0 --ranks {ranks}"
        hashes.add(train(tmp_path / "run", corpus, flags).summary["weights_sha256"])
        shutil.rmtree(tmp_path / "run")
    assert len(hashes) == 1
