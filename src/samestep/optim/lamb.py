"""LAMB on flat shards: Adam's direction, scaled by each whole tensor's trust ratio."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from samestep.mesh.partition import BLOCK
from samestep.optim.base import Optimizer
from samestep.optim.lamb_rule import BiasCorrection, adam_direction, step_size, trust_ratios
from samestep.optim.norms import Norms

CORRECTIONS: dict[str, BiasCorrection] = {"moments": True, "lr": "lr", "none": False}
CPU_BLOCKS_AT_ONCE = 48  # five such arrays fit in a core's cache


class ShardedLamb(Optimizer):
    """Takes every tensor, so its state is laid out like the weights."""

    kinds = ("exp_avg", "exp_avg_sq")

    @cached_property
    def _norms(self) -> Norms:
        return Norms(self.mesh, self.partition)

    @cached_property
    def _tensor_of_block(self) -> np.ndarray:
        tensors = np.array([part.tensor for part in self.parts], dtype=np.int64)
        return np.repeat(tensors, [part.size // BLOCK for part in self.parts])

    @cached_property
    def _decays(self) -> Tensor:
        decays = [self.decay(part) for part in self.parts for _ in range(part.size // BLOCK)]
        return self.master.new_tensor(decays)[:, None]

    def step(self, gradient: Tensor, lr: float, counts: Sequence[int]) -> None:
        betas, correction = self.config.betas, CORRECTIONS[self.config.bias_correction]
        weights, updates = self.master.view(-1, BLOCK), gradient.view(-1, BLOCK)
        means, squares = (self.state[kind].view(-1, BLOCK) for kind in self.kinds)
        moved = []
        for count, neighbours in groupby(self.parts, lambda part: counts[part.tensor]):
            run = list(neighbours)
            start, stop = run[0].offset // BLOCK, (run[-1].offset + run[-1].size) // BLOCK
            stride = CPU_BLOCKS_AT_ONCE if gradient.is_cpu else 1 << 16
            for first in range(start, stop, stride) if count else ():
                rows = slice(first, min(first + stride, stop))
                moments = means[rows], squares[rows]
                direction = adam_direction(
                    updates[rows], *moments, count, betas, self.config.adam_eps, correction
                )
                torch.mul(weights[rows], self._decays[rows], out=updates[rows]).add_(direction)
                moved.append(rows)
        # In float64, so that the ratio rounds to the same fp32 number however the recipe slices a tensor.
        ratios = trust_ratios(*self._norms.squares([self.master, gradient], torch.float64))
        sizes = ratios * [step_size(lr, count, betas, correction) if count else 0.0 for count in counts]
        scales = torch.from_numpy(sizes[self._tensor_of_block]).to(self.master)[:, None]
        for rows in moved:
            weights[rows].sub_(updates[rows].mul_(scales[rows]))
