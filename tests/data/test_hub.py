"""Models and data sets by name, from a stand-in hub on this machine."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import huggingface_hub
import pytest
from helpers import command, train
from models.support import PIRATE, publish_chat

from samestep.data.config import DataConfig
from samestep.data.sources import select
from samestep.errors import UsageError
from samestep.hf.model import fetch

SHORT = "--batch 2 --steps 2 --no-bf16 --ranks 1"

ROUTE = re.compile(r"/(?:api/)?(?:models/|datasets/)?(\w+/\w+)(?:/(revision|tree|resolve)/(\w+)/?(.*))?")


class Hub(http.server.BaseHTTPRequestHandler):
    """The few routes that `snapshot_download` uses."""

    def do_GET(self):
        name, route, revision, path = ROUTE.fullmatch(
            urllib.parse.unquote(self.path.partition("?")[0])
        ).groups()
        commits = self.server.repositories.get(name, {})
        commit = next(reversed(commits), None) if revision in (None, "main") else revision
        if commit not in commits:
            return self.send_error(404)
        files = commits[commit]
        if route == "resolve":
            body = files[path]
        elif route == "tree":
            entries = [{"type": "file", "path": p, "size": len(d), "oid": sha(d)} for p, d in files.items()]
            body = json.dumps(entries).encode()
        else:
            body = json.dumps(
                {"id": name, "sha": commit, "siblings": [{"rfilename": p} for p in files]}
            ).encode()
        self.send_response(200)
        for header, value in {
            "X-Repo-Commit": commit,
            "ETag": sha(body),
            "Content-Length": len(body),
        }.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def sha(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """A function that makes a commit of these files in a repository, and returns its hash."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.repositories, download = {}, huggingface_hub.snapshot_download
    place = {
        "endpoint": f"http://127.0.0.1:{server.server_port}",
        "cache_dir": tmp_path / "hub",
        "token": False,
    }
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: download(*a, **k, **place))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def commit(name, files):
        commits = server.repositories.setdefault(name, {})
        commits[made := sha(f"{name} {len(commits)}".encode())] = files
        return made

    commit.close = lambda: place.update(local_files_only=True)
    yield commit
    server.shutdown()
    server.server_close()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_keeps_to_the_commits_that_it_began_with(publish, tmp_path):
    lines = PIRATE.read_bytes().splitlines(keepends=True)
    splits = {"train": lines[:20], "validation": lines[20:24], "test": lines[24:]}
    data = publish("some/chats", {f"data/{name}.jsonl": b"".join(each) for name, each in splits.items()})
    model = publish("some/model", files_of(publish_chat(tmp_path / "first")))
    flags = ("hf://datasets/some/chats", SHORT, "--lora 2 --init some/model")
    straight = train(tmp_path / "straight", *flags)
    assert re.findall(r"(\d+) conversations of", straight.result.out) == ["20", "4"]
    run = train(tmp_path / "run", *flags, "--stop-after 1")
    config = (run.folder / "config.toml").read_text()
    assert f'"hf://datasets/some/chats@{data}"' in config and f'init = "some/model@{model}"' in config

    publish("some/chats", {"train.jsonl": b"".join(lines[::2])})
    publish("some/model", files_of(publish_chat(tmp_path / "second", hidden_size=16)))
    assert "width 16" in command("train", *flags, "--dry-run").out
    assert "width 32" in command("train", *flags, "--dry-run --init", f"some/model@{model}").out
    assert train(run.folder, *flags, "--resume").bits == straight.bits
    publish.close()
    assert json.loads(command("eval", run.folder, "--json --ranks 1").out)["loss"] == run.summary["val_loss"]
    command("export", run.folder, tmp_path / "adapter", "--adapter")
    exported = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert (exported["base_model_name_or_path"], exported["revision"]) == ("some/model", model)


def test_the_weights_that_the_index_names_are_fetched(publish, tmp_path):
    files = files_of(publish_chat(tmp_path / "model"))
    index = json.dumps({"weight_map": {"a tensor": "part[1].safetensors"}}).encode()
    files |= {"part[1].safetensors": files.pop("model.safetensors"), "model.safetensors.index.json": index}
    publish("some/model", files | {"model-fp8.safetensors": b"gigabytes"})
    assert [path.name for path in fetch("some/model", None).glob("*.safetensors")] == ["part[1].safetensors"]


def test_one_subset_of_a_data_set_is_read(publish):
    header = "".join(
        f"- config_name: {name}\n  data_files:\n  - path: {name}/train-*\n" for name in ("main", "hard")
    )
    files = {f"{name}/train-0.jsonl": json.dumps({"text": name}).encode() for name in ("main", "hard")}
    publish("some/sums", files | {"README.md": f"---\nconfigs:\n{header}---\n".encode()})

    def read(path):
        (sources,) = select(DataConfig(corpus=(f"hf://datasets/some/{path}",)), print).training
        return [source.path.parent.name for source in sources]

    assert [read(f"sums/{path}") for path in ("hard", "main", "hard/train-0.jsonl")] == [
        ["hard"],
        ["main"],
        ["hard"],
    ]
    for path, named in [
        ("sums", "has the subsets main, hard"),
        ("sums/easy", "has no files"),
        ("none", "failed"),
    ]:
        with pytest.raises(UsageError, match=named):
            read(path)
