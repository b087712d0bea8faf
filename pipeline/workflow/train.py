"""The training commands: validate everything, run the stages in order, and compare their models."""

from contextlib import ExitStack

from accelerate.utils import release_memory, set_seed

from pipeline.annotation.rounds import get_next_round
from pipeline.artifacts.output_directory import check_run_directory, check_shared_directory, lock_directory, open_run
from pipeline.artifacts.records import LabelSummary, StageResults
from pipeline.artifacts.run_directory import LABELS_FILE, REPORT_FILE, RunDirectory
from pipeline.artifacts.run_writer import RunWriter
from pipeline.config.schema import Recipe
from pipeline.config.scorers import TRAINED
from pipeline.data.records import is_model_labeled
from pipeline.distributed.context import DistributedContext
from pipeline.evaluation.summary import Summary
from pipeline.models.loading import suppress_transformers_logging
from pipeline.rewards.judges import format_judge_name
from pipeline.training.loop import LoopSettings
from pipeline.training.metric_logging import check_trackers
from pipeline.utils.errors import UserError
from pipeline.utils.logging import log_heading, logger
from pipeline.utils.model_identity import get_resolved_commits, hash_model_weights, resolve_commit
from pipeline.workflow.dry_run import DryRunResult, estimate_costs
from pipeline.workflow.model_card import write_model_card
from pipeline.workflow.planning import Plan, build_plan
from pipeline.workflow.setup import RunSetup


@suppress_transformers_logging()
def run_training(
    recipe: Recipe, only: str | None, dry_run: bool, restart: bool
) -> Summary | StageResults | DryRunResult:
    """Run the stage named `only`, or the whole pipeline. `restart` first archives the stages that are to run."""
    writer = RunWriter(recipe.output_dir)
    check_run_directory(writer.path)
    check_trackers(recipe.trackers)
    distributed = DistributedContext(recipe, recipe.activation_checkpointing)
    with distributed.handle_failures(), ExitStack() as stack:
        get_resolved_commits().update(distributed.run_on_main(lambda: _resolve_commits(recipe)))
        rounds = range(get_next_round(writer.run), (recipe.annotate.rounds or 0) + 1 if only is None else 0)
        plan = build_plan(recipe, distributed, only, expects_labels=bool(rounds))
        plan_lines = ({"annotate": _check_rounds(plan.setup, rounds)} if rounds else {}) | plan.describe_stages()
        _log_plan(recipe, distributed, plan_lines)
        first_stages = [name for name in plan.stages if not rounds or name == "sft"]
        if dry_run:
            return DryRunResult(plan=plan_lines, estimates=estimate_costs(plan, first_stages, restart))

        distributed.run_on_main(lambda: stack.enter_context(open_run(plan.setup.recipe)))
        distributed.run_on_all(lambda: check_shared_directory(writer.path))
        if restart:
            distributed.run_on_main(lambda: writer.archive_stages(plan.stages))
        results = {name: _run_stage(name, plan, writer) for name in first_stages}
        for round_number in rounds:
            from pipeline.workflow.annotate import label_with_judge  # Its web server is slow to import.

            log_heading(f"round {round_number}")
            label_with_judge(recipe, distributed, round_number)
            plan = build_plan(recipe, distributed, None)
            round_writer = RunWriter(writer.path)  # Each round has its own archive.
            results = {name: _run_stage(name, plan, round_writer) for name in plan.stages}
        if plan.evaluation is None:
            return results[str(only)]

        log_heading("compare")
        summary = plan.evaluation.compare_models(writer, results)
        logger.info(f"The model is in {results['ppo']['model']}, and the report is {writer.path / REPORT_FILE}.")
        return summary


def _resolve_commits(recipe: Recipe) -> dict[str, str | None]:
    """The main process broadcasts the result, so that every rank trains from the same commits."""
    scorer_models = [part.model for part in recipe.ppo.scorers if not getattr(part, "endpoint", None)]
    names = [recipe.model, recipe.reward.model, *scorer_models]
    return {name: resolve_commit(name) for name in names if name and name != TRAINED}


