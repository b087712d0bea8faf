"""The training commands, and `rlhf init`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import pipeline
from pipeline.cli.options import Overrides, Recipe, report_errors

app = typer.Typer(rich_markup_mode=None)


def _add_recipe_command(function: Callable[..., object], summary: str) -> None:
    @app.command(function.__name__, help=summary)
    def run_command(
        recipe: Recipe,
        overrides: Overrides = None,
        dry_run: Annotated[bool, typer.Option("--dry-run", help="Validate, and estimate time and memory.")] = False,
        restart: Annotated[bool, typer.Option("--restart", help="Archive the stages and retrain them.")] = False,
    ) -> None:
        same_command = "The same command without --restart" if restart else "The same command"
        with report_errors(f"Stopped. {same_command} resumes from the last checkpoint or finished stage."):
            function(recipe, overrides or [], dry_run=dry_run, restart=restart)


_add_recipe_command(pipeline.run, "Run SFT, the reward model and PPO, then compare. A rerun resumes.")
_add_recipe_command(pipeline.sft, "Fine-tune a model on demonstrations.")
_add_recipe_command(pipeline.reward, "Train a reward model on preferences.")
_add_recipe_command(pipeline.ppo, "Fine-tune a model against a reward with PPO.")
_add_recipe_command(pipeline.dpo, "Fine-tune a model on preferences with DPO, which needs no reward model.")


@app.command("init")
def init_project(directory: Annotated[Path, typer.Argument(help="The output directory.")]) -> None:
    """Write a commented recipe and sample data to edit."""
    with report_errors():
        recipe = pipeline.init(directory)
    typer.echo(f"Wrote {recipe} and sample data. Edit them, then: rlhf run {shlex.quote(str(recipe))}")
