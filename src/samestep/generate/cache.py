"""What a model remembers of the rows that it is writing. Each row has a slot."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.models.spec import ModelSpec
from samestep.models.transformer import Transformer
from samestep.ops.attention import CACHE_BLOCK, Cache, Heads
from samestep.ops.reference import Ops

PASS_TOKENS = {"cpu": 512, "cuda": 8192}  # of prompts that are read in one pass, with their padding


class Decoder(Protocol):
    """A model, with a slot of memory for each row."""

    ops: Ops

    def start(self, slots: Sequence[int], prompts: Sequence[Sequence[int]]) -> Tensor:
        """Read each prompt into its slot, in place of what was there. Returns the next logits, [rows, vocab]."""

    def step(self, slots: Sequence[int], ids: Sequence[int]) -> Tensor:
        """Add one token to each of these slots. Returns the next logits, [rows, vocab]."""


class KeyValueCache:
    """The transformer's keys and values. All rows go through the model together, and a prompt is read once."""

    def __init__(self, model: Transformer, slots: int, seq: int, capacity: int = 0) -> None:
        """`capacity` is how many positions to allocate at first. It grows as needed."""
        self.model, self.ops, self.seq = model, model.ops, seq
        self.device, self.capacity = next(model.parameters()).device, _whole_blocks(capacity)
        self._lengths = [0] * slots
        self._layers: dict[nn.Module, list[Tensor]] = {}  # keys and values
        self._prompts: dict[int, tuple[tuple[int, ...], Tensor]] = {}  # each slot's, and the logits after it

    def layer(self, attention: nn.Module, heads: Heads, like: Tensor) -> Cache:
        """One attention's keys and values, and the places of the pass that is under way."""
        if attention not in self._layers:
            shape = len(self._lengths), heads.keys, self.capacity, heads.width
            self._layers[attention] = [like.new_zeros(shape), like.new_zeros(shape)]
        keys, values = self._layers[attention]
        return Cache(keys, values, self._slots, self._starts)

    def start(self, slots: Sequence[int], prompts: Sequence[Sequence[int]]) -> Tensor:
        wanted = dict(zip(slots, map(tuple, prompts), strict=True))
        # A slot keeps its prompt's keys whatever was written after them. Only these slots are about to change.
        sources = {
            prompt: slot for slot, (prompt, _) in self._prompts.items() if wanted.get(slot, prompt) == prompt
        }
        unread = {prompt: slot for slot, prompt in wanted.items() if prompt not in sources}
        for group in _similar_lengths(
            list(unread), PASS_TOKENS["cpu" if self.device.type == "cpu" else "cuda"]
        ):
            places = [unread[prompt] for prompt in group]
            logits = self._read(places, [0] * len(group), group)
            self._prompts |= zip(places, zip(group, logits, strict=True), strict=True)
        sources |= unread
        for slot, prompt in wanted.items():
            if (source := sources[prompt]) != slot:
                used = slice(_whole_blocks(len(prompt)))
                for tensor in itertools.chain(*self._layers.values()):
                    tensor[slot, :, used] = tensor[source, :, used]
            self._prompts[slot], self._lengths[slot] = self._prompts[source], len(prompt)
        return torch.stack([self._prompts[slot][1] for slot in slots])

    def step(self, slots: Sequence[int], ids: Sequence[int]) -> Tensor:
        starts = [self._lengths[slot] for slot in slots]
        for slot in slots:
            self._lengths[slot] += 1
        return self._read(slots, starts, [[token] for token in ids])

    def _read(self, slots: Sequence[int], starts: Sequence[int], rows: Sequence[Sequence[int]]) -> Tensor:
        """Run the model on `rows`, and return the logits after the last token of each."""
        length = max(map(len, rows))
        self._reserve(max(starts) + length)
        lasts = [index * length + len(row) - 1 for index, row in enumerate(rows)]
        self._slots, self._starts, last = torch.tensor([slots, starts, lasts], device=self.device)
        ids = torch.tensor([[*row, *[0] * (length - len(row))] for row in rows], device=self.device)
        return self.model.head.logits(self.model.hidden(ids, self)[last])

    def _reserve(self, positions: int) -> None:
        if positions > self.capacity:
            more = _whole_blocks(max(positions, min(2 * self.capacity, self.seq))) - self.capacity
            self.capacity += more
            for attention, both in self._layers.items():
                self._layers[attention] = [F.pad(tensor, (0, 0, 0, more)) for tensor in both]


class RowByRow:
    """Any other model, which keeps a cache of its own for each row and sees one row at a time."""

    def __init__(self, spec: ModelSpec, model: nn.Module) -> None:
        self.spec, self.model, self.ops = spec, model, Ops()
        self.device = next(model.parameters()).device
        self._caches: dict[int, dict[Any, Any]] = {}

    def start(self, slots: Sequence[int], prompts: Sequence[Sequence[int]]) -> Tensor:
        self._caches |= {slot: {} for slot in slots}
        return torch.cat([self._read(slot, ids) for slot, ids in zip(slots, prompts, strict=True)])

    def step(self, slots: Sequence[int], ids: Sequence[int]) -> Tensor:
        return torch.cat([self._read(slot, [token]) for slot, token in zip(slots, ids, strict=True)])

    def _read(self, slot: int, ids: Sequence[int]) -> Tensor:
        return self.spec.extend(self.model, torch.tensor([ids], device=self.device), self._caches[slot])


def _whole_blocks(positions: int) -> int:
    return positions + -positions % CACHE_BLOCK


def _similar_lengths(prompts: list[tuple[int, ...]], tokens: int) -> list[list[tuple[int, ...]]]:
    """Group prompts for passes of at most `tokens`, in which none is more than a quarter padding."""
    groups: list[list[tuple[int, ...]]] = []
    for prompt in sorted(prompts, key=len, reverse=True):
        longest = len(groups[-1][0]) if groups else 0
        if groups and 4 * len(prompt) >= 3 * longest and (len(groups[-1]) + 1) * longest <= tokens:
            groups[-1].append(prompt)
        else:
            groups.append([prompt])
    return groups
