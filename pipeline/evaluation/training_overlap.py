"""Count the prompts of a comparison that are in a model's training data.

The data is read again from the sources that its run recorded. The model directory holds nothing derived from the
training text, since even hashes would let a reader of a published model confirm guessed prompts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from pydantic import ValidationError

from pipeline.artifacts.records import StageRecord
from pipeline.artifacts.run_directory import find_stage_directory, get_run_directory, read_stage_record
from pipeline.config.relocation import relocate_recipe
from pipeline.config.schema import DATA_KEYS, DataSettings
from pipeline.config.scorers import TRAINED
from pipeline.data import splits
from pipeline.data.corpus import Corpus
from pipeline.data.leakage import find_leaked_prompts, remove_leaks
from pipeline.data.records import Record
from pipeline.data.table import Table
from pipeline.utils.errors import UserError, get_first_line
from pipeline.utils.logging import suppress_logging


@dataclass(frozen=True)
class TrainingOverlap:
    prompt_count: int | None  # None if no training data could be read.
    error: str | None = None  # Why some of the training data could not be read.


def _iter_upstream_stages(stage_directory: Path, record: StageRecord) -> Iterator[Path | None]:
    """Yield the directories of the stages that trained this stage's initial model and reward models."""
    reward_models = [scorer["model"] for scorer in record["settings"].get("reward", ()) if scorer["model"]]
    yield from map(find_stage_directory, [record["recipe"]["model"], *reward_models])
    is_used = {"sft": record["recipe"]["sft"]["epochs"] > 0, "reward": TRAINED in reward_models}
    for name in filter(is_used.get, is_used):
        candidates = (stage_directory.parent / name, get_run_directory(stage_directory) / name)
        yield next(filter(Path.is_dir, candidates), None)


def _collect_records(stage_directory: Path | None, records: dict[Path, StageRecord]) -> None:
    """Add the stage.json of the stage and its upstream stages to `records`, relocating paths if the run has moved."""
    if not stage_directory or stage_directory in records:
        return
    record = read_stage_record(stage_directory)
    if "recipe" in record:  # Absent if stage.json is missing or corrupt.
        relocated = relocate_recipe(record, Path(record["recipe"]["output_dir"]), get_run_directory(stage_directory))
        records[stage_directory] = cast(StageRecord, relocated)
        for upstream in _iter_upstream_stages(stage_directory, records[stage_directory]):
            _collect_records(upstream, records)


def _read_training_data(stage: str, record: StageRecord) -> list[Table[Record]]:
    """The validation rows are included, since they select the checkpoint."""
    data = DataSettings.model_validate(record["recipe"]["data"])
    for key in DATA_KEYS:
        if key != "replies" and any(source.name.endswith(" given in Python") for source in getattr(data, key) or ()):
            raise UserError(f"`data.{key}` was given in Python, so its rows were not saved.")
    # Format 1 removed only exact matches of the run's test prompts, so it trained on the other leaked rows.
    corpus = Corpus(data, remove_leaks if "format_version" in record else splits.drop_exact_matches)
    if stage == "sft":
        return [corpus.demonstrations]
    if stage in ("reward", "dpo"):
        return [corpus.preferences]
    return [corpus.prompts, corpus.demonstrations] if record["settings"].get("lm_coef") else [corpus.prompts]


@suppress_logging()
def measure_training_overlap(model: str, prompts: Table[Record]) -> TrainingOverlap:
    """Count the distinct `prompts` in the data of the stage that trained `model`, or of a stage upstream of it."""
    records: dict[Path, StageRecord] = {}
    _collect_records(find_stage_directory(model), records)
    masks = []
    error_message = None
    for stage_directory, record in records.items():
        try:
            masks += [
                find_leaked_prompts(table, prompts) for table in _read_training_data(stage_directory.name, record)
            ]
        except (UserError, ValidationError) as error:
            error_message = get_first_line(error)
    count = splits.count_prompts(prompts[np.asarray(np.any(masks, axis=0))]) if masks else None
    return TrainingOverlap(count, error_message)
