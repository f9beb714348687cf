"""The `samestep` command: pick a subcommand, and turn errors into messages and exit statuses."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from samestep.cli import console
from samestep.errors import SamestepError, UsageError
from samestep.version import __version__

# Each is a module of this package with `main(argv) -> int`, imported only when it is asked for.
COMMANDS = {
    "train": "train a language model on every core or GPU",
    "verify": "show that a recipe gives the same bits on every layout",
    "diff": "say where two runs part",
    "audit": "replay a run from its checkpoints, and compare every step",
    "check": "compare your own distributed script with a single process",
    "eval": "measure a model's loss on a corpus",
    "sample": "write text with a model",
    "chat": "talk to a chat model",
    "export": "write a folder that transformers loads",
    "inspect": "show one step's rows, losses and gradients",
    "report": "plot runs on one HTML page",
}


def _usage() -> str:
    rows = "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
    return f"usage: samestep COMMAND [--help] ...\n\nThe same run, the same bits, on any layout.\n\n{rows}"


def main(argv: Sequence[str]) -> int:
    try:
        if not argv:
            console.note(_usage())
            return 2
        if argv[0] in ("-h", "--help", "--version"):
            console.say(f"samestep {__version__}" if argv[0] == "--version" else _usage())
            return 0
        if argv[0] not in COMMANDS:
            raise UsageError(f"there is no command {argv[0]!r}; choose from {', '.join(COMMANDS)}")
        return importlib.import_module(f"samestep.cli.{argv[0]}").main(list(argv[1:]))
    except SamestepError as error:
        console.note(f"error: {error}")
        return error.exit_status
    except MemoryError:
        console.note("error: out of memory. Give it less at a time, or raise the limit of this process")
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        console.note(f"error: {error}")
        return 1


def run() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(main(sys.argv[1:]))
