"""Choose the stages that a command runs, and validate all of them before any is trained."""

from dataclasses import dataclass, replace

from pipeline.annotation.rounds import add_label_sources, warn_if_labels_unused
from pipeline.artifacts.migrations import load_record
from pipeline.artifacts.records import LabelSummary, SavedSettings, StageRecord
from pipeline.artifacts.run_directory import FORMAT_VERSION, RunDirectory
from pipeline.artifacts.stage_cache import StageCacheStatus, check_stage_cache
from pipeline.config.schema import Recipe
from pipeline.config.scorers import TRAINED
from pipeline.data.corpus import Corpus
from pipeline.data.loading import load_records
from pipeline.data.records import Demonstration, Preference
from pipeline.data.splits import split_table
from pipeline.distributed.context import DistributedContext
from pipeline.stages.base import Stage
from pipeline.stages.ppo import PpoStage
from pipeline.stages.sft import SftStage
from pipeline.utils.errors import UserError
from pipeline.utils.hashing import hash_value
from pipeline.utils.logging import suppress_logging
from pipeline.utils.model_identity import get_resolved_commits, identify_model
from pipeline.workflow.final_evaluation import FinalEvaluation
from pipeline.workflow.setup import RunSetup, build_setup, build_stage

_UPSTREAM_STAGES = ("sft", "reward")


@dataclass(frozen=True)
class Plan:
    setup: RunSetup
    stages: dict[str, Stage]
    evaluation: FinalEvaluation | None
    labels: LabelSummary
    source_fingerprints: dict[str, str | None]

    def describe_stages(self) -> dict[str, str]:
        lines = {name: stage.describe_plan() for name, stage in self.stages.items()}
        return lines | ({"compare": self.evaluation.describe_plan()} if self.evaluation else {})

    def check_cache(self, name: str) -> tuple[StageCacheStatus, StageRecord]:
        """Return the cache status of the stage `name`, and the record to store. Earlier stages must have finished."""
        run = RunDirectory(self.setup.recipe.output_dir)
        planned = self.stages[name]
        saved = load_record(run, name, planned.scorer_parts if isinstance(planned, PpoStage) else {})
        stage = self.resolve_stage(name, saved)
        record = self._build_record(stage)
        status = check_stage_cache(run, name, saved, record, stage.settings)
        reward_samples = stage.open_reward_samples(run.path / name) if isinstance(stage, PpoStage) else None
        if reward_samples and not status.must_restart and reward_samples.has_reward_changed():
            status = replace(status, changes=["the reward's scores of stored completions"], can_resume=False)
        if status.must_restart and stage is not planned:
            record = self._build_record(planned)
        record = saved if status.is_reusable else record
        commits = {model: commit for model in stage.input_models if (commit := get_resolved_commits().get(model))}
        sources = self.source_fingerprints.get(name)
        return status, record | {"format_version": FORMAT_VERSION, "commits": commits, "sources": sources}

    def resolve_stage(self, name: str, record: StageRecord) -> Stage:
        """Return the stage `name` with the validation split of the run that `record` describes."""
        stage = self.stages[name]
        if isinstance(stage, PpoStage) and record.get("validation_limit") not in (None, stage.validation_limit):
            return stage.copy_with_split(record["validation_limit"])
        return stage

    def _build_record(self, stage: Stage) -> StageRecord:
        record: StageRecord = {
            "inputs": {key: hash_value(value) for key, value in stage.get_inputs().items()},
            "settings": stage.settings.model_dump(mode="json"),
            "seed": self.setup.recipe.seed,
            "steps": stage.steps,
            "recipe": self.setup.recipe.model_dump(mode="json"),
        }
        return record | {"validation_limit": stage.validation_limit} if isinstance(stage, PpoStage) else record


def build_plan(recipe: Recipe, distributed: DistributedContext, only: str | None, expects_labels: bool = False) -> Plan:
    """Plan the stage `only`, or a full run. With `expects_labels`, the stages that lack preferences are left out."""
    recipe, labels = add_label_sources(recipe)
    if labels["round"] and only in (None, "ppo"):
        warn_if_labels_unused(recipe)
    # Before `corpus` is read, so that a label stored in between is never recorded as trained on.
    fingerprints = {name: _fingerprint_sources(recipe, name) for name in _UPSTREAM_STAGES if only in (None, name)}
    corpus = Corpus(recipe.data)
    names = [only] if only else _list_full_run_stages(recipe, corpus)
    setup = build_setup(recipe, distributed, corpus, names, alone=only is not None)
    if expects_labels and not corpus.preferences:
        names = [name for name in names if name not in ("reward", "dpo")]
    stages = {name: build_stage(name, setup) for name in names}
    if only:
        _check_upstream_stages(only, stages[only], setup)
    evaluation = None if only else FinalEvaluation(setup, _list_validation_demonstrations(corpus, stages.get("sft")))
    return Plan(setup, stages, evaluation, labels, fingerprints)


