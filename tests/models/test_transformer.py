"""Our kernels against Hugging Face's model and torch's autograd, which share none of them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from reference import hugging_face

from samestep.generate.cache import KeyValueCache
from samestep.mesh.slices import UNSLICED
from samestep.models.config import ModelConfig, TransformerConfig
from samestep.models.transformer import Transformer
from samestep.ops.cpu import CpuOps, vocabulary
from samestep.ops.reference import Ops

CONFIG = TransformerConfig(vocab_size=101, dim=48, heads=6, kv_heads=2, head_dim=8, layers=2, ffn=70, seq=12)


def model_and_batch(config=CONFIG, flash=False, ops=CpuOps):
    torch.manual_seed(0)
    model = Transformer(config, ops(flash))
    for parameter in model.parameters():  # far from the initial weights, which would hide a wrong gain
        parameter.data.normal_(parameter.dim() == 1, 0.2)
    ids = torch.randint(config.vocab_size, (3, config.seq + 1))
    targets = ids[:, 1:].clone()
    targets[0, :5] = -100
    return model, ids[:, :-1], targets


def reference_gradients(model, ids, targets):
    theirs = hugging_face(model.config, model.state_dict())
    loss = F.cross_entropy(theirs(ids).logits.flatten(0, 1), targets.flatten(), reduction="sum")
    loss.backward()
    return loss, {name: parameter.grad for name, parameter in theirs.named_parameters()}


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("change", [{}, {"tie": False}, {"qk_norm": False}, {"kv_heads": 6, "head_dim": 16}])
@pytest.mark.parametrize("ops", [Ops, CpuOps])
def test_logits_and_gradients_match_transformers(change, flash, ops):
    model, ids, targets = model_and_batch(replace(CONFIG, **change), flash=flash, ops=ops)
    expected = hugging_face(model.config, model.state_dict())(ids).logits
    torch.testing.assert_close(model(ids), expected, atol=2e-5, rtol=1e-5)
    loss, gradients = reference_gradients(model, ids, targets)
    ours = model.loss(ids, targets)
    ours.backward()
    torch.testing.assert_close(ours, loss)
    for name, parameter in model.named_parameters():
        assert (parameter.grad.to_dense() - gradients[name]).norm() < 1e-5 * gradients[name].norm(), name


def test_attention_in_bands():
    model, ids, targets = model_and_batch(replace(CONFIG, seq=200, layers=1), flash=False)
    _, gradients = reference_gradients(model, ids, targets)
    model.loss(ids, targets).backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad - gradients[name]).norm() < 1e-5 * gradients[name].norm(), name


def test_bf16_gradients_are_close_to_fp32():
    model, ids, targets = model_and_batch(flash=False)
    _, gradients = reference_gradients(model.bfloat16().float(), ids, targets)
    model.bfloat16().loss(ids, targets).backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad.to_dense() - gradients[name]).norm() < 0.08 * gradients[name].norm(), name


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_cross_entropy_in_chunks(monkeypatch, dtype, tolerance):
    monkeypatch.setattr(vocabulary, "CHUNK_ELEMENTS", 700)
    monkeypatch.setattr(vocabulary, "HEAD_ROWS", 40)
    torch.manual_seed(0)
    x, head = (torch.randn(rows, 8).to(dtype).requires_grad_() for rows in (37, 101))
    targets = torch.randint(-20, 101, (37,)).apply_(lambda target: -100 if target < 0 else target)
    ours = CpuOps().cross_entropy(x, [head], targets, 101, UNSLICED) * 0.5
    expected = F.cross_entropy(x.double() @ head.double().T, targets, reduction="sum") * 0.5
    assert ours.item() == pytest.approx(expected.item(), rel=tolerance)
    for got, wanted in zip(*(torch.autograd.grad(loss, (x, head)) for loss in (ours, expected)), strict=True):
        assert (got - wanted).norm() < tolerance * wanted.norm()


def test_a_hopeless_target_has_a_finite_loss():
    x, head = torch.tensor([[300.0]], requires_grad=True), torch.tensor([[1.0], [-1.0]])
    loss = CpuOps().cross_entropy(x, [head], torch.tensor([1]), 2, UNSLICED)
    loss.backward()
    assert (loss.item(), x.grad.item()) == (600, 2)


@pytest.mark.parametrize("flash", [True, False])
def test_the_cache_gives_the_logits_of_the_whole_text(flash):
    model, ids, _ = model_and_batch(flash=flash)
    cache, whole, rows = KeyValueCache(model, 3, 64), model(ids), ids.tolist()
    with torch.no_grad():
        torch.testing.assert_close(cache.start([2, 0], [rows[0][:4], rows[1][:5]]), whole[[0, 1], [3, 4]])
        torch.testing.assert_close(cache.step([0, 2], [rows[1][5], rows[0][4]]), whole[[1, 0], [5, 4]])


@pytest.mark.parametrize(
    ("given", "shape"),
    [
        ({}, (128, 4, 32)),
        ({"dim": 384}, (384, 12, 32)),
        ({"dim": 768}, (768, 12, 64)),
        ({"dim": 100}, (100, 5, 20)),
        ({"dim": 96, "heads": 2}, (96, 2, 48)),
        ({"dim": 96, "head_dim": 16}, (96, 6, 16)),
        ({"heads": 6, "head_dim": 8}, (48, 6, 8)),
        ({"dim": 100, "heads": 6, "head_dim": 8}, (48, 6, 8)),
    ],
)
def test_width_is_heads_times_head_dim(given, shape):
    warnings = []
    config = ModelConfig(**given).resolved(warnings.append)
    assert (config.dim, config.heads, config.head_dim) == shape
    assert len(warnings) == (len(given) == 3)
