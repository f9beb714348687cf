"""Throughput by the wall clock, apart from warm-up, evaluation and saving."""

import time
from collections.abc import Mapping

from samestep.mesh import hardware
from samestep.run.trainer import Trainer

WARM_UP_STEPS = 2  # these compile kernels and touch memory for the first time


class Speedometer:
    def __init__(self, trainer: Trainer) -> None:
        spec, peak = trainer.spec, hardware.peak_flops(trainer.mesh.device)
        self._utilisation = None  # for each token a second
        if (
            peak
            and spec.config.kernels.bf16
            and (flops := spec.model.flops_per_token())
            and not spec.config.data.chat
        ):
            self._utilisation = flops / (peak * trainer.mesh.size)
        self._trainer, self._started_at = trainer, 0.0  # when the GPU went on to the step that is under way
        self._seen = self._steps = self._tokens = 0
        self._seconds = self._exchange_ms = 0.0

    def add(self, seconds: float, row: Mapping[str, float], targets: float) -> dict[str, float]:
        """Count a step, and return its figures for the log."""
        now = time.perf_counter()
        seconds = now - self._started_at if self._started_at else seconds
        self._started_at = now if self._trainer.engine.started else 0.0
        self._seen += 1
        if self._seen <= WARM_UP_STEPS + 1:  # a warm-up step counts only until there is a later one
            self._steps, self._tokens, self._seconds, self._exchange_ms = 0, 0, 0.0, 0.0
        self._steps += 1
        self._seconds += seconds
        self._exchange_ms += row["exchange_ms"]
        config = self._trainer.spec.at(int(row["step"])).config
        targets = row.get("targets", targets)  # where the loss is a mean over something other than tokens
        # Of conversations only the targets count, and their number varies.
        tokens, counted = (
            (int(targets), {"targets": int(targets)})
            if config.data.chat
            else (config.step.sequences * config.model.seq, {})
        )
        self._tokens += tokens
        rate = tokens / seconds
        mfu = {"mfu": round(rate * self._utilisation, 4)} if self._utilisation else {}
        return {"tokens_per_second": round(rate, 1), **mfu, **counted}

    def summary(self) -> dict[str, float | None]:
        if not self._steps:
            return {"tokens_per_second": None, "exchange_ms": None}
        rate = self._tokens / self._seconds
        return {"tokens_per_second": round(rate, 1), "exchange_ms": round(self._exchange_ms / self._steps, 3)}
