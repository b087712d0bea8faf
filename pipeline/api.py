"""The commands as Python functions. Heavy libraries are imported on the first call, so `rlhf --help` stays fast."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.utils.command_cache import open_command_scope
from pipeline.utils.errors import UserError

if TYPE_CHECKING:
    from pipeline.annotation.agreement import LabelStatistics
    from pipeline.artifacts.records import StageResults
    from pipeline.config.loader import Overrides, RecipeSource
    from pipeline.config.schema import PromptFormat
    from pipeline.data.records import Record
    from pipeline.data.table import Table
    from pipeline.evaluation.summary import Summary
    from pipeline.serving.result import ExportResult
    from pipeline.workflow.chat import Conversation
    from pipeline.workflow.dry_run import DryRunResult
    from pipeline.workflow.inspect_data import DataCounts, DataSummary
    from pipeline.workflow.score import ScoreResult

    RunOutput = Summary | DryRunResult
    StageOutput = StageResults | DryRunResult


@contextmanager
def _enter_command() -> Iterator[None]:
    # Libraries read both variables at import. Huge pages avoid most of a CPU step's page faults.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with open_command_scope():
        yield


def run(recipe: RecipeSource, overrides: Overrides = (), *, dry_run: bool = False, restart: bool = False) -> RunOutput:
    """Run SFT, reward modeling and PPO, then compare the models. Return the contents of `summary.json`.

    `recipe` is a YAML file, the name of a bundled recipe, or a dict. `overrides` is a list of `key=value`, or a dict
    with dotted keys. A second call resumes the run; `restart` archives the command's stages and retrains them.
    `dry_run` returns the plan and its cost estimates instead. Invalid input raises `UserError`.
    """
    return _run_training(recipe, overrides, None, dry_run, restart)


def sft(
    recipe: RecipeSource, overrides: Overrides = (), *, dry_run: bool = False, restart: bool = False
) -> StageOutput:
    """Fine-tune `model` on the demonstrations. Return the stage's results, with the saved directory as `model`."""
    return _run_training(recipe, overrides, "sft", dry_run, restart)


def reward(
    recipe: RecipeSource, overrides: Overrides = (), *, dry_run: bool = False, restart: bool = False
) -> StageOutput:
    """Train a reward model on the preferences. Return the stage's results, with the saved directory as `model`."""
    return _run_training(recipe, overrides, "reward", dry_run, restart)


def ppo(
    recipe: RecipeSource, overrides: Overrides = (), *, dry_run: bool = False, restart: bool = False
) -> StageOutput:
    """Optimize the policy for `ppo.reward`. Return the stage's results, with the saved directory as `model`."""
    return _run_training(recipe, overrides, "ppo", dry_run, restart)


def dpo(
    recipe: RecipeSource, overrides: Overrides = (), *, dry_run: bool = False, restart: bool = False
) -> StageOutput:
    """Train the SFT model with DPO. Return the stage's results, with the saved directory as `model`."""
    return _run_training(recipe, overrides, "dpo", dry_run, restart)


@_enter_command()
def _run_training(source: RecipeSource, overrides: Overrides, stage: str | None, dry_run: bool, restart: bool) -> Any:
    """The result's type depends on `stage` and `dry_run`, so each caller declares it."""
    from pipeline.config.loader import open_recipe

    with open_recipe(source, overrides, claim=not dry_run) as recipe:
        from pipeline.workflow.train import run_training

        return run_training(recipe, stage, dry_run, restart)


@_enter_command()
def check_data(
    data: object,
    *,
    kind: str | None = None,
    model: str | None = None,
    max_length: int = 1024,
    format: PromptFormat | None = None,
    system_prompt: str | None = None,
    thinking: bool | None = None,
    **options: object,
) -> DataSummary:
    """Report the format of `data`, and its kept and skipped rows. With a `model`, also report its tokenization.

    `data` takes any value of a recipe's `data.preferences`. `options` are the keys of a source: `columns`, `values`,
    `split`, `sheet`, `config` and `data_dir`. `kind` is prompts, demonstrations or preferences; by default, detected.
    """
    from pipeline.workflow.inspect_data import summarize_table

    table = _load_table(data, kind, options)
    summary = summarize_table(table)
    if model:
        from pipeline.workflow.inspect_tokens import inspect_tokenization

        summary["model"] = inspect_tokenization(table, str(model), max_length, format, system_prompt, thinking)
    return summary


