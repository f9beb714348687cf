"""Each portable operation against its definition in rational arithmetic, and the definition against the truth."""

import math
from fractions import Fraction

import numpy as np
import portable_definition as definition
import pytest
import torch
from portable_definition import F32, of

from samestep.mesh.axis import Axis
from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import Partition
from samestep.mesh.shard import Shard
from samestep.mesh.slices import UNSLICED, Slices
from samestep.models.config import TransformerConfig
from samestep.models.transformer import Transformer
from samestep.ops.attention import Heads
from samestep.ops.portable import PortableOps, arithmetic, attention, loss, noise, products, scalars
from samestep.ops.reference import Ops
from samestep.optim.base import HeldWeights
from samestep.optim.config import OptimConfig
from samestep.optim.schedule import learning_rate
from samestep.optim.update import Update
from samestep.seeds import seed_of

OPS = PortableOps()
TINIEST, HUGE = 2.0**-149, torch.finfo(torch.float32).max


def drawn(*shape, seed=0, spread=0):
    """Normal numbers, each times a power of two of up to ±`spread`."""
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator) * 2.0 ** torch.randint(
        -spread, spread + 1, shape, generator=generator
    )


def awkward():
    """[12, 7]: zeros, subnormals, the smallest unit's edge, ties, a round-up into the next unit, cancellation."""
    rows = [
        [0.0, -0.0, 0.0, 0.0, -0.0, 0.0, 0.0],
        [TINIEST, -TINIEST, 2.0**-127, 2.0**-126, 0.0, 3 * TINIEST, -(2.0**-130)],
        [2.0**-88, 2.0**-100, 2.0**-101, -3 * 2.0**-101, 2.0**-99, 0.0, 2.0**-120],
        [4096.0, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5],
        [8191.5, 1.0, 3.0, -8191.0, 5.0, 64.0, -64.0],
        [8191.499, -8191.0, 8128.0, 8127.0, -8128.0, 63.0, -65.0],
        [2.0**50, -(2.0**50), 1.0, 2.0**20, 2.0**21, 3 * 2.0**20, 2.0**37],
        [1 - 2.0**-24] * 7,
    ]
    return torch.cat([torch.tensor(rows), drawn(2, 7), drawn(2, 7, seed=1, spread=40)])


def same(tensor, exact):
    return tensor.tolist() == np.asarray(exact).astype(float).tolist()


def check_layer(function, expected, *inputs, spread=6):
    inputs = [x.clone().requires_grad_() for x in inputs]
    out, (exact, backward) = function(*inputs), expected(*map(of, inputs))
    assert same(out, exact)
    grad = drawn(*out.shape, seed=5, spread=spread)
    for found, wanted in zip(torch.autograd.grad(out, inputs, grad), backward(of(grad)), strict=True):
        assert same(found, wanted)


def cpu_kernel(*args, **options):
    if not products.X86_VECTORS:
        pytest.skip("the kernel needs AVX2")
    from samestep.ops.portable import cpu_product

    return cpu_product.product(*args, **options)


def in_float64(a, b):
    return products.product(a[None], b[None])[0]


# `product` itself takes the int8 units where there are any.
ENGINES = pytest.mark.parametrize("engine", [products.product, in_float64, cpu_kernel])


@ENGINES
def test_products_are_the_definition(engine):
    pairs = [(awkward(), awkward().T), (awkward().T, awkward()), (drawn(1, 1), drawn(1, 3))]
    pairs += [(drawn(19, 37, spread=8), drawn(37, 35)), (drawn(1, 2) * 2.0**110, drawn(2, 2))]
    for a, b in pairs:
        exact = definition.product(of(a), of(b))
        for left in (a.contiguous(), a.T.contiguous().T, a.repeat_interleave(2, 1)[:, ::2]):
            for right in (b.contiguous(), b.T.contiguous().T):
                assert same(engine(left, right), exact)


@ENGINES
@pytest.mark.parametrize("terms", [32, 4099, (1 << 17) - 1, (1 << 17) + 1])
def test_no_engine_overflows(engine, terms):
    extremes = [8191, -8191, 8127, -8128, 8128]  # the largest numbers, limbs and sums of limbs
    a = torch.tensor(extremes).float()[:, None].repeat(1, terms)
    assert same(engine(a, a.T), [[F32(x * y * terms) for y in extremes] for x in extremes])


