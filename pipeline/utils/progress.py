"""Progress reporting: periodic log records, which a bar replaces on the console of a terminal or notebook."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from pipeline.utils.logging import can_show_progress_bar, console, logger

_LOG_INTERVAL_SECONDS = 15


@contextmanager
def track_progress(name: str, total: int, initial: int = 0) -> Iterator[Callable[[str], None]]:
    """Yield a function that advances the progress by 1 and sets its status text."""
    has_bar = can_show_progress_bar()
    columns = (TextColumn(name), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    status_column = TextColumn("{task.fields[status]}", markup=False)
    bar = Progress(*columns, status_column, console=console, speed_estimate_period=600)
    task_id = bar.add_task(name, total=total, completed=initial, status="")
    start_time = time.monotonic()
    last_log_time = start_time

    def advance_progress(status: str) -> None:
        nonlocal last_log_time
        bar.update(task_id, advance=1, status=status)
        completed = int(bar.tasks[0].completed)
        now = time.monotonic()
        if now - last_log_time > _LOG_INTERVAL_SECONDS or completed == total:
            remaining = timedelta(seconds=round((now - start_time) / (completed - initial) * (total - completed)))
            logger.info(f"{name} {completed}/{total}  {status}  ({remaining} left)", extra={"is_shown_by_bar": has_bar})
            last_log_time = now

    with bar if has_bar else nullcontext():
        yield advance_progress
