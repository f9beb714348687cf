"""Finding validation text that is also trained on, however either was saved, named or cut into files."""

import numpy as np

from samestep.data.chat.corpus import Conversations
from samestep.data.corpus import MOST_HELD_OUT, Passage
from samestep.data.mixture import Rows

PROBE_TOKENS = 128  # long enough that two texts do not share so many in a row by chance
PROBES_IN_HELD_OUT, MOST_PROBES = 64, 1 << 17  # the second bounds the time for a corpus of any size


def share_trained_on(held_out: Rows, trained: Rows) -> float:
    """Estimate the share of `held_out` that is in `trained` too.

    Parts of one stream are compared by their places alone, and any overlap counts as all.
    """
    if isinstance(held_out, Passage) and isinstance(trained, Passage):
        if held_out.stream.sha256 == trained.stream.sha256:
            return float(held_out.start < trained.stop)
        return _share_of_text(held_out, trained)
    if isinstance(held_out, Conversations) and isinstance(trained, Conversations):
        if held_out.stream.sha256 == trained.stream.sha256:
            return float(held_out.numbers[0] <= trained.numbers[-1])
        return _share_of_rows(held_out, trained)
    return 0.0


def _share_of_text(held_out: Passage, trained: Passage) -> float:
    """Look up evenly spaced runs of the training text among all runs of the held-out text."""
    ids = held_out.tokens[:MOST_HELD_OUT]
    length = min(PROBE_TOKENS, len(ids))
    starts, data, width = len(ids) - length + 1, ids.astype("<u4").tobytes(), 4
    places = {hash(data[width * start : width * (start + length)]): start for start in range(starts)}
    stride = max(1, starts // PROBES_IN_HELD_OUT, len(trained.tokens) // MOST_PROBES)
    found = set()  # each member stands for `stride` held-out tokens
    for start in range(0, len(trained.tokens) - length + 1, stride):
        probe = hash(trained.tokens[start : start + length].astype("<u4").tobytes())
        if probe in places:
            found.add(places[probe] // stride)
    return min(1.0, len(found) * stride / starts)


def _share_of_rows(held_out: Conversations, trained: Conversations) -> float:
    """Whole rows only, since conversations may share a long system prompt."""
    rows = [hash(held_out.row(index).tobytes()) for index in range(len(held_out))]
    lengths, theirs = (np.diff(each.stream.edges)[each.numbers] for each in (held_out, trained))
    known = {hash(trained.row(int(index)).tobytes()) for index in np.flatnonzero(np.isin(theirs, lengths))}
    return sum(row in known for row in rows) / len(rows)
