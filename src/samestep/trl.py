"""TRL's `SFTTrainer` with the same bits on any number of ranks. See docs/reference/drop-ins.md."""

import contextlib
from collections.abc import Iterator

import trl

from samestep.mesh.mesh import Mesh
from samestep.transformers import Trainer


class SFTTrainer(Trainer, trl.SFTTrainer):
    """A `trl.SFTTrainer` that takes `batch=`, as `samestep.transformers.Trainer` does."""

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
