"""`samestep check`: compare a user's own distributed script with a single process."""

import json
import shlex
from dataclasses import dataclass
from typing import Annotated

import tyro

from samestep.cli import console
from samestep.cli.parse import parse
from samestep.errors import UsageError

_USAGE = "samestep check [OPTIONS] -- SCRIPT.py [ARGS], or -- -m MODULE [ARGS]"


@dataclass(frozen=True)
class Options:
    """samestep check [OPTIONS] -- SCRIPT.py [ARGS]

    Run an unmodified torchrun-style script for a few steps, on local ranks and as a single process, and
    report where they disagree. The script really runs: point its output at a scratch folder.
    `-m MODULE` in place of SCRIPT.py runs a module as `python -m` would.

    Exit status: 0 passed, 1 failed, 2 bad usage, 3 cannot tell.
    """

    ranks: int = 2
    """Processes to start."""
    steps: int = 5
    """Optimizer steps to watch before stopping the script."""
    reference: Annotated[str | None, tyro.conf.arg(metavar='"ARGS"')] = None
    """All the arguments for the single process. Rarely needed: it is given the ranks' samples. Default: the same."""
    timeout: float = 120.0
    """Seconds to wait for each step, the first included."""
    strict: tyro.conf.FlagCreatePairsOff[bool] = False
    """Exit with status 3 unless every check could be made."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print the report as JSON."""


def main(argv: list[str]) -> int:
    flags, command = _split(argv)
    options = parse(Options, flags, "check", rest=["--", *command])
    if command[:1] == ["-m"]:
        command = [f"-m {command[1]}", *command[2:]] if command[1:] else []
    if not command:
        raise UsageError(f"name the script to check: {_USAGE}")
    try:
        reference = None if options.reference is None else shlex.split(options.reference)
    except ValueError as error:
        raise UsageError(f"--reference is not a valid argument list: {error}") from None

    from samestep.check import check

    report = check(
        command[0],
        command[1:],
        ranks=options.ranks,
        steps=options.steps,
        reference=reference,
        timeout=options.timeout,
        strict=options.strict,
    )
    console.say(json.dumps(report.to_json(), indent=2) if options.json else "\n".join(report.lines()))
    return report.exit_status


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our flags, and the script with its own."""
    flags: list[str] = []
    words = iter(argv)
    for word in words:
        if word == "--":
            return flags, list(words)
        if word == "-m" or (word.endswith(".py") and not word.startswith("-")):
            return flags, [word, *words]
        # Its value starts with dashes, and would be taken for a flag.
        value = next(words, None) if word == "--reference" else None
        flags.append(word if value is None else f"{word}={value}")
    return flags, []
