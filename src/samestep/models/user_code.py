"""Running the file that `--model` or `--reward` names as FILE.py:NAME, and reporting what goes wrong in it."""

import ast
import contextlib
import hashlib
import math
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from samestep.errors import SamestepError, UsageError, retry
from samestep.files import read_whole

_LIBRARIES = tuple(
    str(folder) + os.sep for folder in (Path(__file__).parents[1], Path(torch.__file__).parent)
)


def split_target(target: str, flag: str = "--model") -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        hint = (
            ". Name the corpus before this flag"
            if os.path.exists(target) and not target.endswith(".py")
            else ""
        )
        raise UsageError(
            f"{flag} takes FILE.py:NAME, a file and a class or function in it, not {target}{hint}"
        )
    path = Path(os.path.abspath(os.path.expanduser(file)))
    if not path.is_file():
        raise UsageError(f"{flag} {target}: there is no file {path}")
    return path, name


def not_named(target: str) -> UsageError:
    return UsageError(
        "this model is built by your own code, which samestep runs only when the command names it. "
        f"If you trust the file, add --model {target}",
        retry("If you trust it", model=target),
    )


def normalised(settings: Mapping[str, Any]) -> dict[str, Any]:
    """--model and --model-args in one spelling, which means the same from any folder."""
    found: dict[str, Any] = {}
    if settings.get("model"):
        found["model"] = os.path.abspath(os.path.expanduser(settings["model"]))
    if pairs := settings.get("model_args"):
        found["model_args"] = tuple(
            f"{key}={value!r}" for key, value in sorted(parse_arguments(pairs).items())
        )
    return found


class _NamedConstants(ast.NodeTransformer):
    """Reads `inf` and `nan`, as `repr` writes them, and `true` and `false`."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        values: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "true": True, "false": False}
        return ast.Constant(values[node.id]) if node.id in values else node


def parse_literal(text: str) -> Any:
    """Read a Python literal. Anything else raises ValueError, SyntaxError or TypeError."""
    return ast.literal_eval(_NamedConstants().visit(ast.parse(text.strip(), mode="eval")))


def parse_arguments(pairs: Sequence[str]) -> dict[str, Any]:
    """--model-args. A value is a Python literal if it reads as one, and otherwise text."""
    arguments = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise UsageError(f"--model-args takes KEY=VALUE, not {pair}. Name the corpus before this flag")
        if key == "vocab_size":
            raise UsageError("the model is given vocab_size already; to change it, use --vocab-size")
        try:
            arguments[key] = parse_literal(text)
        except (ValueError, SyntaxError, TypeError):
            arguments[key] = text
    return arguments


def fingerprint(target: str, flag: str = "--model") -> str:
    """A hash of NAME, the file, and the modules that it imports from its own folder. Line ends do not count."""
    path, name = split_target(target, flag)
    digest, files = hashlib.sha256(name.encode()), [path]
    with blamed(f"reading {path}", flag):
        for file in files:  # grows
            source = read_whole(file).removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
            digest.update(hashlib.sha256(source).digest())
            found = _imported_files(ast.parse(source, file), file, path.parent)
            files += [each for each in dict.fromkeys(found) if each not in files and each.is_file()]
    return digest.hexdigest()


def _imported_files(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
    """Where under `root` the modules that `file` imports would be."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            level = getattr(node, "level", 0)
            place = file.parents[level - 1] if level else root
            for part in filter(None, f"{getattr(node, 'module', None) or ''}.{alias.name}".split(".")):
                place /= part
                yield from (place.with_name(f"{part}.py"), place / "__init__.py")


def load(target: str, sha256: str, flag: str = "--model") -> Callable[..., Any]:
    """The class or function. The file runs once in a process, as a module that can import its neighbours."""
    path, name = split_target(target, flag)
    key = f"samestep_model_{sha256[:16]}"
    if key not in sys.modules:
        if fingerprint(target, flag) != sha256:
            raise UsageError(
                f"{path}, or a file that it imports, changed while the run was starting; run it again"
            )
        module = sys.modules[key] = types.ModuleType(key)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            with blamed(f"importing {path}", flag):
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[key]
            raise
    defined = vars(sys.modules[key])
    if not callable(defined.get(name)):
        own = [each for each, value in defined.items() if getattr(value, "__module__", None) == key]
        raise UsageError(f"{path} has no class or function {name}; it defines {', '.join(own) or 'none'}")
    return defined[name]


@contextlib.contextmanager
def blamed(doing: str, flag: str = "--model") -> Iterator[None]:
    """Turn an exception in the user's code into one message, with only their own part of the traceback."""
    try:
        yield
    except SamestepError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        hidden = (*_LIBRARIES, contextlib.__file__, ast.__file__)
        theirs = traceback.format_list([frame for frame in frames if not frame.filename.startswith(hidden)])
        heading = ["Traceback (most recent call last):\n"] if theirs else []
        report = "".join([*heading, *theirs, *traceback.format_exception_only(error)]).rstrip()
        raise UsageError(f"{flag} failed while {doing}:\n{report}") from error
