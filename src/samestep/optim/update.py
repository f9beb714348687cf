"""From a step's summed gradient to new weights: one division, clipping, and the run's optimizers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from samestep.mesh import hardware
from samestep.mesh.partition import FlatShard
from samestep.mesh.shard import Shard
from samestep.ops.portable import PortableOps
from samestep.optim import portable
from samestep.optim.adamw import AdamW
from samestep.optim.base import HeldWeights, Optimizer
from samestep.optim.config import OptimConfig
from samestep.optim.lamb import ShardedLamb
from samestep.optim.muon import Muon
from samestep.optim.norms import Norms
from samestep.optim.sgd import SGD

OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "lamb": ShardedLamb, "muon": Muon, "sgd": SGD}


class Update:
    """A step is `prepare` on the host, `apply` on the device, and `count` once it is known not to be skipped."""

    def __init__(
        self, config: OptimConfig, held: HeldWeights, is_embedding: Callable[[str], bool] = lambda name: False
    ) -> None:
        self.config, self.held = config, held
        tensors = held.partition.tensors
        chosen = everything = set(range(len(tensors)))
        if config.optimizer == "muon":
            chosen = {
                i
                for i, tensor in enumerate(tensors)
                if len(tensor.full_shape) == 2 and not is_embedding(tensor.name)
            }
        classes = portable.OPTIMIZERS if isinstance(held.ops, PortableOps) else OPTIMIZERS
        self.optimizers = [classes[config.optimizer](config, held, chosen)]
        if chosen != everything:
            self.optimizers.append(classes["adamw"](config, held, everything - chosen))
        self.counts = [0] * len(tensors)  # updates that each tensor has had
        self._norms = Norms(held.mesh, held.partition, held.ops)
        self._limit = held.master.new_full((), config.clip or torch.inf, dtype=torch.float64)
        self._coefficients: dict[Optimizer, Tensor] = {}  # at fixed addresses, for a CUDA graph to read

    def prepare(self, lr: float, touched: Sequence[bool]) -> None:
        """A tensor that no micro-batch touched takes no step, and is not decayed either."""
        tensors = list(zip(self.held.partition.tensors, touched, self.counts, strict=True))
        for optimizer in self.optimizers:
            rows = [
                (moves, 0, *optimizer.coefficients(tensor, lr, count + 1)) for tensor, moves, count in tensors
            ]
            table = torch.tensor(rows, dtype=torch.float64)
            if optimizer not in self._coefficients:
                self._coefficients[optimizer] = torch.empty_like(table, device=self.held.master.device)
            hardware.upload(table, self._coefficients[optimizer])

    def apply(self, gradient: Tensor, loss: Tensor, targets: Tensor) -> Tensor:
        """Collective. Takes sums over the step, and returns the mean gradient's norm before clipping.

        If the norm or the loss is not finite, no weight moves. All ranks have the same, so all skip together.
        """
        targets = torch.where(targets == 0, 1.0, targets)
        norm = self.held.ops.root_of_sum(self._norms.squares([gradient])[0]) / targets
        finite, divisor = (norm + loss).isfinite(), targets * (norm / self._limit).clamp(min=1)
        for optimizer, coefficients in self._coefficients.items():
            coefficients[:, 0].mul_(finite)
            coefficients[:, 1] = divisor
            optimizer.step(gradient, coefficients)
        return norm

    def count(self, touched: Sequence[bool]) -> None:
        self.counts = [count + moves for count, moves in zip(self.counts, touched, strict=True)]

    def state(self, parts: Sequence[FlatShard]) -> dict[str, list[tuple[Shard, Tensor]]]:
        """Views of each kind of state for `parts`."""
        return {kind: each.shards(kind, parts) for each in self.optimizers for kind in each.kinds}
