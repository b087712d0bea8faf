"""`rlhf annotate` and `rlhf labels`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import pipeline
from pipeline.cli import options
from pipeline.cli.options import Overrides, report_errors

if TYPE_CHECKING:
    from pipeline.annotation.agreement import LabelCounts, LabelStatistics

app = typer.Typer(rich_markup_mode=None)
labels_app = typer.Typer(help="Statistics, export and import of labels.", no_args_is_help=True, rich_markup_mode=None)

Store = Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe, its run directory, or a labels.db.")]
ExportFormat = Literal["canonical", "trl", "csv", "label-studio", "argilla", "demonstrations"]


@app.command("annotate")
def annotate_responses(
    recipe: options.Recipe,
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8765,
    host: Annotated[str, typer.Option(help="A non-loopback address gets an access token.")] = "127.0.0.1",
) -> None:
    """Rank the model's responses in a browser, or with a judge (RLAIF). `rlhf run` then trains on the labels."""
    with report_errors("Stopped. All labels are saved."):
        pipeline.annotate(recipe, overrides or [], host=host, port=port)


@labels_app.command("stats")
def show_statistics(recipe: Store, overrides: Overrides = None, as_json: options.AsJson = False) -> None:
    """Show label counts, median time per label, inter-annotator agreement and position bias."""
    with report_errors():
        statistics = pipeline.label_stats(recipe, overrides or [])
    options.print_result(statistics, as_json, _print_statistics)


@labels_app.command("export")
def export_labels(
    recipe: Store,
    out: Annotated[Path, typer.Argument(help="The file to write.")],
    overrides: Overrides = None,
    format: Annotated[ExportFormat | None, typer.Option(help="Default: csv for a .csv file, else canonical.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
) -> None:
    """Write the labels to a file."""
    with report_errors():
        row_count = pipeline.export_labels(recipe, out, overrides or [], format=format, force=force)
    typer.echo(f"Wrote {row_count} rows to {out}.")


@labels_app.command("import")
def import_labels(
    recipe: Store,
    file: options.Data,
    overrides: Overrides = None,
    column: options.Columns = None,
    value: options.Values = None,
    split: options.Split = None,
    sheet: options.Sheet = None,
    config: options.Config = None,
    data_dir: options.DataDir = None,
) -> None:
    """Add a file of preferences to the label store. Duplicates of stored labels are skipped."""
    with report_errors():
        source_options = options.build_source_options(column, split, sheet, config, data_dir, value)
        counts = pipeline.import_labels(recipe, file, overrides or [], **source_options)
    typer.echo(f"Added {counts['added']} labels. Skipped {counts['known']} that were already stored.")


def _format_counts(counts: "LabelCounts") -> str:
    details = {
        "model-labelled": counts["model_labelled"],
        "all bad": counts["all_bad"],
        "with a written response": counts["written"],
        "skips": counts["skipped"],
    }
    parts = [f"{counts['labels']} labels", *(f"{count} {name}" for name, count in details.items() if count)]
    if counts["median_seconds"] is not None:
        parts.append(f"median {counts['median_seconds']:.1f} s per label")
    return ", ".join(parts)


def _print_statistics(statistics: "LabelStatistics") -> None:
    from pipeline.cli.output import print_styled  # rich is slow to import.

    print_styled([(_format_counts(statistics), "bold")])
    print_styled([("  ".join(f"Round {round}: {count}." for round, count in statistics["rounds"].items()), "")])
    agreement = "Too few tasks have two labelers to measure inter-annotator agreement."
    if statistics["alpha"] is not None:
        agreement = f"Krippendorff's alpha is {statistics['alpha']:.2f}, on {statistics['shared_tasks']} shared tasks."
    print_styled([(agreement, "")])
    for labeler in statistics["labellers"]:
        line = f"  {labeler['name']}: {_format_counts(labeler)}"
        if labeler["agreement"] is not None:
            line += f"; agrees on {labeler['agreement']:.0%} of {labeler['shared_pairs']} pairs"
        if labeler["prefers_first"] is not None:
            line += f"; prefers the response shown first in {labeler['prefers_first']:.0%} of untied pairs"
        print_styled([(line + (" (significant position bias)" if labeler["side_bias"] else ""), "")])
