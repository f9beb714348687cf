"""`--quantize nf4`, against PEFT on bitsandbytes, and against plain LoRA on the dequantized weights."""

import json
import shutil
import sys

import bitsandbytes.functional
import peft
import pytest
import torch
import transformers
from helpers import command, train
from models.support import END, PIRATE, conversations, load, loss_on_replies, publish_chat
from safetensors.torch import load_file, save_file
from stepper.support import on

import samestep
from samestep.config.request import Request
from samestep.errors import UsageError
from samestep.hf.locate import find_model
from samestep.mesh.mesh import Mesh
from samestep.ops import nf4
from samestep.ops.cpu import CpuOps
from samestep.ops.portable import PortableOps
from samestep.ops.reference import Ops
from samestep.run import memory
from samestep.run.plan import resolve_run
from samestep.run.trainer import Trainer

SGD = "--batch 30 --micro-batch 8 --steps 3 --optimizer sgd --lr 0.2 --wd 0 --clip 0 --warmup 0 --schedule constant"
SGD += " --no-bf16 --val-tokens 0 --lora 2"
IDS = torch.tensor([[1, 40, 41, END, 1, 300, 77, END]])


def in_4_bits(folder, **options):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def publish_in_4_bits(folder, family="Llama", **options):
    source = publish_chat(folder / "whole", family)
    packed = shutil.copytree(source, folder / "packed")
    in_4_bits(source, **options).save_pretrained(packed)
    return packed


def assert_same(first, second):
    for model in (first, second):
        for layer in model.eval().modules():
            layer.support_avx512bf16_for_cpu = False  # with which bitsandbytes would compute in bf16
    with torch.no_grad():
        logits = [getattr(output, "logits", output) for output in (first(IDS), second(IDS))]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def export(*args):
    result = command("export", *args)
    assert result.status == 0, result.err


def planned(source, **flags):
    return resolve_run(Request({"corpus": (str(PIRATE),), "init": str(source), **flags}))


@pytest.fixture(scope="module", params=["Qwen2", "GPT2"])
def source(request, tmp_path_factory):
    """Our transformer with biases, and one of `transformers` with transposed weights."""
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return publish_chat(tmp_path_factory.mktemp("source"), request.param, **no_dropout)


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    flags = "--quantize nf4 --ranks 1 --keep-every 1 --init"
    return train(tmp_path_factory.mktemp("tuned") / "run", PIRATE, SGD, flags, source)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return publish_in_4_bits(tmp_path_factory.mktemp("published"), bnb_4bit_use_double_quant=True)


def test_peft_on_bitsandbytes_takes_the_same_step(source, run, tmp_path):
    export(run.folder / "checkpoints/step-00000002", tmp_path / "adapter", "--adapter")
    theirs = peft.PeftModel.from_pretrained(in_4_bits(source), tmp_path / "adapter", is_trainable=True)
    loss = loss_on_replies(theirs.train(), conversations())[0]
    assert loss.item() == pytest.approx(run.rows[2]["loss"], abs=1e-5)
    loss.backward()
    torch.optim.SGD([each for each in theirs.parameters() if each.requires_grad], 0.2).step()
    assert_same(theirs, find_model(str(run.folder)).build())
    with torch.no_grad():  # the comparison can tell a base that was not quantized
        unquantized = peft.PeftModel.from_pretrained(load(source), tmp_path / "adapter")
        assert abs(loss_on_replies(unquantized, conversations())[0] - loss) > 1e-3


def test_one_hash_on_any_layout_and_in_a_branch_and_an_audit(source, run, tmp_path):
    flags = "--quantize nf4 --ranks 2 --zero 3 --recompute --stop-after 1 --init"
    train(tmp_path / "moved", PIRATE, SGD, flags, source)
    assert train(tmp_path / "moved", "--resume --ranks 3 --zero 1").bits == run.bits
    branch = train(tmp_path / "branch", "--ranks 1 --from", run.folder / "checkpoints/step-00000001")
    assert branch.bits == run.bits
    assert command("audit", run.folder, "--ranks 1").status == 0


def test_a_trainer_holds_no_more_weights_than_its_estimate(source):
    spec = planned(source, lora=2, quantize="nf4", ranks=1, bf16=False)
    held = sum(each.nbytes for each in Trainer(spec, Mesh(torch.device("cpu"))).model.parameters())
    whole = sum(each.nbytes for each in spec.model.dense.skeleton.parameters())
    assert held == memory.estimate(spec).tensors["weights"] < whole - 40_000


def test_exports_are_the_model_that_was_trained(run, tmp_path):
    ours = find_model(str(run.folder)).build()
    export(run.folder, tmp_path / "adapter", "--adapter --shard-gb 0.00005")
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", device_map="cpu"), ours)
    assert_same(find_model(str(tmp_path / "adapter")).build(), ours)
    export(run.folder, tmp_path / "merged")
    assert_same(load(tmp_path / "merged"), ours)
    assert_same(samestep.load(run.folder)[0], ours)
    for words in (("sample", "--tokens 8 --prompt Ahoy"), ("eval", PIRATE, "--json")):
        results = [command(words[0], model, *words[1:]) for model in (run.folder, tmp_path / "adapter")]
        assert [each.status for each in results] == [0, 0], results[0].err
    losses = [json.loads(each.out)["loss"] for each in results]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)
    assert planned(run.folder).model.quantized == find_model(str(run.folder)).spec.quantized != ()
    assert planned(run.folder, quantize="none").model.quantized == ()


