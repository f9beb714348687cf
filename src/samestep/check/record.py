"""What one process of the script did. Its size does not depend on the size of any tensor."""

import contextlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Job:
    """One run of the script."""

    script: str  # a file, or "-m MODULE"
    args: list[str]
    ranks: int
    checked_ranks: int  # `--ranks`, even in the single process, which must use the same kind of device
    steps: int
    timeout: float
    cwd: str
    env: dict[str, str]
    folder: str = ""  # for traces and the rendezvous
    fake_gpus: int = 0  # how many GPUs the script is told of, while it runs on the CPU

    @property
    def module(self) -> str | None:
        return self.script.removeprefix("-m ") if self.script.startswith("-m ") else None

    def trace_file(self, rank: int) -> Path:
        return Path(self.folder, f"{rank}.trace")

    def stack_file(self, rank: int) -> Path:
        return Path(self.folder, f"{rank}.stack")

    def done_file(self, rank: int) -> Path:
        return Path(self.folder, f"{rank}.done")


@dataclass(frozen=True)
class Digest:
    """A tensor in about a kilobyte."""

    checksum: int
    size: int
    sketch: np.ndarray  # a fixed linear projection, so it keeps sums, ratios and, roughly, distances
    picks: np.ndarray  # elements at fixed places
    eps: float  # of the tensor's dtype


Digests = dict[str, Digest]


@dataclass
class Input:
    """One tensor given to a model."""

    slot: str  # which argument of which module
    rows: list[int]  # a hash for each index of dim 0


@dataclass
class Pass:
    """One backward pass: a micro-batch."""

    loss: float | None = None
    mean: bool = False  # the loss is an average, so it does not grow with the batch
    calls: list[list[Input]] = field(default_factory=list)  # the forward calls that it went through
    local: dict[str, np.ndarray] = field(default_factory=dict)  # sketches of this rank's own gradients
    random: bool = False  # random numbers were drawn on the way to the loss
    batch_norm: bool = False


@dataclass
class Step:
    passes: list[Pass] = field(default_factory=list)
    unclipped: Digests = field(default_factory=dict)
    clip_at: float = 1.0
    grads: Digests = field(default_factory=dict)  # as the optimizer got them
    settings: dict[str, list[float]] = field(default_factory=dict)  # "lr" and so on, over all groups
    base_lr: list[float] = field(default_factory=list)  # before any schedule
    elementwise: bool = True  # the optimizers treat each element on its own
    # Scripts may exchange weights after the optimizer, or load other weights when training ends.
    stepped: Digests = field(default_factory=dict)  # weights when the optimizer returned
    settled: Digests = field(default_factory=dict)  # weights at the next backward pass, or at the end
    last: bool = False  # no backward pass followed
    shuffles: set[int] = field(default_factory=set)  # hashes of the permutations drawn for this step
    noise: set[int] = field(default_factory=set)  # and of other random tensors


@dataclass
class Epoch:
    """One pass over a DataLoader that fed training."""

    dataset: int  # numbered within the process
    first_step: int
    sampler: str
    shuffled: bool
    padding: int  # indices a rank may repeat to even out the ranks
    indices: np.ndarray
    whole: bool  # `indices` runs to the end of the epoch
    finished: bool  # the script itself got to the end
    content: int | None  # a hash of the dataset's length and a few of its items
    reseeded: bool  # `set_epoch` was called
    never_reseeded: str | None  # the place of a loop that will replay this order


@dataclass
class Facts:
    """Known when the process stops."""

    start: Digests = field(default_factory=dict)
    epochs: list[Epoch] = field(default_factory=list)
    complete: bool = False  # the process was not killed before it could read its samplers
    flags: set[str] = field(default_factory=set)
    wrote: set[str] = field(default_factory=set)
    wrote_in_training: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    error: str | None = None  # the exception that ended the script
    error_at: str = ""  # the script's own line nearest to it
    error_time: float = 0.0
    error_is_ours: bool = False  # it was raised by the code that watches the script
    unsupported: str | None = None


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts)


def append(path: Path, item: Step | Facts) -> None:
    with path.open("ab") as file:
        file.write(pickle.dumps(item))


def read(path: Path) -> Trace:
    """Only for files that our own processes wrote into a private folder. A killed one stops midway."""
    trace = Trace()
    with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            item = pickle.load(file)
            if isinstance(item, Step):
                trace.steps.append(item)
            else:
                trace.facts = item
    return trace


@dataclass
class Ending:
    """How a rank's process ended, as seen from outside."""

    status: int | None  # None if it was still running when the job was stopped; -N for signal N
    done: bool  # it had taken all the steps asked for
    output: str
    stack: list[tuple[str, int, str]]  # file, line and function, innermost first; only after a stall


@dataclass
class Run:
    job: Job
    traces: list[Trace]
    endings: list[Ending]
    stalled: str | None  # "deadlock" or "timeout"

    @property
    def steps(self) -> int:
        return min(len(trace.steps) for trace in self.traces)

    @property
    def flags(self) -> set[str]:
        return set().union(*(trace.facts.flags for trace in self.traces))

    def at(self, index: int) -> list[Step]:
        """One step, as each rank took it."""
        return [trace.steps[index] for trace in self.traces]
