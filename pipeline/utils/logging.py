"""The `pipeline` logger, and the handler that prints its records to standard output."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

BOLD = {"style": "bold"}
DIM = {"style": "dim"}
"""Values for the `extra` argument of a logging call."""

_SECRET_SUFFIXES = ("_TOKEN", "_API_KEY", "_SECRET", "_PASSWORD")
_MIN_SECRET_LENGTH = 8

# Markup is disabled because the text of users and models is printed here.
console = Console(markup=False, emoji=False, highlight=False)
logger = logging.getLogger("pipeline")


def sanitize_text(text: str) -> str:
    """Mask credentials from the environment, and escape control characters, including newlines."""
    for name, value in os.environ.items():
        if name.endswith(_SECRET_SUFFIXES) and len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, f"<{name}>")
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def truncate_text(text: str, max_length: int = 200) -> str:
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def build_text(text: str, style: str = "") -> Text:
    """Return `text` sanitized, with escapes for the characters that standard output cannot encode."""
    encoded = sanitize_text(text).encode(console.encoding, "backslashreplace")
    return Text(encoded.decode(console.encoding), style)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def log_heading(text: str) -> None:
    logger.info(text, extra=BOLD | {"is_heading": True}, stacklevel=2)


@contextmanager
def suppress_logging() -> Iterator[None]:
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def can_show_progress_bar() -> bool:
    """Whether this package's own handler prints INFO records, to a terminal or a notebook."""
    is_enabled = is_main_process() and logger.isEnabledFor(logging.INFO) and _handler in logger.handlers
    return is_enabled and (console.is_terminal or console.is_jupyter) and not _is_printed_by_caller(logging.INFO)


def _filter_record(record: logging.LogRecord) -> bool:
    """Sanitize `record` for every handler, including the caller's, and drop it on all ranks but 0."""
    record.msg = sanitize_text(record.getMessage())
    record.args = None
    return is_main_process()


def _is_printed_by_caller(level: int) -> bool:
    """Whether a record at `level` reaches another handler on a standard stream, such as that of `basicConfig`."""
    # While a progress bar is shown, rich replaces the standard streams with proxies.
    streams = [getattr(stream, "rich_proxied_file", stream) for stream in (sys.stdout, sys.stderr)]
    handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
    return any(getattr(handler, "stream", None) in streams and level >= handler.level for handler in handlers)


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "is_shown_by_bar", False) or _is_printed_by_caller(record.levelno):
            return
        if getattr(record, "is_heading", False):
            console.line()
        if record.levelno >= logging.WARNING:
            text = build_text(f"Warning: {record.getMessage()}", "yellow")
        else:
            text = build_text(record.getMessage(), getattr(record, "style", ""))
        console.print(text, soft_wrap=True)


_handler = ConsoleHandler()
logger.addHandler(_handler)
logger.addFilter(_filter_record)
logger.setLevel(logger.level or logging.INFO)
