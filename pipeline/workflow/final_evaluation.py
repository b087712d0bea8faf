"""The last step of `rlhf run`: compare the base, SFT and policy models on the test prompts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.annotation.rounds import Round, list_rounds
from pipeline.artifacts.records import LabelSummary, StageResults
from pipeline.artifacts.run_directory import METRICS_FILE, VALIDATION_FILE, RunDirectory
from pipeline.artifacts.run_writer import RunWriter
from pipeline.config.commands import parse_best_of
from pipeline.config.scorers import HUMAN_JUDGE
from pipeline.data.corpus import describe_sources
from pipeline.data.examples import EncodedPrompt
from pipeline.data.labels import describe_labels
from pipeline.data.records import Demonstration, Record
from pipeline.evaluation.comparison import JudgeSpec, compute_outcomes
from pipeline.evaluation.evaluator import GenerationEvaluator
from pipeline.evaluation.model_spec import resolve_model_spec
from pipeline.evaluation.sampling import SamplingConfig
from pipeline.evaluation.summary import CheckpointOutcomes, Comparison, MethodComparison, RoundComparison, Summary
from pipeline.evaluation.verdict import VerdictContext
from pipeline.generation.completions import Completion
from pipeline.models.provenance import find_judge_role, read_provenance
from pipeline.rewards.best_of_n import BestOfNSelector
from pipeline.rewards.judges import format_judge_name
from pipeline.rewards.prompt_groups import group_by_prompt, group_row_indices, select_demonstrations, select_prompt_rows
from pipeline.stages.base import collect_labeler_provenance
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger
from pipeline.workflow.compare import run_comparison
from pipeline.workflow.model_card import write_model_card
from pipeline.workflow.setup import RunSetup

_MAX_JUDGED_CHECKPOINTS = 8  # Enough for a curve. A hosted judge may charge per request.
_MAX_EARLIER_ROUNDS = 5  # The number of pairs to judge is quadratic in the number of models.


def _get_reference_comparison(summary: Summary, model: str) -> Comparison:
    """The comparisons with the reference model come first in `summary`."""
    return next(comparison for comparison in summary["comparisons"] if comparison["model"] == model)


def _summarize_rounds(summary: Summary, labels: Mapping[str, LabelSummary]) -> Iterator[RoundComparison]:
    """Yield each round's comparison with the reference model, highest rating first. `labels` is keyed by model."""
    for rating in summary["ratings"]:
        if round_labels := labels.get(rating["model"]):
            suffix = "" if round_labels["base"] == labels["ppo"]["base"] else ", another base"
            yield {
                "round": round_labels["round"],
                "labels": describe_labels(round_labels) + suffix,
                "rating": rating["rating"],
                **_get_reference_comparison(summary, rating["model"]),
            }


def _summarize_method(summary: Summary, run: RunDirectory, name: str) -> MethodComparison:
    """`seconds` counts only the training steps of the stage `name`."""
    seconds = sum(metrics["seconds"] for metrics in run.read_jsonl(name, METRICS_FILE))
    return {**_get_reference_comparison(summary, name), "kl": summary["models"][name]["kl"], "seconds": seconds}


