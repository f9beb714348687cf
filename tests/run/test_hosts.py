"""Two hosts, as two network namespaces joined by a virtual cable."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import PATIENCE, Run, words


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    names = [f"samestep-{os.getpid()}-{index}" for index in range(2)]
    steps = [f"netns add {name}" for name in names]
    steps += [f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for index, name in enumerate(names):
        steps += [f"-n {name} addr add 10.77.0.{index + 1}/24 dev wire"]
        steps += [f"-n {name} link set {link} up" for link in ("wire", "lo")]
    try:
        for step in steps:
            done = subprocess.run(["ip", *step.split()], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"cannot make network namespaces: {done.stderr.strip()}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_hosts_give_the_hash_of_one_process(tmp_path, hosts, recipe, straight):
    nodes = []
    for index, name in enumerate(hosts):
        launcher = f"-m torch.distributed.run --nnodes 2 --node-rank {index} --nproc-per-node {index + 1}"
        launcher += " --master-addr 10.77.0.1 --master-port 29500"
        argv = [
            f"ip netns exec {name}",
            [sys.executable],
            launcher,
            "-m samestep train",
            *recipe,
            "--out",
            tmp_path / "run",
        ]
        # Each host has a token cache of its own.
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "SAMESTEP_CACHE": str(tmp_path / name)}
        nodes.append(
            subprocess.Popen(
                words(argv), env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
        )
    try:
        outputs = [node.communicate(timeout=PATIENCE)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], outputs
    run = Run(tmp_path / "run")
    assert run.summary["ranks"] == 3 and run.bits == straight.bits
    sent = subprocess.check_output(
        ["ip", "netns", "exec", hosts[1], "cat", "/sys/class/net/wire/statistics/tx_bytes"]
    )
    assert int(sent) > 20 * run.summary["parameters"]  # the gradients really crossed the wire