@_enter_command()
def convert_data(
    data: object, out: str | Path, *, kind: str | None = None, force: bool = False, **options: object
) -> DataCounts:
    """Write `data` to `out` as canonical JSON Lines, and return its row counts. `force` overwrites `out`."""
    from pipeline.data.canonical import write_canonical
    from pipeline.workflow.inspect_data import count_records

    table = _load_table(data, kind, options)
    write_canonical(table, Path(out).expanduser(), force)
    return count_records(table)


def _load_table(data: object, kind: str | None, options: Mapping[str, object]) -> Table[Record]:
    from pipeline.config.loader import load_sources
    from pipeline.data.loading import detect_kind, load_records
    from pipeline.data.records import KINDS

    if kind is not None and kind not in KINDS:
        raise UserError(f"`kind` is one of {', '.join(KINDS)}, not {kind}.")
    sources = load_sources(data, options)
    return load_records(sources, KINDS[kind] if kind else detect_kind(sources))


@_enter_command()
def score(
    reward_model: str | Path,
    data: object,
    *,
    label: str | None = None,
    format: PromptFormat = "chat",
    **options: object,
) -> ScoreResult:
    """Return a reward model's accuracy on preferences, its calibration and length bias, and its most confident errors.

    `data` and `options` are as in `check_data`. `label` is the positive label of a classifier that has several.
    `format` applies only to a model with no saved format.
    """
    from pipeline.config.loader import load_sources
    from pipeline.config.scorers import ScorerSettings
    from pipeline.workflow.score import score_preferences

    return score_preferences(ScorerSettings(model=str(reward_model), label=label), load_sources(data, options), format)


@_enter_command()
def compare(
    baseline: str | Path,
    *models: str | Path,
    prompts: object,
    judge: object,
    out: str | Path,
    label: str | None = None,
    rubric: str | Path | None = None,
    endpoint: str | None = None,
    host: str | None = None,
    port: int | None = None,
    **settings: object,
) -> Summary:
    """Sample each model on `prompts`, and compare the completions with `judge`. Return `out`/summary.json's contents.

    A model is a Hub name, a directory, a LoRA adapter or a checkpoint. `prompts` and `judge` are written as in a
    recipe; `label`, `rubric`, `endpoint`, `host` and `port` are set on the judge. `settings` are the command's other
    options: `demonstrations`, `format`, `system_prompt`, `thinking`, `max_new_tokens`, `temperature`, `max_length`,
    `max_prompts`, `seed`, `precision`, `fast_kernels`, `micro_batch_tokens`, and the `reward` for `best-of-N:MODEL`.
    """
    from pipeline.config.commands import CompareSettings, parse_model_argument
    from pipeline.config.loader import apply_judge_options, load_settings

    if not models:
        raise UserError("Name at least one model to compare with the baseline.")
    model_settings = list(map(parse_model_argument, (baseline, *models)))
    judge = apply_judge_options(judge, label=label, rubric=rubric, endpoint=endpoint, host=host, port=port)
    validated = load_settings(CompareSettings, model_settings, judge=judge, prompts=prompts, out=out, **settings)
    from pipeline.workflow.compare import compare_models

    return compare_models(validated)


@_enter_command()
def generate(
    model: str | Path,
    prompts: object,
    *,
    out: str | Path | None = None,
    force: bool = False,
    best_of: int = 1,
    **settings: object,
) -> list[dict[str, object]]:
    """Return one row per prompt, with its input columns, `prompt`, `completion` and `finished`.

    `out` also writes the rows as JSON Lines, and `force` overwrites that file. A `best_of` above 1 needs a `reward`.
    That and the other `settings` are as in `compare`.
    """
    from pipeline.config.commands import GenerateSettings, parse_model_argument
    from pipeline.config.loader import load_settings

    validated = load_settings(GenerateSettings, [parse_model_argument(model, best_of)], prompts=prompts, **settings)
    from pipeline.workflow.generate import generate_completions_file

    return generate_completions_file(validated, Path(out).expanduser() if out else None, force)


