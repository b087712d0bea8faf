"""Defers SIGINT and SIGTERM until the current step is finished and checkpointed."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pipeline.utils.errors import StopRequested


@contextmanager
def defer_stop_signals() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the number of the first signal received, or 0. A second SIGINT is not deferred."""
    received_signal = 0

    def handle_signal(signal_number: int, _frame: object) -> None:
        nonlocal received_signal
        if not received_signal:
            received_signal = signal_number
            # The logger is not reentrant, and the signal may have interrupted it.
            os.write(2, b"\nStopping after this step is checkpointed.\n")
        elif signal_number == signal.SIGINT and "RANK" not in os.environ:  # A launcher forwards a duplicate SIGINT.
            raise StopRequested(signal_number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, handle_signal)
                stack.callback(signal.signal, signal_number, previous_handler or signal.SIG_DFL)
        yield lambda: received_signal
    if received_signal:
        raise StopRequested(received_signal)
