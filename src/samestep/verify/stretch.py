"""The ranks' side of an audit: replaying stretches of a run, and comparing each step with its record."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samestep.checkpoint import store
from samestep.checkpoint.manifest import Damaged, Manifest, read_manifest
from samestep.checkpoint.model_file import weights_sha256
from samestep.config.record import phase_at
from samestep.engine.running_hash import as_number, chain
from samestep.errors import RunError
from samestep.mesh import hardware
from samestep.report.metrics import finite
from samestep.run.job import connect_for
from samestep.run.spec import RunSpec
from samestep.run.trainer import Trainer
from samestep.verify.diff import NOT_BITS
from samestep.version import __version__


@dataclass(frozen=True)
class Claims:
    """What a run folder says happened."""

    checkpoints: dict[int, Path]
    rows: list[dict[str, Any]]  # of metrics.jsonl
    summary: dict[str, Any]
    eval_batches: list[int]  # that a validation may have covered; 0 is all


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
    spec: RunSpec,
    claims: Claims,
    stretches: list[Stretch],
    newest: Manifest | None,
    done: Callable[[Stretch], None],
) -> list[Stretch]:
    """For `launch`. Stops after the first stretch that differs."""
    with connect_for(spec) as mesh:
        auditor = Auditor(Trainer(spec, mesh), claims, newest)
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

    def __init__(self, trainer: Trainer, claims: Claims, newest: Manifest | None) -> None:
        self.trainer, self.claims, self.world = trainer, claims, trainer.mesh.world
        self.config = trainer.spec.config
        self.portable = self.config.kernels.portable
        self.facts = newest.contents if newest else claims.summary
        self.rows: dict[int, list[dict[str, Any]]] = defaultdict(list)
        for row in claims.rows:
            self.rows[row["step"]].append(row)
        self.running_hash: str = ""
        self.gaps: list[int] = []  # steps of this stretch that the log lacks

    def judge(self, stretch: Stretch) -> None:
        if reason := self._other_platform(stretch):
            stretch.verdict, stretch.reason = "cannot tell", reason
            return
        self.gaps = []
        try:
            self._begin(stretch.start)
            for _ in range(stretch.start, stretch.stop):
                self._step()
            if stretch.stop in self.claims.checkpoints:
                self._compare_state(self._manifest(stretch.stop))
        except Difference as difference:
            stretch.verdict, (stretch.step, stretch.reason) = "different", difference.args
            version, recipe = self.facts.get("samestep", __version__), self.facts.get("recipe", {})
            if not self.portable and (version != __version__ or "earlier" not in recipe):
                stretch.verdict = "cannot tell"
                stretch.reason = (
                    f"at step {stretch.step}, {stretch.reason}, but another samestep ({version}) made the run"
                )
        else:
            stretch.verdict = "cannot tell" if self.gaps else "same"
            stretch.reason = f"nothing differs, but the log lacks step {self.gaps[0]}" if self.gaps else ""

    def _other_platform(self, stretch: Stretch) -> str | None:
        if self.portable:
            return None
        if not (platform := self.facts.get("platform")):
            return "the run has not recorded its platform yet"
        phases = [*platform.get("earlier", ()), *self.facts["recipe"].get("earlier", ())]
        steps = {
            stretch.stop,
            *(phase["until"] for phase in phases if stretch.start < phase["until"] < stretch.stop),
        }
        for step in sorted(steps):
            then = platform | phase_at(platform.get("earlier", ()), step)
            then |= phase_at(self.facts["recipe"].get("earlier", ()), step)
            threads = {"threads": self.config.at(step).kernels.threads}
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
            self.trainer.initialise()  # the first stretch, so the optimizer has no state yet
            return
        manifest = self._manifest(step)
        try:
            self.trainer.restore(manifest)
        except RunError as error:
            raise Difference(step, str(error)) from error
        # The stretch before this one may not have been asked for, so tie the checkpoint to the log.
        self.running_hash = manifest["progress"].get("running_hash", "")
        before, after = (
            self.rows[each][0].get("hash") if self.rows[each] else None for each in (step - 1, step)
        )
        found = chain(before or "", as_number(self.trainer.checksum(self.trainer.weights.master).tolist()))
        if after and (self.running_hash != after or ((before or step == 1) and found != after)):
            raise Difference(step, f"{manifest.path} does not have the hash that the log has")

    def _step(self) -> None:
        torch.set_num_threads(self.config.at(self.trainer.steps_done + 1).kernels.threads)
        result = self.trainer.step()
        step, summary = self.trainer.steps_done, self.claims.summary
        self.running_hash = chain(self.running_hash, result.checksum)
        if not self.rows[step]:
            self.gaps.append(step)
        for logged in self.rows[step]:
            replayed = finite({"skipped": None, **result.row})
            if "hash" in logged:
                replayed["hash"] = self.running_hash
            else:
                self.running_hash = ""
            for name, value in replayed.items():
                if (
                    name not in NOT_BITS
                    and name in {*logged, "loss", "skipped"}
                    and logged.get(name) != value
                ):
                    raise Difference(
                        step, f"the log has {name} {logged.get(name)!r}, and the replay {value!r}"
                    )
            self._compare_validation(logged, "the log")
        if summary.get("step") == step:
            digest = self.world.gather_json(weights_sha256(self.trainer.full_weights()))[0]
            figures = {"weights_sha256": digest} | (
                {} if result.row.get("skipped") else {"train_loss": result.row["loss"]}
            )
            for name, value in figures.items():
                if summary.get(name) != value:
                    raise Difference(
                        step, f"the summary has {name} {summary.get(name)!r}, and the replay {value!r}"
                    )
            self._compare_validation(summary, "the summary")

    def _compare_validation(self, record: dict[str, Any], where: str) -> None:
        """It covered the whole split, or as many batches as the flags of the time said."""
        # The rows that a branch took over from its parent may be of other validation data.
        if record.get("val_loss") is None or record["step"] <= self.config.record.branched_at:
            return
        found = []
        for batches in self.claims.eval_batches:
            found.append(self.trainer.evaluate(batches)[0])
            if found[-1] == record["val_loss"]:
                return
        raise Difference(
            record["step"], f"{where} has val_loss {record['val_loss']!r}, and the replay {found[0]!r}"
        )

    def _compare_state(self, manifest: Manifest) -> None:
        trainer = self.trainer

        def unequal() -> str | None:
            for kind, shards in trainer.state(trainer.partition.counted(self.world.index)).items():
                stored = [(shard, torch.empty(shard.numel)) for shard, _ in shards]
                try:
                    store.load(manifest, {kind: stored})
                except RunError as error:
                    return str(error)
                for (shard, ours), (_, theirs) in zip(shards, stored, strict=True):
                    if not torch.equal(ours.cpu().view(torch.int32), theirs.view(torch.int32)):
                        return f"{manifest.path} differs from the replay in the {kind} of {shard.name}"
            counts = {
                tensor.name: count
                for tensor, count in zip(trainer.partition.tensors, trainer.update.counts, strict=True)
            }
            if (manifest["updates"], manifest["rule"]) != (counts, trainer.rule.state_dict()):
                return (
                    f"{manifest.path} differs from the replay in its counts of updates, or the rule's state"
                )
            return None

        self._on_all(manifest["step"], unequal)
