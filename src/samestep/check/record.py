"""What one process of the script did. Only its tape, which stays on disk, grows with its tensors."""

import contextlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Clip:
    """One recorded batch or tensor, which lies in a tape file."""

    file: str
    offset: int
    rows: int
    checksum: int  # 0 for a loader's batch
    passes: int  # backward passes made before it was read


@dataclass
class Source:
    """A place where data enters the script."""

    kind: str  # "loader": one epoch of a DataLoader; "slice" or "draw": an expression that makes a tensor
    clips: list[Clip] = field(default_factory=list)
    ended: bool = False  # the clips run to the end of the epoch


@dataclass(frozen=True)
class Feed:
    """What a single process reads in place of its own data."""

    playlists: dict[str, list[list[Clip]]]  # for each source and each read, the clips to join
    ended: frozenset[str]  # sources whose epoch ends with their playlist
    growth: int = 1  # how many times its own batch size it is fed
    batch_norm_parts: int = 1  # BatchNorm treats this many parts of a batch on their own
    loss_divisor: int = 1
    mirrored: bool = False  # rows are in reverse order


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
    feed: Feed | None = None

    @property
    def module(self) -> str | None:
        return self.script.removeprefix("-m ") if self.script.startswith("-m ") else None

    def trace_file(self, rank: int) -> Path:
        return Path(self.folder, f"{rank}.trace")

    def tape_file(self, rank: int) -> Path:
        return Path(self.folder, f"{rank}.tape")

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
    width: int  # elements in a row


@dataclass
class Pass:
    """One backward pass: a micro-batch."""

    loss: float | None = None
    mean: bool = False  # the loss is an average, so it does not grow with the batch
    calls: list[list[Input]] = field(default_factory=list)  # the forward calls that it went through
    local: dict[str, np.ndarray] = field(default_factory=dict)  # sketches of this rank's own gradients
    random: bool = False  # random numbers were drawn on the way to the loss
    batch_norms: set[str] = field(default_factory=set)  # "local" and "sync", if it went through such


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
    indices: np.ndarray  # into the whole dataset, if the loader has a Subset of it
    batches: int
    cut: bool  # the script cut the batches up, perhaps among the ranks, which may then share a loader
    due: int  # samples that all ranks together should read, if the sampler says so; otherwise 0
    read_out: str | None  # the place of a loop that will take every batch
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
    sources: dict[str, Source] = field(default_factory=dict)
    # For each group of ranks, a hash of the first input that tensor parallelism takes to be the same on all.
    replicated: dict[tuple[int, ...], int] = field(default_factory=dict)
    fed_steps: int = 0  # for which its loaders gave it the ranks' items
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
