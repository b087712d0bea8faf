"""The commands that use trained models."""

import json
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import pipeline
from pipeline.cli import options

app = typer.Typer(rich_markup_mode=None)

Model = Annotated[str, typer.Argument(help="A Hub name, a model directory, a LoRA adapter or a checkpoint.")]
FastKernels = Annotated[Literal["auto", "false"], typer.Option(help="false runs stock transformers and peft modules.")]


def _build_keyword_arguments(context: typer.Context) -> dict[str, Any]:
    """Convert the command's options to the keyword arguments of its Python function, which have the same names."""
    arguments = {key: value for key, value in context.params.items() if key not in ("baseline", "model", "models")}
    if "prompts" in arguments:
        source_options = [arguments.pop(key) for key in ("column", "split", "sheet", "config", "data_dir", "value")]
        arguments["prompts"] = {"path": arguments["prompts"], **options.build_source_options(*source_options)}
    return arguments


@app.command("score")
def score_preferences(
    reward_model: Annotated[str, typer.Argument(help="The directory or Hub name of a sequence classifier.")],
    file: options.Data,
    as_json: options.AsJson = False,
    label: Annotated[str | None, typer.Option(help="The positive label, if the model has several.")] = None,
    format: Annotated[Literal["chat", "text"], typer.Option(help="Used if the model has no saved format.")] = "chat",
    column: options.Columns = None,
    value: options.Values = None,
    split: options.Split = None,
    sheet: options.Sheet = None,
    config: options.Config = None,
    data_dir: options.DataDir = None,
) -> None:
    """Evaluate a reward model on a file of preferences."""
    with options.report_errors(), redirect_stdout(sys.stderr):
        source = options.build_source_options(column, split, sheet, config, data_dir, value)
        metrics = pipeline.score(reward_model, file, label=label, format=format, **source)
    from pipeline.cli.score_output import print_score

    options.print_result(metrics, as_json, print_score)


@app.command("compare")
def compare_models(
    context: typer.Context,
    baseline: Model,
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="One or more models, or best-of-N:MODEL.")],
    prompts: Annotated[str, typer.Option(metavar="FILE", help="Prompts that no model was trained on.")],
    judge: Annotated[str, typer.Option(help="A classifier, file.py:function, an LLM, or people.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for summary.json and report.html.")],
    label: Annotated[str | None, typer.Option(help="The positive label, if the judge has several.")] = None,
    rubric: Annotated[str | None, typer.Option(help="For an LLM judge: text, or a .txt or .md file.")] = None,
    endpoint: Annotated[str | None, typer.Option(metavar="URL", help="The judge's OpenAI-compatible server.")] = None,
    host: Annotated[str | None, typer.Option(help="For --judge people: the address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(help="For --judge people: the port to listen on.")] = None,
    demonstrations: Annotated[str | None, typer.Option(metavar="FILE", help="Test data for bits per byte.")] = None,
    reward: options.Reward = None,
    format: options.Format = None,
    system_prompt: options.SystemPrompt = None,
    thinking: options.Thinking = None,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = None,
    max_length: options.MaxLength = 1024,
    max_prompts: Annotated[int, typer.Option(help="The maximum number of distinct prompts, selected by hash.")] = 500,
    seed: int = 0,
    precision: options.Precision = "auto",
    fast_kernels: FastKernels = "auto",
    column: options.Columns = None,
    value: options.Values = None,
    split: options.Split = None,
    sheet: options.Sheet = None,
    config: options.Config = None,
    data_dir: options.DataDir = None,
) -> None:
    """Compare models on the same prompts with a judge."""
    with options.report_errors():
        pipeline.compare(baseline, *models, **_build_keyword_arguments(context))


@app.command("generate")
def generate_completions(
    context: typer.Context,
    model: Model,
    prompts: Annotated[str, typer.Option(metavar="FILE", help="Prompts in any supported format.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="JSON Lines. Default: standard output.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite --out if it exists.")] = False,
    best_of: Annotated[int, typer.Option(min=1, metavar="N", help="Sample N, and keep the best by --reward.")] = 1,
    reward: options.Reward = None,
    format: options.Format = None,
    system_prompt: options.SystemPrompt = None,
    thinking: options.Thinking = None,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = None,
    max_length: options.MaxLength = 1024,
    seed: int = 0,
    precision: options.Precision = "auto",
    fast_kernels: FastKernels = "auto",
    column: options.Columns = None,
    value: options.Values = None,
    split: options.Split = None,
    sheet: options.Sheet = None,
    config: options.Config = None,
    data_dir: options.DataDir = None,
) -> None:
    """Generate a completion for each prompt in a file."""
    with options.report_errors(), redirect_stdout(sys.stderr):
        rows = pipeline.generate(model, **_build_keyword_arguments(context))
    if out:
        typer.echo(f"Wrote {len(rows)} completions to {out}.")
    else:
        for row in rows:
            typer.echo(json.dumps(row, default=str))


@app.command("chat")
def run_chat(
    context: typer.Context,
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Several models are shown side by side.")],
    format: options.Format = None,
    system_prompt: options.SystemPrompt = None,
    thinking: options.Thinking = None,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = None,
    max_length: options.MaxLength = 1024,
    seed: int = 0,
    precision: options.Precision = "auto",
    fast_kernels: FastKernels = "auto",
) -> None:
    """Chat with one or more models."""
    from pipeline.cli.output import print_styled, show_columns  # rich is slow to import.

    with options.report_errors():
        conversation = pipeline.chat(*models, **_build_keyword_arguments(context))
        print_styled([("/reset clears the history, and /quit or Ctrl-D exits.", "dim")])
        with suppress(EOFError):
            while (text := input("> " if sys.stdin.isatty() else "")).strip() != "/quit":
                if text.strip() == "/reset":
                    conversation.reset()
                elif text.strip():
                    with show_columns(conversation.names) as update_columns:
                        conversation.say(text, update_columns)


@app.command("export")
def export_model(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A run directory, or any model that `generate` takes.")],
    out: Annotated[str, typer.Argument(help="A new directory or .gguf file, or owner/name for the Hub.")],
    dtype: Annotated[Literal["bf16", "fp16", "fp32"] | None, typer.Option(help="Default: the base model's.")] = None,
    format: Annotated[
        Literal["transformers", "gguf", "ollama", "hub"] | None,
        typer.Option(help="Default: gguf if OUT ends in .gguf, else transformers."),
    ] = None,
    base: Annotated[str | None, typer.Option(help="The model before training. Default: as the run recorded.")] = None,
    prompts: Annotated[str | None, typer.Option(metavar="FILE", help="Prompts to measure the KL on.")] = None,
    llama_cpp: Annotated[str | None, typer.Option(metavar="DIR", help="A clone. Default: $LLAMA_CPP_DIR.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the Hub repository public.")] = False,
    tasks: Annotated[str | None, typer.Option(help="lm-eval task names or YAML files, comma-separated.")] = None,
    limit: Annotated[int | None, typer.Option(help="The maximum number of examples of each task.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Export a model for transformers, llama.cpp, Ollama or the Hub."""
    with options.report_errors(), redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = pipeline.export(**{key: value for key, value in context.params.items() if key != "as_json"})
    if as_json:
        typer.echo(json.dumps(result, indent=2))