@ENGINES
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_line_that_is_not_finite_spoils_its_own_results_alone(engine, bad):
    a, b = drawn(4, 9), drawn(9, 5)
    clean = engine(a, b)
    a[1, 3] = b[2, 4] = bad
    clean[1] = clean[:, 4] = math.nan
    torch.testing.assert_close(engine(a, b), clean, rtol=0, atol=0, equal_nan=True)
    assert arithmetic.total(a, 1)[:, 0].isnan().tolist() == [False, True, False, False]


def test_sums_are_the_definition():
    x = torch.cat([awkward(), torch.tensor([[HUGE, -HUGE, HUGE / 2, 1, 0, -HUGE / 4, 2.0**98]])])
    assert same(arithmetic.total(x, 1), definition.total(of(x), 1))
    assert same(arithmetic.total(x, 0), definition.total(of(x), 0))
    x = drawn(3, 50, spread=30).abs()
    x /= x.amax(1, keepdim=True)
    assert same(arithmetic.total_up_to_one(x), definition.total(of(x)))


def test_functions_are_the_definition_and_near_the_truth():
    x = torch.cat([awkward().flatten(), torch.linspace(-61, 61, 300), torch.tensor([HUGE, -HUGE])])
    assert same(arithmetic.exp(x), definition.exp(of(x)))
    assert same(arithmetic.sqrt(x.abs()), definition.sqrt(of(x.abs())))
    assert same(arithmetic.flush(x), definition.flush(of(x)))
    assert not arithmetic.flush(torch.tensor([-0.0, -TINIEST])).signbit().any()
    large = x.abs().clamp(max=2.0**100) + 1
    assert same(arithmetic.log(large), definition.log(of(large)))

    x = torch.linspace(-60, 60, 100_001)
    assert (arithmetic.exp(x) / x.double().exp() - 1).abs().max() < 2**-21
    x = x.abs() ** 3 + 1
    assert ((arithmetic.log(x) - x.double().log()).abs() <= x.double().log() * 2**-23).all()


def test_scalars_are_near_the_truth():
    for base, count in [(0.9, 1), (0.99, 1234), (0.999, 7), (0.0, 3), (0.5, 1074), (0.5, 2000)]:
        assert scalars.power(base, count) == float(Fraction(base) ** count)
    assert scalars.power(0.9, 1 << 39) == 0
    assert scalars.power(10_000.0, -0.25) == 0.1
    turns = np.linspace(-3, 3, 10_001)
    assert abs(scalars.cos_of_turns(turns) - np.cos(turns * math.tau)).max() < 2**-48
    assert scalars.cos_of_turns(1e9 + 0.125) == scalars.cos_of_turns(0.125)
    for scaling in [(), (8.0, 1.0, 4.0, 32.0)]:
        ours, torchs = (ops.rotary(0, 64, 16, 10_000.0, torch.empty(0), scaling) for ops in (OPS, Ops()))
        torch.testing.assert_close((ours.cos, ours.sin), (torchs.cos, torchs.sin))


@pytest.mark.parametrize("seed", [0, 12345, 2**63 - 1])
def test_noise_is_the_definition_and_looks_random(seed):
    places = [0, 1, 2, 2**31, 2**32 - 1]
    assert noise.random_words(torch.tensor(places), torch.tensor(seed)).tolist() == [
        definition.word(place, seed) for place in places
    ]
    weights, places = noise.bell((300, 400), 0.02, seed).flatten(), [0, 1, 65535, 65536, 119_999]
    assert same(weights[places], [definition.initial(place, 0.02, seed) for place in places])
    assert abs(weights.mean()) < 2e-4 and abs(weights.std() - 0.02) < 2e-4
    other = noise.bell((300, 400), 0.02, seed ^ 1 << 40).flatten()
    assert (torch.stack([weights, weights.roll(1), other]).corrcoef() - torch.eye(3)).abs().max() < 0.012


def test_layers_are_the_definition():
    check_layer(OPS.linear, definition.linear, awkward(), drawn(5, 7, spread=3))
    check_layer(OPS.swiglu, definition.swiglu, torch.cat([awkward(), drawn(12, 7)], 1))
    for eps in (1e-6, 1e-30):
        check_layer(
            lambda x, gain, eps=eps: OPS.rms_norm(x, gain, eps),
            lambda x, gain, eps=eps: definition.rms_norm(x, gain, eps),
            awkward(),
            drawn(7),
        )
    ids = [3, 0, 3, 3, 11, 0, 3]
    check_layer(
        lambda table: OPS.embedding(table, torch.tensor(ids)),
        lambda table: definition.embedding(table, ids),
        awkward(),
        spread=30,
    )


