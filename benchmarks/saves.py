"""What a background checkpoint costs the training loop on `medium`, against an earlier commit.

    python benchmarks/saves.py [--against 7a89e27] [--ranks 2]

"Stall" is the time that the loop spends on a save, between steps or waiting for the copy. "Wall" adds what the steps
lose to the writing thread, which needs a core too; it is the time of a cycle of steps less that of as many quiet ones.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
EVERY = 4  # steps in a cycle. By the last, the save has been published


def train_and_time(folder: Path, flags: list[str]) -> None:
    """In a process that imports the samestep to be measured. Logs when each step of rank 0 began and ended."""
    import samestep.cli.main

    package = "run" if (Path(samestep.__file__).parent / "run").is_dir() else "train"
    trainer = importlib.import_module(f"samestep.{package}.trainer").Trainer
    plain = trainer.step

    def step(self, *args):
        saving = self.engine.callbacks[0] if hasattr(self, "engine") else self  # as in an earlier commit
        hook, waited = getattr(saving, "before_update", None), []

        def timed_hook(*args):
            began = time.perf_counter()
            hook(*args)
            waited.append(time.perf_counter() - began)

        saving.before_update, began = timed_hook, time.perf_counter()
        result = plain(self, *args)
        saving.before_update = hook
        if self.mesh.rank == 0:
            with (folder / "times").open("a") as log:
                print(json.dumps([began, time.perf_counter(), sum(waited)]), file=log)
        return result

    trainer.step = step
    sys.exit(samestep.cli.main.main(["train", *flags, "--out", str(folder / "run")]))


def cost(source: Path, options: argparse.Namespace) -> tuple[float, float, float]:
    """Seconds of stall and of wall time for a save, and of a quiet step: medians over the saves."""
    steps = EVERY * (options.saves + 1) + 1
    flags = f"--preset medium --ranks {options.ranks} --steps {steps} --save-every {EVERY} --keep 1 --val-tokens 0"
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        argv = [sys.executable, __file__, "child", folder, *flags.split()]
        subprocess.run(argv, env=os.environ | {"PYTHONPATH": str(source)}, check=True, capture_output=True)
        began, ended, waited = zip(
            *map(json.loads, Path(folder, "times").read_text().splitlines()), strict=True
        )
    cycles = [range(first, first + EVERY) for first in range(EVERY, steps - 1, EVERY)]
    quiet = statistics.median(ended[n] - began[n] for n in (EVERY - 1, *(cycle[-1] for cycle in cycles)))
    stalls = [sum(began[n] - ended[n - 1] + waited[n] for n in cycle) for cycle in cycles]
    walls = [ended[cycle[-1]] - ended[cycle[0] - 1] - EVERY * quiet for cycle in cycles]
    return statistics.median(stalls), statistics.median(walls), quiet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="7a89e27")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to be measured")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", options.against, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        then, now = cost(Path(earlier, "src"), options), cost(ROOT / "src", options)
    for name, before, after in zip(("stall a save", "wall a save", "quiet step"), then, now, strict=True):
        print(f"{name:14}{after * 1e3:7.0f} ms, against {before * 1e3:5.0f} ms: {after / before:.2f}")


if __name__ == "__main__":
    train_and_time(Path(sys.argv[2]), sys.argv[3:]) if sys.argv[1:2] == ["child"] else main()
