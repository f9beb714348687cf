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

from samestep.data.micro_batches import MicroBatch
from samestep.engine import noise
from samestep.engine.tensors import to_device
from samestep.mesh.mesh import Mesh
from samestep.models.foreign import replace_parameters
from samestep.models.spec import ModelSpec
from samestep.objectives.choose import choose_objective
from samestep.ops.reference import Ops
from samestep.run import assemble
from samestep.run.spec import RunSpec


def _network(spec: RunSpec, device: torch.device) -> nn.Module:
    model, first = assemble.build(spec, Ops(bool(spec.config.kernels.flash)), plain=True)
    # The trained weights are set before each step.
    replace_parameters(
        model,
        lambda name, old: nn.Parameter(
            torch.zeros(old.shape) if old.requires_grad else first(name), old.requires_grad
        ),
    )
    return model.to(device)


class _Logits(nn.Module):
    def __init__(self, kind: ModelSpec, model: nn.Module) -> None:
        super().__init__()
        self.kind, self.model = kind, model

    def forward(self, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | float]:
        return self.kind.logits_and_penalty(self.model, ids, targets)


class _PlainObjective(nn.Module):
    """A micro-batch's summed loss, and a number whose backward pass gives the rule's gradient."""

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        super().__init__()
        self.logits, self.objective = _Logits(spec.model, _network(spec, device)), None
        # A module may leave parameters unused. DDP must look for them, and warns if it finds none.
        self.unused = nn.Parameter(torch.zeros(1, device=device))
        if not spec.model.backpropagates:
            # These rules call backward themselves, which DDP must not see: they get a twin with the same storage.
            twin = _network(spec, device)
            twin.load_state_dict(self.logits.model.state_dict(), assign=True)
            self.objective = choose_objective(spec.model, twin, spec.config.settings())

    def forward(self, batch: MicroBatch, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.objective is None:
            weights = {name: weight.to(dtype) for name, weight in self.logits.named_parameters()}
            inputs = batch.inputs.contiguous(), batch.targets
            logits, penalty = torch.func.functional_call(self.logits, weights, inputs)
            loss = (
                penalty
                + F.cross_entropy(
                    logits.flatten(0, 1).float(), batch.targets.flatten(), reduction="none"
                ).sum()
            )
            return loss.detach(), loss
        self.objective.model.zero_grad()
        loss = torch.as_tensor(self.objective.gradients(batch)["loss"])
        pairs = zip(self.logits.parameters(), self.objective.model.parameters(), strict=True)
        return loss, torch.stack(
            [(w * (0 if twin.grad is None else twin.grad)).sum() for w, twin in pairs]
        ).sum()


class PlainLoop:
    def __init__(self, spec: RunSpec, mesh: Mesh) -> None:
        self.spec, self.mesh = spec, mesh
        plain = _PlainObjective(spec, mesh.device)
        self.model, self.objective = plain.logits.model, plain.objective
        self.buffers: dict[str, Tensor] = {}  # the values that each micro-batch starts from
        self._module: Any = plain
        if mesh.size > 1:
            self._module = DistributedDataParallel(
                plain,
                process_group=mesh.world.group,
                find_unused_parameters=True,
            )
        self._source = spec.dataset()

    def batches(self, step: int) -> list[MicroBatch]:
        size, rows, batches = self.spec.micro_batch, self.spec.config.step.sequences, []
        for index, first in enumerate(range(0, rows, size)):
            tokens = self._source.rows(step, first, min(first + size, rows))
            batches.append(MicroBatch.of(tokens, step=step, index=index, first_row=first))
        return to_device(batches, self.mesh.device)

    def gradient(self, step: int, dtype: torch.dtype) -> tuple[float, dict[str, Tensor]]:
        """Collective: the step's mean loss and its gradient."""
        batches, ranks = self.batches(step), self.mesh.size
        targets = sum(int((batch.targets >= 0).sum()) for batch in batches)
        # DDP waits for a backward pass on every rank, so one with no work makes one that counts for nothing.
        mine, weight = (
            (batches[self.mesh.rank :: ranks], 1) if self.mesh.rank < len(batches) else (batches[:1], 0)
        )
        total = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        self.model.zero_grad()
        for batch in mine:
            self.model.load_state_dict(self.buffers, strict=False)
            noise.seed(self.mesh.device, self.spec.config.step.seed, "noise", step, batch.index)
            with self._module.no_sync() if ranks > 1 and batch is not mine[-1] else contextlib.nullcontext():
                loss, objective = self._module(batch, dtype)
                (objective * (weight * ranks / targets)).backward()  # DDP divides by the ranks
            total += loss * weight
        if ranks > 1:
            dist.all_reduce(total, group=self.mesh.world.group)
        gradient = {name: each.grad for name, each in self.model.named_parameters() if each.grad is not None}
        return total.item() / targets, gradient
