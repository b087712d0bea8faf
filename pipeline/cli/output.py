"""Styled and side-by-side terminal output."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.table import Table
from rich.text import Text

from pipeline.utils.logging import build_text, console


def print_styled(parts: Iterable[tuple[str, str]]) -> None:
    """Print one line from (text, style) pairs."""
    console.print(Text.assemble(*(build_text(text, style) for text, style in parts)), soft_wrap=True)


@contextmanager
def show_columns(titles: list[str]) -> Iterator[Callable[[list[str]], None]]:
    """Yield a function that redraws one text under each of `titles`."""
    with Live(console=console, vertical_overflow="crop") as live:

        def update_columns(texts: list[str]) -> None:
            table = Table(box=None, expand=True, show_header=len(titles) > 1, pad_edge=False)
            for title in titles:
                table.add_column(build_text(title), ratio=1, overflow="fold")
            table.add_row(*(Text("\n").join(map(build_text, text.split("\n"))) for text in texts))
            live.update(table)

        yield update_columns
    console.line()
