"""Compare the ranks with a single process, step by step, for as long as the two are comparable.

Agreement needs no excuse. A difference is a fault only if nothing innocent explains it.
"""

from samestep.check.reference.judge import AGAINST_SINGLE, Start, judge

__all__ = ["AGAINST_SINGLE", "Start", "judge"]
