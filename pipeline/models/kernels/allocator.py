"""glibc allocator settings for training and sampling on a CPU."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from pipeline.models.precision import ComputeSettings

# (`mallopt` parameter from malloc.h, value inside `keep_freed_memory`, value afterwards). Any `mallopt` call disables
# glibc's dynamic thresholds, so the thresholds are left at the maxima that it would have raised them to.
_MALLOPT_SETTINGS = (
    (-3, 2**25, 2**25),  # M_MMAP_THRESHOLD
    (1, 0, 128),  # M_MXFAST
    (-1, -1, 2**26),  # M_TRIM_THRESHOLD
    (-4, 0, 65536),  # M_MMAP_MAX
)
_lock = threading.Lock()


@cache
def _load_glibc(compute: ComputeSettings) -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if compute.uses_cpu_kernels and platform.libc_ver()[0] == "glibc" else None


def trim_heap(compute: ComputeSettings) -> None:
    """Return free memory to the OS, after work that fragments the heap into sizes that the next phase cannot reuse."""
    if libc := _load_glibc(compute):
        libc.malloc_trim(0)


@contextmanager
def keep_freed_memory(compute: ComputeSettings) -> Iterator[None]:
    """Stop glibc from unmapping each large tensor when it is freed, which makes the next pass page-fault it again."""
    libc = _load_glibc(compute)
    if not libc or not _lock.acquire(blocking=False):
        yield
        return
    for parameter, value, _ in _MALLOPT_SETTINGS:
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, _, value in _MALLOPT_SETTINGS:
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
        _lock.release()