class FinalEvaluation:
    """The constructor validates the judge and the test prompts, so that they fail before any training."""

    def __init__(self, setup: RunSetup, demonstrations: list[Demonstration]) -> None:
        """`demonstrations` is the validation split of SFT."""
        recipe = setup.recipe
        self.setup = setup
        self.demonstrations = select_demonstrations(demonstrations, recipe.evaluate.max_prompts)
        self.judge = recipe.evaluate.judge or recipe.ppo.reward
        records = select_prompt_rows(setup.corpus.test_prompts, recipe.evaluate.max_prompts)
        if not records:
            raise UserError("There are too few prompts to split off test prompts. Set `data.test_prompts`.")
        origin = describe_sources(recipe.data.test_prompts, recipe.data.prompts, recipe.data.preferences)
        prompts = setup.policy.encode_prompts(records, origin)
        setup.scorers.check_scorer(self.judge, prompts, "evaluate.judge")
        if recipe.alternatives != recipe.trained_alternatives:
            setup.scorers.check_scorer(recipe.ppo.reward, prompts, "alternatives: ppo.reward")
        self.records = group_by_prompt([prompt.record for prompt in prompts], recipe.ppo.temperature)

    def describe_plan(self) -> str:
        return f"{len(self.records)} test prompts, judged by {format_judge_name(self.judge)}"

    def compare_models(self, writer: RunWriter, stages: dict[str, StageResults]) -> Summary:
        """Write the comparison, and add its win rates to the model cards of `stages`."""
        setup = self.setup
        policy = stages["ppo"]
        all_rounds = list_rounds(writer.run, setup.policy.chat.format)
        rounds = [round for round in all_rounds if round.number != policy["labels"]["round"]][-_MAX_EARLIER_ROUNDS:]
        evaluator = self._build_evaluator(stages, rounds)

        # The config of a reused model lacks any labeler that was named after it was trained.
        provenance = read_provenance(*(spec.config for spec in evaluator.specs.values()))
        provenance |= collect_labeler_provenance(setup.corpus)
        role = find_judge_role(setup.models.resolve_scorers(self.judge), provenance)
        judge = JudgeSpec(self.judge, role, partial(setup.scorers.create_judge, self.judge, self.records))

        reference = evaluator.reference.name
        names = {name: name.upper() if name in stages else name for name in evaluator.specs}
        names["ppo"] = setup.recipe.ppo.algorithm.upper()
        baselines = {"base", reference, *(round.name for round in rounds[-1:])}
        clauses = []
        if policy["step"] == 0:
            baselines.remove(reference)
            clauses = [f"{names['ppo']} did not improve on the {names[reference]} model, which was saved unchanged"]
        caveats = [policy["reason"]] if policy["alarms"] else []
        context = VerdictContext([("ppo", baseline) for baseline in baselines], clauses, caveats)

        def add_run_results(summary: Summary) -> None:
            methods = ["ppo", *setup.recipe.alternatives] if setup.recipe.alternatives else []
            labels = {round.name: round.labels for round in rounds} | {"ppo": policy["labels"]}
            summary["stages"] = stages
            summary["methods"] = [_summarize_method(summary, writer.run, name) for name in methods]
            summary["rounds"] = list(_summarize_rounds(summary, labels)) if rounds else []
            summary["checkpoints"] = self._judge_checkpoints(writer.run)

        result = run_comparison(evaluator, judge, context, writer, setup.distributed, names, add_run_results)
        for stage, results in stages.items():
            setup.distributed.run_on_main(partial(write_model_card, writer.run, stage, results, result))
        return result.summary

    def _build_evaluator(self, stages: dict[str, StageResults], rounds: Sequence[Round]) -> GenerationEvaluator:
        setup = self.setup
        recipe = setup.recipe
        specs = [resolve_model_spec("base", recipe.model)]
        if "sft" in stages:
            specs.append(resolve_model_spec("sft", stages["sft"]["model"]))
        reference = specs[-1]
        specs += [resolve_model_spec(round.name, round.model) for round in rounds]
        for name in (*recipe.alternatives, "ppo"):
            if name in stages:
                specs.append(resolve_model_spec(name, stages[name]["model"]))
            else:
                specs.append(replace(reference, name=name, best_of=parse_best_of(name)))
        selector = None
        if recipe.alternatives != recipe.trained_alternatives:
            reward = setup.scorers.create_scorer(recipe.ppo.reward, self.records)
            selector = BestOfNSelector(reward, recipe.ppo.unfinished_penalty, setup.distributed)
        sampling = SamplingConfig.from_policy(setup.policy, recipe.seed)
        aliases = {name: reference.name for name, results in stages.items() if results.get("step") == 0}
        return GenerationEvaluator(specs, self.records, self.demonstrations, sampling, selector, reference, aliases)

    def _judge_checkpoints(self, run: RunDirectory) -> list[CheckpointOutcomes]:
        """Judge the validation completions against those of step 0. This runs after selection, so cannot bias it."""
        validations = run.read_jsonl("ppo", VALIDATION_FILE)
        if not validations or self.judge[0].model == HUMAN_JUDGE:
            return []
        rows = [Record(**fields) for fields in validations[0]["prompts"]]
        temperature = self.setup.recipe.ppo.temperature
        records = group_by_prompt(rows, temperature)
        # Validation can sample a prompt several times. Only its first completion is judged.
        row_indices = [indices[0] for indices in group_row_indices(rows, temperature)]

        def load_completions(index: int) -> list[Completion]:
            stored = validations[index]["replies"]
            pairs = zip(records, row_indices, strict=True)
            thinking = bool(self.setup.policy.chat.thinking)
            return [Completion(EncodedPrompt(record, []), **stored[row], thinking=thinking) for record, row in pairs]

        checkpoints: list[CheckpointOutcomes] = []
        try:
            judge = self.setup.scorers.create_judge(self.judge, records)
            for index in np.unique(np.linspace(1, len(validations) - 1, _MAX_JUDGED_CHECKPOINTS).round().astype(int)):
                outcomes = compute_outcomes(judge.compute_credits(load_completions(index), load_completions(0)))
                checkpoints.append({"step": validations[index]["step"], "kl": validations[index]["kl"], **outcomes})
        except UserError as error:  # For example, a function that needs a column of the test prompts.
            logger.info(f"The report omits the judge's win rate against KL. On the validation prompts: {error}")
            return []
        return [checkpoint for checkpoint in checkpoints if checkpoint["prompts"]]