@pytest.mark.parametrize("kernels", ["--ops tuned", "--bf16", "--ops portable"])
def test_a_published_model_in_nf4_has_the_bits_of_its_dequantized_weights(packed, kernels, tmp_path):
    export(packed, tmp_path / "dequantized")
    flags = (PIRATE, SGD, kernels, "--batch 2 --steps 2 --ranks 1 --lora-targets q_proj down_proj --init")
    run = train(tmp_path / "run", *flags, packed)
    assert len(find_model(str(run.folder)).spec.quantized) == 14
    assert train(tmp_path / "plain", *flags, tmp_path / "dequantized").bits == run.bits


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["k_proj"]}),
        ("GPT2", {"bnb_4bit_quant_storage": torch.bfloat16}),
        ("Mixtral", {"bnb_4bit_use_double_quant": True}),
    ],
)
def test_published_models_in_nf4_are_read_as_transformers_reads_them(family, options, tmp_path):
    folder = publish_in_4_bits(tmp_path, family, **options)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    saved = find_model(str(folder))
    assert saved.spec.quantized
    assert_same(saved.build(), theirs)
    assert_same(saved.merged().build(), theirs)


def test_quantizing_gives_the_values_of_bitsandbytes():
    matrix = torch.randn(701, 101, generator=torch.Generator().manual_seed(0))
    midpoints = (nf4.levels()[1:] + nf4.levels()[:-1]) / 2
    matrix[:2] = 0
    matrix[0, :46] = torch.cat([torch.ones(1), *(midpoints.nextafter(midpoints + way) for way in (-1, 0, 1))])
    theirs = bitsandbytes.functional.quantize_4bit(matrix.flatten().repeat(2), blocksize=64, quant_type="nf4")
    ours = nf4.dequantize(nf4.quantize(matrix.repeat(2, 1)))
    assert torch.equal(ours.flatten(), bitsandbytes.functional.dequantize_4bit(*theirs))


@pytest.mark.parametrize("ops", [Ops(), CpuOps(), PortableOps(), "compiled"])
def test_the_backward_pass_keeps_no_dequantized_matrix(ops):
    matrix, x, kept = nf4.quantize(torch.randn(96, 80)), torch.randn(3, 80, requires_grad=True), []
    linear = Ops().nf4_linear if ops == "compiled" else ops.nf4_linear
    if ops == "compiled":
        linear = torch.compile(linear, backend="aot_eager_decomp_partition", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        y = linear(x, matrix)
    assert [each.nbytes for each in kept] == [96 * 80 * 9 // 16]
    y.sum().backward()
    torch.testing.assert_close(x.grad[0], nf4.dequantize(matrix).sum(0), atol=0.02, rtol=0)


def test_a_block_compiles_as_one_graph(packed):
    model = find_model(str(packed)).build()
    expected, block = model(IDS), model.model.layers[0]
    block.forward = torch.compile(block.forward, backend="eager", fullgraph=True)
    assert torch.equal(model(IDS), expected)


def test_the_stepper_resumes_a_model_of_bitsandbytes_on_the_same_base_only(packed, tmp_path):
    def steps(folder, stop, base=packed):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(base, device_map="cpu")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2)).train()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)
        stepper = samestep.Stepper(model, torch.randint(400, (12, 6)), batch=4, micro_batch=2)
        start = stepper.resume(folder, optimizer)
        for step in range(start, stop):
            stepper.backward(lambda ids: (model(ids, labels=ids).loss * len(ids), len(ids)), step)
            optimizer.step()
        stepper.save(folder, optimizer)
        return start, samestep.weights_sha256(model)

    [(_, straight)] = on(1, steps, tmp_path / "straight", 3)
    on(2, steps, tmp_path / "stopped", 2)
    assert on(1, steps, tmp_path / "stopped", 3) == [(2, straight)]

    other = shutil.copytree(packed, tmp_path / "other")
    tensors, key = load_file(other / "model.safetensors"), "model.layers.1.mlp.up_proj.weight.nested_absmax"
    save_file(tensors | {key: 2 * tensors[key]}, other / "model.safetensors")
    with pytest.raises(UsageError, match="nested_absmax is not what that run had"):
        on(1, steps, tmp_path / "stopped", 4, other)


def test_refusals(packed, tmp_path, monkeypatch):
    whole = packed.with_name("whole")
    with pytest.raises(UsageError, match="--quantize has no effect without --lora"):
        planned(whole, quantize="nf4")
    with pytest.raises(UsageError, match="cannot take --tp"):
        planned(packed, lora=2, tp=2)

    broken = shutil.copytree(packed, tmp_path / "broken")
    tensors, key = load_file(broken / "model.safetensors"), "model.layers.1.mlp.up_proj.weight.absmax"
    save_file(tensors | {key: tensors[key][1:]}, broken / "model.safetensors")
    with pytest.raises(UsageError, match=r"up_proj.weight in .* do not fit the shape"):
        planned(broken, lora=2)
    config = broken / "config.json"
    config.write_text(config.read_text().replace('"nf4"', '"fp4"'))
    with pytest.raises(UsageError, match="other than bitsandbytes' NF4"):
        planned(broken, lora=2)

    nf4.bitsandbytes.cache_clear()
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    for folder in (whole, packed):
        with pytest.raises(UsageError, match="pip install bitsandbytes"):
            planned(folder, lora=2, quantize="nf4")
