"""One short run of a plan, in processes of its own."""

import statistics
from dataclasses import dataclass

from samestep.checkpoint.model_file import weights_sha256
from samestep.mesh import hardware
from samestep.run.job import connect_for
from samestep.run.spec import RunSpec
from samestep.verify.config import Fault
from samestep.verify.lockstep import Agreement, Followed
from samestep.verify.observe import Observed, Record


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
        trainer = (Followed if followed else Observed)(spec, mesh, fault)
        trainer.initialise()
        records = []
        for step in range(steps + 1):
            row = trainer.step().row if step else {}
            if spec.leaves_out(step):
                continue
            record = trainer.record(row)
            if mesh.rank == 0:
                records.append(record)
        digest = weights_sha256(trainer.full_weights())
        transport = (
            "nccl" if spec.device == "cuda" else "shared memory" if mesh.world.shares_memory else "gloo"
        )
        trial = Trial(
            trainer.names,
            records,
            digest,
            transport if mesh.size > 1 else None,
            hardware.describe(mesh.device),
            trainer.agreement if isinstance(trainer, Followed) else None,
        )
        return trial if mesh.rank == 0 else None
