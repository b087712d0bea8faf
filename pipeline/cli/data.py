"""The `rlhf data` commands."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

import pipeline
from pipeline.cli import options

data_app = typer.Typer(help="Inspect or convert a data file.", no_args_is_help=True, rich_markup_mode=None)

Kind = Annotated[
    Literal["prompts", "demonstrations", "preferences"] | None, typer.Option(help="Read it as this kind of record.")
]


@data_app.command("check")
def check_data(
    file: options.Data,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the line of every skipped row.")] = False,
    kind: Kind = None,
    column: options.Columns = None,
    value: options.Values = None,
    split: options.Split = None,
    sheet: options.Sheet = None,
    config: options.Config = None,
    data_dir: options.DataDir = None,
    model: Annotated[str | None, typer.Option(help="Also tokenize the rows for this model.")] = None,
    max_length: Annotated[int, typer.Option(min=8, help="With --model: as in a recipe.")] = 1024,
    format: Annotated[Literal["chat", "text"] | None, typer.Option(help="With --model: as in a recipe.")] = None,
    system_prompt: Annotated[str | None, typer.Option(help="With --model: as in a recipe.")] = None,
    thinking: Annotated[bool | None, typer.Option(help="With --model: as in a recipe.")] = None,
) -> None:
    """Show a file's format and statistics, and the reason for each skipped row."""
    with options.report_errors(), redirect_stdout(sys.stderr):  # Keeps progress output out of the JSON.
        source = options.build_source_options(column, split, sheet, config, data_dir, value)
        summary = pipeline.check_data(
            file,
            kind=kind,
            model=model,
            max_length=max_length,
            format=format,
            system_prompt=system_prompt,
            thinking=thinking,
            **source,
        )
    from pipeline.cli.data_output import print_summary

    options.print_result(summary, as_json, print_summary)


@data_app.command("convert")
def convert_data(
    file: options.Data,
    out: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="The file to write.")],
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
    kind: Kind = None,
    column: options.Columns = None,
    value: options.Values = None,
    split: options.Split = None,
    sheet: options.Sheet = None,
    config: options.Config = None,
    data_dir: options.DataDir = None,
) -> None:
    """Write a file's records in the canonical format."""
    with options.report_errors():
        source = options.build_source_options(column, split, sheet, config, data_dir, value)
        counts = pipeline.convert_data(file, out, kind=kind, force=force, **source)
    from pipeline.cli.data_output import print_counts, print_styled

    print_counts(counts)
    print_styled([(f"Wrote {out}.", "")])
