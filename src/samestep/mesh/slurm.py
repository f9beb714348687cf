"""The tasks of SLURM's `srun` as the ranks of one job."""

import os
import re

from samestep.errors import UsageError


def adopt_tasks() -> None:
    """Under a bare `srun` of several tasks, set the variables that torchrun would have set.

    Otherwise each task would take itself for the only one, and start the whole run.
    """
    env = os.environ
    # A batch script has SLURM_NTASKS too, although it runs once.
    in_step = "SLURM_STEP_ID" in env or env.get("SLURM_PROCID", "0") != "0"
    tasks = env.get("SLURM_STEP_NUM_TASKS") or (env.get("SLURM_NTASKS", "1") if in_step else "1")
    if tasks == "1" or "WORLD_SIZE" in env:
        return
    if not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        raise UsageError(
            f"srun has started {tasks} tasks, which cannot find each other. To make them the ranks of one run, "
            "export MASTER_ADDR (the first host) and MASTER_PORT, as examples/slurm.sh does. For a run in each "
            "task, export WORLD_SIZE=1 and give each its own --out"
        )
    # Such as 8(x2),4 for three hosts.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    on_each = [count for count, hosts in groups for _ in range(int(hosts or 1))]
    env.update(
        RANK=env["SLURM_PROCID"],
        WORLD_SIZE=tasks,
        LOCAL_RANK=env.get("SLURM_LOCALID", "0"),
        LOCAL_WORLD_SIZE=on_each[min(int(env.get("SLURM_NODEID", 0)), len(on_each) - 1)],
    )