def _list_full_run_stages(recipe: Recipe, corpus: Corpus) -> list[str]:
    scorers = [*recipe.ppo.scorers, *(recipe.evaluate.judge or [])]
    sft = ["sft"] if recipe.sft.epochs and corpus.demonstrations else []
    reward = ["reward"] if any(part.model == TRAINED for part in scorers) else []
    return [*sft, *reward, "ppo", *recipe.trained_alternatives]


def _list_validation_demonstrations(corpus: Corpus, sft: Stage | None) -> list[Demonstration]:
    if isinstance(sft, SftStage):
        return sft.list_validation_records()
    if not corpus.data.demonstrations:
        return []
    return list(split_table(corpus.demonstrations, corpus.data.held_out, corpus.data.max_held_out).validation)


def _fingerprint_sources(recipe: Recipe, stage: str) -> str | None:
    """Hash the records that `stage` reads, before any split or tokenization. None if `recipe` names no source."""
    if stage == "sft" and recipe.data.demonstrations:
        return load_records(recipe.data.demonstrations, Demonstration).fingerprint
    return load_records(recipe.data.preferences, Preference).fingerprint if recipe.data.preferences else None


def _check_upstream_stages(name: str, stage: Stage, setup: RunSetup) -> None:
    """Raise if `stage` reads a model from the run directory whose data, labels or base model have since changed.

    A model that the recipe names by its path is the user's choice, whatever it was trained on.
    """
    recipe = setup.recipe
    run = RunDirectory(recipe.output_dir)
    scorer_models = [part.model for part in recipe.ppo.scorers]
    for upstream in _UPSTREAM_STAGES:
        record = load_record(run, upstream)
        path = run.get_model_path(upstream)
        named_models = [recipe.model, recipe.reward.model] if upstream == "sft" else scorer_models
        if path not in stage.input_models or "results" not in record or path in named_models:
            continue
        if change := _describe_change(upstream, record, setup):
            override = f"model={path}" if upstream == "sft" else f"{path} instead of `trained`"
            raise UserError(
                f"{change} since the {upstream} stage was trained. Retrain it with `rlhf {upstream}` or `rlhf run`; "
                f"or, to use it as it is in `rlhf {name}`, give {override}."
            )


def _describe_change(upstream: str, record: StageRecord, setup: RunSetup) -> str | None:
    recipe = setup.recipe
    if upstream == "sft" and record["inputs"]["model"] != hash_value(identify_model(recipe.model)):
        commit = record.get("commits", {}).get(recipe.model)
        return f"The model {recipe.model} has changed" + (f" from commit {commit}" if commit else "")
    has_demonstrations = recipe.data.demonstrations or record["recipe"]["data"]["demonstrations"]
    key = "demonstrations" if upstream == "sft" and has_demonstrations else "preferences"
    if not getattr(recipe.data, key):  # A recipe for only the later stages has nothing to compare with.
        return None
    if "sources" in record:
        is_current = record["sources"] == _fingerprint_sources(recipe, upstream)
    else:  # Format 1 has only the hash of the tokenized splits.
        is_current = record["inputs"]["data"] == _hash_examples(upstream, record["recipe"], setup)
    return None if is_current else f"`data.{key}` or the labels have changed"


def _hash_examples(upstream: str, saved_recipe: SavedSettings, setup: RunSetup) -> str:
    """Hash the `data` input of `upstream` for the current sources, split and tokenized as in `saved_recipe`."""
    data = setup.recipe.data.model_copy(update={key: saved_recipe["data"][key] for key in ("held_out", "max_held_out")})
    settings = {key: saved_recipe[key] for key in ("format", "system_prompt", "max_length")}
    recipe = setup.recipe.model_copy(update=settings | {"data": data})
    with suppress_logging():
        saved_setup = build_setup(recipe, setup.distributed, Corpus(data), [upstream], alone=True)
        return hash_value(build_stage(upstream, saved_setup).get_inputs()["data"])
