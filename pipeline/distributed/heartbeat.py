"""Exits this process when another rank stops responding.

A machine that loses power or its network closes no socket, so a collective would block until its timeout. That timeout
must be long, because rank 0 may be waiting for human judgments.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

HEARTBEAT_TIMEOUT_SECONDS = 45.0
RANK_LOST_MESSAGE = "Another rank has exited or is unreachable. Rerun the command to resume from the last checkpoint."


@contextmanager
def run_heartbeat() -> Iterator[None]:
    """Each rank increments a counter in the process group's store, and monitors the counter of the next rank."""
    assert dist.group.WORLD is not None
    # `clone` opens a separate connection. It is public, but missing from torch's type stubs.
    store = dist.group.WORLD.get_group_store().clone()  # type: ignore[attr-defined]
    interval = HEARTBEAT_TIMEOUT_SECONDS / 20
    rank = dist.get_rank()
    next_rank = (rank + 1) % dist.get_world_size()
    stopped = threading.Event()
    last_heartbeat_time = time.monotonic()

    def exchange_heartbeats() -> None:
        nonlocal last_heartbeat_time
        last_count = 0
        with suppress(RuntimeError):  # The store is lost with the first machine; `enforce_timeout` then exits.
            while not stopped.wait(interval):
                store.add(f"heartbeat/{rank}", 1)
                count = store.add(f"heartbeat/{next_rank}", 0)
                if count != last_count:
                    last_count = count
                    last_heartbeat_time = time.monotonic()

    def enforce_timeout() -> None:
        """Runs in its own thread, because a call to the store can block."""
        while not stopped.wait(interval):
            if time.monotonic() - last_heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS:
                print(f"Error: {RANK_LOST_MESSAGE}", file=sys.stderr, flush=True)
                os._exit(1)

    heartbeat_thread = threading.Thread(target=exchange_heartbeats, daemon=True)
    heartbeat_thread.start()
    threading.Thread(target=enforce_timeout, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
        heartbeat_thread.join(timeout=1)
