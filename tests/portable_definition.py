"""docs/reference/portable.md in exact rationals. It shares no code with samestep, and does no float32 arithmetic.

Matrices are numpy arrays of `F32` objects, for the sake of their indexing and broadcasting.
"""

import math
from fractions import Fraction

import numpy as np

TWO = Fraction(2)


def floor_log2(value):
    guess = value.numerator.bit_length() - value.denominator.bit_length()
    return guess - (TWO**guess > value)


class F32:
    """A finite float32. Every operation is exact, and then rounds to the nearest, ties to even."""

    def __init__(self, value):
        value = value.exact if isinstance(value, F32) else Fraction(value)
        spacing = TWO ** (max(floor_log2(abs(value)), -126) - 23) if value else 1
        self.exact = round(value / spacing) * spacing
        assert abs(self.exact) < 2**128, "overflow"

    def _with(self, other, operation):
        return (
            NotImplemented if isinstance(other, np.ndarray) else F32(operation(self.exact, F32(other).exact))
        )

    def __add__(self, other):
        return self._with(other, lambda a, b: a + b)

    def __sub__(self, other):
        return self._with(other, lambda a, b: a - b)

    def __mul__(self, other):
        return self._with(other, lambda a, b: a * b)

    def __truediv__(self, other):
        return self._with(other, lambda a, b: a / b)

    def __neg__(self):
        return F32(-self.exact)

    def __ge__(self, other):
        return self.exact >= F32(other).exact

    def __float__(self):
        return float(self.exact)


def each(function):
    return np.frompyfunc(function, 1, 1)


def of(tensor):
    return each(F32)(np.array(tensor.tolist(), dtype=object))


def grid(line, bits):
    largest, unit = max(abs(x.exact) for x in line), TWO**-100
    if largest:
        unit = max(unit, TWO ** (floor_log2(largest) - bits))
    while round(largest / unit) >= 2**bits:
        unit *= 2
    return [round(x.exact / unit) for x in line], unit


def total(x, axis=-1):
    def of_line(line):
        whole, unit = grid(line, 30)
        return np.array([F32(sum(whole)) * unit])

    return np.apply_along_axis(of_line, axis, x)


def product(a, b, b_is_whole=False):
    rows = [grid(row, 13) for row in a]
    columns = [(list(column), 1) if b_is_whole else grid(column, 13) for column in b.T]
    return np.array([[F32(sum(map(int.__mul__, x, y))) * u * v for y, v in columns] for x, u in rows])


def fine_product(a, b):
    grids = [grid(row, 13) for row in a]
    return product(a, b) + product(a - np.array([[F32(n * unit) for n in whole] for whole, unit in grids]), b)


@each
def sqrt(x):
    # 200 bits of the root. The added half keeps an inexact one off a tie.
    square = int(x.exact * 4**200)
    root = math.isqrt(square)
    return F32((root + Fraction(root * root != square, 2)) / TWO**200)


@each
def exp(x):
    x = F32(min(max(x.exact, -60), 60))
    n = round((x * 1.4426950408889634).exact)
    r = (x - F32(n) * 0.693359375) - F32(n) * -2.12194440e-4
    series = F32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
        series = series * r + coefficient
    return series * TWO**n


@each
def log(x):
    exponent = floor_log2(x.exact)
    mantissa = float(x.exact / TWO**exponent)  # from here on in float64, which is Python's float
    z, series = (mantissa - 1) / (mantissa + 1), 2 / 17
    for odd in range(15, 0, -2):
        series = series * (z * z) + 2 / odd
    return F32(exponent * 0.6931471805599453 + series * z)


inverse = each(lambda x: F32(1) / x)
flush = each(lambda x: x if abs(x.exact) >= TWO**-126 else F32(0))