@_enter_command()
def chat(model: str | Path, *others: str | Path, **settings: object) -> Conversation:
    """Return a conversation whose `say(text)` returns each model's completion. `settings` are as in `compare`."""
    from pipeline.config.commands import SamplingSettings, parse_model_argument
    from pipeline.config.loader import load_settings

    validated = load_settings(SamplingSettings, list(map(parse_model_argument, (model, *others))), **settings)
    from pipeline.workflow.chat import Conversation

    return Conversation(validated)


@_enter_command()
def export(
    model: str | Path, out: str | Path, *, dtype: str | None = None, format: str | None = None, **settings: object
) -> ExportResult:
    """Write `model`, or the last policy of a run directory, for serving. Return its KL from the trained model.

    `dtype` is bf16, fp16 or fp32, and defaults to the base model's. `format` is transformers, gguf, ollama or hub, for
    which `out` is `owner/name`. `settings` are the command's other options: `base`, `prompts`, `llama_cpp`, `public`,
    `tasks` and `limit`.
    """
    from pipeline.config.export import load_export_settings

    validated = load_export_settings(model, out, dtype=dtype, format=format, **settings)
    from pipeline.workflow.export import export_model

    return export_model(validated)


@_enter_command()
def annotate(
    recipe: RecipeSource, overrides: Overrides = (), *, host: str = "127.0.0.1", port: int = 8765
) -> LabelStatistics:
    """Serve the annotation page until interrupted, or label a round with `annotate.labeller`. Return `label_stats`."""
    from pipeline.config.loader import open_recipe

    with open_recipe(recipe, overrides) as validated:
        from pipeline.workflow.annotate import run_annotation

        return run_annotation(validated, host, port)


def label_stats(recipe: RecipeSource, overrides: Overrides = ()) -> LabelStatistics:
    """Return label counts and times, agreement and position bias. `recipe` can also be a run directory or labels.db."""
    from pipeline.annotation.agreement import compute_label_statistics
    from pipeline.data.label_store import LabelStore

    with _locate_store(recipe, overrides) as path, LabelStore(path) as store:
        return compute_label_statistics(store)


def export_labels(
    recipe: RecipeSource, out: str | Path, overrides: Overrides = (), *, format: str | None = None, force: bool = False
) -> int:
    """Write the labels to `out`, and return the row count.

    `format` is canonical, trl, csv, label-studio, argilla or demonstrations. It defaults to csv if `out` is a .csv
    file, and otherwise to canonical.
    """
    from pipeline.annotation.exchange import export_store
    from pipeline.data.label_store import LabelStore
    from pipeline.utils.atomic_io import check_output_is_not_input

    if isinstance(recipe, str | Path):  # A recipe can be a .json file.
        check_output_is_not_input(Path(out).expanduser(), [Path(recipe).expanduser()])
    with _locate_store(recipe, overrides) as path, LabelStore(path) as store:
        return export_store(store, Path(out).expanduser(), format, force)


@_enter_command()
def import_labels(recipe: RecipeSource, data: object, overrides: Overrides = (), **options: object) -> dict[str, int]:
    """Add the preferences in `data`, which is as in `check_data`. Return the counts of `added` and `known` labels."""
    from pipeline.annotation.exchange import import_records
    from pipeline.annotation.rounds import get_next_round
    from pipeline.artifacts.run_directory import RunDirectory
    from pipeline.config.loader import load_sources
    from pipeline.data.corpus import read_and_report
    from pipeline.data.label_store import LabelStore
    from pipeline.data.records import Preference

    with _locate_store(recipe, overrides, claim=True) as path:
        records = read_and_report(load_sources(data, options), Preference)
        with LabelStore(path, create=True) as store:
            return import_records(store, records, get_next_round(RunDirectory(path.parent)))


@contextmanager
def _locate_store(recipe: RecipeSource, overrides: Overrides, claim: bool = False) -> Iterator[Path]:
    from pipeline.artifacts.run_directory import LABELS_FILE
    from pipeline.config.loader import open_recipe

    if isinstance(recipe, str | Path) and not overrides:
        path = Path(recipe).expanduser().absolute()
        if path.suffix == ".db" or (path / LABELS_FILE).is_file():
            yield path if path.suffix == ".db" else path / LABELS_FILE
            return
    with open_recipe(recipe, overrides, claim) as validated:
        yield validated.output_dir / LABELS_FILE
