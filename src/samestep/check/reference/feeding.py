"""Decide which of the ranks' recorded batches the single process reads, and when.

The single process has been run once on its own data, which shows how it divides a step. Most scripts keep
their number of micro-batches, so each is joined from those of all ranks. Some accumulate more micro-batches
instead, and read the ranks' one after another.
"""

from dataclasses import replace

from samestep.check import sketches
from samestep.check.record import Clip, Feed, Run, Source
from samestep.check.reference.pair import Pair, batch_norms


def plan(own: Pair) -> Feed | None:
    """The ranks' samples, cut as `own.single` cuts its own. None if no source of them was seen."""
    run, single = own.run, own.single
    accumulates = len(single.at(0)[0].passes) > len(run.at(0)[0].passes)
    playlists, ended = {}, set()
    for name, first in run.traces[0].facts.sources.items():
        # Under Accelerate, rank 0 may read the batches of all.
        sources = [trace.facts.sources[name] for trace in run.traces if name in trace.facts.sources]
        if not all(source.clips for source in sources):
            continue
        native = single.traces[0].facts.sources.get(name)  # with smaller batches, it reaches fewer epochs
        if first.kind != "loader" and not (native and _holds_samples(sources, run)):
            continue
        in_turn = accumulates and (native is None or len(native.clips) > len(first.clips))
        # One line may make several tensors for each micro-batch, such as its inputs and its labels.
        burst = _per_pass(first) if in_turn and first.kind != "loader" else 1
        if not burst:
            continue
        starts = range(0, min(len(source.clips) for source in sources), burst)
        clips = [
            clip for start in starts for source in sources for clip in source.clips[start : start + burst]
        ]
        size = 1 if in_turn else own.ranks
        playlists[name] = [clips[start : start + size] for start in range(0, len(clips), size)]
        if any(source.ended for source in sources):
            ended.add(name)
    if not playlists:
        return None
    ours, theirs = own.samples(0)
    growth = max(1, round(len(ours) / len(theirs))) if theirs else 1
    parts = own.ranks if not accumulates and batch_norms(run.at(0)) == {"local"} else 1
    return Feed(playlists, frozenset(ended), growth, parts)


def _holds_samples(sources: list[Source], run: Run) -> bool:
    """Does this expression make a tensor with a row for each sample, again and again, on every rank?"""
    if len(sources) < len(run.traces) or len({len(source.clips) for source in sources}) > 1:
        return False
    for source, step in zip(sources, run.at(0), strict=True):
        sizes = {len(each.rows) for one in step.passes for call in one.calls for each in call}
        if source.clips[0].rows not in sizes or len(source.clips) < 2:
            return False
    first = sources[0]
    if first.kind == "draw":
        return True
    # Not constants, such as masks, nor single samples that happen to be as long as the batch is large.
    differs = any(a.checksum != b.checksum for a, b in zip(first.clips, sources[1].clips, strict=True))
    return differs and _per_pass(first) < max(first.clips[0].rows, 4)


def _per_pass(source: Source) -> int:
    return sum(clip.passes == 1 for clip in source.clips)


def control(feed: Feed, single: Run) -> Feed:
    """The single process's own samples, fed in the same way: in reverse order, and repeated to that size.

    That must not change its gradient. If it does, feeding misses some of the script's data, or the batch's
    size or order has a meaning of its own, and a difference from the ranks shows nothing.
    """

    def repeated(own: list[Clip], fed: list[Clip]) -> list[list[Clip]]:
        times = max(1, round(sum(clip.rows for clip in fed) / own[0].rows))
        return [[clip] * times for clip in own]

    playlists = {
        name: repeated(source.clips, feed.playlists[name][0])
        for name, source in single.traces[0].facts.sources.items()
        if name in feed.playlists and source.clips
    }
    parts = feed.growth if feed.batch_norm_parts > 1 else 1
    return replace(
        feed, playlists=playlists, ended=frozenset(), growth=1, batch_norm_parts=parts, mirrored=True
    )


def response(own: Pair, controlled: Run) -> int | None:
    """The whole number by which the control multiplied the first gradient, if that is all that it did."""
    if not controlled.steps:
        return None
    steps = controlled.at(0)[0], own.single.at(0)[0]
    a, b = (sketches.local_sum([step]) or sketches.of({**step.grads, **step.unclipped}) for step in steps)
    times = max(1, round(sketches.fit(a, b)[0]))
    return (
        times
        if sketches.size(sketches.minus(a, b, times)) <= own.tolerance.first * sketches.size(a)
        else None
    )
