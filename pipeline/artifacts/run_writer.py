"""Write stage records and comparison results. Whatever they replace is moved to `archive/N`, never deleted."""

import shutil
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from pipeline.artifacts.records import StageRecord, StageResults
from pipeline.artifacts.run_directory import (
    COMPARISON_FILES,
    COMPLETIONS_FILE,
    RECORD_FILE,
    REPORT_FILE,
    SUMMARY_FILE,
    RunDirectory,
)
from pipeline.utils.atomic_io import read_json_object, write_json, write_jsonl, write_text
from pipeline.utils.logging import logger


class RunWriter:
    """One instance uses one archive directory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = RunDirectory(path)

    def archive_stages(self, stages: Iterable[str]) -> None:
        """Archive `stages` and the comparison, for `--restart`."""
        if started_stages := list(filter(self.run.has_stage_files, stages)):
            logger.info(f"Restarting {', '.join(started_stages)}. The previous run is archived in {self._archive}.")
            self._move_to_archive(*reversed(COMPARISON_FILES), *reversed(started_stages))

    def start_stage(self, stage: str, record: StageRecord, restart: bool) -> None:
        """Leave the directory of `stage` empty if `restart` is set, and otherwise with its checkpoints and metrics."""
        is_finished = self.run.read_results(stage) is not None
        if restart or is_finished:
            logger.info(f"The previous run is archived in {self._archive}.")
        if restart:
            self._move_to_archive(stage)
        elif is_finished:
            ignored = shutil.ignore_patterns("model", "checkpoints", ".*")
            shutil.copytree(self.path / stage, self._archive / stage, ignore=ignored)
        # A model here is from a shorter run, is damaged, or is from a run that ended before recording its results.
        self._move_to_archive(f"{stage}/model", *COMPARISON_FILES)
        self.write_record(stage, record)

    def finish_stage(self, stage: str, results: StageResults) -> None:
        self.write_record(stage, self.run.read_record(stage) | {"results": results})

    def write_record(self, stage: str, record: StageRecord) -> None:
        if record != self.run.read_record(stage):
            write_json(self.path / stage / RECORD_FILE, record)

    def write_comparison(self, summary: Mapping[str, object], completions: Iterable[object], report: str) -> None:
        if self.run.read_json(SUMMARY_FILE) not in ({}, summary):
            logger.info(f"The previous comparison is archived in {self._archive}.")
            self._move_to_archive(*reversed(COMPARISON_FILES))
        write_json(self.path / SUMMARY_FILE, summary)  # First, because it identifies the other two as a comparison's.
        write_jsonl(self.path / COMPLETIONS_FILE, completions)
        write_text(self.path / REPORT_FILE, report)

    @cached_property
    def _archive(self) -> Path:
        last_number = max((int(archive.path.name) for archive in self.run.list_archives()), default=0)
        return self.path / "archive" / str(last_number + 1)

    def _move_to_archive(self, *names: str) -> None:
        for name in names:
            if (self.path / name).exists():
                (self._archive / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).rename(self._archive / name)
                relocate_adapter_bases(self.path, self.path / name, self._archive / name)


def relocate_adapter_bases(run_directory: Path, old_directory: Path, new_directory: Path) -> None:
    """Update `base_model_name_or_path`, which peft loads, in the run's adapters whose base was in `old_directory`."""
    for pattern in ("*", "archive/*/*"):
        for path in run_directory.glob(f"{pattern}/model/adapter/adapter_config.json"):
            config = read_json_object(path)
            base = Path(str(config.get("base_model_name_or_path")))
            if base.is_relative_to(old_directory):
                relocated = new_directory / base.relative_to(old_directory)
                write_json(path, config | {"base_model_name_or_path": str(relocated)})
