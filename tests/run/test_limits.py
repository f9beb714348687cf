"""Every command refuses what is past a stated limit, with a message and in less than 2 GB."""

import os
import resource
import shutil
import sys

import pytest
import zstandard
from helpers import Command, command
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from samestep.mesh.limits import resident_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings against the cap")
WHOLE, LINE, UNCUT, MESSAGE = "268,435,456", "134,217,728", "33,554,432", "4,194,304"
NEWEST = "run/checkpoints/step-00000006"


def cap_memory():
    """What torch's import holds counts, but not the address space that earlier tests have left behind."""
    with open("/proc/self/status") as status:
        mapped = int(status.read().split("VmData:")[1].split()[0]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (mapped + 2 * 10**9 - min(resident_memory(), 3 * 10**8),) * 2)


def assert_refused(words, limit, cwd, stdin=None):
    def patch():
        cap_memory()
        if stdin:
            sys.stdin = open(stdin)  # noqa: SIM115

    result = Command(words, patch=patch, cwd=cwd).wait(60)
    assert result.status == 2 and limit in result.err and "Traceback" not in result.err, result.err[-2000:]


@pytest.fixture(scope="module")
def exported(tmp_path_factory, run):
    folder = tmp_path_factory.mktemp("exported") / "hf"
    assert command("export", run.folder, folder).status == 0
    return folder


@pytest.mark.parametrize(
    ("words", "file", "limit"),
    [
        ("train --config own.toml", "own.toml", WHOLE),
        ("train --init hf", "hf/config.json", WHOLE),
        ("train --model net.py:Net", "net.py", WHOLE),
        ("verify --tokenizer own.json", "own.json", WHOLE),
        ("eval hf run/config.toml", "hf/tokenizer.json", WHOLE),
        ("sample run", f"{NEWEST}/manifest.json", WHOLE),
        ("chat hf --chat-template own.jinja", "own.jinja", WHOLE),
        ("chat hf --chat-template plain", "input", MESSAGE),
        ("export hf again", "hf/generation_config.json", WHOLE),
        ("audit run", "run/summary.json", WHOLE),
        ("inspect run", "run/metrics.jsonl", LINE),
        ("diff run run", "run/metrics.jsonl", LINE),
        ("report run", "run/summary.json", WHOLE),
        ("check script.py", "script.py", WHOLE),
    ],
)
def test_a_file_of_3_gb(run, exported, tmp_path, words, file, limit):
    shutil.copytree(run.folder, tmp_path / "run")
    shutil.copytree(exported, tmp_path / "hf")
    (tmp_path / file).write_text("{😀", encoding="utf-8")  # for which Python takes four bytes a character
    os.truncate(tmp_path / file, 3 * 10**9)  # a hole, which takes no room on the disk
    assert_refused(words, limit, tmp_path, stdin="input" if file == "input" else None)


@pytest.mark.parametrize(
    ("words", "name", "start", "limit"),
    [
        ("train --tokenizer words.json", "a.txt", "", UNCUT),
        ("verify", "a.csv", "text\n😀", LINE),
        ("eval hf", "a.json", '[\n"😀', WHOLE),
        ("sample hf --prompts", "a.jsonl", '{"prompt": "😀', LINE),
    ],
)
def test_a_small_file_that_unpacks_to_one_endless_word(exported, tmp_path, words, name, start, limit):
    (tmp_path / "hf").symlink_to(exported)
    Tokenizer(WordLevel({"?": 0}, unk_token="?")).save(str(tmp_path / "words.json"))
    # One frame of 3 GB, written by hand since packing so much takes seconds. Each block repeats a byte 2**17 times.
    header, block, end = b"\x28\xb5\x2f\xfd\x00\x38", b"\x02\x00\x10a", b"\x01\x00\x00"
    (tmp_path / f"{name}.zst").write_bytes(zstandard.compress(start.encode()) + header + block * 23_000 + end)
    assert_refused(f"{words} {name}.zst", limit, tmp_path)


@pytest.mark.parametrize(
    "words",
    [
        *("eval run", "audit run", "inspect run --step 1", "check script.py"),
        *("verify --config run/config.toml", "train --config run/config.toml"),
    ],
)
def test_too_many_ranks_are_refused_before_any_starts(run, words, tmp_path):
    def patch():
        cap_memory()
        os.fork = lambda: sys.exit("a rank was started")

    (tmp_path / "run").symlink_to(run.folder)
    (tmp_path / "script.py").touch()
    name, *rest = words.split()
    refused = Command(name, "--ranks 60000", rest, patch=patch, cwd=tmp_path).wait(60)
    assert refused.status == 2 and ("from 2 to 64" if name == "check" else "memory") in refused.err
