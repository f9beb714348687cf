"""Small models, and a plain statement of the mathematics that shares no code with the package."""

import torch
import torch.nn.functional as F

from samestep.data.micro_batches import MicroBatch
from samestep.eqprop.config import EqpropConfig
from samestep.eqprop.transformer.model import EquilibriumConfig, EquilibriumTransformer
from samestep.eqprop.transformer.objective import TransformerObjective
from samestep.seeds import seed_of

VOCAB = 65
MODERN = {"rotary": True, "gated": True, "qk_gain": 2.0}


def make_model(config=None, *, dim=16, heads=2, seq=8, strength=10.0, dtype=torch.float64, **block):
    """`strength` 10 undoes the small start of the output projections, which would hide most mistakes."""
    config = config or EqpropConfig()
    model = EquilibriumTransformer(
        EquilibriumConfig(VOCAB, dim, heads, seq, leak=config.leak, eps=config.eps, t1=config.t1, **block)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            generator = torch.Generator().manual_seed(seed_of(0, name))
            parameter.copy_(model.initial(name, tuple(parameter.shape), generator))
            if parameter.ndim == 1:
                parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.05)
        model.out.mul_(strength)
        model.down.mul_(strength)
    return model.to(dtype)


def make_batch(rows=4, seq=8, step=1):
    ids = torch.randint(VOCAB, (rows, seq + 1), generator=torch.Generator().manual_seed(step))
    return MicroBatch(ids[:, :-1], ids[:, 1:].clone(), step)


def rows_of(batch, start, stop):
    return MicroBatch(batch.inputs[start:stop], batch.targets[start:stop], batch.step, first_row=start)


def flat_gradient(model):
    """Without the head, whose gradient needs no adjoint and would flatter every comparison."""
    return torch.cat([p.grad.flatten() for name, p in model.named_parameters() if name != "head"])


def run(model, batch, rule="eqprop", seed=0, **knobs):
    """The gradient and the sums of one micro-batch. The Jacobian penalty is off unless asked for."""
    model.zero_grad()
    sums = TransformerObjective(model, rule, EqpropConfig(**{"jacreg": 0.0, **knobs}), seed).gradients(batch)
    return flat_gradient(model), {name: float(value) for name, value in sums.items()}


def gradient(*args, **knobs):
    return run(*args, **knobs)[0]


def error(estimate, exact):
    return float((estimate - exact).norm() / exact.norm())


def cosine(a, b):
    return float(F.cosine_similarity(a, b, dim=0))


def plain_rotation(x):
    length, width = x.shape[1], x.shape[3]
    angles = [[[t / 10_000 ** (i / width) for i in range(0, width, 2)]] for t in range(length)]
    angles = torch.tensor(angles, dtype=x.dtype)
    (even, odd), cos, sin = (x[..., ::2], x[..., 1::2]), angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def plain_block(model, z):
    (rows, length, dim), heads = z.shape, model.config.heads
    qkv = F.linear(F.layer_norm(z, (dim,), model.attention_gain, model.attention_bias), model.qkv)
    q, k, v = qkv.view(rows, length, heads, 3, -1).unbind(3)
    if model.config.qk_norm:
        q, k = (F.rms_norm(t, (dim // heads,), eps=1e-5) for t in (q, k))
    if model.config.rotary:
        q, k = plain_rotation(q), plain_rotation(k)
    scores = model.config.qk_gain * torch.einsum("rqhd,rkhd->rhqk", q, k) / (dim // heads) ** 0.5
    weights = scores.masked_fill(~torch.ones(length, length, dtype=torch.bool).tril(), -torch.inf).softmax(-1)
    attended = F.linear(torch.einsum("rhqk,rkhd->rqhd", weights, v).flatten(2), model.out)
    hidden = F.linear(F.layer_norm(z, (dim,), model.mlp_gain, model.mlp_bias), model.up)
    if model.config.gated:
        gate, linear = hidden.chunk(2, -1)
        return attended + F.linear(gate * gate.sigmoid() * linear, model.down)
    return attended + F.linear(F.gelu(hidden, approximate="tanh"), model.down)


def plain_force(model, ids, z):
    x = model.tokens[ids] + (0 if model.config.rotary else model.positions[: ids.shape[1]])
    return x - (1 + model.config.leak) * z + plain_block(model, z)


def plain_loss(model, batch, z):
    return F.cross_entropy((z @ model.head.T).flatten(0, 1), batch.targets.flatten(), reduction="sum")


def _relax(force, state):
    for _ in range(3000):
        push = force(state)
        if push.norm() < 1e-14 * state.norm():
            return state
        state = state + 0.2 * push
    raise AssertionError("the oracle did not converge")


@torch.no_grad()
def plain_rest(model, ids):
    return _relax(lambda z: plain_force(model, ids, z), model.tokens[ids])


def oracle(model, batch):
    """The exact gradient in fp64, by implicit differentiation with autograd's products."""
    z = plain_rest(model, batch.inputs).requires_grad_()
    force = plain_force(model, batch.inputs, z)
    (pull,) = torch.autograd.grad(plain_loss(model, batch, z), z)
    adjoint = _relax(lambda a: torch.autograd.grad(force, z, a, retain_graph=True)[0] + pull, pull)
    model.zero_grad()
    ((adjoint * force).sum() + plain_loss(model, batch, z)).backward()
    return flat_gradient(model)