def word(place, seed):
    for key in (seed % 2**32, seed // 2**32):
        place ^= key
        place = (place ^ place >> 16) * 0x21F0AAAD % 2**32
        place = (place ^ place >> 15) * 0x735A2D97 % 2**32
    return place ^ place >> 15


def initial(place, deviation, seed):
    halves = [half for each in (2 * place, 2 * place + 1) for half in divmod(word(each, seed), 2**16)]
    return F32(sum(halves) - 131070) * (deviation * math.sqrt(3) / 65536)


# Each layer returns its result, and a function from the result's gradient to those of its inputs.


def embedding(table, ids):
    def backward(g):
        grids = [grid(column, 30) for column in g.T]
        places = [[t for t, each in enumerate(ids) if each == row] for row in range(len(table))]
        return [
            np.array([[F32(sum(whole[t] for t in own)) * unit for whole, unit in grids] for own in places])
        ]

    return table[ids], backward


def linear(x, w):
    return product(x, w.T), lambda g: [product(g, w), product(g.T, x)]


def rms_norm(x, gain, eps):
    s = inverse(sqrt(total(x * x) * (1 / x.shape[-1]) + eps))
    y = x * s

    def backward(g):
        h = g * gain
        return [(h - y * (total(h * y) * (1 / x.shape[-1]))) * s, total((g * y).reshape(-1, len(gain)), 0)[0]]

    return y * gain, backward


def swiglu(both):
    a, b = np.split(both, 2, 1)
    s = inverse(exp(-a) + 1)
    return a * s * b, lambda g: [np.hstack([g * b * (s + a * s * (-s + 1)), g * (a * s)])]


def rotate(x, cos, sin):
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attend(q, k, v, band):
    """One row's queries [length, group, width] with the keys and values [length, width] that they share."""
    length, group, width = q.shape
    out, p = np.empty_like(q), np.full((length, group, length), F32(0))
    for t in range(length):  # one token at a time, with no later one in sight
        scores = product(q[t], k[: t + 1].T)
        e = exp(scores - scores.max(1, keepdims=True))
        p[t, :, : t + 1] = e * inverse(total(e))
        whole, units = zip(*(grid(value, 13) for value in v[: t + 1]), strict=True)
        out[t] = product(p[t, :, : t + 1] * np.array(units), np.array(whole, dtype=object), b_is_whole=True)

    def backward(g):
        dq, dk, dv = np.empty_like(q), np.full(k.shape, F32(0)), np.full(k.shape, F32(0))
        for start in reversed(range(0, length, band)):
            stop = min(start + band, length)
            gs, outs, qs = (x[start:stop].reshape(-1, width) for x in (g, out, q))
            ps = p[start:stop, :, :stop].reshape(-1, stop)
            ds = ps * (product(gs, v[:stop].T) - total(gs * outs))
            dq[start:stop] = product(ds, k[:stop]).reshape(-1, group, width)
            dk[:stop] += product(ds.T, qs)
            dv[:stop] += product(ps.T, gs)
        return dq, dk, dv

    return out, backward


def attention(qkv, gains, cos, sin, heads, kv_heads, eps, band):
    (length, half), group = cos.shape, heads // kv_heads
    cos, sin, factor = cos[:, None], sin[:, None], 1 / math.sqrt(2 * half)
    q, k, v = np.split(qkv.reshape(len(qkv) // length, length, -1, 2 * half), [heads, heads + kv_heads], 2)
    if gains:
        (q, q_backward), (k, k_backward) = rms_norm(q, gains[0], eps), rms_norm(k, gains[1], eps)
    q, k, out, backwards = rotate(q, cos, sin) * factor, rotate(k, cos, sin), np.empty_like(q), []
    for row, head in np.ndindex(len(q), kv_heads):
        many, one = np.s_[row, :, head * group : (head + 1) * group], np.s_[row, :, head]
        out[many], of_head = attend(q[many], k[one], v[one], band)
        backwards.append((many, one, of_head))

    def backward(g):
        dq, dk, dv, of_gains = np.empty_like(q), np.empty_like(k), np.empty_like(v), []
        for many, one, of_head in backwards:
            dq[many], dk[one], dv[one] = of_head(g.reshape(q.shape)[many])
        dq, dk = rotate(dq * factor, cos, -sin), rotate(dk, cos, -sin)
        if gains:
            (dq, dk), of_gains = zip(q_backward(dq), k_backward(dk), strict=True)
        return [np.concatenate([dq, dk, dv], 2).reshape(qkv.shape), *of_gains]

    return out.reshape(len(qkv), -1), backward


def cross_entropy(x, heads, targets, chunk):
    """The summed loss, and the gradients of `x` and of each slice of the head, of which there are one or two."""
    logits = [product(x, head.T) for head in heads]
    tops = np.hstack([each.max(1, keepdims=True) for each in logits])
    terms = [exp(each - tops[:, [index]]) for index, each in enumerate(logits)]
    top = tops.max(1, keepdims=True)
    shares = exp(tops - top)
    partition = total(np.hstack([total(each) for each in terms]) * shares)
    counted = np.array(targets)[:, None] >= 0
    scores = np.take_along_axis(np.hstack(logits), np.array(targets)[:, None] * counted, 1)
    loss = total(np.where(counted, log(partition) + (top - scores), F32(0)), 0)[0, 0]
    factors, start, dx, of_heads = np.where(counted, shares / partition, F32(0)), 0, F32(0), []
    for index, head in enumerate(heads):
        wanted = np.array(targets)[:, None] == np.arange(start, start := start + len(head))
        g = terms[index] * factors[:, [index]] - wanted.astype(object)
        dx = fine_product(g, head) + dx
        pieces = [fine_product(g[t : t + chunk].T, x[t : t + chunk]) for t in range(0, len(x), chunk)]
        of_heads.append(sum(pieces[1:], pieces[0]))
    return loss, [dx, *of_heads]


# The step.


def squared_norm(x):
    flat = x.flatten()
    blocks = [flat[start : start + 1024] for start in range(0, len(flat), 1024)]
    return float(sum(total(block * block)[0].exact for block in blocks))


def orthogonalise(x):
    if x.shape[0] > x.shape[1]:
        return orthogonalise(x.T).T
    x = x / np.maximum(sqrt(total(total(x * x), 0)), F32(1e-7))
    for _ in range(5):
        a = product(x, x.T)
        x = x * 3.4445 + product(a * -4.7750 + product(a, a) * 2.0315, x)
    return x


def update(optimizer, w, g, state, count, rate, config):
    """The new weights. `state` is changed in place."""
    decay, mu, (beta1, beta2) = config.wd * (w.ndim > 1), config.momentum, config.betas
    kept, old = 1 - rate * decay, lambda name: state.get(name, np.full(w.shape, F32(0)))
    if optimizer == "sgd":
        d = state["momentum"] = flush(old("momentum") * mu + g) if mu else g
    elif optimizer == "muon":
        state["momentum"] = flush(old("momentum") * mu + g * (1 - mu))
        d, rate = orthogonalise(state["momentum"] * mu + g * (1 - mu)), rate * 0.2 * math.sqrt(max(w.shape))
    else:
        c1, c2 = 1 / (1 - float(Fraction(beta1) ** count)), 1 / math.sqrt(1 - float(Fraction(beta2) ** count))
        if optimizer == "lamb" and config.bias_correction != "moments":
            rate, c1, c2 = rate * c1 / c2 if config.bias_correction == "lr" else rate, 1, 1
        m = state["exp_avg"] = flush(old("exp_avg") * beta1 + g * (1 - beta1))
        v = state["exp_avg_sq"] = flush(old("exp_avg_sq") * beta2 + g * g * (1 - beta2))
        d = m * c1 / (sqrt(v) * c2 + config.adam_eps)
    if optimizer == "lamb":
        d, kept = w * decay + d, 1
        rate *= math.sqrt(squared_norm(w) / squared_norm(d)) if squared_norm(w) and squared_norm(d) else 1
    return flush(w * kept - d * rate)
