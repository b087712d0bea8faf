"""The README.md of a saved model: its data, settings and results."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from pipeline.artifacts.records import StageResults
from pipeline.artifacts.run_directory import RunDirectory, read_stage_record
from pipeline.config.schema import FORMAT_KEY
from pipeline.config.scorers import ScorerSettings
from pipeline.data.labels import describe_labels
from pipeline.evaluation.comparison import ComparisonResult
from pipeline.evaluation.verdict import format_judge, format_win_rates
from pipeline.rewards.judges import format_judge_name
from pipeline.utils.atomic_io import write_text
from pipeline.utils.hashing import hash_value
from pipeline.utils.logging import sanitize_text
from pipeline.utils.model_identity import is_local, split_revision

_TITLES = {"sft": "Supervised fine-tune", "reward": "Reward model"}
_DATA_KEYS = {"sft": ["demonstrations"], "reward": ["preferences"], "dpo": ["demonstrations", "preferences"]}
_HIDDEN_KEYS = {"save_every", "guard", "labels", "model", "reward"}
# A POSIX path needs a directory, unlike the command `/no_think`, and must not be a route such as `/v1/models`.
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s`'"(=])(?:/(?!v1/|api/)[^\s`'")/]+/|[A-Za-z]:\\)[^\s`'")]+""")


def _format_code(value: object) -> str:
    """Return `value` as a code span, so that it is never parsed as Markdown."""
    text = f"{value:.4g}" if isinstance(value, float) else sanitize_text(str(value))
    return "`" + text.replace("`", "'") + "`"


def _redact_path(name: str) -> str:
    """Remove the local directories from an absolute path, since a card is meant to be published.

    Every stage's model directory is named `model`, so it keeps the names of its run and stage.
    """
    path = Path(name)
    if not path.is_absolute():
        return name
    is_stage_model = path.name == "model" and read_stage_record(path.parent)
    return "/".join(path.parts[-3:]) if is_stage_model else path.name


def _format_source(source: Mapping[str, str]) -> str:
    options = [source[key] for key in ("config", "data_dir", "split", "sheet") if source[key]]
    return _format_code(" ".join([_redact_path(source["path"]), *options]))


def _format_items(values: Mapping[str, object]) -> list[str]:
    visible = {key: value for key, value in values.items() if key not in _HIDDEN_KEYS and value not in (None, [])}
    return [f"- {key}: {_format_code(value)}" for key, value in visible.items()]


def _format_comparisons(result: ComparisonResult, stage: str) -> Iterator[str]:
    scorers = [ScorerSettings(model=_redact_path(scorer.name), weight=scorer.weight) for scorer in result.judge.scorers]
    judge = _format_code(format_judge(format_judge_name(scorers), result.judge.role is None))
    unit = "samples of a single prompt" if result.summary["distinct_prompts"] == 1 else "test prompts"
    for comparison in result.summary["comparisons"]:
        if comparison["model"] == stage:
            title = f"Win rate against {result.display_names[comparison['baseline']]} on {comparison['prompts']} {unit}"
            yield f"- {title}: {format_win_rates(comparison)}. Judge: {judge}"


def _render_card(run: RunDirectory, stage: str, results: StageResults, comparison: ComparisonResult | None) -> str:
    record = run.read_record(stage)
    settings = record["settings"]
    method = settings.get("algorithm", stage)
    task = "text-classification" if stage == "reward" else "text-generation"
    initial_model = _redact_path(settings.get("model") or record["recipe"]["model"])
    prompt_format = run.read_json(stage, "model", "config.json")[FORMAT_KEY]
    lines = ["---", "library_name: transformers", f"pipeline_tag: {task}", f"tags: [rlhf-pipeline, {method}]", "---"]
    lines += ["", f"# {_TITLES.get(stage, f'{method.upper()} policy')} from {_format_code(initial_model)}"]
    lines += ["", f"It expects prompts in the {_format_code(prompt_format)} format."]

    lines += ["", "## Data", ""]
    data = record["recipe"]["data"]
    keys = _DATA_KEYS.get(stage, ["demonstrations", "preferences", "prompts"])
    for key in keys if any(map(data.get, keys)) else ["preferences"]:  # SFT then trains on the chosen responses.
        if sources := data[key]:
            lines.append(f"- {key}: {', '.join(map(_format_source, sources))}")
    if results.get("labels", {}).get("preferences"):
        lines.append(f"- {describe_labels(results['labels'])}")

    rewards = ", ".join(_redact_path(scorer["model"] or scorer["function"]) for scorer in settings.get("reward", ()))
    lines += ["", "## Settings", "", *_format_items({"steps": record["steps"], "rewards": rewards or None} | settings)]
    lines += ["", "## Results", "", *_format_items(results)]
    if comparison:
        lines += _format_comparisons(comparison, stage)
    return "\n".join(lines) + "\n"


def _append_checksum(text: str) -> str:
    return f"{text}\n<!-- {hash_value(text)} -->\n"


def write_model_card(
    run: RunDirectory, stage: str, results: StageResults, comparison: ComparisonResult | None = None
) -> None:
    """A card that the user has edited no longer matches its trailing checksum, and is not overwritten."""
    path = Path(run.get_model_path(stage)) / "README.md"
    existing = path.read_text(encoding="utf-8", errors="replace") if path.exists() else _append_checksum("")
    if existing == _append_checksum(existing.rpartition("\n<!-- ")[0]):
        write_text(path, _append_checksum(_render_card(run, stage, results, comparison)))


def write_export_card(directory: Path, model: str, base: str | None, measurements: Sequence[str]) -> None:
    """Write the card of `model`, if it has a local one, with `measurements` added and local paths removed."""
    source = Path(model, "README.md")
    text = source.read_text(encoding="utf-8-sig", errors="replace") if is_local(model) and source.is_file() else ""
    text = re.sub(r"\n<!-- \w+ -->\n\Z", "", text)
    text = _ABSOLUTE_PATH.sub(lambda match: PureWindowsPath(match[0]).name, text)  # It splits at both separators.
    text += "\n## Export\n\n" + "".join(f"    {sanitize_text(line)}\n" for line in measurements)
    if not text.startswith("---\n"):
        text = f"---\nlibrary_name: transformers\n---\n{text}"
    if base and not is_local(base) and "\nbase_model:" not in text:
        text = text.replace("\n", f"\nbase_model: {json.dumps(split_revision(base)[0])}\n", 1)
    write_text(directory / "README.md", text)
