"""The options, error handling and result output that several commands have in common."""

import json
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, TypedDict, TypeVar

import typer

import pipeline

Result = TypeVar("Result")


@contextmanager
def report_errors(interrupt_message: str = "Stopped.") -> Iterator[None]:
    """Exit without a traceback: with status 1 after a user error, or 128 + the signal number after an interrupt."""
    try:
        yield
    except (pipeline.UserError, OSError) as error:
        from pipeline.utils.logging import sanitize_text

        typer.echo(f"Error: {sanitize_text(str(error))}", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt as interrupt:
        typer.echo(interrupt_message, err=True)
        raise typer.Exit(128 + next(iter(interrupt.args), signal.SIGINT)) from None


Recipe = Annotated[str, typer.Argument(help="A YAML file, a run directory, or a bundled recipe, such as quickstart.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="key=value, as in ppo.max_steps=50.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Data = Annotated[str, typer.Argument(metavar="FILE", help="A file, a directory, a quoted glob, or a Hub dataset.")]
Columns = Annotated[list[str] | None, typer.Option("--column", help="FIELD=COLUMN, as in prompt=Question. Repeatable.")]
Values = Annotated[list[str] | None, typer.Option("--value", help="FIELD.OLD=NEW, as in winner.0=tie. Repeatable.")]
Split = Annotated[str | None, typer.Option(help="The split of a dataset or directory, as in test or train[:100].")]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook.")]
Config = Annotated[str | None, typer.Option(help="The configuration of a Hub dataset.")]
DataDir = Annotated[str | None, typer.Option(help="A directory inside a Hub dataset.")]
Format = Annotated[Literal["chat", "text"] | None, typer.Option(help="Default: as trained, else chat.")]
SystemPrompt = Annotated[str | None, typer.Option(help="Default: as trained.")]
Thinking = Annotated[bool | None, typer.Option(help="Sample a reasoning trace first. Default: as trained, else no.")]
MaxNewTokens = Annotated[int | None, typer.Option(help="Default: as trained, else 128.")]
Temperature = Annotated[float | None, typer.Option(help="Default: as trained, else 1. 0 is greedy.")]
MaxLength = Annotated[int, typer.Option(help="Maximum tokens of prompt and completion together.")]
Reward = Annotated[str | None, typer.Option(help="The scorer for best-of-N: a reward model or file.py:function.")]
Precision = Literal["auto", "bf16", "fp32"]


class SourceOptions(TypedDict):
    columns: dict[str, list[str]]
    values: dict[str, dict[str, str | None]]
    split: str | None
    sheet: str | None
    config: str | None
    data_dir: str | None


def build_source_options(
    columns: list[str] | None,
    split: str | None,
    sheet: str | None,
    config: str | None,
    data_dir: str | None,
    values: list[str] | None = None,
) -> SourceOptions:
    options = SourceOptions(columns={}, values={}, split=split, sheet=sheet, config=config, data_dir=data_dir)
    for argument in columns or ():
        field, separator, column = argument.partition("=")
        if not separator:
            raise pipeline.UserError(f"Write --column as FIELD=COLUMN, as in prompt=Question: got {argument!r}.")
        options["columns"].setdefault(field.strip(), []).extend([] if column in ("", "null") else [column])
    for argument in values or ():
        if not (match := re.fullmatch(r"\s*(\w+)\.(.*)=(.*)", argument, re.DOTALL)):
            raise pipeline.UserError(f"Write --value as FIELD.OLD=NEW, as in winner.0=tie: got {argument!r}.")
        options["values"].setdefault(match[1], {})[match[2]] = None if match[3] in ("", "null") else match[3]
    return options


def print_result(result: Result, as_json: bool, print_text: Callable[[Result], None]) -> None:
    if as_json:
        typer.echo(json.dumps(result, indent=2))
    else:
        print_text(result)
