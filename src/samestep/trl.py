"""TRL's `SFTTrainer` and `DPOTrainer` with the same bits on any number of ranks. See docs/reference/drop-ins.md."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import trl

from samestep.engine import noise
from samestep.errors import UsageError
from samestep.mesh.mesh import Mesh
from samestep.mesh.tree import split_evenly
from samestep.stepper.dropin import require_private_names
from samestep.stepper.feed import fetch, length_of
from samestep.stepper.model import weights_sha256
from samestep.transformers import Trainer, alone

__all__ = ["DPOTrainer", "SFTTrainer"]

require_private_names("trl", trl.DPOTrainer, "_precompute_ref_logps", "compute_ref_log_probs")


class _TrlTrainer(Trainer):
    """What TRL's trainers have in common: metrics of their own."""

    _metrics: dict[str, Any]
    _total_train_tokens: int

    @contextlib.contextmanager
    def _joining_metrics(self, mesh: Mesh) -> Iterator[None]:
        """TRL's `compute_loss` appends to lists of metrics. Give every rank all entries, in micro-batch order."""
        tokens, lists = self._total_train_tokens, self._metrics
        self._metrics = {mode: type(named)(list) for mode, named in lists.items()}
        try:
            with super()._joining_metrics(mesh):
                yield
        finally:
            new, self._metrics = self._metrics, lists
        everyone = mesh.world.gather_json((new, self._total_train_tokens - tokens))
        self._total_train_tokens = tokens + sum(seen for _, seen in everyone)
        for theirs, _ in everyone:
            for mode, named in theirs.items():
                for name, values in named.items():
                    lists[mode][name] += values
                if "num_tokens" in named:  # a running total, which replaces the last
                    lists[mode]["num_tokens"] = [self._total_train_tokens]


class SFTTrainer(_TrlTrainer, trl.SFTTrainer):
    """A `trl.SFTTrainer` that takes `batch=`, as `samestep.transformers.Trainer` does."""


class DPOTrainer(_TrlTrainer, trl.DPOTrainer):
    """A `trl.DPOTrainer` that takes `batch=`, in pairs, as `samestep.transformers.Trainer` does."""

    def _own_recipe(self, mesh: Mesh) -> dict[str, str]:
        if self.ref_model is None:  # it is among the frozen weights, or its log-probs among the samples
            return {}
        first, *others = mesh.world.gather_json(weights_sha256(self.ref_model)[:16])
        if any(other != first for other in others):
            raise UsageError(
                "ref_model differs between ranks. Load it from one place, or build it from one seed"
            )
        return {"the hash of the reference model": first}

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """The ranks share out a single process's batches. TRL's cache may hold values that were rounded otherwise."""
        mesh, seed, model = self._mesh(), self.args.seed, self.ref_model or self.model
        batches = torch.arange(length_of(dataset)).split(batch_size)
        mine: list[list[float]] = []  # for each pair, the chosen reply's log-prob and the rejected one's
        with alone(), noise.undisturbed(mesh.device):
            for index in range(*split_evenly(len(batches), mesh.size)[mesh.rank]):
                pairs = fetch(
                    dataset, batches[index].tolist(), self.data_collator, seed, "reference data", index
                )
                noise.seed(mesh.device, seed, "reference noise", index)
                mine += torch.stack(
                    self.compute_ref_log_probs(model, self._prepare_inputs(pairs)), 1
                ).tolist()
        chosen, rejected = zip(
            *(pair for theirs in mesh.world.gather_json(mine) for pair in theirs), strict=True
        )
        return dataset.add_column("ref_chosen_logps", chosen).add_column("ref_rejected_logps", rejected)
