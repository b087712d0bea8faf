"""The `rlhf` command: a thin wrapper of `pipeline.api`."""

import typer

from pipeline.cli import data, labels, models, training

app = typer.Typer(
    help="RLHF for small language models: SFT, a reward model, then PPO. Try: rlhf run quickstart",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(training.app)
app.add_typer(models.app)
app.add_typer(labels.app)
app.add_typer(data.data_app, name="data")
app.add_typer(labels.labels_app, name="labels")
