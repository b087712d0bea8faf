"""Render report.html. The template escapes all values, and its content security policy allows only its own script."""

import base64
from collections.abc import Iterator

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.artifacts.records import StageResults
from pipeline.artifacts.run_directory import DIAGNOSTICS_FILE, METRICS_FILE, VALIDATION_FILE, RunDirectory
from pipeline.data.labels import describe_labels
from pipeline.data.records import to_text
from pipeline.evaluation.comparison import ComparisonResult, has_verdict
from pipeline.evaluation.report import charts
from pipeline.evaluation.summary import CompletionRow
from pipeline.evaluation.verdict import MODEL_COLUMNS, classify_win_rate, format_judge, format_metric, format_win_rate
from pipeline.rewards.pairwise_metrics import describe_validation
from pipeline.utils.hashing import compute_sha256

_MAX_PROMPTS = 1000
_OUTCOMES = {0.0: "loss", None: "failed", 0.5: "tie", 1.0: "win"}  # By credit, in display order.
_STAGE_TITLES = {"sft": "Supervised fine-tuning", "reward": "Reward model"}


def render_report(result: ComparisonResult, run_directory: RunDirectory) -> str:
    """If the summary has `stages`, the report includes their curves, which are read from `run_directory`."""
    loader = PackageLoader("pipeline.evaluation.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"format": format_metric, "win_rate": format_win_rate, "classify": classify_win_rate}
    environment.filters["text"] = to_text
    environment.tests["decided"] = has_verdict
    summary = result.summary
    primary = next(entry for entry in summary["comparisons"] if "stages" not in summary or entry["model"] == "ppo")
    script = environment.get_template("search.js").render()
    with matplotlib.style.context(charts.CHART_STYLE):
        sections = list(_iter_sections(result, run_directory))
    return environment.get_template("report.html").render(
        result=result,
        primary=primary,
        columns=MODEL_COLUMNS,
        outcomes=_OUTCOMES,
        sections=reversed(sections),
        prompt_rows=_sort_prompts(result, primary["model"], primary["baseline"])[:_MAX_PROMPTS],
        script=script,
        script_hash=base64.b64encode(compute_sha256(script.encode())).decode(),
    )


def _sort_prompts(result: ComparisonResult, model: str, baseline: str) -> list[dict[str, CompletionRow]]:
    """Return each prompt's rows by model name, with the worst losses of `model` against `baseline` first."""

    def get_sort_key(rows: dict[str, CompletionRow]) -> tuple[int, float]:
        credit = rows[model]["against"][baseline]
        score_gap = (rows[model]["score"] or 0) - (rows[baseline]["score"] or 0)
        return list(_OUTCOMES).index(credit), 0 if credit is None else score_gap

    prompt_rows = [dict(zip(result.rows, rows, strict=True)) for rows in zip(*result.rows.values(), strict=True)]
    return sorted(prompt_rows, key=get_sort_key)


def _iter_sections(result: ComparisonResult, run: RunDirectory) -> Iterator[tuple[str, str, list[charts.Chart]]]:
    """Yield the title, text and charts of each stage and of the methods. Charts of a deleted file are omitted."""
    summary = result.summary
    for stage, results in summary.get("stages", {}).items():
        steps = run.read_jsonl(stage, METRICS_FILE)
        stage_charts = []
        if validations := run.read_jsonl(stage, VALIDATION_FILE):
            stage_charts.append(charts.plot_reward_against_kl(validations, results["step"]))
        if stage == "ppo" and summary["checkpoints"]:
            judge = format_judge(summary["judge"]["name"], summary["judge"]["independent"])
            stage_charts.append(charts.plot_judge_against_kl(summary["checkpoints"], judge, results["step"]))
        if steps and "reason" in results:
            stage_charts += charts.plot_policy_curves(steps, validations, results["step"])
        elif steps:
            stage_charts.append(charts.plot_loss(steps, results.get("step")))
        if diagnostics := run.read_json(stage, DIAGNOSTICS_FILE):
            stage_charts += [charts.plot_calibration(diagnostics), charts.plot_length_bias(diagnostics)]
        yield _STAGE_TITLES.get(stage) or result.display_names[stage], _describe_stage(stage, results), stage_charts
    if methods := list(filter(has_verdict, summary.get("methods", ()))):
        text = f"Win rates against {result.display_names[summary['reference']]}, from the same initial model and data."
        yield "Methods", text, charts.plot_methods(methods, result.display_names)


def _describe_stage(stage: str, results: StageResults) -> str:
    text = results.get("reason", "")
    if "accuracy" in results:
        text = describe_validation(results)
    elif results.get("held_out_loss_before"):
        text = f"Validation loss {results['held_out_loss']:.3f} (initially {results['held_out_loss_before']:.3f})."
    return f"Trained on {describe_labels(results['labels'])}. {text}" if stage == "reward" else text
