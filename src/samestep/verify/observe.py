"""A callback that writes down what each step read and made, as hashes and sketches."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.data.micro_batches import MicroBatch
from samestep.engine.callback import Callback
from samestep.engine.reducer import Reduced
from samestep.engine.replicas import first_stray, replicas_of_weights
from samestep.run.trainer import Trainer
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


class Observer(Callback):
    """Sees what the trainer did, and is not told what was planted."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.engine, self.mesh = trainer, trainer.engine, trainer.mesh
        self.names = [tensor.name for tensor in self.engine.partition.tensors]
        self._shards = self.engine.partition.unique_shards(self.mesh.rank)
        self._samples: Samples = []
        self._gradient: list[tuple[int, int]] = []
        self._sketches = np.zeros((len(self.names), SKETCH))

    def on_batch(self, step: int, index: int, batch: MicroBatch) -> None:
        self._samples.append((index, self.mesh.dp.index, hash_samples(batch)))

    def on_gradient(self, step: int, reduced: Reduced) -> None:
        self._gradient = []
        self._sketches.fill(0)
        for part in self._shards:
            values = part.values(reduced.gradient)
            self._gradient.append((part.tensor, hash_of(values, part.block)))
            self._sketches[part.tensor] += sketch_of(values, part.block)

    def record(self, row: dict[str, float]) -> Record:
        """Collective. `row` is what the last step returned."""
        parts = {part.shard: part for part in self._shards}
        hashes = {"gradient": self._gradient}
        for kind, shards in self.engine.state(self._shards).items():
            hashes[kind] = [
                (parts[shard].tensor, hash_of(flat, parts[shard].block)) for shard, flat in shards
            ]
        mine = {
            "samples": self._samples,
            "lr": row.get("lr", 0.0),
            "hashes": hashes,
            "replicas": replicas_of_weights(self.engine.weights),
        }
        everyone = self.mesh.world.gather_json(mine | {"sketches": self._sketches.tolist()})
        stray = first_stray(theirs["replicas"] for theirs in everyone)
        self._samples = []
        return Record(
            step=self.trainer.steps_done,
            # The ranks of a tensor-parallel group read the same micro-batches, which count once.
            samples=sorted({tuple(sample) for theirs in everyone for sample in theirs["samples"]}),
            row=row,
            rates=[theirs["lr"] for theirs in everyone],
            hashes={kind: self._added([theirs["hashes"][kind] for theirs in everyone]) for kind in hashes},
            sketches=np.sum([theirs["sketches"] for theirs in everyone], 0),
            stray=stray and (stray[1], self.names.index(stray[0])),
        )

    def _added(self, shares: list[Any]) -> np.ndarray:
        totals = [0] * len(self.names)
        for share in shares:
            for tensor, value in share:
                totals[tensor] = (totals[tensor] + value) % (1 << 64)
        return np.array(totals, dtype=np.uint64)
