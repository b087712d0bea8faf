"""The layout of a run directory, and read access to its files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from pipeline.artifacts.records import StageRecord, StageResults
from pipeline.utils.atomic_io import read_json_object

FORMAT_VERSION = 2
RECIPE_FILE = "recipe.yaml"
SUMMARY_FILE = "summary.json"
COMPLETIONS_FILE = "replies.jsonl"
REPORT_FILE = "report.html"
VERDICTS_FILE = "verdicts.db"
LABELS_FILE = "labels.db"
VOTES_FILE = "votes.db"
COMPARISON_FILES = (SUMMARY_FILE, COMPLETIONS_FILE, REPORT_FILE)
# In the directory of each stage.
RECORD_FILE = "stage.json"
METRICS_FILE = "metrics.jsonl"
DIAGNOSTICS_FILE = "diagnostics.json"
VALIDATION_FILE = "validation.jsonl"


@dataclass(frozen=True)
class RunDirectory:
    """A missing or damaged file reads as empty."""

    path: Path

    def get_model_path(self, stage: str) -> str:
        return str(self.path / stage / "model")

    def read_record(self, stage: str) -> StageRecord:
        """Return the record as stored. `migrations.load_record` returns it in the current format."""
        return cast(StageRecord, self.read_json(stage, RECORD_FILE))

    def read_json(self, *names: str) -> dict[str, Any]:
        return read_json_object(self.path.joinpath(*names))

    def read_jsonl(self, *names: str) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in self.path.joinpath(*names).read_bytes().splitlines()]
        except (FileNotFoundError, ValueError):
            return []

    def read_results(self, stage: str) -> StageResults | None:
        """Return None unless `stage` has finished and its weights exist."""
        has_weights = any(Path(self.get_model_path(stage)).glob("*.safetensors"))
        return self.read_record(stage).get("results") if has_weights else None

    def has_stage_files(self, stage: str) -> bool:
        return any((self.path / stage).glob("[!.]*"))

    def list_archives(self) -> list["RunDirectory"]:
        """Return the numbered directories under `archive`, oldest first."""
        paths = [path for path in (self.path / "archive").glob("*") if path.name.isdecimal()]
        return [RunDirectory(path) for path in sorted(paths, key=lambda path: int(path.name))]


def read_stage_record(stage_directory: Path) -> StageRecord:
    return RunDirectory(stage_directory.parent).read_record(stage_directory.name)


def find_stage_directory(model: str | Path) -> Path | None:
    """Return the directory of the stage whose `model`, `model/adapter` or `checkpoints/*.pt` is `model`."""
    parents = Path(model).resolve().parents[:2] if Path(model).is_absolute() else ()
    return next((parent for parent in parents if (parent / RECORD_FILE).is_file()), None)


def get_run_directory(stage_directory: Path) -> Path:
    parent = stage_directory.parent
    return parent.parents[1] if parent.parent.name == "archive" else parent
