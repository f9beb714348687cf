"""`samestep.train`, `load` and `sample`: the command's runs, from Python and from notebooks."""

import inspect
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Unpack

from samestep.config.synonyms import meaning_of
from samestep.errors import RunError, SamestepError, UsageError, flag, flag_words
from samestep.run.keywords import Data, Location, SamplingFlags, TrainFlags

if TYPE_CHECKING:
    from torch import nn

    from samestep.data.tokenizer import Tokenizer

INSIDE = "SAMESTEP_INSIDE_TRAIN"  # set for the command that `train` starts


class Run(dict[str, Any]):
    """What `train` returns: the run's summary.json, and its `folder`. It can be given wherever that path can."""

    def __init__(self, folder: Path, summary: Mapping[str, Any]) -> None:
        super().__init__(summary)
        self.folder = folder

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        figures = [f"{name}={self[name]}" for name in ("step", "train_loss", "val_loss") if name in self]
        return f"Run({', '.join([f'folder={str(self.folder)!r}', *figures])})"


def train(*data: Data, **flags: Unpack[TrainFlags]) -> Run:
    """`samestep train`, with its flags as keywords: `train("a.txt", steps=100, ranks=2, bf16=False, out="run")`.

    Each of `data`, and `val`, is a path, or else is in memory: texts, records or conversations, in a list, a
    `datasets.Dataset`, a DataFrame or any iterable. That is saved in the run's data/, so the run resumes and audits.
    `model` may be a class or function that a file defines, and `model_args` a dict. `--from` is `from_`.

    The command runs in a new interpreter, so the bits do not depend on what this one has done, and an interrupt
    saves the run before it is raised here. The summary of a `dry_run` is empty.
    """
    from samestep.config.request import absolute
    from samestep.report.metrics import read_summary
    from samestep.run.in_memory import SavedData, is_location, names_files
    from samestep.run.run_folder import default_folder

    if os.environ.get(INSIDE):
        raise UsageError(
            "the file of the model starts a run as it is imported; put that under `if __name__ == '__main__':`"
        )
    given: dict[str, Any] = {name.removesuffix("_"): value for name, value in flags.items()}
    given["out"] = out = Path(given.get("out") or default_folder(bool(given.get("resume")))).expanduser()
    saved = SavedData(out, given.get("text_field") or "text")
    try:
        corpus = [saved.path_of(each, "corpus") for each in data]
        for name in ("corpus", "val"):
            value = given.get(name)
            is_list = isinstance(value, list | tuple) and all(map(is_location, value))
            # A list of strings is one of paths, unless the corpus is in memory and they name no files.
            if value is not None and not (is_list and (not saved.paths or all(map(names_files, value)))):
                given[name] = saved.path_of(value, name)
        words = list(absolute({"corpus": corpus})["corpus"])  # so that none passes for a flag
        _run_command(words + [word for name, value in given.items() for word in _words(name, value)])
    except SamestepError as error:
        if any(str(path) in str(error) for path in saved.paths):
            error.add_note("That file held the data that was given in memory, with one item on each line.")
        raise
    finally:
        saved.remove_unused()
    return Run(Path(os.path.abspath(out)), {} if given.get("dry_run") else read_summary(out) or {})


def _run_command(words: list[str]) -> None:
    """Run `samestep train`, pass on what it prints, and raise its error."""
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


def _relay(lines: IO[str]) -> None:
    for line in lines:
        sys.stdout.write(line)
        sys.stdout.flush()


def _relay_remarks(lines: IO[str], error: list[str]) -> None:
    """Pass on warnings. The error, from its first line on, is kept for the exception."""
    for line in lines:
        if error or line.startswith(("error: ", "Traceback")):
            error.append(line)
        else:
            sys.stderr.write(line)


def _words(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Mapping):
        spell = _literal if name == "model_args" else str
        return flag_words(name, [f"{key}={spell(each)}" for key, each in value.items()]) if value else []
    if isinstance(value, bool):
        return flag_words(name, value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return flag_words(name, list(value))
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
    **sampling: Unpack[SamplingFlags],
) -> list[dict[str, Any]]:
    """`samestep sample --json`, with its flags as keywords: `sample("run", ["Once", "Twice"], tokens=20, seed=1)`.

    `prompts` is one text, a `Path` to a file of records, or a list. Each member of a list is a text, a list of
    messages, or a record with a `prompt`. Returns a record for each, with its `completion` and `logprobs`.
    """
    from samestep.generate.config import SamplingConfig
    from samestep.generate.prompts import complete, parse_prompts, read_prompts
    from samestep.generate.text import TextGenerator
    from samestep.hf.locate import find_model

    known = list(inspect.signature(sample).parameters)
    for name in sampling.keys() - set(known):
        meaning = meaning_of(name, known)
        raise UsageError(
            f"sample has no {name}; {meaning.hint(str) if meaning else 'it has ' + ', '.join(known)}"
        )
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


def _show_keywords(function: Any, keywords: type) -> None:
    """Editors read `Unpack` from the source. Notebooks complete from the signature, so spell the keywords out there."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    more = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=...)
        for name in keywords.__annotations__
    ]
    function.__signature__ = signature.replace(parameters=[*own, *more])


_show_keywords(train, TrainFlags)
_show_keywords(sample, SamplingFlags)
