"""The `samestep` command: pick a subcommand, and turn errors into messages and exit statuses."""

import difflib
import importlib
import io
import os
import sys
from collections.abc import Sequence

from samestep.cli import console
from samestep.errors import SamestepError, UsageError, instead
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
    "inspect": "find a run's spike, and show that step's rows and gradients",
    "report": "rank runs in a table, and plot them on one HTML page",
}
# What other tools call them.
OTHER_NAMES = {
    **dict.fromkeys(("fit", "run", "finetune", "pretrain", "sft"), "train"),
    **dict.fromkeys(("evaluate", "validate", "test"), "eval"),
    **dict.fromkeys(("generate", "inference", "predict"), "sample"),
    **{"merge": "export", "compare": "diff", "plot": "report", "replay": "audit"},
}


def _usage() -> str:
    rows = "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
    return f"usage: samestep COMMAND [--help] ...\n\nThe same run, the same bits, on any layout.\n\n{rows}"


def _no_such_command(argv: Sequence[str]) -> UsageError:
    names = {name: name for name in COMMANDS} | OTHER_NAMES
    close = difflib.get_close_matches(argv[0].lower(), names, n=1, cutoff=0.7)
    meant = [instead("", names[name], *argv[1:]) for name in close]
    return UsageError(f"there is no command {argv[0]!r}; choose from {', '.join(COMMANDS)}", *meant)


def main(argv: Sequence[str]) -> int:
    try:
        if not argv:
            console.note(_usage())
            return 2
        if argv[0] in ("-h", "--help", "--version"):
            console.say(f"samestep {__version__}" if argv[0] == "--version" else _usage())
            return 0
        if argv[0] not in COMMANDS:
            raise _no_such_command(argv)
        return importlib.import_module(f"samestep.cli.{argv[0]}").main(list(argv[1:]))
    except SamestepError as error:
        from samestep.cli import remedies

        console.note("\n".join([f"error: {error}", *remedies.spelled(error)]))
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