def _get_stage_title(recipe: Recipe, name: str) -> str:
    return recipe.ppo.algorithm if name == "ppo" else name


def _log_plan(recipe: Recipe, distributed: DistributedContext, plan_lines: dict[str, str]) -> None:
    process_count = f" x {distributed.process_count}" if distributed.process_count > 1 else ""
    sharding = ", sharded" if distributed.launch.is_sharded else ""
    logger.info(f"{recipe.model} on {distributed.device.type}{process_count}{sharding}, into {recipe.output_dir}")
    for name, line in plan_lines.items():
        logger.info(f"  {_get_stage_title(recipe, name)}: {line}")


def _check_rounds(setup: RunSetup, rounds: range) -> str:
    """Raise unless `rounds` can run, and return their line of the plan."""
    from pipeline.workflow.annotate import check_labeler  # Its web server is slow to import.

    recipe = setup.recipe
    if not recipe.ppo.uses_trained_reward:
        raise UserError("`annotate.rounds` retrain the reward model, so `ppo.reward` must include `trained`.")
    if setup.distributed.process_count > 1 or recipe.data.replies:
        raise UserError("`annotate.rounds` sample their own responses, in one process: no launcher or `data.replies`.")
    if (recipe.output_dir / LABELS_FILE).exists():
        with lock_directory(recipe.output_dir, "labelling session"):
            pass
    check_labeler(setup)
    labeler = format_judge_name(recipe.annotate.labeller or [])
    return f"rounds {rounds[0]} to {rounds[-1]}, each with {recipe.annotate.labels} new labels by {labeler}"


def _summarize_labels(name: str, plan: Plan, run: RunDirectory) -> LabelSummary:
    """Return the round that the stage `name` belongs to, and who labeled its preferences."""
    recipe = plan.setup.recipe
    if name in ("reward", "dpo"):
        counts = plan.setup.corpus.labeler_counts
        model_labeled_count = sum(count for labeler, count in counts.items() if is_model_labeled(labeler))
        return plan.labels | {"preferences": counts.total(), "model_labelled": model_labeled_count}
    reward_results = run.read_results("reward") if recipe.ppo.uses_trained_reward else None
    labels = reward_results["labels"] if reward_results else LabelSummary(round=0)
    return labels | {"base": hash_model_weights(recipe.model)}


def _run_stage(name: str, plan: Plan, writer: RunWriter) -> StageResults:
    recipe = plan.setup.recipe
    distributed = plan.setup.distributed

    def start_stage() -> StageResults | None:
        """Return the stored results if they can be reused."""
        status, record = plan.check_cache(name)
        if str(status):
            logger.info(str(status))
        if status.is_reusable:
            writer.write_record(name, record)
            return record["results"]
        writer.start_stage(name, record, restart=status.must_restart)
        return None

    def finish_stage(results: StageResults) -> StageResults:
        if name != "sft":
            results["labels"] = _summarize_labels(name, plan, writer.run)
        write_model_card(writer.run, name, results)
        writer.finish_stage(name, results)
        return results

    stage = plan.stages[name]
    title = _get_stage_title(recipe, name)
    log_heading(title)
    results = distributed.run_on_main(start_stage)
    if results is None:
        stage = plan.resolve_stage(name, distributed.run_on_main(lambda: writer.run.read_record(name)))
        set_seed(recipe.seed)  # For the initialization of new heads and adapters.
        loop = LoopSettings(title, writer.path / name, recipe.seed, recipe.trackers, recipe.keep_checkpoints)
        new_results = stage.train_model(distributed, loop)
        release_memory()
        results = distributed.run_on_main(lambda: finish_stage(new_results))
    results["model"] = writer.run.get_model_path(name)
    logger.info(f"Model: {results['model']}")
    stage.log_results(results)
    return results
