"""The signals that ask a run to stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

# Ctrl-C, a scheduler's warnings, a terminal that has closed, and the soft limit on CPU time.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGXCPU)


@contextlib.contextmanager
def on_stop_signal(react: Callable[[int], None]) -> Iterator[None]:
    """Call `react` for each stop signal. A second Ctrl-C, a second or more later, interrupts at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    first_interrupt: list[float] = []

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            first_interrupt.append(time.monotonic())
            # One Ctrl-C can arrive twice: from the terminal, and passed on by a launcher.
            if time.monotonic() - first_interrupt[0] > 1:
                raise KeyboardInterrupt
        react(number)

    nohup = (
        signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    )  # the user wants the run to outlive the terminal
    wanted = [number for number in STOP_SIGNALS if not (nohup and number == signal.SIGHUP)]
    before = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
