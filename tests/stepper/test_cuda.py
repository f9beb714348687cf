"""The Stepper and the drop-ins on one GPU, which two ranks share. These skip where there is none."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PATIENCE

VARIABLES = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
if os.environ["TEST_CUDA_DEVICES"] != "all":
    VARIABLES["CUDA_VISIBLE_DEVICES"] = os.environ["TEST_CUDA_DEVICES"]
VARIABLES |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "HF_HUB_OFFLINE": "1"}


def results_on(device, folder):
    """Each case's results: on both ranks of two, on one rank, and on one rank that resumes from the two."""

    def start(rank, ranks):
        argv = [sys.executable, Path(__file__).with_name("on_one_gpu.py"), folder, device]
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(argv, env=VARIABLES | place, text=True, **streams)

    processes, results = [start(0, 2), start(1, 2), start(0, 1)], {}
    try:
        for process in processes:
            output = process.communicate(timeout=PATIENCE)[0]
            assert "\nresult " in output, output
            for line in output.split("\nresult ")[1:]:
                case, result = json.loads(line.splitlines()[0])
                results.setdefault(case, []).append(result)
    finally:
        for process in processes:
            process.kill()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    if not torch.version.cuda or not int(subprocess.check_output(count, env=VARIABLES)):
        pytest.skip("no GPU")
    return results_on("cuda", tmp_path_factory.mktemp("gpu"))


@pytest.mark.parametrize("case", ["stepper", "sharded", "trainer", "strategy"])
def test_one_hash_on_one_and_two_ranks_and_across_a_resume(results, case):
    for result in results[case]:
        assert not isinstance(result, str), result  # a traceback
    assert results[case] == [results[case][0]] * 4
