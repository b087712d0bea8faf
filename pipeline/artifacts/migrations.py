"""Migrations of what earlier releases stored. They work in memory; a command that uses a stage then saves its record.

Format 1 identified a Hub model by its name, and a function without the modules that it imports. It recorded neither
the commit nor those modules, so a stage is assumed to have been trained with the current ones.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.artifacts.records import StageRecord
from pipeline.artifacts.run_directory import FORMAT_VERSION, RunDirectory, read_stage_record
from pipeline.artifacts.stage_cache import fingerprint_scorer
from pipeline.config.scorers import ScorerSettings
from pipeline.utils.hashing import hash_value
from pipeline.utils.model_identity import hash_model_weights, identify_model, is_local
from pipeline.utils.user_code.function_loader import hash_function_sources


def load_record(
    run: RunDirectory, stage: str, scorers: Mapping[str, Sequence[ScorerSettings]] | None = None
) -> StageRecord:
    """Return the record of `stage` in the current format. `scorers` are the stage's, by their key in `inputs`."""
    record = run.read_record(stage)
    if "recipe" not in record or "format_version" in record:
        return record
    inputs = record["inputs"]
    model = record["recipe"]["model"]
    for name in filter(None, (model, record["settings"].get("model"))):
        if inputs["model"] == hash_value(name):
            inputs["model"] = hash_value(identify_model(name))
    for key, parts in (scorers or {}).items():
        if inputs.get(key) == hash_value([_fingerprint_scorer_in_format_1(part) for part in parts]):
            inputs[key] = hash_value([fingerprint_scorer(part) for part in parts])
    if early_stopping := record["settings"].get("guard"):
        record["validation_limit"] = early_stopping["replies"] if early_stopping["enabled"] else 0
    labels = record.get("results", {}).get("labels", {})
    if "base" in labels and not is_local(model):
        labels["base"] = hash_model_weights(model)
    return record | {"format_version": FORMAT_VERSION}


def _fingerprint_scorer_in_format_1(scorer: ScorerSettings) -> tuple[object, ...]:
    identity, *options = fingerprint_scorer(scorer)
    if scorer.model and not is_local(scorer.model):
        identity = scorer.model
    elif isinstance(scorer.function, str):
        identity = hash_function_sources(scorer.function).defining
    return identity, *options


def read_format_1_base_fingerprint(adapter_directory: Path) -> str | None:
    """Format 1 stored the fingerprint of an adapter's base only in the record of its stage."""
    return _read_adapter_record(adapter_directory).get("inputs", {}).get("model")


def is_format_1_qlora_adapter(adapter_directory: Path) -> bool:
    """Format 1 stored `lora.four_bit` only in the record of the adapter's stage."""
    lora = _read_adapter_record(adapter_directory).get("settings", {}).get("lora")
    return bool(lora and lora["four_bit"])


def _read_adapter_record(adapter_directory: Path) -> StageRecord:
    path = adapter_directory.resolve()
    return read_stage_record(path.parents[1]) if path.parts[-2:] == ("model", "adapter") else {}


def read_format_1_max_length(model_directory: str | Path) -> int | None:
    """Format 1 stored a reward model's `max_length` only in the record of its stage."""
    return read_stage_record(Path(model_directory).resolve().parent).get("recipe", {}).get("max_length")
