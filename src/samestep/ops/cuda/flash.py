"""Causal flash attention without atomics: the backward pass goes once for the queries, and once for keys and values.

Queries and keys are read from `qk`, [tokens, q and k], and values from `qkv`. The grid is [tiles, heads, rows].
A program owns OWN queries or keys, and goes through the other side STEP at a time. Scores are in base 2.
"""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def _tile(
    head: tl.tensor, STRIDE: tl.constexpr, first: tl.tensor, ROWS: tl.constexpr, SHAPE: tl.constexpr
) -> Any:
    """Pointers to [ROWS, padded width] of a head whose tokens lie STRIDE apart."""
    corner = head + tl.cast(first, tl.int64) * STRIDE  # a long row of a wide model is past int32
    return corner + (tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, SHAPE.padded)[None, :])


@triton.jit
def _inside(first: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, SHAPE: tl.constexpr) -> Any:
    return (first + tl.arange(0, ROWS) < length)[:, None] & (tl.arange(0, SHAPE.padded) < SHAPE.width)[
        None, :
    ]


@triton.jit
def _load(
    head: tl.tensor,
    STRIDE: tl.constexpr,
    first: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> Any:
    if SHAPE.even:
        return tl.load(_tile(head, STRIDE, first, ROWS, SHAPE))
    else:
        return tl.load(_tile(head, STRIDE, first, ROWS, SHAPE), _inside(first, length, ROWS, SHAPE), 0.0)


@triton.jit
def _store(
    head: tl.tensor,
    STRIDE: tl.constexpr,
    first: tl.tensor,
    length: tl.tensor,
    values: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    tl.store(
        _tile(head, STRIDE, first, values.shape[0], SHAPE),
        values,
        _inside(first, length, values.shape[0], SHAPE),
    )


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> Any:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")  # fp32 stays fp32, and is not TF32


@triton.jit
def _heads(
    qk: tl.tensor, qkv: tl.tensor, length: tl.tensor, query_head: tl.tensor, SHAPE: tl.constexpr
) -> Any:
    """This row's first token, and where its queries, keys and values begin for one query head."""
    token, key_head = tl.program_id(2).to(tl.int64) * length, query_head // (SHAPE.queries // SHAPE.keys)
    q = qk + token * SHAPE.qk + query_head * SHAPE.width
    k = qk + token * SHAPE.qk + (SHAPE.queries + key_head) * SHAPE.width
    return token, q, k, qkv + token * SHAPE.qkv + SHAPE.qk + key_head * SHAPE.width


@triton.jit
def _mix(
    q: tl.tensor,
    own: tl.tensor,
    keys: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    values: tl.tensor,
    VALUE_STRIDE: tl.constexpr,
    seen_by_all: tl.tensor,
    stop: tl.tensor,
    length: tl.tensor,
    SHAPE: tl.constexpr,
    STEP: tl.constexpr,
) -> Any:
    """The outputs and log-sum-exps of queries at positions `own`, over the keys before `stop`.

    Keys are taken in blocks at absolute positions, and a masked one adds an exact zero. So a query gets the same
    bits in any tile, with or without a cache. For that too, only the multiply-adds that are written out are fused.
    """
    top, total = tl.full(own.shape, -float("inf"), tl.float32), tl.zeros(own.shape, tl.float32)
    out = tl.zeros(q.shape, tl.float32)
    for MASKED in tl.static_range(2):
        for start in range(seen_by_all * MASKED, stop if MASKED else seen_by_all, STEP):
            scores = _dot(q, tl.trans(_load(keys, KEY_STRIDE, start, length, STEP, SHAPE)))
            if MASKED:
                scores = tl.where(own[:, None] >= start + tl.arange(0, STEP)[None, :], scores, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1) * SHAPE.scale2)
            weights, shrink = tl.exp2(tl.fma(scores, SHAPE.scale2, -higher[:, None])), tl.exp2(top - higher)
            top, total = higher, tl.fma(total, shrink, tl.sum(weights, 1))
            out = _dot(
                weights, _load(values, VALUE_STRIDE, start, length, STEP, SHAPE), out * shrink[:, None]
            )
    return out / total[:, None], top + tl.log2(total)


@triton.jit
def forward(
    qk: tl.tensor,
    qkv: tl.tensor,
    mixed: tl.tensor,
    log_sums: tl.tensor,
    length: tl.tensor,
    SHAPE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN, tl.program_id(1)  # the longest first
    token, queries, keys, values = _heads(qk, qkv, length, head, SHAPE)
    q, own = _load(queries, SHAPE.qk, first, length, OWN, SHAPE), first + tl.arange(0, OWN)
    out, log_sum = _mix(q, own, keys, SHAPE.qk, values, SHAPE.qkv, first, first + OWN, length, SHAPE, STEP)
    _store(mixed + token * SHAPE.q + head * SHAPE.width, SHAPE.q, first, length, out, SHAPE)
    tl.store(log_sums + token * SHAPE.queries + head * length + own, log_sum, own < length)


@triton.jit
def fill_cache(
    qk: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    capacity: tl.tensor,
    length: tl.tensor,
    SHAPE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Copy each row's new keys and values to their places in [slots, key heads, capacity, width]."""
    first, key_head, row = tl.program_id(0) * OWN, tl.program_id(1), tl.program_id(2)
    _, _, new_keys, new_values = _heads(qk, qkv, length, key_head * (SHAPE.queries // SHAPE.keys), SHAPE)
    at = ((tl.load(slots + row) * SHAPE.keys + key_head) * capacity + tl.load(starts + row)) * SHAPE.width
    _store(keys + at, SHAPE.width, first, length, _load(new_keys, SHAPE.qk, first, length, OWN, SHAPE), SHAPE)
    _store(
        values + at,
        SHAPE.width,
        first,
        length,
        _load(new_values, SHAPE.qkv, first, length, OWN, SHAPE),
        SHAPE,
    )


@triton.jit
def cached_forward(
    qk: tl.tensor,
    mixed: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    capacity: tl.tensor,
    length: tl.tensor,
    SHAPE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`forward` for rows that begin at `starts`, with the keys and values of their slots."""
    first, head, row = tl.program_id(0) * OWN, tl.program_id(1), tl.program_id(2)
    token, start = row.to(tl.int64) * length, tl.load(starts + row).to(tl.int32)
    q = _load(qk + token * SHAPE.qk + head * SHAPE.width, SHAPE.qk, first, length, OWN, SHAPE)
    at = (tl.load(slots + row) * SHAPE.keys + head // (SHAPE.queries // SHAPE.keys)) * capacity * SHAPE.width
    own, stop = start + first + tl.arange(0, OWN), start + tl.minimum(first + OWN, length)
    seen_by_all = (start + first) // STEP * STEP
    out, _ = _mix(
        q, own, keys + at, SHAPE.width, values + at, SHAPE.width, seen_by_all, stop, stop, SHAPE, STEP
    )
    _store(mixed + token * SHAPE.q + head * SHAPE.width, SHAPE.q, first, length, out, SHAPE)


@triton.jit
def query_backward(
    qk: tl.tensor,
    qkv: tl.tensor,
    mixed: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    deltas: tl.tensor,
    grad_qkv: tl.tensor,
    length: tl.tensor,
    SHAPE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also writes `deltas`, each query's output times its gradient, which `key_backward` needs."""
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN, tl.program_id(1)
    token, queries, keys, values = _heads(qk, qkv, length, head, SHAPE)
    q, own = _load(queries, SHAPE.qk, first, length, OWN, SHAPE), first + tl.arange(0, OWN)
    output, place = token * SHAPE.q + head * SHAPE.width, token * SHAPE.queries + head * length + own
    grad_out = _load(grad + output, SHAPE.q, first, length, OWN, SHAPE)
    out = _load(mixed + output, SHAPE.q, first, length, OWN, SHAPE)
    delta, log_sum = (
        tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1),
        tl.load(log_sums + place, own < length, 0.0),
    )
    tl.store(deltas + place, delta, own < length)
    grad_q = tl.zeros(q.shape, tl.float32)
    for DIAGONAL in tl.static_range(2):
        for start in range(first * DIAGONAL, first + OWN * DIAGONAL, STEP):
            k = _load(keys, SHAPE.qk, start, length, STEP, SHAPE)
            weights = tl.exp2(_dot(q, tl.trans(k)) * SHAPE.scale2 - log_sum[:, None])
            if DIAGONAL:
                weights = tl.where(own[:, None] >= start + tl.arange(0, STEP)[None, :], weights, 0.0)
            grad_weights = _dot(grad_out, tl.trans(_load(values, SHAPE.qkv, start, length, STEP, SHAPE)))
            grad_q = _dot(weights * (grad_weights - delta[:, None]), k, grad_q)
    _store(
        grad_qkv + token * SHAPE.qkv + head * SHAPE.width,
        SHAPE.qkv,
        first,
        length,
        grad_q * SHAPE.scale,
        SHAPE,
    )


@triton.jit
def key_backward(
    qk: tl.tensor,
    qkv: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    deltas: tl.tensor,
    grad_qkv: tl.tensor,
    length: tl.tensor,
    SHAPE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Everything is transposed here: [keys, queries]."""
    GROUP: tl.constexpr = SHAPE.queries // SHAPE.keys
    first, key_head = tl.program_id(0) * OWN, tl.program_id(1)
    token, queries, keys, values = _heads(qk, qkv, length, key_head * GROUP, SHAPE)
    k, v = (
        _load(keys, SHAPE.qk, first, length, OWN, SHAPE),
        _load(values, SHAPE.qkv, first, length, OWN, SHAPE),
    )
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    own = first + tl.arange(0, OWN)
    for member in range(GROUP):
        head = key_head * GROUP + member
        output, place = token * SHAPE.q + head * SHAPE.width, token * SHAPE.queries + head * length
        for LATER in tl.static_range(2):
            for start in range(first + OWN * LATER, length if LATER else first + OWN, STEP):
                q = _load(queries + member * SHAPE.width, SHAPE.qk, start, length, STEP, SHAPE)
                grad_out, theirs = (
                    _load(grad + output, SHAPE.q, start, length, STEP, SHAPE),
                    start + tl.arange(0, STEP),
                )
                log_sum = tl.load(log_sums + place + theirs, theirs < length, 0.0)
                weights = tl.exp2(_dot(k, tl.trans(q)) * SHAPE.scale2 - log_sum[None, :])
                if not LATER:
                    weights = tl.where(theirs[None, :] >= own[:, None], weights, 0.0)
                grad_v = _dot(weights, grad_out, grad_v)
                delta = tl.load(deltas + place + theirs, theirs < length, 0.0)
                grad_k = _dot(weights * (_dot(v, tl.trans(grad_out)) - delta[None, :]), q, grad_k)
    at = grad_qkv + token * SHAPE.qkv + key_head * SHAPE.width
    _store(at + SHAPE.q, SHAPE.qkv, first, length, grad_k * SHAPE.scale, SHAPE)
    _store(at + SHAPE.qk, SHAPE.qkv, first, length, grad_v, SHAPE)
