"""A trainer that writes down what each step read and made, as hashes and sketches."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.engine.objective import MicroBatch
from samestep.engine.reducer import Reduced
from samestep.mesh.mesh import Mesh
from samestep.run.spec import RunSpec
from samestep.verify.config import Fault
from samestep.verify.faults import Faulty
from samestep.verify.fingerprint import SKETCH, hash_of, sketch_of

Samples = list[tuple[int, int, str]]  # (micro-batch, data-parallel rank, hash), for each one computed


@dataclass(frozen=True)
class Record:
    """One step over all ranks. Step 0 is the state before training."""

    step: int
    samples: Samples
    row: dict[str, float]  # as in metrics.jsonl, on rank 0
    rates: list[float]  # each rank's learning rate
    hashes: dict[str, np.ndarray]  # "gradient", "weights" and each kind of state -> [tensors]
    sketches: np.ndarray  # [tensors, SKETCH], of the gradient before dividing and clipping
    stray: tuple[int, int] | None  # (rank, tensor) of a copy of the weights that differs from another


def hash_samples(batch: MicroBatch) -> str:
    tokens = batch.inputs.cpu().numpy().tobytes() + batch.targets.cpu().numpy().tobytes()
    return hashlib.blake2b(tokens, digest_size=8).hexdigest()


class Observed(Faulty):
    """It sees what the trainer did, and is not told what was planted."""

    def __init__(self, spec: RunSpec, mesh: Mesh, fault: Fault | None) -> None:
        super().__init__(spec, mesh, fault)
        self.names = [tensor.name for tensor in self.partition.tensors]
        self._counted = self.partition.counted(mesh.rank)
        self._samples: Samples = []
        self._gradient: list[tuple[int, int]] = []
        self._sketches = np.zeros((len(self.names), SKETCH))

    def micro_batch(self, step: int, index: int) -> MicroBatch:
        batch = super().micro_batch(step, index)
        self._samples.append((index, self.mesh.dp.index, hash_samples(batch)))
        return batch

    def gradient(self, step: int, flags: Sequence[float] = ()) -> Reduced:
        self._samples, self._gradient = [], []
        self._sketches.fill(0)
        reduced = super().gradient(step, flags)
        for part in self._counted:
            values = part.values(reduced.gradient)
            self._gradient.append((part.tensor, hash_of(values, part.block)))
            self._sketches[part.tensor] += sketch_of(values, part.block)
        return reduced

    def record(self, row: dict[str, float]) -> Record:
        """Collective. `row` is what the last step returned."""
        parts = {part.shard: part for part in self._counted}
        hashes = {"gradient": self._gradient}
        for kind, shards in self.state(self._counted).items():
            hashes[kind] = [
                (parts[shard].tensor, hash_of(flat, parts[shard].block)) for shard, flat in shards
            ]
        mine = {
            "samples": self._samples,
            "lr": row.get("lr", 0.0),
            "hashes": hashes,
            "copies": self._copies(),
        }
        everyone = self.mesh.world.gather_json(mine | {"sketches": self._sketches.tolist()})
        return Record(
            step=self.steps_done,
            # The ranks of a tensor-parallel group read the same micro-batches, which count once.
            samples=sorted({tuple(sample) for theirs in everyone for sample in theirs["samples"]}),
            row=row,
            rates=[theirs["lr"] for theirs in everyone],
            hashes={kind: self._added([theirs["hashes"][kind] for theirs in everyone]) for kind in hashes},
            sketches=np.sum([theirs["sketches"] for theirs in everyone], 0),
            stray=_stray([theirs["copies"] for theirs in everyone]),
        )

    def _added(self, shares: list[Any]) -> np.ndarray:
        totals = [0] * len(self.names)
        for share in shares:
            for tensor, value in share:
                totals[tensor] = (totals[tensor] + value) % (1 << 64)
        return np.array(totals, dtype=np.uint64)

    def _copies(self) -> list[tuple[int, int, int]]:
        """(tensor, slice, hash) of all the weights on this rank, most of which other ranks have too."""
        if self.mesh.size == 1:
            return []
        return [
            (part.tensor, part.shard.slice, hash_of(flat, part.block))
            for part, flat in self.weights.replicas()
        ]


def _stray(copies: list[Any]) -> tuple[int, int] | None:
    first: dict[tuple[int, int], int] = {}
    for rank, theirs in enumerate(copies):
        for tensor, piece, value in theirs:
            if first.setdefault((tensor, piece), value) != value:
                return rank, tensor
    return None
