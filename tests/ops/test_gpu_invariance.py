"""On a GPU, or in Triton's interpreter, a token ignores its neighbours: decoding has the training pass's bits."""

import pytest
import torch
from gpus import DEVICE, cuda_ops

from samestep.generate.cache import KeyValueCache
from samestep.models.compiling import compile_blocks
from samestep.models.config import TransformerConfig
from samestep.models.transformer import Projection, Transformer, Weight
from samestep.ops.reference import Ops

SHORT = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter has no bf16
ODD = TransformerConfig(vocab_size=101, dim=40, heads=2, kv_heads=1, head_dim=20, layers=1, ffn=70, seq=300)
SMOLLM2 = TransformerConfig(
    49152, dim=576, heads=9, kv_heads=3, head_dim=64, layers=2, ffn=1536, seq=300, qk_norm=False
)
WIDE_HEADS = TransformerConfig(1001, dim=256, heads=4, kv_heads=2, head_dim=128, layers=2, ffn=700, seq=300)
on_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="no GPU")


def make_model(config, ops, dtype, lora=False):
    torch.manual_seed(0)
    model = Transformer(config, ops)
    for layer in model.modules():
        if lora and isinstance(layer, Projection):
            outputs, inputs = layer.weight.shape
            layer.lora_A, layer.lora_B, layer.lora_scale = Weight(4, inputs), Weight(outputs, 4), 1.7
    for parameter in model.parameters():
        parameter.data.normal_(parameter.dim() == 1, parameter.shape[-1] ** -0.5)
    return model.to(DEVICE, dtype)


def differing(model, rows, length, decoded):
    """How many logits and log-probs of the last `decoded` places, or a few more, differ from the training pass's."""
    ids = torch.randint(model.config.vocab_size, (rows, length + 1), device=DEVICE)
    logits, log_probs = model(ids[:, :-1]), model.log_probs(ids[:, :-1], ids[:, 1:], 0.7)
    slots, every = [*range(rows)][::-1], torch.arange(rows, device=DEVICE)
    lengths = [length - decoded - row % 3 for row in range(rows)]
    cache, count = KeyValueCache(model, rows, model.config.seq), 0
    with torch.no_grad():
        found = cache.start(slots, [row[:size] for row, size in zip(ids.tolist(), lengths, strict=True)])
        for place in torch.tensor(lengths, device=DEVICE) + torch.arange(decoded, device=DEVICE)[:, None]:
            count += (found != logits[every, place - 1]).sum()
            count += (model.ops.log_probs(found, ids[every, place], 0.7) != log_probs[every, place - 1]).sum()
            found = cache.step(slots, ids[every, place].tolist())
    return int(count)


@pytest.mark.parametrize("dtype", [torch.float32, SHORT])
def test_decoding_across_a_tiles_edge(dtype):
    assert differing(make_model(ODD, cuda_ops().invariant(), dtype, lora=True), 2, 67, 4) == 0


def test_the_reference_is_not_invariant():
    assert differing(make_model(ODD, Ops(), torch.float32), 2, 67, 4) > 0


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, SHORT])
@pytest.mark.parametrize("config", [ODD, SMOLLM2, WIDE_HEADS], ids=["odd", "smollm2", "wide"])
def test_decoding_at_any_batch_and_past_256(config, dtype):
    model = make_model(config, cuda_ops().invariant(), dtype)
    assert [differing(model, rows, length, 70) for rows, length in ((1, 300), (7, 128), (32, 300))] == [0] * 3


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, SHORT])
def test_decoding_equals_a_compiled_pass_with_adapters(dtype):
    model = make_model(SMOLLM2, cuda_ops().invariant(), dtype, lora=True)
    compile_blocks(model, sliced=False)
    assert differing(model, 7, 300, 70) == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (SHORT, 3e-2)])
def test_log_probs_and_their_gradients_are_the_references(dtype, tolerance):
    ours, exact = make_model(ODD, cuda_ops().invariant(), dtype), make_model(ODD, Ops(), torch.float64)
    exact.load_state_dict(ours.state_dict())
    ids, direction = torch.randint(ODD.vocab_size, (2, 10), device=DEVICE), torch.randn(2, 9, device=DEVICE)
    targets = ids[:, 1:].clone()
    targets[0, :3] = -100
    results = []
    for model in (ours, exact):
        log_probs = model.log_probs(ids[:, :-1], targets, 0.7)
        results.append(
            [log_probs, *torch.autograd.grad((log_probs * direction).sum(), [*model.parameters()])]
        )
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()
