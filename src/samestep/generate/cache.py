"""What a model remembers of the rows that it is writing. Each row has a slot."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.engine.evaluation import EachPass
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

    def __init__(
        self,
        model: Transformer,
        slots: int,
        seq: int,
        capacity: int = 0,
        each_pass: EachPass = contextlib.nullcontext,
    ) -> None:
        """`capacity` is how many positions to allocate at first. It grows as needed."""
        self.model, self.ops, self.seq, self.each_pass = model, model.ops, seq, each_pass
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
        with self.each_pass():
            return self.model.head.logits(self.model.hidden(ids, self)[last])

    def _reserve(self, positions: int) -> None:
        if positions > self.capacity:
            more = _whole_blocks(max(positions, min(2 * self.capacity, self.seq))) - self.capacity
            self.capacity += more
            for attention, both in self._layers.items():
                self._layers[attention] = [F.pad(tensor, (0, 0, 0, more)) for tensor in both]


class OwnCache:
    """Any other model, which keeps a cache of its own. Its slots all start together, on prompts of one length.

    A row that has ended goes on reading zeros, so the batch keeps its shape.
    """

    def __init__(
        self, spec: ModelSpec, model: nn.Module, each_pass: EachPass = contextlib.nullcontext
    ) -> None:
        self.spec, self.model, self.ops, self.each_pass = spec, model, Ops(), each_pass
        self.device = next(model.parameters()).device
        self._slots: Sequence[int] = ()
        self._cache: dict[Any, Any] = {}

    def start(self, slots: Sequence[int], prompts: Sequence[Sequence[int]]) -> Tensor:
        self._slots, self._cache = slots, {}
        return self._read(prompts)

    def step(self, slots: Sequence[int], ids: Sequence[int]) -> Tensor:
        newest = dict(zip(slots, ids, strict=True))
        logits = self._read([[newest.get(slot, 0)] for slot in self._slots])
        return logits[[self._slots.index(slot) for slot in slots]]

    def _read(self, rows: Sequence[Sequence[int]]) -> Tensor:
        with self.each_pass():
            return self.spec.extend(self.model, torch.tensor(rows, device=self.device), self._cache)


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
