"""Whether the ranks' copies of a tensor agree. A checkpoint holds only one of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.engine.tensors import digest
from samestep.engine.weights import Weights


class Replica(NamedTuple):
    """The hash of one copy. If several ranks each hold a part of the copy, their hashes are added."""

    name: str
    piece: str  # which piece of the named tensor it is a copy of
    rank: int  # the first that holds it
    hash: int


def replicas_of_tensors(tensors: Mapping[str, Tensor], rank: int) -> list[Replica]:
    """For tensors that every rank holds whole."""
    return [Replica(name, "whole", rank, int(digest([tensor]), 16)) for name, tensor in tensors.items()]


def replicas_of_weights(weights: Weights) -> list[Replica]:
    """For those of this rank's weights of which another rank has a copy."""
    mesh, found = weights.mesh, []
    copied_along_dp = mesh.dp.size > 1 and not weights.is_shared  # in shared memory there is only one copy
    for part, values in weights.replicas():
        if copied_along_dp or (part.shard.slices == 1 and mesh.tp.size > 1):
            found.append(
                Replica(part.shard.name, f"slice {part.shard.slice}", mesh.rank, int(digest([values]), 16))
            )
    if mesh.tp.size > 1:
        # Under ZeRO no rank need hold a whole tensor. A sum of bit patterns can be added up over its shards.
        for part in weights.partition.updated(mesh.rank):
            if part.shard.slices == 1:
                bits = int(part.values(weights.master).view(torch.int32).sum())
                found.append(Replica(part.shard.name, "master", mesh.tp.index, bits))
    return found


def first_stray(everyones: Iterable[Iterable[Replica]]) -> tuple[str, int] | None:
    """Find, in all ranks' replicas, a tensor whose copies differ. Returns its name and a rank that has strayed."""
    copies: dict[tuple[str, str], dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for replicas in everyones:
        for name, piece, rank, value in replicas:
            copies[name, piece][rank] += value
    for (name, _), hashes in copies.items():
        for rank, value in sorted(hashes.items()):
            if value != hashes[min(hashes)]:
                return name, rank
    return None
