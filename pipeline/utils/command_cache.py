"""Caches that last for one command, for values such as the commit of a Hub branch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_CACHES: ContextVar[dict[str, dict[Any, Any]]] = ContextVar("command_caches")


@contextmanager
def open_command_scope() -> Iterator[None]:
    """Use empty caches within the block, or within each call of the decorated function."""
    token = _CACHES.set({})
    try:
        yield
    finally:
        _CACHES.reset(token)


def get_command_cache(name: str) -> dict[Any, Any]:
    """Return the cache called `name`. Outside `open_command_scope`, each call returns a new one."""
    return _CACHES.get({}).setdefault(name, {})
