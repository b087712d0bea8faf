"""Running the user's async functions from synchronous code."""

import asyncio
import inspect
import threading
from functools import cache


@cache
def _start_event_loop() -> asyncio.AbstractEventLoop:
    """The loop has its own thread, because a notebook's main thread already runs one. As in TRL, it is kept for the
    life of the process, because an async HTTP client stays bound to the loop on which it was first used.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rlhf-event-loop", daemon=True).start()
    return loop


def resolve_coroutine(value: object) -> object:
    """Return the result of `value` if it is a coroutine, and otherwise `value` itself."""
    if not inspect.iscoroutine(value):
        return value
    future = asyncio.run_coroutine_threadsafe(value, _start_event_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # Stops the coroutine after a KeyboardInterrupt.
