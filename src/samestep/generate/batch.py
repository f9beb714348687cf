"""Writing many rows at once. A row leaves when it ends, and the next one takes its slot."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from samestep.engine.evaluation import EachPass
from samestep.errors import RunError
from samestep.generate.cache import Decoder, KeyValueCache, OwnCache
from samestep.generate.config import SamplingConfig
from samestep.generate.sampling import draw
from samestep.mesh import hardware
from samestep.models.spec import ModelSpec
from samestep.models.transformer import Transformer
from samestep.seeds import seed_of

SLOTS = {"cpu": 32, "cuda": 256}  # rows under way at once. The number changes no bit
CPU_CACHE_BYTES = 4 << 30
FIRST_ROOM = 256  # positions after the longest prompt that the cache has before it first grows


class Token(NamedTuple):
    row: int  # its prompt's place in the list
    id: int
    log_prob: float  # at the temperature, before top-k and top-p
    last: bool


@dataclass
class Completion:
    """What was drawn after one prompt. If a stop token ended it, that is its last."""

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


@dataclass
class _Row:
    index: int
    context: list[int]  # what the model sees of it
    drawn: list[int] = field(default_factory=list)
    cached: bool = False  # whether its slot holds all of `context` but the newest token


@torch.no_grad()
def generate(
    spec: ModelSpec,
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    config: SamplingConfig,
    vocab_size: int,
    stops: Container[int | None] = (),
    *,
    ends: Callable[[int, Sequence[int]], bool] = lambda row, ids: False,
    first_row: int = 0,
    slots: int | None = None,
    each_pass: EachPass = contextlib.nullcontext,
) -> Iterator[Token]:
    """Draw ids below `vocab_size` after each prompt, none of which is empty, up to and including any of `stops`.

    A row also ends when `ends(row, its ids so far)` is true. Its random numbers depend only on the seed and on its
    index, counted from `first_row`. `model` is in eval mode, and its log-probs are a training pass's if it was built
    with `Ops.invariant()`. A model other than ours takes one row at a time, or with `slots` all of one prompt's rows.
    `each_pass` surrounds each use of the model, for ZeRO-3.
    """
    if not prompts or not config.tokens:
        return
    decoder, slots = _decoder(spec, model, prompts, config, slots, each_pass)
    waiting = deque(_Row(index, list(prompt[-spec.seq :])) for index, prompt in enumerate(prompts))
    rows: dict[int, _Row] = {}  # by slot
    while waiting or rows:
        for slot in range(slots):
            if waiting and slot not in rows:
                rows[slot] = waiting.popleft()
        old, new = [s for s in rows if rows[s].cached], [s for s in rows if not rows[s].cached]
        parts = [decoder.step(old, [rows[slot].context[-1] for slot in old])] if old else []
        if new:
            parts.append(decoder.start(new, [rows[slot].context for slot in new]))
        logits, order = torch.cat(parts) if old and new else parts[0], old + new

        seeds = [seed_of(config.seed, "sample", first_row + rows[s].index, len(rows[s].drawn)) for s in order]
        uniforms = torch.tensor([seed / 2**63 for seed in seeds], dtype=torch.float64, device=logits.device)
        ids = draw(logits[:, :vocab_size], uniforms, config)
        log_probs = decoder.ops.log_probs(logits, ids, config.temperature)

        for slot, token, log_prob in zip(order, ids.tolist(), log_probs.tolist(), strict=True):
            if math.isnan(log_prob):
                raise RunError(
                    "the model's logits are not finite, so its run has diverged; try an earlier checkpoint"
                )
            row = rows[slot]
            row.context.append(token)
            row.drawn.append(token)
            row.cached = len(row.context) <= spec.seq
            if not row.cached:
                # Dropping a quarter at once costs one pass in seq/4 tokens; sliding would cost one for each.
                row.context = row.context[-max(1, spec.seq * 3 // 4) :]
            if last := token in stops or len(row.drawn) == config.tokens or ends(row.index, row.drawn):
                del rows[slot]
            yield Token(row.index, token, log_prob, last)


def completions(tokens: Iterable[Token], rows: int) -> Iterator[Completion]:
    """Gather what `generate` yields into one completion for each prompt, in order and as early as possible."""
    under_way: dict[int, Completion] = {}
    ended: set[int] = set()
    tokens = iter(tokens)
    for row in range(rows):
        while row not in ended and (token := next(tokens, None)):
            completion = under_way.setdefault(token.row, Completion())
            completion.ids.append(token.id)
            completion.log_probs.append(token.log_prob)
            if token.last:
                ended.add(token.row)
        yield under_way.pop(row, Completion())


def _decoder(
    spec: ModelSpec,
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    config: SamplingConfig,
    slots: int | None,
    each_pass: EachPass,
) -> tuple[Decoder, int]:
    """The model with its memory, and how many slots that has."""
    if not isinstance(model, Transformer):
        return OwnCache(spec, model, each_pass), slots or 1
    longest = max(map(len, prompts))
    slots = min(len(prompts), slots or _usual_slots(model, min(spec.seq, longest + config.tokens)))
    capacity = min(spec.seq, longest + min(config.tokens, FIRST_ROOM))
    return KeyValueCache(model, slots, spec.seq, capacity, each_pass), slots


def _usual_slots(model: Transformer, positions: int) -> int:
    """As many as are worth having, or as fit in the cache's share of memory if all rows grow this long."""
    config, like = model.config, next(model.parameters())
    row_bytes = 2 * config.layers * config.kv_heads * config.head_dim * positions * like.element_size()
    room = CPU_CACHE_BYTES if like.is_cpu else hardware.gpu_memory() / 4
    return max(1, min(SLOTS["cpu" if like.is_cpu else "cuda"], int(room // row_bytes)))
