"""`samestep.train`, `load` and `sample`: the command's runs, from Python and from notebooks."""

import inspect
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from samestep.errors import RunError, UsageError, flag, flag_words

if TYPE_CHECKING:
    from torch import nn

    from samestep.data.tokenizer import Tokenizer

Location = str | os.PathLike[str]
INSIDE = "SAMESTEP_INSIDE_TRAIN"  # set for the command that `train` starts


def train(*corpus: Location, **flags: Any) -> dict[str, Any]:
    """`samestep train`, with its flags as keywords: `train("a.txt", steps=100, ranks=2, bf16=False, out="run")`.

    Returns the run's summary.json; nothing for a `dry_run`. `model` may be a class or function that a file defines,
    and `model_args` a dict. The command runs in a new interpreter, so the bits do not depend on what this one has
    done, and an interrupt saves the run before it is raised here.
    """
    from samestep.config.request import absolute
    from samestep.report.metrics import read_summary
    from samestep.run.run_folder import default_folder

    if os.environ.get(INSIDE):
        raise UsageError(
            "the file of the model starts a run as it is imported; put that under `if __name__ == '__main__':`"
        )
    out = Path(flags.pop("out", None) or default_folder(bool(flags.get("resume")))).expanduser()
    words = list(absolute({"corpus": map(os.fspath, corpus)})["corpus"])  # so that none passes for a flag
    words += [word for name, value in (flags | {"out": out}).items() for word in _words(name, value)]
    environment = os.environ | {
        INSIDE: "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONIOENCODING": "utf-8",
    }
    remarks: list[str] = []
    with subprocess.Popen(
        [sys.executable, "-m", "samestep", "train", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment,
        encoding="utf-8",
        errors="replace",
    ) as command:
        assert command.stdout and command.stderr
        # A notebook shows what passes through this process's streams, and not what a child writes to its own.
        beside = threading.Thread(target=_relay_remarks, args=(command.stderr, remarks))
        beside.start()
        try:
            _relay(command.stdout)
        except KeyboardInterrupt:
            command.terminate()
            _relay(command.stdout)
            raise
        finally:
            beside.join()
    if command.returncode:
        message = (
            "".join(remarks).removeprefix("error: ").strip()
            or f"the run ended with status {command.returncode}"
        )
        raise (UsageError if command.returncode == UsageError.exit_status else RunError)(message)
    return {} if flags.get("dry_run") else read_summary(out) or {}


def _relay(lines: IO[str]) -> None:
    for line in lines:
        sys.stdout.write(line)
        sys.stdout.flush()


def _relay_remarks(lines: IO[str], error: list[str]) -> None:
    """Pass on warnings. The error, from its first line on, is kept for the exception."""
    for line in lines:
        if error or line.startswith(("error: ", "╭", "Traceback")):
            error.append(line)
        else:
            sys.stderr.write(line)


def _words(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, Mapping):
        spell = _literal if name == "model_args" else str
        return flag_words(name, [f"{key}={spell(each)}" for key, each in value.items()]) if value else []
    if isinstance(value, bool | list | tuple):
        return flag_words(name, value)
    return [f"{flag(name)}={_target(value) if name == 'model' else value}"]


def _literal(value: Any) -> str:
    """Spell one of `model_args` so that the module gets the same value."""
    from samestep.models.user_code import parse_literal

    try:
        parse_literal(repr(value))
    except (ValueError, SyntaxError, TypeError):
        raise UsageError(
            f"model_args cannot hold a {type(value).__name__} such as {value!r}, since the recipe must record it. "
            "Give plain numbers, text, and lists and dicts of those"
        ) from None
    return repr(value)


def _target(model: Location | Callable[..., Any]) -> str:
    """FILE.py:NAME."""
    if not callable(model):
        return os.fspath(model)
    module = inspect.getmodule(model)
    file, name = getattr(module, "__file__", None), getattr(model, "__name__", "")
    if not file or getattr(module, name, None) is not model:
        raise UsageError(
            "model must be a class or function at the top level of a file, which every rank can run and the recipe "
            "can record. In a notebook, start its cell with `%%writefile net.py`, and give model='net.py:NAME'"
        )
    return f"{file}:{name}"


def load(
    path: Location,
    model: Location | Callable[..., Any] | None = None,
    base: Location | None = None,
    allow_changed_model: bool = False,
) -> "tuple[nn.Module, Tokenizer]":
    """Any model that `samestep sample` takes, on the CPU in fp32 and in eval mode, and its tokenizer.

    An adapter comes merged. The other arguments are the command's flags of those names.
    """
    from samestep.hf.locate import find_model, tokenizer_of

    code, frozen = _target(model) if model else None, os.fspath(base) if base else None
    saved = find_model(
        os.fspath(path), warnings.warn, code=code, base=frozen, allow_changed=allow_changed_model
    ).merged()
    return saved.build(), tokenizer_of(saved)


def sample(
    path: Location,
    prompts: str | os.PathLike[str] | Iterable[Any] = "",
    *,
    model: Location | Callable[..., Any] | None = None,
    base: Location | None = None,
    allow_changed_model: bool = False,
    chat_template: str | None = None,
    device: str = "auto",
    ops: str | None = None,
    **sampling: Any,
) -> list[dict[str, Any]]:
    """`samestep sample --json`, with its flags as keywords: `sample("run", ["Once", "Twice"], tokens=20, seed=1)`.

    `prompts` is one text, a `Path` to a file of records, or a list. Each member of a list is a text, a list of
    messages, or a record with a `prompt`. Returns a record for each, with its `completion` and `logprobs`.
    """
    from samestep.generate.config import SamplingConfig
    from samestep.generate.prompts import complete, parse_prompts, read_prompts
    from samestep.generate.text import TextGenerator
    from samestep.hf.locate import find_model

    config = SamplingConfig(**sampling)
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device must be auto, cpu or cuda, not {device!r}")
    if ops not in (None, "tuned", "reference", "portable"):
        raise UsageError(f"ops must be tuned, reference or portable, not {ops!r}")
    if isinstance(prompts, os.PathLike):
        parsed = read_prompts(Path(prompts))
    else:
        given = [prompts] if isinstance(prompts, str | dict) else prompts
        parsed = parse_prompts((f"prompt {number}", each) for number, each in enumerate(given, 1))
    code, frozen = _target(model) if model else None, os.fspath(base) if base else None
    saved = find_model(
        os.fspath(path), warnings.warn, code=code, base=frozen, allow_changed=allow_changed_model
    )
    return list(complete(TextGenerator(saved, device, ops=ops), parsed, config, chat_template, warnings.warn))
