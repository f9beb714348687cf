import json
import shutil
import struct
import sys

import numpy as np
import psutil
import pytest
from helpers import TINY, command, train
from tensorboardX.proto.event_pb2 import Event

from samestep.run import sinks

SAME_AS_RUN = f"{TINY} --tokenizer bpe:300 --ranks 1 --eval-every 2 --save-every 2"
# Like the service, it keeps one history for each id and says which step it expects next.
FAKE_WANDB = """
import json, os, pathlib, time, types

def init(project, id, resume, **rest):
    history = pathlib.Path(__file__).with_name(f"{project}-{id}.jsonl")
    history.touch()
    if project == "offline":
        raise ConnectionError("no network")

    def log(row, step, commit):
        if step == 3 and project == "crash":
            os._exit(9)
        if step == 3 and project == "hang":
            history.write_text(str(os.getpid()))
            time.sleep(600)
        with history.open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\\n")

    steps = [json.loads(line)["step"] for line in history.read_text().splitlines()]
    config = types.SimpleNamespace(update=lambda recipe, allow_val_change: None)
    return types.SimpleNamespace(step=max(steps, default=-1) + 1, log=log, config=config, finish=lambda: None)
"""


@pytest.fixture
def fake(tmp_path):
    (tmp_path / "wandb.py").write_text(FAKE_WANDB)
    return {"PYTHONPATH": str(tmp_path), "WANDB_MODE": "offline"}


def tensorboard_curve(folder, tag):
    """As TensorBoard shows it: a session's start hides the steps from there on."""
    curve = []
    for path in sorted(folder.iterdir()):
        data, at = path.read_bytes(), 0
        while at < len(data):
            (size,) = struct.unpack_from("<Q", data, at)
            event, at = Event.FromString(data[at + 12 : at + 12 + size]), at + size + 16
            if event.HasField("session_log"):
                curve = [point for point in curve if point[0] < event.step]
            curve += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return curve


def test_a_resumed_run_continues_one_curve(run, corpus, tmp_path, fake):
    out = tmp_path / "run"
    train(out, corpus, SAME_AS_RUN, "--stop-after 2")
    train(out, "--resume --stop-after 5 --tensorboard --wandb demo --ranks 2", env=fake)
    shutil.rmtree(out / "checkpoints/step-00000005")  # as after a crash: step 5 is taken again
    resumed = train(out, "--resume --ranks 1", env=fake)
    assert resumed.bits == run.bits and "warning: --" not in resumed.result.err

    for name in ("loss", "val_loss"):
        expected = [(row["step"], np.float32(row[name])) for row in run.rows if name in row]
        assert tensorboard_curve(out / "tensorboard", name) == expected
    (history,) = tmp_path.glob("demo-*.jsonl")
    logged = [json.loads(line) for line in history.read_text().splitlines()]
    assert [(row["step"], row["loss"]) for row in logged] == [(row["step"], row["loss"]) for row in run.rows]


def test_the_real_wandb_offline(corpus, tmp_path):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    logged = train(tmp_path / "run", corpus, TINY, "--ranks 1 --wandb demo", env=env)
    assert "warning: --" not in logged.result.err
    identity = json.loads((logged.folder / "wandb.json").read_text())["id"]
    (record,) = logged.folder.glob(f"wandb/offline-run-*/run-{identity}.wandb")
    assert all(repr(row["loss"]).encode() in record.read_bytes() for row in logged.rows)


@pytest.mark.parametrize(
    ("project", "warning"),
    [("offline", "failed (ConnectionError: no network)"), ("crash", "failed"), ("hang", "did not finish")],
)
def test_a_broken_sink_costs_one_warning(run, corpus, tmp_path, fake, project, warning):
    patch = (lambda: setattr(sinks, "PATIENCE_SECONDS", 2)) if project == "hang" else None
    broken = train(tmp_path / "run", corpus, SAME_AS_RUN, "--wandb", project, env=fake, patch=patch)
    assert broken.bits == run.bits
    assert broken.result.err.count("warning: --wandb") == 1 and warning in broken.result.err
    for history in tmp_path.glob("hang-*"):
        assert not history.read_text().isdigit() or not psutil.pid_exists(int(history.read_text()))


@pytest.mark.parametrize(("flags", "package"), [("--tensorboard", "tensorboardX"), ("--wandb demo", "wandb")])
def test_a_missing_package_is_named_before_training(corpus, tmp_path, flags, package):
    result = command(
        "train",
        corpus,
        TINY,
        flags,
        "--out",
        tmp_path / "run",
        patch=lambda: sys.modules.update({package: None}),
    )
    assert result.status == 2 and f"pip install {package}" in result.err
    assert not (tmp_path / "run").exists()
