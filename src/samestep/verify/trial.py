"""One short run of a plan, in processes of its own."""

import statistics
from dataclasses import dataclass

from samestep.checkpoint.model_file import weights_sha256
from samestep.mesh import hardware
from samestep.run.job import connect_for
from samestep.run.spec import RunSpec
from samestep.run.trainer import Trainer
from samestep.verify.config import Fault
from samestep.verify.faults import plant
from samestep.verify.lockstep import Agreement, Follower
from samestep.verify.observe import Observer, Record


@dataclass(frozen=True)
class Trial:
    names: list[str]  # of the tensors, in the order of a record's arrays
    records: list[Record]  # from step 0
    weights_sha256: str
    transport: str | None
    platform: dict[str, str | int]
    agreement: Agreement | None

    @property
    def loss(self) -> float:
        return self.records[-1].row["loss"]

    @property
    def exchange_ms(self) -> float:
        return statistics.median(record.row["exchange_ms"] for record in self.records[1:])


def run_rank(spec: RunSpec, steps: int, fault: Fault | None, followed: bool) -> Trial | None:
    """For `launch`. Only rank 0 returns the trial."""
    with connect_for(spec) as mesh:
        trainer = Trainer(spec, mesh)
        trainer.runs_ahead = False  # what a step read is recorded with that step
        plant(fault, trainer)
        observer, follower = Observer(trainer), Follower(trainer, fault) if followed else None
        trainer.engine.callbacks += [observer, follower] if follower else [observer]
        trainer.start()
        records = [observer.record({})]
        for result in trainer.replay(steps):
            if not spec.leaves_out(trainer.steps_done):
                records.append(observer.record(result.row))
        digest = weights_sha256(trainer.full_weights())
        transport = (
            "nccl" if spec.device == "cuda" else "shared memory" if mesh.world.shares_memory else "gloo"
        )
        trial = Trial(
            observer.names,
            records,
            digest,
            transport if mesh.size > 1 else None,
            hardware.describe(mesh.device),
            follower.agreement if follower else None,
        )
        return trial if mesh.rank == 0 else None
