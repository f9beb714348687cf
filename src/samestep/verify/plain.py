"""The references' gradient: an ordinary accumulation loop, alone or under `DistributedDataParallel`.

It shares the network's definition, the order of the data and the noise's seeds with samestep. It has no
tuned kernels, slices, flat buffers, tree or fused loss.
"""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samestep.engine.objective import MicroBatch
from samestep.mesh import hardware
from samestep.mesh.mesh import Mesh
from samestep.models.base import LanguageModel
from samestep.models.transformer import Transformer
from samestep.ops.reference import Ops
from samestep.run import assemble
from samestep.run.spec import RunSpec
from samestep.seeds import seed_of


def _network(spec: RunSpec, device: torch.device) -> LanguageModel:
    model = assemble.skeleton(spec, Ops(bool(spec.config.kernels.flash))).to_empty(device=device)
    if isinstance(model, Transformer):
        model.recompute = False
    return model


class _PlainObjective(nn.Module):
    """A micro-batch's summed loss, and a number whose backward pass gives the rule's gradient."""

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        super().__init__()
        self.model, self.rule = _network(spec, device), None
        if not isinstance(self.model, Transformer):
            # These rules call backward themselves, which DDP must not see: they get a twin with the same storage.
            twin = assemble.skeleton(spec)
            twin.load_state_dict(self.model.state_dict(), assign=True)
            self.rule = assemble.make_rule(spec, twin)

    def forward(self, batch: MicroBatch, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.rule is None:
            weights = {name: weight.to(dtype) for name, weight in self.model.named_parameters()}
            logits = torch.func.functional_call(self.model, weights, batch.inputs)
            loss = F.cross_entropy(
                logits.flatten(0, 1).float(), batch.targets.flatten(), reduction="none"
            ).sum()
            return loss.detach(), loss
        self.rule.model.zero_grad()
        loss = torch.as_tensor(self.rule.gradients(batch)["loss"])
        pairs = zip(self.model.parameters(), self.rule.model.parameters(), strict=True)
        return loss, torch.stack(
            [(w * (0 if twin.grad is None else twin.grad)).sum() for w, twin in pairs]
        ).sum()


class PlainLoop:
    def __init__(self, spec: RunSpec, mesh: Mesh) -> None:
        self.spec, self.mesh = spec, mesh
        objective = _PlainObjective(spec, mesh.device)
        self.model, self.rule = objective.model, objective.rule
        self._module: Any = objective
        if mesh.size > 1:
            self._module = DistributedDataParallel(objective, process_group=mesh.world.group)
        self._source = spec.dataset()

    def batches(self, step: int) -> list[MicroBatch]:
        tokens = torch.from_numpy(self._source.rows(step, 0, self._source.batch)).to(self.mesh.device)
        return [
            MicroBatch(rows[:, :-1], rows[:, 1:], step, index, index * self.spec.micro_batch)
            for index, rows in enumerate(tokens.split(self.spec.micro_batch))
        ]

    def gradient(self, step: int, dtype: torch.dtype) -> tuple[float, dict[str, Tensor]]:
        """Collective: the step's mean loss and its gradient."""
        batches, ranks = self.batches(step), self.mesh.size
        targets = sum(batch.targets.numel() for batch in batches)
        # DDP waits for a backward pass on every rank, so one with no work makes one that counts for nothing.
        mine, weight = (
            (batches[self.mesh.rank :: ranks], 1) if self.mesh.rank < len(batches) else (batches[:1], 0)
        )
        total = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        self.model.zero_grad()
        for batch in mine:
            seed = seed_of(self.spec.config.step.seed, "noise", step, batch.index)
            hardware.generator(self.mesh.device).manual_seed(seed)
            with self._module.no_sync() if ranks > 1 and batch is not mine[-1] else contextlib.nullcontext():
                loss, objective = self._module(batch, dtype)
                (objective * (weight * ranks / targets)).backward()  # DDP divides by the ranks
            total += loss * weight
        if ranks > 1:
            dist.all_reduce(total, group=self.mesh.world.group)
        gradient = {name: each.grad for name, each in self.model.named_parameters() if each.grad is not None}
        return total.item() / targets, gradient
