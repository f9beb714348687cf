"""Record the batches of DataLoaders, or replace them with recorded ones.

Items are recorded before they are collated. The single process collates those of all ranks together, so its
batch is padded, and laid out, as the script would do it for a larger batch.
"""

import math
import sys
import traceback
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from samestep.check import stacks
from samestep.check.inside import digest, generators
from samestep.check.inside.patch import Call, around
from samestep.check.inside.recorder import Recorder
from samestep.check.inside.tape import Tape, freeze


class _Collated(NamedTuple):
    batch: Any
    clip: bytes | None  # of (whether it is collated already, the items or the batch)
    rows: int


@dataclass
class _Collate:
    """Stands in for `collate_fn`, perhaps in a worker, and sends the items along with their batch."""

    collate: Call
    batching: bool  # if not, the dataset's items are whole batches

    def __call__(self, items: Any) -> _Collated:
        clip = freeze((False, items)) if self.batching else None
        before = generators.torch_state(), generators.python_state()
        batch = self.collate(items)
        # A second call would mask or mix at other places.
        if not self.batching or before != (generators.torch_state(), generators.python_state()):
            clip = freeze((True, batch))
        rows = len(items) if self.batching else next((len(t) for t in digest.tensors_in(batch) if t.dim()), 1)
        return _Collated(batch, clip, rows)


class Batches:
    def __init__(self, recorder: Recorder, tape: Tape) -> None:
        self.recorder, self.tape = recorder, tape
        self.names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by iterator
        self.epochs: Counter[str] = Counter()  # by place in the script

    def install(self) -> None:
        @around("__init__", _BaseDataLoaderIter)
        def _(init: Call, iterator: Any, *args: Any, **kwargs: Any) -> None:
            init(iterator, *args, **kwargs)
            if self.tape.feed is None and self.recorder.active:
                iterator._collate_fn = _Collate(iterator._collate_fn, iterator._auto_collation)

        @around("_reset", _BaseDataLoaderIter)
        def _(reset: Call, iterator: Any, *args: Any, **kwargs: Any) -> None:
            reset(iterator, *args, **kwargs)
            self.names.pop(iterator, None)  # persistent workers start a new epoch

        @around("__next__", _BaseDataLoaderIter)
        def _(read: Call, iterator: Any) -> Any:
            outer, self.recorder.in_loader = self.recorder.in_loader, True
            try:
                return self._next(read, iterator)
            finally:
                self.recorder.in_loader = outer

        if (feed := self.tape.feed) and feed.growth > 1:
            # Schedules are often as long as the loader, which has fewer batches now that they are larger.
            @around("__len__", data.DataLoader)
            def _(length: Call, loader: data.DataLoader) -> int:
                return (math.floor if loader.drop_last else math.ceil)(length(loader) / feed.growth)

    def _next(self, read: Call, iterator: Any) -> Any:
        name = self._name(iterator)
        if self.tape.feeds(name):
            return self._fed(name, read, iterator)
        try:
            value = read(iterator)
        except StopIteration:
            if name in self.tape.sources and self.tape.has_room(name):
                self.tape.sources[name].ended = True
            raise
        if not isinstance(value, _Collated):
            return value
        if self.recorder.active:
            self.tape.record(name, "loader", value.clip, value.rows)
        return value.batch

    def _fed(self, name: str, read: Call, iterator: Any) -> Any:
        assert self.tape.feed
        clips = self.tape.play(name)
        if not clips and name in self.tape.feed.ended:
            raise StopIteration
        self.recorder.facts.fed_steps = self.recorder.job.steps if clips else self.recorder.steps
        if not clips:
            return read(iterator)
        if any(collated for collated, _ in clips):
            return self.tape.join(
                [each if collated else iterator._collate_fn(each) for collated, each in clips]
            )
        items = [item for _, items in clips for item in items]
        return iterator._collate_fn(items[::-1] if self.tape.feed.mirrored else items)

    def _name(self, iterator: Any) -> str:
        """The script's lines that asked for the epoch's first batch, and how often they have done so."""
        if iterator not in self.names:
            frames = [
                (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())
            ]
            place = " ".join(f"{file}:{line}" for file, line in frames if stacks.is_users(file))
            self.epochs[place] += 1
            self.names[iterator] = f"{place} #{self.epochs[place]}"
        return self.names[iterator]
