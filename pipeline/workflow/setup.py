"""Build a command's components and stages from its recipe, and from what earlier commands left in `output_dir`."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.artifacts.migrations import load_record
from pipeline.artifacts.run_directory import RunDirectory
from pipeline.artifacts.stage_cache import diff_settings, diff_stage_settings
from pipeline.config.schema import Recipe, get_thinking_budget
from pipeline.data.corpus import Corpus
from pipeline.distributed.context import DistributedContext
from pipeline.models.loading import check_causal_lm, get_context_length
from pipeline.models.quantization import check_quantization_available
from pipeline.stages.base import ModelPaths, PolicySettings, ScorerFactory, Stage
from pipeline.stages.dpo import DpoStage
from pipeline.stages.ppo import PpoStage
from pipeline.stages.reward import RewardStage, check_accuracy
from pipeline.stages.sft import SftStage
from pipeline.utils.errors import UserError
from pipeline.utils.hashing import hash_value
from pipeline.utils.logging import logger
from pipeline.utils.model_identity import identify_model
from pipeline.workflow.judges import open_comparison_judge
from pipeline.workflow.thinking import load_chat_for_data


@dataclass(frozen=True)
class RunSetup:
    """The components that a command builds from its recipe. Code below `workflow` takes only those that it needs."""

    recipe: Recipe
    distributed: DistributedContext
    corpus: Corpus
    policy: PolicySettings
    models: ModelPaths
    scorers: ScorerFactory


def build_setup(
    recipe: Recipe, distributed: DistributedContext, corpus: Corpus, stage_names: list[str], alone: bool
) -> RunSetup:
    """`alone` is True if the command is not a full run, and so may build on the stages of earlier commands."""
    run = RunDirectory(recipe.output_dir)
    if "sft" in stage_names and recipe.sft.epochs == 0:
        raise UserError("`sft.epochs` is 0, which turns SFT off.")
    _check_inputs_are_kept(recipe, stage_names)

    uses_stored_sft = alone and "sft" not in stage_names and _has_sft_model(recipe, run)
    if uses_stored_sft:
        _warn_if_settings_changed("sft", recipe, run)
    uses_stored_reward = alone and stage_names == ["ppo"] and recipe.ppo.uses_trained_reward
    if uses_stored_reward and (results := run.read_results("reward")):
        _warn_if_settings_changed("reward", recipe, run)
        check_accuracy(results, recipe.reward.min_accuracy)
    sft_model = run.get_model_path("sft") if "sft" in stage_names or uses_stored_sft else recipe.model
    pending = frozenset(map(run.get_model_path, stage_names))
    models = ModelPaths(recipe.model, sft_model, run.get_model_path("reward"), pending)

    existing_policy = sft_model if uses_stored_sft else recipe.model
    config = check_causal_lm(existing_policy)
    tables = [corpus.demonstrations] if "sft" in stage_names else []
    dpo_tables = [corpus.preferences] if "dpo" in (*stage_names, *recipe.alternatives) else []
    chat = load_chat_for_data(existing_policy, recipe, [*tables, *dpo_tables])
    max_length = min(recipe.max_length, get_context_length(config, chat.tokenizer))
    if chat.thinking and "max_new_tokens" not in recipe.ppo.model_fields_set:  # The default has no room for a trace.
        ppo = recipe.ppo.model_copy(update={"max_new_tokens": get_thinking_budget(max_length)})
        recipe = recipe.model_copy(update={"ppo": ppo})
    policy = PolicySettings(chat, max_length, recipe.ppo.max_new_tokens, recipe.ppo.temperature)
    scorers = ScorerFactory(models, chat, distributed, run.path, open_comparison_judge)
    return RunSetup(recipe, distributed, corpus, policy, models, scorers)


def build_stage(name: str, setup: RunSetup) -> Stage:
    recipe = setup.recipe
    lora = recipe.get_stage_settings(name).lora
    if lora and lora.four_bit:
        check_quantization_available()
    if name == "sft":
        return SftStage(recipe.sft, setup.corpus, setup.policy, setup.models.base)
    if name == "reward":
        return RewardStage(recipe.reward, setup.corpus, setup.policy, setup.models, recipe)
    if name == "dpo":
        return DpoStage(recipe.dpo, setup.corpus, setup.policy, setup.models.sft)
    return PpoStage(recipe.get_ppo_settings(name), setup.corpus, setup.policy, setup.scorers)


def _has_sft_model(recipe: Recipe, run: RunDirectory) -> bool:
    """Whether `run` holds a fine-tune of `recipe.model` that the recipe asks to use."""
    record = load_record(run, "sft")
    if not record or recipe.sft.epochs == 0:
        return False
    # A model of the same name that has changed since is reported by `planning._check_upstream_stages`.
    has_same_name = record["recipe"]["model"] == recipe.model
    if not has_same_name and record["inputs"]["model"] != hash_value(identify_model(recipe.model)):
        logger.info(f"The SFT model in {run.path} is not from {recipe.model}, so it is not used.")
        return False
    if run.read_results("sft") is None:
        raise UserError(f"SFT in {run.path} is unfinished. Finish it with `rlhf sft`, or skip it with sft.epochs=0.")
    return True


def _warn_if_settings_changed(stage: str, recipe: Recipe, run: RunDirectory) -> None:
    saved = run.read_record(stage)["recipe"]
    changed_keys = diff_stage_settings(stage, saved[stage], recipe.get_stage_settings(stage))
    changed_keys += diff_settings(saved, recipe, ["format", "system_prompt", "thinking"])
    if changed_keys:
        logger.warning(
            f"{run.get_model_path(stage)} is used as it is, though it was trained with another "
            f"{', '.join(changed_keys)}. `rlhf run` would retrain it."
        )


def _check_inputs_are_kept(recipe: Recipe, stage_names: list[str]) -> None:
    """Raise if a model that `recipe` names is inside the directory of a stage that would replace it."""
    for key, model in (("model", recipe.model), ("reward.model", recipe.reward.model)):
        replaced = [name for name in stage_names if key == "model" or name != "sft"]
        if model and any(Path(model).is_relative_to(recipe.output_dir / name) for name in replaced):
            raise UserError(f"`{key}` is {model}, which this command would replace. Choose another `output_dir`.")
