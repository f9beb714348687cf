"""Record the data that a process reads, so that a single process can be fed the ranks' own samples.

A source is a place where data enters: one epoch of a DataLoader (batches.py), or a line that slices or
draws a tensor (tensors.py). A clip is one value from a source. `reference/feeding.py` decides which clips
are played where.
"""

import copy
import io
import pickle
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from samestep.check.inside import digest
from samestep.check.inside.recorder import Recorder
from samestep.check.record import Clip, Source

_MOST_BYTES = 2 << 30  # for each rank, and half of that for one source
_MOST_CLIPS = 4096  # for each source


class Tape:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.feed = recorder, recorder.job.feed
        self.sources = recorder.facts.sources
        self.file = recorder.job.tape_file(recorder.rank)
        self.sizes: Counter[str] = Counter()
        self.full: set[str] = set()
        self.played: Counter[str] = Counter()

    def has_room(self, name: str) -> bool:
        return self.feed is None and name not in self.full

    def record(self, name: str, kind: str, data: bytes | None, rows: int, checksum: int = 0) -> None:
        """A source's clips stay in step with what was read: after one that cannot be kept, none is."""
        clips = self.sources.setdefault(name, Source(kind)).clips
        full = self.sizes.total() > _MOST_BYTES or self.sizes[name] > _MOST_BYTES // 2
        if data is None or full or len(clips) == _MOST_CLIPS or name in self.full:
            return self.full.add(name)
        with self.file.open("ab") as file:
            clips.append(Clip(str(self.file), file.tell(), rows, checksum, self.recorder.passes))
            self.sizes[name] += file.write(data)

    def feeds(self, name: str) -> bool:
        return self.feed is not None and name in self.feed.playlists

    def play(self, name: str) -> list[Any]:
        """The values that together replace this source's next one. None are left at its tape's end."""
        assert self.feed
        values, place = [], self.played[name]
        self.played[name] += 1
        for group in self.feed.playlists[name][place : place + 1]:
            for clip in group:
                with open(clip.file, "rb") as file:
                    file.seek(clip.offset)
                    values.append(pickle.load(file))  # from our own ranks, in a private folder
        return values

    def join(self, batches: list[Any]) -> Any:
        """One batch of the rows of all. Raises if their shapes do not fit."""
        assert self.feed
        first = batches[0]
        if isinstance(first, torch.Tensor) and first.dim():
            return torch.cat(batches).flip(0) if self.feed.mirrored else torch.cat(batches)
        if isinstance(first, Mapping):
            joined: Any = copy.copy(first)
            joined.update({key: self.join([batch[key] for batch in batches]) for key in first})
            return joined
        if isinstance(first, list | tuple) and any(True for _ in digest.tensors_in(first)):
            parts = [self.join(list(each)) for each in zip(*batches, strict=True)]
            return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
        return first


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A view would take its whole dataset with it.
        if type(value) is torch.Tensor:
            return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def freeze(value: object) -> bytes | None:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except Exception:  # the script's own objects
        return None
    return buffer.getvalue()
