"""Let three torchrun agents on this host join, leave and be killed, and compare the run with an undisturbed one.

python scripts/elastic_soak.py --events 10 --seed 0
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "elastic.sh"
RECIPE = (
    "--dim 32 --layers 1 --seq 16 --batch 10 --micro-batch 2 --dropout 0.1 --steps 1000000 --eval-every 0"
)
PATIENCE = 240


class Hosts:
    """Agents of one rank each. The first holds the rendezvous, and stays."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.agents = folder, []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.endpoint = f"127.0.0.1:{probe.getsockname()[1]}"

    def join(self) -> None:
        command = [EXAMPLE, self.endpoint, self.folder / "corpus.txt", self.folder / "run", *RECIPE.split()]
        variables = {
            "RANKS_PER_HOST": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "PET_LOCAL_ADDR": "127.0.0.1",
            "PYTHONUNBUFFERED": "1",
        }
        variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with (self.folder / "log").open("a") as log:
            self.agents.append(psutil.Popen(command, env=os.environ | variables, stdout=log, stderr=log))

    def leave(self) -> None:
        self.agents[-1].terminate()
        self.agents.pop().wait(PATIENCE)

    def kill(self) -> None:
        agent = self.agents.pop()
        for process in (agent, *agent.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        agent.wait(PATIENCE)

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def await_progress(self, since: int) -> None:
        """Wait until the log, from `since` on, has a start on all agents, and then for some steps."""
        deadline, wanted = time.monotonic() + PATIENCE, None
        while wanted is None or len(logged(self.folder / "run")) < wanted:
            if time.monotonic() > deadline or self.agents[0].poll() is not None:
                sys.exit(f"the run did not go on:\n{self.log()[since:]}")
            if wanted is None and re.search(
                rf"(?s) {len(self.agents)} ranks? on .*\nrun ", self.log()[since:]
            ):
                wanted = len(logged(self.folder / "run")) + 10
            time.sleep(0.1)


def logged(run: Path) -> list[tuple[int, float, str]]:
    text = (run / "metrics.jsonl").read_text() if (run / "metrics.jsonl").exists() else ""
    return [(row["step"], row["loss"], row["hash"]) for row in map(json.loads, text.split("\n")[:-1])]


def summary(run: Path) -> dict:
    return json.loads((run / "summary.json").read_text())


def disturb(folder: Path, events: int, draw: random.Random) -> None:
    hosts = Hosts(folder)
    try:
        hosts.join()
        hosts.await_progress(0)
        endings = [hosts.kill, hosts.leave] * events
        for _ in range(events):
            count, since = len(hosts.agents), len(hosts.log())
            event = hosts.join if count == 1 or (count == 2 and draw.random() < 0.7) else endings.pop(0)
            before = len(logged(folder / "run"))
            event()
            hosts.await_progress(since)
            resumed = int([0, *re.findall(r"resumed after step (\d+)", hosts.log()[since:])][-1])
            print(
                f"{event.__name__:6}{len(hosts.agents)} hosts, {max(0, before - resumed)} steps lost",
                flush=True,
            )
        for agent in hosts.agents:
            agent.terminate()
        psutil.wait_procs(hosts.agents, PATIENCE)
    finally:
        while hosts.agents and hosts.agents[-1].is_running():
            hosts.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "corpus.txt").write_text(" ".join(map(str, range(5000))))
        disturb(folder, options.events, random.Random(options.seed))
        disturbed, straight = folder / "run", folder / "straight"
        flags = f"{RECIPE} --ranks 1 --stop-after {summary(disturbed)['step']}".split()
        command = [
            sys.executable,
            "-m",
            "samestep",
            "train",
            folder / "corpus.txt",
            *flags,
            "--out",
            straight,
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        hashes = [summary(run)["weights_sha256"] for run in (disturbed, straight)]
        print(f"after {summary(straight)['step']} steps: {hashes[0][:16]}, and undisturbed {hashes[1][:16]}")
        return int(hashes[0] != hashes[1] or logged(disturbed) != logged(straight))


if __name__ == "__main__":
    sys.exit(main())
