"""Every kernel compiles for the GPUs that users have, and fits them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PATIENCE
from ops.compile_for_gpu import GPUS

import samestep.ops

TENSOR_MEMORY_COLUMNS = 512  # of a B200


def compiled_for(cache, *args):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), *args]
    output = subprocess.check_output(
        command, env=os.environ | {"TRITON_CACHE_DIR": str(cache)}, timeout=PATIENCE
    )
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("names", [[*GPUS][:4], [*GPUS][4:]], ids=" ".join)
def test_every_kernel_fits(tmp_path, names):
    kernels = compiled_for(tmp_path, *names)
    assert {each["gpu"] for each in kernels if each["shared"]} == set(names)
    assert [each for each in kernels if each["shared"] > GPUS[each["gpu"]][-1] * 1024] == []
    assert [each for each in kernels if (each["tensor_memory_size"] or 0) > TENSOR_MEMORY_COLUMNS] == []


def test_every_kernel_reaches_machine_code_with_no_atomics(tmp_path):
    kernels = compiled_for(tmp_path, "--whole", "H100", "MI300")
    assert [each for each in kernels if each["atomics"]] == []
    sources = [path.read_text() for path in Path(samestep.ops.__file__).parent.glob("*/*.py")]
    # A kernel is a Triton function that returns nothing. `_store` is the one such helper.
    defined = [
        found
        for text in sources
        for found in re.findall(r"@triton\.jit.*\ndef (\w+)\(([^)]*)\)( -> Any)?", text)
    ]
    launched = {name for name, _, returns in defined if not returns} - {"_store"}
    assert {each["kernel"] for each in kernels} == launched
