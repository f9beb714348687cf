"""A token's logits and log-prob depend only on the weights and on its row's tokens so far."""

import os
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from samestep.generate import batch
from samestep.generate.cache import KeyValueCache
from samestep.generate.config import SamplingConfig
from samestep.hf.locate import find_model
from samestep.mesh.axis import Axis
from samestep.mesh.slices import Slices
from samestep.models.builtin import BuiltinSpec
from samestep.models.config import TransformerConfig
from samestep.models.foreign import replace_parameters
from samestep.models.lora import Lora, fold_token_rows
from samestep.models.spec import Options
from samestep.ops.cpu import CpuOps, products
from samestep.ops.portable import PortableOps
from samestep.ops.reference import Ops

ODD = TransformerConfig(vocab_size=53, dim=37, heads=6, kv_heads=2, head_dim=10, layers=2, ffn=45, seq=300)
EVEN = TransformerConfig(vocab_size=96, dim=64, heads=2, kv_heads=2, head_dim=32, layers=2, ffn=448, seq=300)


def build(config, ops, dtype=torch.float32, lora=False, slices=1, tokens=None):
    spec = BuiltinSpec(config)
    if lora:
        adapted = ("q_proj", "v_proj", "up_proj", "down_proj")
        layers = tuple(name for name, _ in spec.skeleton.named_modules() if name.endswith(adapted))
        spec = replace(spec, lora=Lora(3, 5.0, layers, False, "", "", tokens or {}))
    model, generator = spec.build(Options(ops))[0], torch.Generator().manual_seed(0)
    if slices > 1:
        spec.keep_slices(model, Slices(slices, Axis()))

    def drawn(name, old):
        values = torch.empty(old.shape).normal_(old.dim() == 1, 0.2, generator=generator)
        return torch.nn.Parameter(values, old.requires_grad)

    replace_parameters(model, drawn)
    return spec, model.to(dtype).eval()


def differing(model, rows, length, steps, seed=0, together=32):
    """How many logits of decoding are not the training pass's. Each row has a prompt of a length of its own."""
    draw = random.Random(seed)
    ids = torch.randint(
        model.config.vocab_size, (rows + 1, length), generator=torch.Generator().manual_seed(seed)
    )
    ends = [length - steps, *(draw.randint(1, length - steps) for _ in range(rows - 1))]
    expected = []
    for row in range(0, rows, together):  # with gradients, and with a row that decoding never sees
        whole = model(ids[row : row + together + (row + together >= rows)])
        assert whole.requires_grad and whole.isfinite().all()
        pairs = zip(whole.detach(), ends[row:], strict=False)
        expected += [logits[end - 1 : end + steps].clone() for logits, end in pairs]
    slots, cache = draw.sample(range(rows), rows), KeyValueCache(model, rows, length)
    with torch.no_grad():
        found = [cache.start(slots, [ids[row, :end].tolist() for row, end in enumerate(ends)])]
        for step in range(steps):
            found.append(cache.step(slots, [int(ids[row, end + step]) for row, end in enumerate(ends)]))
    return int((torch.stack(found, 1) != torch.stack(expected)).sum())


@pytest.mark.parametrize("rows", [1, 7, 32])
@pytest.mark.parametrize("config", [ODD, EVEN], ids=["odd", "even"])
def test_decoding_equals_training_past_position_256(config, rows):
    assert differing(build(config, CpuOps())[1], rows, 270, 20) == 0


@pytest.mark.parametrize("rows", [1, 7])
def test_so_it_does_under_portable(rows):
    assert differing(build(ODD, PortableOps(), lora=rows > 1)[1], rows, 262, 8) == 0


@pytest.mark.skipif(not os.environ.get("TEST_LARGE"), reason="set TEST_LARGE=1")
@pytest.mark.parametrize("rows", [1, 7, 32])
def test_so_it_does_for_smollm2(rows):
    model = find_model("HuggingFaceTB/SmolLM2-135M").build(CpuOps())
    assert differing(model, rows, 262, 10, together=2) == 0


def test_the_reference_is_the_control_that_fails():
    assert differing(build(ODD, Ops())[1], 7, 270, 20) > 1000


def test_an_adapters_token_rows_can_be_folded_in_without_changing_a_bit():
    model, ids = (
        build(ODD, CpuOps(), lora=True, tokens={"model.embed_tokens": [4, 9]})[1],
        torch.tensor([[4, 1, 9]]),
    )
    before = model(ids)
    fold_token_rows(model)
    assert (
        torch.equal(model(ids), before) and model.model.embed_tokens.weight is model.model.embed_tokens.weight
    )


@st.composite
def configs(draw):
    kv_heads, sizes = draw(st.integers(1, 3)), st.integers(1, 70)
    return TransformerConfig(
        **{"vocab_size": draw(sizes) + 1, "dim": draw(sizes), "ffn": draw(sizes), "layers": 1, "seq": 300},
        **{"heads": kv_heads * draw(st.integers(1, 4)), "kv_heads": kv_heads},
        head_dim=2 * draw(st.integers(1, 36)),
        **{name: draw(st.booleans()) for name in ("qk_norm", "qkv_bias", "tie")},
    )