@pytest.mark.parametrize(
    ("normed", "band", "short", "spread"), [(1, 256, 1024, 0), (0, 2, 1024, 9), (1, 3, 4, 30)]
)
def test_attention_is_the_definition(monkeypatch, normed, band, short, spread):
    monkeypatch.setattr(attention, "BAND", band)
    monkeypatch.setattr(attention, "SHORT", short)
    heads, rotate = Heads(4, 2, 6, 1e-6), OPS.rotary(0, 5, 6, 100.0, torch.empty(0))
    tables = of(rotate.cos[:, 3:]), of(rotate.sin[:, 3:])
    check_layer(
        lambda qkv, *gains: OPS.attention(qkv, gains, rotate, heads),
        lambda qkv, *gains: definition.attention(qkv, gains, *tables, 4, 2, 1e-6, band),
        drawn(10, 48, spread=spread),
        *drawn(2, 6)[: 2 * normed],
    )


@pytest.mark.parametrize(("slices", "chunk", "spread"), [(1, 2048, 0), (2, 4, 1), (2, 2048, 12)])
def test_the_loss_is_the_definition(monkeypatch, slices, chunk, spread):
    monkeypatch.setattr(loss, "CHUNK", chunk)
    targets = [0, 8, -100, 4, 5, 4, -100]
    inputs = [x.requires_grad_() for x in (drawn(7, 6, spread=spread), *drawn(9, 6).chunk(slices))]
    found = OPS.cross_entropy(inputs[0], inputs[1:], torch.tensor(targets), 9, Slices(slices, Axis()))
    exact, gradients = definition.cross_entropy(of(inputs[0]), list(map(of, inputs[1:])), targets, chunk)
    assert found.item() == float(exact)
    assert all(map(same, torch.autograd.grad(found, inputs), gradients))


def test_dropout_is_the_definition():
    torch.manual_seed(7)
    for seed in (7, seed_of(7)):
        kept = OPS.dropout_mask((2, 12, 7), 0.3, torch.device("cpu"))
        assert kept.flatten().tolist() == [definition.word(i, seed) >= int(0.3 * 2**32) for i in range(168)]
    factor = of(kept[0].float()) * (1 / (1 - 0.3))
    check_layer(
        lambda x: OPS.dropout(x, kept[0], 0.3), lambda x: (x * factor, lambda g: [g * factor]), awkward()
    )
    assert OPS.dropout_mask((100_000,), 0.3, torch.device("cpu")).float().mean() == pytest.approx(
        0.7, abs=0.005
    )


def updater(ops, config, weights):
    """A function that takes one step from summed gradients, and returns its norm and then the state by kind."""
    partition = Partition([Shard(name, tuple(tensor.shape)) for name, tensor in weights.items()])
    parts, master = partition.updated(0), torch.zeros(partition.numel(0))
    update = Update(config, HeldWeights(Mesh(), partition, ops, master, master), lambda name: name == "table")

    def fill(flat, tensors):
        for part in parts:
            part.values(flat).copy_(tensors[part.shard.name].flatten())
        return flat

    def step(gradients, rate, targets):
        update.prepare(rate, [True] * len(parts))
        norm = update.apply(fill(torch.zeros_like(master), gradients), *torch.tensor([1.0, targets]).double())
        update.count([True] * len(parts))
        state = {"weights": [(part.shard, part.values(master)) for part in parts], **update.state(parts)}
        return norm.item(), {(kind, shard.name): flat for kind in state for shard, flat in state[kind]}

    fill(master, weights)
    return step


OPTIMIZERS = pytest.mark.parametrize(
    "flags",
    [
        {"optimizer": "adamw"},
        {"optimizer": "muon", "clip": 0},
        {"optimizer": "sgd"},
        {"optimizer": "sgd", "momentum": 0.9, "clip": 0},
        *({"optimizer": "lamb", "bias_correction": style, "clip": 0} for style in ("moments", "lr", "none")),
    ],
    ids=lambda flags: "-".join(map(str, flags.values())),
)


