"""Plain lines for people. Users' text passes through here, so it cannot steer the terminal."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from samestep.errors import UsageError

# Control characters but for tab and newline, direction overrides, and bytes that were not text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match.group())[1:-1], text)


def require_text(text: str, what: str) -> None:
    """Refuse an argument or a line of input whose bytes did not decode."""
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(
            f"{what} is not valid UTF-8: {text[:60]}. Convert it, as with iconv -f latin1 -t utf-8"
        )


class _Dispensable:
    """A stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def outlive_readers() -> None:
    """From now on a closed pipe, a terminal that has hung up or a full log does not end this process."""
    for name in ("stdout", "stderr"):
        if not isinstance(stream := getattr(sys, name), _Dispensable):
            setattr(sys, name, _Dispensable(stream))


def _line(text: str, stream: TextIO) -> None:
    # One write, so that lines from several ranks do not interleave.
    stream.write(printable(text) + "\n")
    stream.flush()


def say(text: str = "") -> None:
    """A result, on standard output."""
    _line(text, sys.stdout)


def stream(pieces: Iterable[str], opening: str = "") -> str:
    """A result that is shown as it comes, as one line or more. Returns the pieces joined."""
    shown = []
    try:
        for piece in itertools.chain([opening], pieces):
            shown.append(piece)
            sys.stdout.write(printable(piece))
            sys.stdout.flush()
    finally:
        say()
    return "".join(shown[1:])


def note(text: str) -> None:
    """A remark beside the result, on standard error."""
    _line(text, sys.stderr)


def warn(text: str) -> None:
    note(f"warning: {text}")
