"""The check before a checkpoint is kept: it holds one copy of each number, so the copies must agree."""

import hashlib
import math
from typing import Any

import torch

from samestep.checkpoint.tensor_file import bytes_of
from samestep.engine.weights import Weights
from samestep.errors import RunError
from samestep.mesh.watch import name_ranks


class ReplicaCheck:
    """Also refuses weights that are not finite."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.mesh = weights, weights.mesh

    def report(self) -> dict[str, Any]:
        weights, mesh = self.weights, self.mesh
        unsliced, sliced, checksum = hashlib.sha256(), hashlib.sha256(), 0
        for part, values in weights.replicas():
            if part.shard.slices == 1 and mesh.tp.size > 1:
                unsliced.update(bytes_of(values))
            elif mesh.dp.size > 1 and not weights.is_shared:  # in shared memory there is only one copy
                sliced.update(bytes_of(values))
        # Under ZeRO no rank need hold a whole tensor. A sum of bit patterns can be added up over its shards.
        for part in weights.partition.updated(mesh.rank) if mesh.tp.size > 1 else ():
            if part.shard.slices == 1:
                checksum += int(part.values(weights.master).view(torch.int32).sum())
        finite = math.isfinite(weights.master.sum().item())
        return {"world": unsliced.hexdigest(), "dp": sliced.hexdigest(), "tp": checksum, "finite": finite}

    def judge(self, step: int, reports: list[dict[str, Any]]) -> None:
        if not all(report["finite"] for report in reports):
            raise RunError(
                f"the weights are not finite after step {step}, so they were not saved. "
                "Earlier checkpoints are intact; start again with a lower --max-lr"
            )
        tp = self.mesh.tp.size
        checksums = [sum(report["tp"] for report in reports[column::tp]) for column in range(tp)]
        odd = [
            rank
            for rank, report in enumerate(reports)
            if (report["world"], report["dp"]) != (reports[0]["world"], reports[rank % tp]["dp"])
        ] or [rank for rank in range(len(reports)) if checksums[rank % tp] != checksums[0]]
        if odd:
            raise RunError(
                f"after step {step} the replica on {name_ranks(odd)} differs from the first, so it was "
                "not saved. Earlier checkpoints are intact; check the hardware, then continue with --resume"
            )