@settings(max_examples=40)
@given(configs(), st.sampled_from([1, 2, 5, 7, 32]), st.integers(5, 300), st.booleans(), st.booleans())
@example(replace(ODD, dim=801, layers=1), 7, 20, False, True)
@example(
    TransformerConfig(99, 576, 9, 3, 64, 1, 1536, 300, qk_norm=False), 2, 270, False, False
)  # SmolLM2's block
def test_any_shape_in_either_precision_with_or_without_an_adapter(config, rows, length, bf16, lora):
    model = build(config, CpuOps().invariant(), torch.bfloat16 if bf16 else torch.float32, lora)[1]
    assert differing(model, rows, length, 4, seed=length) == 0


def test_only_plain_training_takes_the_vendors_bf16_product(monkeypatch):
    monkeypatch.setattr(products, "_HAS_BF16", True)
    monkeypatch.setattr(products, "vendor_product", lambda a, b: "the vendor's")
    x = torch.ones(2, 2)
    with torch.no_grad():
        assert CpuOps().linear(x.bfloat16(), x.bfloat16()) == "the vendor's"
        assert (
            CpuOps().invariant().linear(x.bfloat16(), x.bfloat16()).sum() == CpuOps().linear(x, x).sum() == 8
        )


PROMPTS = [[5, 9, 7], [1], [5, 9, 7], list(range(50)) * 2, [2, 2], [5, 9, 7], [1], [4] * 63]


def written(spec, model, prompts, config, **options):
    tokens = batch.generate(spec, model, prompts, config, spec.vocab_size, {3, 11}, **options)
    return list(batch.completions(tokens, len(prompts)))


@pytest.mark.parametrize(
    ("ops", "options", "sampling"),
    [
        (CpuOps(), {}, {"temperature": 0.7}),
        (CpuOps(), {"lora": True}, {"temperature": 0}),
        (CpuOps().invariant(), {"dtype": torch.bfloat16}, {"temperature": 1.3, "top_k": 20, "top_p": 0.9}),
        (CpuOps(), {"slices": 2}, {"temperature": 0.7}),
        (PortableOps(), {}, {"temperature": 0.7}),
    ],
)
def test_a_trainer_finds_the_samplers_log_probs(ops, options, sampling):
    (spec, model), config = build(ODD, ops, **options), SamplingConfig(tokens=12, **sampling)
    completions = written(spec, model, PROMPTS, config, slots=5)
    ids, targets = torch.zeros(len(PROMPTS), 120, dtype=torch.long), torch.full((len(PROMPTS), 120), -100)
    for row, (prompt, completion) in enumerate(zip(PROMPTS, completions, strict=True)):
        ids[row, : len(prompt) + len(completion.ids)] = torch.tensor(prompt + completion.ids)
        targets[row, len(prompt) - 1 :][: len(completion.ids)] = torch.tensor(completion.ids)
    trained = model.log_probs(ids, targets, config.temperature)
    assert trained.requires_grad and not trained[targets < 0].any()
    assert trained[targets >= 0].tolist() == [
        each for completion in completions for each in completion.log_probs
    ]
    if not options:  # and they are the right ones
        plain = build(ODD, Ops(), torch.float64)[1](ids) / config.temperature
        expected = plain.log_softmax(2)[targets >= 0].gather(1, targets[targets >= 0][:, None])[:, 0]
        assert (trained[targets >= 0] - expected).abs().max() < (0.02 if type(ops) is PortableOps else 1e-4)


def test_a_row_depends_on_the_seed_and_its_index_alone(monkeypatch):
    monkeypatch.setattr(batch, "FIRST_ROOM", 0)  # so that the cache grows on the way
    (spec, model), config = build(replace(ODD, seq=110), CpuOps()), SamplingConfig(tokens=40, temperature=2)
    alone = [written(spec, model, [prompt], config, first_row=row)[0] for row, prompt in enumerate(PROMPTS)]
    for slots in (1, 3, 8):
        assert written(spec, model, PROMPTS, config, slots=slots) == alone
    assert len({len(each.ids) for each in alone}) > 3  # they left at different times
    assert alone[0] != alone[2] != alone[5]  # one prompt, and not one seed for its whole group
    assert written(spec, model, PROMPTS, replace(config, seed=1)) != alone


def test_a_shared_prompt_is_read_once_and_finished_rows_cost_nothing():
    (spec, model), read = build(ODD, CpuOps()), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: read.append(len(ids[0])))
    completions = written(spec, model, [list(range(12, 52))] * 9, SamplingConfig(30, 2), slots=4)
    assert sum(read) == 40 + sum(len(each.ids) - 1 for each in completions)


@pytest.mark.parametrize(("room", "rows"), [(1, 1), (3 * 320 * 12, 3), (1 << 30, 32)])
def test_fewer_rows_go_at_once_if_their_cache_would_be_too_large(monkeypatch, room, rows):
    monkeypatch.setattr(batch, "CPU_CACHE_BYTES", room)  # a position takes 320 bytes
    (spec, model), read = build(ODD, CpuOps()), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: read.append(len(ids[0])))
    written(spec, model, [[token] for token in range(40)], SamplingConfig(tokens=11))
    assert max(read) == rows
