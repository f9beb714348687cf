"""Drawing tokens from a language model, and turning them into text as they come."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samestep.errors import RunError
from samestep.models.sampling_config import SamplingConfig
from samestep.models.spec import ModelSpec


def distribution(logits: Tensor, config: SamplingConfig) -> tuple[Tensor, Tensor]:
    """The ids that may be drawn from [vocab] logits, and their probabilities."""
    if not logits.isfinite().all():
        raise RunError(
            "the model's logits are not finite, so its run has diverged; try an earlier checkpoint"
        )
    if config.temperature == 0:
        return logits.argmax()[None], torch.ones(1, dtype=torch.float64)
    ids = torch.arange(len(logits))
    if config.top_k or config.top_p < 1:
        logits, ids = logits.topk(min(config.top_k or len(logits), len(logits)))
    # The maximum comes off first, so that a tiny temperature cannot overflow.
    chances = ((logits.double() - logits.max()) / config.temperature).softmax(0)
    if config.top_p < 1:
        kept = chances.cumsum(0) - chances < config.top_p  # the likeliest always stays
        ids, chances = ids[kept], chances[kept]
    return ids, chances / chances.sum()


@torch.no_grad()
def generate(
    spec: ModelSpec,
    model: nn.Module,
    prompt: Sequence[int],
    config: SamplingConfig,
    vocab_size: int,
    stops: Container[int | None] = (),
) -> Iterator[int]:
    """Ids below `vocab_size` that follow `prompt`, which is not empty. Ends before any of `stops`."""
    seq, device = spec.seq, next(model.parameters()).device
    generator = torch.Generator().manual_seed(config.seed)  # on the CPU, so any device draws alike
    context = list(prompt[-seq:])
    fresh = context[:]
    cache: dict[Any, Any] = {}
    for _ in range(config.tokens):
        logits = spec.extend(model, torch.tensor([fresh], device=device), cache)[0, :vocab_size]
        ids, chances = distribution(logits.cpu(), config)
        token = int(ids[torch.multinomial(chances, 1, generator=generator)])
        if token in stops:
            return
        yield token
        context.append(token)
        fresh = [token]
        if len(context) > seq:
            # Dropping a quarter at once costs one pass in seq/4 tokens; sliding would cost one for each.
            context = context[-max(1, seq * 3 // 4) :]
            fresh, cache = context[:], {}


def text_of(ids: Iterable[int], prompt: Sequence[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """The text that `ids` add to the prompt's, in pieces that never end inside a character."""
    # A token's spelling can depend on the one before it, so the last finished piece is decoded again.
    window, finished = list(prompt), len(prompt)
    shown = len(decode(window))
    for token in ids:
        window.append(token)
        text = decode(window)
        whole = text.rstrip("\ufffd")
        if len(whole) > shown:
            yield whole[shown:]
            shown = len(whole)
            if whole == text:
                window = window[finished:]
                finished, shown = len(window), len(decode(window))
    if rest := decode(window)[shown:]:
        yield rest
