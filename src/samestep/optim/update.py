"""The optimizers of a run, side by side on one flat buffer."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from samestep.mesh.mesh import Mesh
from samestep.mesh.partition import FlatShard, Partition
from samestep.mesh.shard import Shard
from samestep.optim.adamw import AdamW
from samestep.optim.base import Optimizer
from samestep.optim.config import OptimConfig
from samestep.optim.lamb import ShardedLamb
from samestep.optim.muon import Muon
from samestep.optim.sgd import SGD


class Update:
    def __init__(
        self,
        config: OptimConfig,
        mesh: Mesh,
        partition: Partition,
        master: Tensor,
        is_embedding: Callable[[str], bool] = lambda name: False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`dtype` is what Muon orthogonalises in."""
        where, everything = (config, mesh, partition, master), set(range(len(partition.tensors)))
        self.optimizers: list[Optimizer]
        if config.optimizer == "muon":
            tensors = enumerate(partition.tensors)
            hidden = {index for index, t in tensors if len(t.full_shape) == 2 and not is_embedding(t.name)}
            self.optimizers = [Muon(*where, hidden, dtype), AdamW(*where, everything - hidden)]
        else:
            kinds: dict[str, type[Optimizer]] = {"adamw": AdamW, "lamb": ShardedLamb, "sgd": SGD}
            self.optimizers = [kinds[config.optimizer](*where, everything)]
        self.counts = [0] * len(everything)  # updates that each tensor has had

    def step(self, gradient: Tensor, lr: float, touched: Sequence[bool]) -> None:
        """A tensor that no micro-batch touched takes no step, and is not decayed either."""
        self.counts = [count + moves for count, moves in zip(self.counts, touched, strict=True)]
        counts = [count * moves for count, moves in zip(self.counts, touched, strict=True)]
        for optimizer in self.optimizers:
            optimizer.step(gradient, lr, counts)

    def state(self, parts: Sequence[FlatShard]) -> dict[str, list[tuple[Shard, Tensor]]]:
        """Views of each kind of state for `parts`."""
        return {kind: each.shards(kind, parts) for each in self.optimizers for kind in each.kinds}
