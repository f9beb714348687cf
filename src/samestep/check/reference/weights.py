"""Have the ranks' weights moved as the single process's have?"""

import numpy as np

from samestep.check import sketches
from samestep.check.reference.pair import ROUNDING, Pair
from samestep.check.result import Finding, count
from samestep.check.sketches import norm


def compare(pair: Pair, index: int) -> Finding | str | None:
    """None if they match after this step. A string says why a difference is no fault."""
    start = pair.run.traces[0].facts.start
    ours, theirs = pair.weights(index)
    moves = pair.moves(index)
    pair.drift = pair.weights_apart(index)
    allowed = max(pair.tolerance.later, 5 * pair.error)
    apart = []
    for name in moves[0]:
        # Adam turns rounding in a near-zero gradient into a full step, so most elements must differ.
        a, b, origin = ours[name].picks, theirs[name].picks, start[name].picks
        moved = np.maximum(abs(a - origin), abs(b - origin))
        off = abs(a - b) > allowed * moved + 2 * (index + 1) * ours[name].eps * abs(origin)
        if off.sum() > max(0.6 * np.count_nonzero(moved), 0 if len(off) < 8 else 3):
            apart.append(name)
    if not apart:
        return None
    name = apart[0]
    factor, rest = sketches.fit(*moves)
    plain = rest < pair.tolerance.factor and abs(factor - 1) > allowed
    if not plain and (excuse := pair.excuse(index)):
        return excuse
    step = pair.run.at(index)[0]
    # Muon and its kin also turn rounding into direction, but they keep an update's length.
    lengths = [abs(norm(moves[0][each]) / (norm(moves[1][each]) or 1e-30) - 1) for each in apart]
    known = pair.gradients(index)
    if not plain and (
        (not step.elementwise and known and max(lengths) < 0.25)
        or (index and pair.error > pair.tolerance.factor)
    ):
        return ROUNDING
    if plain:
        message = f"The weights have moved {factor:.4g} times as far as the single process's."
    else:
        message = (
            f"The weights part from the single process's, in {len(apart)} of {count(len(ours), 'tensor')}."
        )
    if known:
        remedy = (
            "The gradients match, so look at the update: the optimizer's state, and code that edits weights."
        )
    else:
        remedy = (
            "Average the gradients of all ranks before the update, and keep the step size free of their "
            "number."
        )
    return Finding("weights", "weights-differ", message, remedy, index + 1, name, factor if plain else None)
