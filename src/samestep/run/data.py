"""What a run trains and validates on, in each of its phases, and how many steps its --tokens or --epochs are."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

from samestep.config.flags import TrainConfig
from samestep.config.length import parse_tokens
from samestep.data.config import DataConfig
from samestep.data.corpus import Corpus
from samestep.data.mixture import Phase, Rows
from samestep.errors import UsageError


@dataclass(frozen=True)
class RunData:
    phases: list[Phase]  # several where --from has changed the data
    fingerprints: list[str]  # of each phase's corpus
    validation: list[Rows]


def arrange(config: TrainConfig, corpus: Corpus, prepare: Callable[[DataConfig], Corpus]) -> RunData:
    """`corpus` is that of the last phase, and `prepare` gives the others."""
    phases: list[Phase] = []
    fingerprints, previous = [], None
    for after in [0, *(phase["until"] for phase in config.record.earlier)]:
        data = config.at(after + 1).data
        if data == previous:
            continue
        try:
            same_files = replace(data, val_tokens=config.data.val_tokens) == config.data
            its = corpus if same_files else prepare(data)
        except UsageError as error:
            raise UsageError(
                f"the steps from {after + 1} on, before a --from, read other data, which a branch needs for its "
                f"place in it and for a replay: {error}"
            ) from error
        training, validation = its.split(config.model.seq, data.val_tokens)
        phases.append(Phase(after, training, data.weights or [1]))
        fingerprints.append(its.fingerprint)
        previous = data
    return RunData(phases, fingerprints, list(validation))


def steps_for(config: TrainConfig, data: RunData) -> int:
    """The fewest steps that reach --tokens in the whole run, or --epochs over the last phase's sources."""
    step, last = config.step, data.phases[-1]
    if step.tokens is not None:
        return math.ceil(parse_tokens(step.tokens) / (step.sequences * config.model.seq))
    if step.epochs is not None:
        rows = sum(len(source) for source, weight in zip(last.sources, last.weights, strict=True) if weight)
        return last.after + math.ceil(Fraction(str(step.epochs)) * rows / step.sequences)
    return step.steps
