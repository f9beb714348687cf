import pytest
import torch
from eqprop.support import MODERN, VOCAB, make_batch, make_model, plain_block, plain_force

from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.transformer.block import Block
from samestep.eqprop.transformer.holomorphic import complex_block
from samestep.eqprop.transformer.jacobian import BlockJacobian
from samestep.eqprop.transformer.model import EquilibriumConfig, EquilibriumTransformer
from samestep.errors import UsageError

every_block = pytest.mark.parametrize(
    "block", [{}, {"qk_norm": False}, MODERN, {"rotary": True, "qk_norm": False}], ids=str
)


def states(count):
    return torch.randn(count, 3, 8, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@every_block
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("grad", [True, False])
def test_folded_block_is_the_plain_one(block, fused, grad):
    model, (z,) = make_model(**block), states(1)
    with torch.set_grad_enabled(grad):
        torch.testing.assert_close(model.block(8)(z, fused), plain_block(model, z), rtol=0, atol=1e-12)


@every_block
def test_written_jacobian_products_are_autograds(block):
    model, (z, u) = make_model(**block), states(2)
    value, forward = torch.autograd.functional.jvp(lambda z: plain_block(model, z), z, u)
    _, backward = torch.autograd.functional.vjp(lambda z: plain_block(model, z), z, u)
    with torch.no_grad():
        jacobian, rows = BlockJacobian.at(model.block(8), z), torch.tensor([2, 0])
        found = jacobian.value, jacobian.times(u), jacobian.transposed_times(u)
        torch.testing.assert_close(found, (value, forward, backward), rtol=0, atol=1e-12)
        skew = jacobian.select(rows).skew_times(u[rows])
        torch.testing.assert_close(skew, (forward - backward)[rows], rtol=0, atol=1e-12)


@every_block
def test_complex_block_is_the_analytic_continuation(block):
    model, (z, u) = make_model(**block), states(2)
    expected = torch.autograd.functional.jvp(lambda z: plain_block(model, z), z, u)
    with torch.no_grad():
        # A tiny imaginary step gives the derivative only if nothing conjugates.
        moved = complex_block(model.block(8), torch.complex(z, 1e-20 * u))
    torch.testing.assert_close((moved.real, moved.imag * 1e20), expected, rtol=0, atol=1e-12)


def test_forward_takes_the_configured_euler_steps():
    model, ids = make_model(EqpropConfig(t1=7, eps=0.05, leak=0.5)), make_batch().inputs
    z = model.tokens[ids] + model.positions
    for _ in range(7):
        z = z + 0.05 * plain_force(model, ids, z)
    torch.testing.assert_close(model(ids), z @ model.head.T, rtol=0, atol=1e-12)


@torch.no_grad()
def test_later_tokens_leave_earlier_logits_untouched():
    model, ids = make_model(dtype=torch.float32), make_batch().inputs
    other = ids.clone()
    other[:, 5:] = (other[:, 5:] + 1) % VOCAB
    first, second = model(ids), model(other)
    assert torch.equal(first[:, :5], second[:, :5])
    assert not torch.allclose(first[:, 5:], second[:, 5:])


@every_block
@torch.no_grad()
def test_extend_matches_forward_and_relaxes_only_new_positions(monkeypatch, block):
    model, ids = make_model(EqpropConfig(t1=20), **block), make_batch().inputs
    logits, cache, lengths = model(ids), {}, []
    call = Block.__call__
    monkeypatch.setattr(
        Block, "__call__", lambda b, z, *args: lengths.append(z.shape[1]) or call(b, z, *args)
    )
    for start, stop in [(0, 3), (3, 4), (4, 8)]:
        found = model.extend(ids[:, start:stop], cache)
        torch.testing.assert_close(found, logits[:, stop - 1], rtol=0, atol=1e-12)
    assert sum(lengths) == 20 * 8


def test_initial_scales():
    model, generator = EquilibriumTransformer(EquilibriumConfig(VOCAB)), torch.Generator().manual_seed(0)
    values = {name: model.initial(name, tuple(p.shape), generator) for name, p in model.named_parameters()}
    scales = {"tokens": 1, "positions": 1, "qkv": 1 / 8, "up": 1 / 8, "head": 1 / 8}
    scales |= {"out": 0.1 / 8, "down": 0.1 / 16}
    assert {name: float(values[name].std()) for name in scales} == pytest.approx(scales, rel=0.05)
    assert all(
        (values[f"{b}_gain"] == 1).all() and not values[f"{b}_bias"].any() for b in ("attention", "mlp")
    )
    assert set(filter(model.is_embedding, values)) == {"tokens", "positions", "head"}


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"heads": 5}, "must divide"), ({"heads": 0}, "at least 1"), ({"heads": 64, "rotary": True}, "even")],
)
def test_bad_sizes_are_refused(sizes, message):
    with pytest.raises(UsageError, match=message):
        EquilibriumConfig(VOCAB, **sizes)
