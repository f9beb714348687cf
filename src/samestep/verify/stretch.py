"""The ranks' side of an audit: replaying stretches of a run, and comparing each step with its record."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samestep.checkpoint import store
from samestep.checkpoint.manifest import Damaged, Manifest, read_manifest
from samestep.checkpoint.model_file import weights_sha256
from samestep.earlier import values_at
from samestep.engine.callback import StepResult
from samestep.engine.running_hash import chain
from samestep.engine.tensors import as_bytes
from samestep.errors import RunError
from samestep.mesh import hardware
from samestep.report.metrics import finite
from samestep.run.job import connect_for
from samestep.run.spec import RunSpec
from samestep.run.trainer import Trainer
from samestep.run.validation import losses_by_source
from samestep.verify.claims import Claims
from samestep.verify.diff import NOT_BITS


@dataclass
class Stretch:
    """The steps after `start`, up to `stop`, and what became of their replay."""

    start: int
    stop: int
    verdict: str | None = None  # "same", "different" or "cannot tell"
    step: int | None = None  # the first that differs
    reason: str = ""

    @property
    def name(self) -> str:
        return f"steps {self.start + 1} to {self.stop}" if self.stop > self.start + 1 else f"step {self.stop}"


class Difference(Exception):
    """Raised on all ranks together, with a step and a reason."""


def replay_stretches(
    spec: RunSpec, claims: Claims, stretches: list[Stretch], done: Callable[[Stretch], None]
) -> list[Stretch]:
    """For `launch`. Stops after the first stretch that differs."""
    with connect_for(spec) as mesh:
        auditor = Auditor(Trainer(spec, mesh), claims)
        for place, stretch in enumerate(stretches):
            if stretch.verdict is None:
                auditor.judge(stretch)
            if mesh.rank == 0:
                done(stretch)
            if stretch.verdict == "different":
                return stretches[: place + 1]
        return stretches


class Auditor:
    """Every rank must call each method, and all come to the same findings."""

    def __init__(self, trainer: Trainer, claims: Claims) -> None:
        self.trainer, self.claims, self.world = trainer, claims, trainer.mesh.world
        self.spec = trainer.spec
        self._validation = functools.cache(self._evaluate)
        self.running_hash = ""
        self.gaps: list[int] = []  # steps of this stretch that the log lacks

    def judge(self, stretch: Stretch) -> None:
        if reason := self._other_platform(stretch):
            stretch.verdict, stretch.reason = "cannot tell", reason
            return
        self.gaps = []
        try:
            self._begin(stretch.start)
            for result in self.trainer.replay(stretch.stop):
                self._compare_step(result)
            if stretch.stop in self.claims.checkpoints:
                self._compare_state(self._manifest(stretch.stop))
        except Difference as difference:
            stretch.verdict, (stretch.step, stretch.reason) = "different", difference.args
            if not self.spec.at(stretch.step or 1).config.kernels.portable and self.claims.by_another_version:
                stretch.verdict = "cannot tell"
                stretch.reason = (
                    f"at step {stretch.step}, {stretch.reason}, but another samestep made the run"
                )
            elif changed := self.spec.at(stretch.step or 1).changed_rewards:
                stretch.verdict = "cannot tell"
                stretch.reason = (
                    f"at step {stretch.step}, {stretch.reason}, but {changed[0]} has changed since"
                )
        else:
            stretch.verdict = "cannot tell" if self.gaps else "same"
            stretch.reason = f"nothing differs, but the log lacks step {self.gaps[0]}" if self.gaps else ""

    def _other_platform(self, stretch: Stretch) -> str | None:
        platform, recipe = self.claims.facts.get("platform", {}), self.claims.facts.get("recipe", {})
        ends = [entry["until"] for facts in (platform, recipe) for entry in facts.get("earlier", ())]
        for step in [*(end for end in ends if stretch.start < end < stretch.stop), stretch.stop]:
            kernels = self.spec.at(step).config.kernels
            if kernels.portable:
                continue
            if not platform:
                return "the run has not recorded its platform yet"
            then, threads = values_at(platform, step), {"threads": kernels.threads}
            then["threads"] = values_at(recipe, step).get("threads", then["threads"])
            for now in self.world.gather_json(hardware.describe(self.trainer.mesh.device) | threads):
                if changes := hardware.platform_changes(then, now):
                    return f"another platform ({'; '.join(changes)}), and only --ops portable has the same bits there"
        return None

    def _on_all(self, step: int, find: Callable[[], str | None]) -> None:
        if reasons := [reason for reason in self.world.gather_json(find()) if reason]:
            raise Difference(step, reasons[0])

    def _manifest(self, step: int) -> Manifest:
        path = self.claims.checkpoints[step]

        def fault() -> str | None:
            try:
                manifest = read_manifest(path)
                manifest.check_files(self.world.index, self.world.size)
            except Damaged as error:
                return f"{path} is not as it was written ({error})"
            return f"{path} holds step {manifest['step']}" if manifest["step"] != step else None

        self._on_all(step, fault)
        return read_manifest(path)

    def _begin(self, step: int) -> None:
        if step == 0:
            self.trainer.start()  # the first stretch, so the optimizer has no state yet
            for logged in self.claims.rows.get(0, ()):
                self._compare("the log", logged, {})
            return
        manifest = self._manifest(step)
        try:
            self.trainer.start(manifest)
        except RunError as error:
            raise Difference(step, str(error)) from error
        # The stretch before this one may not have been asked for, so tie the checkpoint to the log.
        self.running_hash = manifest["progress"].get("running_hash", "")
        before, after = self.claims.hash_at(step - 1), self.claims.hash_at(step)
        found = chain(before or "", self.trainer.checksum())
        # The checksum follows the slices, which a branch may have changed here.
        resliced = self.spec.at(step).config.step.slices != self.trainer.config.step.slices
        can_chain = (before or step == 1) and not resliced
        if after and (self.running_hash != after or (can_chain and found != after)):
            raise Difference(step, f"{manifest.path} does not have the hash that the log has")

    def _compare_step(self, result: StepResult) -> None:
        step, claims = self.trainer.steps_done, self.claims
        self.running_hash = chain(self.running_hash, result.checksum)
        if step not in claims.rows:
            self.gaps.append(step)
        for logged in claims.rows.get(step, ()):
            replayed = finite({"skipped": None, **result.row, "hash": self.running_hash})
            names = [name for name in replayed if name in {*logged, "loss", "skipped"} - NOT_BITS]
            self._compare("the log", logged, {name: replayed[name] for name in names})
            if "hash" not in logged:  # hashes began later, at a resume
                self.running_hash = ""
        summary, best = (each if each.get("step") == step else None for each in (claims.summary, claims.best))
        if summary or best:
            digest = self.world.gather_json(weights_sha256(self.trainer.full_weights()))[0]
            loss = {} if result.row.get("skipped") else {"train_loss": result.row["loss"]}
            if summary:
                self._compare("the summary", summary, {"weights_sha256": digest, **loss})
            if best:
                self._compare("the best model", best, {"weights_sha256": digest})

    def _compare(self, where: str, record: dict[str, Any], replayed: dict[str, Any]) -> None:
        """Raise at the first figure of `record` that the replay does not give, validation losses included."""
        step = self.trainer.steps_done
        if record.get("val_loss") is not None and self._can_validate(step):
            found = (each for batches in self.claims.eval_batches for each in self._validation(step, batches))
            usual = self._validation(step, self.claims.eval_batches[0])[0]
            figures = next((each for each in found if each["val_loss"] == record["val_loss"]), usual)
            replayed = replayed | {name: value for name, value in figures.items() if name in record}
        for name, value in replayed.items():
            if record.get(name) != value:
                raise Difference(step, f"{where} has {name} {record.get(name)!r}, and the replay {value!r}")

    def _can_validate(self, step: int) -> bool:
        """The rows that a branch took over may be of other validation data, and a reward may have been mended since."""
        branched_at = self.spec.record.branched_at
        is_own = step > branched_at or not branched_at
        return is_own and self.spec.at(step).config.tuning == self.trainer.config.tuning

    def _evaluate(self, step: int, batches: int) -> list[dict[str, Any]]:
        """The figures that an honest log or summary may have, under their names there. `step` is the cache's key."""
        figures = self.trainer.evaluate(batches)
        by_source = losses_by_source(figures)
        means = [figures["val_loss"]]
        if by_source:  # release 30bf384 weighted the sources by their rows, and not by their targets
            rows = {source.name: len(source) for source in self.trainer.validation}
            means.append(math.fsum(by_source[name] * (rows[name] / sum(rows.values())) for name in rows))
        return [finite({**figures, "val_losses": by_source, "val_loss": each}) for each in means]

    def _compare_state(self, manifest: Manifest) -> None:
        trainer, engine = self.trainer, self.trainer.engine

        def unequal() -> str | None:
            state = trainer.state(engine.partition.unique_shards(self.world.index), self.world.index == 0)
            for kind, shards in state.items():
                stored = [(shard, torch.empty(shard.numel, dtype=ours.dtype)) for shard, ours in shards]
                try:
                    store.load(manifest, {kind: stored})
                except RunError as error:
                    return str(error)
                for (shard, ours), (_, theirs) in zip(shards, stored, strict=True):
                    if not torch.equal(as_bytes(ours).cpu(), as_bytes(theirs)):
                        return f"{manifest.path} differs from the replay in the {kind} of {shard.name}"
            counts = [manifest["updates"].get(tensor.name) for tensor in engine.partition.tensors]
            if (counts, manifest["rule"]) != (engine.update.counts, trainer.objective.state_dict()):
                return f"{manifest.path} differs from the replay in its counts, or in the rule's state"
            return None

        self._on_all(manifest["step"], unequal)