@OPTIMIZERS
def test_the_update_is_the_definition(flags):
    config = OptimConfig(**flags).resolved(10, 16)
    weights = {
        "tall": awkward(),
        "wide": drawn(3, 5),
        "still": torch.zeros(2, 2),
        "table": drawn(3, 2),
        "gain": drawn(5),
    }
    step, states = updater(OPS, config, weights), {name: {"weights": of(w)} for name, w in weights.items()}
    for count, scale in enumerate([2.0**-60, 1.0, 2.0**9], 1):  # the first one's squares underflow
        sums = {
            name: drawn(*w.shape, seed=count, spread=9) * scale * (name != "still")
            for name, w in weights.items()
        }
        norm, found = step(sums, 0.01, 7)
        assert norm == math.sqrt(sum(Fraction(definition.squared_norm(of(g))) for g in sums.values())) / 7
        for name, state in states.items():
            kind = "adamw" if config.optimizer == "muon" and name in ("table", "gain") else config.optimizer
            mean = of(sums[name]) / (7 * max(1, norm / config.clip if config.clip else 1))
            state["weights"] = definition.update(kind, state["weights"], mean, state, count, 0.01, config)
        assert all(same(flat, states[name][kind].flatten()) for (kind, name), flat in found.items())
        assert not any((flat.signbit() & (flat == 0)).any() for flat in found.values())


@OPTIMIZERS
def test_the_update_is_near_the_reference(flags):
    config, weights = (
        OptimConfig(**flags).resolved(10, 16),
        {"matrix": drawn(70, 30), "gain": drawn(9)},
    )
    steps = [updater(ops, config, weights) for ops in (OPS, Ops())]
    for count in range(3):
        sums = {name: drawn(*w.shape, seed=count + 1) for name, w in weights.items()}
        (norm, found), (other_norm, wanted) = (step(sums, 0.1, 7) for step in steps)
        assert norm == pytest.approx(other_norm, rel=1e-6)
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3 if config.optimizer == "muon" else 1e-6)


def test_the_cosine_schedule_is_near_the_reference_and_ends_on_its_floor():
    config = OptimConfig(max_lr=1.0, min_lr=0.0, warmup=3)
    rates = [learning_rate(config, step, 50, portable=True) for step in range(1, 51)]
    assert rates == pytest.approx([learning_rate(config, step, 50) for step in range(1, 51)], abs=1e-15)
    assert rates[-1] == 0


def test_the_unlikely_ids_of_a_large_vocabulary_still_get_their_gradient():
    x, head = (drawn(8, 16) * 0.1).requires_grad_(), (drawn(40_000, 16) * 0.1 + 1).requires_grad_()
    ours, torchs = (
        torch.autograd.grad(ops.cross_entropy(x, [head], torch.arange(8), len(head), UNSLICED), (x, head))
        for ops in (OPS, Ops())
    )
    for found, wanted in zip(ours, torchs, strict=True):
        assert (found - wanted).norm() < 2e-3 * wanted.norm()


def model_with(ops, **changes):
    shape = {"vocab_size": 50, "dim": 16, "heads": 4, "kv_heads": 2, "head_dim": 4, "layers": 2, "ffn": 24}
    model = Transformer(TransformerConfig(**shape, seq=300, **changes), ops)
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = drawn(*parameter.shape, seed=seed) * 0.2 + (parameter.dim() == 1)
    return model


@pytest.mark.parametrize("qk_norm", [True, False])
def test_the_transformer_is_near_float64(qk_norm):
    ids = torch.randint(50, (2, 301), generator=torch.Generator().manual_seed(0))
    models = model_with(OPS, qk_norm=qk_norm), model_with(Ops(), qk_norm=qk_norm).double()
    losses = [model.loss(ids[:, :-1], ids[:, 1:]) for model in models]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-4)
    gradients = [
        torch.autograd.grad(each, list(model.parameters()))
        for each, model in zip(losses, models, strict=True)
    ]
    for found, wanted in zip(*gradients, strict=True):
        assert (found - wanted).norm() < 3e-3 * wanted.norm()


@pytest.mark.parametrize("seen", [1, 7, 255, 256, 257, 299])
def test_no_token_sees_a_later_one_or_another_row(seen):
    heads, qkv = Heads(2, 1, 4, 1e-6), drawn(2, 300, 16)
    loud = qkv * 2.0**20  # so that it would set any scale that it shared
    loud[0, :seen] = qkv[0, :seen]
    rotate = OPS.rotary(0, 300, 4, 100.0, qkv)
    first, second = (OPS.attention(x.flatten(0, 1), (), rotate, heads) for x in (qkv, loud))
    assert torch.equal(first[:seen], second[:seen]) and not torch.equal(first[seen], second[seen])

    model, ids = model_with(OPS), torch.randint(50, (2, 300), generator=torch.Generator().manual_seed(0))
    assert torch.equal(model(ids)[:1, :seen], model(ids[:1, :seen]))
