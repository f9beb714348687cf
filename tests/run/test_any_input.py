"""Any flag value and any damage ends in success or in one clear message: no traceback, no hang, no file lost."""

import os
import shutil
import tempfile
import typing
from pathlib import Path

import pytest
from helpers import TINY, Command, Run, train
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from samestep.config.file import TYPES
from samestep.errors import flag

EXAMPLES = settings(max_examples=int(os.environ.get("SAMESTEP_DRAWS", 30)), phases=[Phase.generate])
NUMBERS = [
    "0",
    "1",
    "2",
    "3",
    "7",
    "-1",
    "-5",
    "0.5",
    "1e-300",
    "1e300",
    "nan",
    "inf",
    "100000000000",
    "4611686018427387904",
    "99999999999999999999",
]
TEXTS = ["", " ", ".", "..", "run", "run/best", "\x1b[31m", "é", "x" * 300, "bpe:0", "char", "*"]
# These are slow or use the network when they are right, and have tests of their own.
LEFT_OUT = {"compile", "wandb", "tensorboard"}


def draw_flag(draw):
    name = draw.choice(sorted(TYPES.keys() - LEFT_OUT))
    kinds = [TYPES[name]]
    for kind in kinds:  # through unions and tuples, down to types and literal values
        kinds += typing.get_args(kind)
    if bool in kinds:
        return [flag(draw.choice([name, f"no_{name}"]))]
    choices = [kind for kind in kinds if isinstance(kind, str | int)]
    pool = choices or (NUMBERS if int in kinds or float in kinds else TEXTS)
    return [flag(name), *draw.choices(pool, k=2 if name == "betas" else 1)]


def ends_clearly(*arguments, cwd):
    result = Command(*arguments, cwd=cwd, env={"HF_HUB_OFFLINE": "1"}).wait(90)
    assert "Traceback" not in result.err and "\x1b" not in result.out, result.err
    errors = [line for line in result.err.splitlines() if line.startswith("error: ")]
    assert result.status in (0, 1, 2, 3) and len(errors) == (result.status == 2 or "error: " in result.err)
    assert result.status == 0 or errors or arguments[0] == "diff", result.err
    return result


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, recipe):
    flags = "--ranks 2 --save-every 9 --stop-after 18 --keep 9"
    return train(tmp_path_factory.mktemp("stopped") / "run", *recipe, flags).folder


@EXAMPLES
@given(st.randoms(use_true_random=True))
def test_any_flags(corpus, stopped, draw):
    flags, resume = [draw_flag(draw) for _ in range(draw.randint(1, 2))], draw.random() < 0.3
    note(f"{flags}, {resume=}")
    with tempfile.TemporaryDirectory() as scratch:
        before = contents(shutil.copytree(stopped, Path(scratch, "run")))
        start = (
            ["--resume --out run --stop-after 19"] if resume else [corpus, TINY, "--out new --stop-after 2"]
        )
        result = ends_clearly("train", *start, "--ranks 1", *flags, cwd=scratch)
        if result.status == 2 or not resume:
            assert before.items() <= contents(Path(scratch, "run")).items()


def flip(path, data, at):
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


DAMAGE = {
    "flip": flip,
    "flip early": lambda path, data, at: flip(path, data, at % 600),
    "cut": lambda path, data, at: path.write_bytes(data[:at]),
    "zero": lambda path, data, at: path.write_bytes(data[:at] + bytes(len(data) - at)),
    "other JSON": lambda path, data, at: path.write_text(["[]", "{}", '{"step": 18}', "null\n"][at % 4]),
    "remove": lambda path, data, at: path.unlink(),
    "folder": lambda path, data, at: path.unlink() or path.mkdir(),
}
READERS = ["sample run --tokens 2", "export run/best hf", "report run", "diff run run", "eval run --ranks 1"]


@EXAMPLES
@given(st.randoms(use_true_random=True))
def test_any_damage(stopped, straight, draw):
    with tempfile.TemporaryDirectory() as scratch:
        run = shutil.copytree(stopped, Path(scratch, "run"))
        files = {str(path.relative_to(run)): whole for path, whole in sorted(contents(run).items()) if whole}
        names = [name for name in files if "rank" not in name or "rank1-0" in name]
        for name in draw.sample(names, draw.randint(1, 3)):
            how, at = draw.choice(list(DAMAGE)), draw.randrange(len(files[name]))
            note(f"{name}: {how} at {at}")
            DAMAGE[how](run / name, files[name], at)
        (run / "checkpoints/step-00000018/notes.txt").write_text("mine")
        before = contents(run)
        ends_clearly(draw.choice(READERS), cwd=scratch)
        assert contents(run) == before

        result = ends_clearly("train --resume --ranks 1 --out run", cwd=scratch)
        after = contents(run)
        if result.status == 0:
            assert Run(run).summary["weights_sha256"] == straight.summary["weights_sha256"]
        # A checkpoint's files may have been set aside under another name.
        assert all(whole in after.values() for path, whole in before.items() if "checkpoints" in path.parts)
        assert before.keys() - after.keys() <= {path for path in before if path.parent != run}
