"""Find the policy of a run directory, and the base model that a policy was trained from."""

from pathlib import Path

from pipeline.artifacts.run_directory import (
    RECIPE_FILE,
    RunDirectory,
    find_stage_directory,
    get_run_directory,
    read_stage_record,
)
from pipeline.config.relocation import relocate_path
from pipeline.evaluation.model_spec import ModelSpec
from pipeline.models.loading import load_causal_config, load_tokenizer
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger
from pipeline.utils.model_identity import is_local, split_revision


def select_policy(model: str) -> str:
    """Return the PPO, DPO or SFT model of a run directory, in that order. Any other `model` is unchanged."""
    run = RunDirectory(Path(model))
    if not is_local(model) or not (run.path / RECIPE_FILE).is_file() or (run.path / "config.json").exists():
        return model
    stage = next(filter(run.has_stage_files, ("ppo", "dpo", "sft")), None)
    if stage is None:
        raise UserError(f"{model} has no sft, dpo or ppo stage. Name a model directory or a run's `output_dir`.")
    if not run.read_results(stage):
        raise UserError(f"The {stage} stage of {model} has not finished. Resume it, or name another stage's model.")
    return run.get_model_path(stage)


def find_original_model(spec: ModelSpec, base: str | None) -> str | None:
    """Return the model from before every stage that trained `spec`, if it is available. `base` overrides the search."""
    name = base or _find_first_model(spec.base_path)
    if name == spec.path:
        return None
    try:
        load_causal_config(name)
        if not load_tokenizer(name).get_vocab().items() <= load_tokenizer(spec.tokenizer_path).get_vocab().items():
            raise UserError(f"{name} cannot be the base of {spec.path}: their vocabularies differ.")
    except UserError as error:
        if base:
            raise
        logger.warning(f"{error} Exporting without the base model; name it with --base.")
        return None
    return name


def _find_first_model(name: str) -> str:
    """Follow the stage records from `name` to the first model that no run trained."""
    visited = set()
    while (stage_directory := find_stage_directory(name)) and name not in visited:
        visited.add(name)
        record = read_stage_record(stage_directory)
        if "recipe" not in record:
            break
        model = record["recipe"]["model"]
        name = relocate_path(model, Path(record["recipe"]["output_dir"]), get_run_directory(stage_directory))
        # A stage that starts from the SFT model does not record the commit of the recipe's model.
        commits = read_stage_record(stage_directory.with_name("sft")).get("commits", {}) | record.get("commits", {})
        if model in commits:
            name = f"{split_revision(model)[0]}@{commits[model]}"
    return name
