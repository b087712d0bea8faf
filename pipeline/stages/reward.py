"""The reward model: a scalar head on a pretrained model, trained on rankings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from statistics import fmean
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pipeline.artifacts.records import StageResults
from pipeline.artifacts.run_directory import DIAGNOSTICS_FILE
from pipeline.config.schema import MAX_LENGTH_KEY, CommonSettings, RewardSettings
from pipeline.data.batching import get_epoch_batch
from pipeline.data.corpus import Corpus, describe_sources
from pipeline.data.encoding import ClassifierInput
from pipeline.data.examples import Ranking, encode_rankings
from pipeline.data.splits import get_group_keys
from pipeline.distributed.context import DistributedContext
from pipeline.models.classifier import (
    SequenceClassifier,
    build_training_encoder,
    check_scalar_head,
    get_base_pad_id,
    load_with_scalar_head,
)
from pipeline.models.loading import get_context_length, load_config
from pipeline.models.provenance import Role, assign_role
from pipeline.models.vocabulary import find_added_tokens
from pipeline.rewards.pairwise_metrics import ScoredPairs, describe_accuracy, describe_validation
from pipeline.stages.base import ModelPaths, PolicySettings, collect_labeler_provenance, resumes_without_token_rows
from pipeline.stages.supervised import SupervisedStage
from pipeline.training.fsdp import create_optimizer
from pipeline.training.loop import LoopSettings, StateDict, run_training_loop
from pipeline.training.optimization import LossSums, LossTerm, Metrics
from pipeline.training.validation import SupervisedValidation, Validator
from pipeline.utils.atomic_io import write_atomically, write_json
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger
from reward_model.length_bias import compute_length_offsets, fit_length_slope
from reward_model.losses import compute_ranking_loss
from reward_model.normalization import Normalization
from reward_model.selection import select_out_of_fold

_MIN_NORMALIZATION_RANKINGS = 32
_MAX_LENGTH_FIT_RANKINGS = 20_000
_USEFUL_ACCURACY = 0.6  # While the confidence interval includes it, more pairs could show that the model is useful.

ScoringModel = Callable[[Sequence[ClassifierInput]], Tensor]


@dataclass
class _LengthBias:
    """It is stored in checkpoints, so a stage that started without debiasing resumes without it."""

    slope: float = 0.0

    def state_dict(self) -> StateDict:
        return {"length_slope": self.slope}

    def load_state_dict(self, state: StateDict) -> None:
        self.slope = state["length_slope"]


def _compute_loss(ranking: Ranking, scores: Tensor, length_slope: float) -> Tensor:
    scores = scores + compute_length_offsets(ranking.response_characters, length_slope).to(scores.device)
    return compute_ranking_loss(scores, torch.tensor(ranking.ranks, device=scores.device), ranking.margin)


def compute_raw_scores(model: ScoringModel, rankings: list[Ranking]) -> list[Tensor]:
    """Return one tensor per ranking. [responses]"""
    scores = model([inputs for ranking in rankings for inputs in ranking.inputs])[:, 0]
    return list(scores.split([len(ranking.inputs) for ranking in rankings]))


def compute_reward_sums(model: ScoringModel, rankings: list[Ranking], length_slope: float = 0.0) -> LossSums:
    losses = list(map(_compute_loss, rankings, compute_raw_scores(model, rankings), repeat(length_slope)))
    return {"loss": torch.stack(losses).sum()}


def describe_low_accuracy(results: StageResults) -> str | None:
    """Return why the accuracy is not significantly above 50% and what to do about it, or None if it is."""
    if results.get("accuracy_low", 0.0) > 0.5:
        return None
    pair_count = results.get("held_out_pairs", 0)
    if not pair_count or (results["accuracy_high"] > _USEFUL_ACCURACY and pair_count < 100):
        return (
            f"There are too few validation pairs ({pair_count}) to show that the reward model beats random guessing. "
            "Add preferences, or raise `data.held_out`."
        )
    length_advice = " If longer responses should score higher, set reward.debias_length=false."
    return (
        "The reward model is not significantly better than random guessing: its accuracy is "
        f"{describe_accuracy(results, pair_count)}. Inspect the labels with `rlhf data check`, add preferences, raise "
        "`reward.epochs`, or name a stronger `reward.model`." + (length_advice if results.get("length_slope") else "")
    )


def check_accuracy(results: StageResults, min_accuracy: float | None) -> None:
    """Raise if no policy should be trained against the reward model with these `results`."""
    problem = describe_low_accuracy(results) if min_accuracy is None else None
    if min_accuracy and results.get("accuracy", 0.0) < min_accuracy:
        problem = f"The reward model has not reached `reward.min_accuracy` ({min_accuracy}). Add preferences."
    if problem:
        raise UserError(f"{problem} The policy was not trained. To use the saved model, set reward.min_accuracy=0.")


class RewardStage(SupervisedStage[Ranking]):
    settings: RewardSettings

    def __init__(
        self,
        settings: RewardSettings,
        corpus: Corpus,
        policy: PolicySettings,
        models: ModelPaths,
        common: CommonSettings,
    ) -> None:
        if not corpus.preferences:
            raise UserError("The reward model needs `data.preferences`, or labels from `rlhf annotate`.")
        self.corpus = corpus
        self.policy = policy
        self.precedes_policy_training = len(models.pending) > 1
        start_model = settings.model or models.sft
        # An SFT model that is not trained yet will have the tokenizer and the architecture of its base.
        existing_model = models.base if start_model in models.pending else start_model
        config = load_config(existing_model)
        self.encoder = build_training_encoder(existing_model, policy.chat.format, common.system_prompt)
        self.max_length = min(common.max_length, get_context_length(config, self.encoder.tokenizer))
        check_scalar_head(existing_model, settings.layers)

        origin = describe_sources(corpus.data.preferences)
        rankings = encode_rankings(corpus.preferences, self.encoder, self.max_length, origin)
        rankings.reports[0].log_summary(self.max_length)
        super().__init__(settings, start_model, rankings, corpus.data)
        if all(len(set(ranking.ranks)) == 1 for ranking in self.examples):
            raise UserError(f"{origin} has only ties to train on, so a reward model would learn nothing.")

    def describe_plan(self) -> str:
        return super().describe_plan() + (f", first {self.settings.layers} layers" if self.settings.layers else "")

    def _build_model(self, distributed: DistributedContext, loop: LoopSettings) -> SequenceClassifier:
        tokenizer = self.encoder.tokenizer
        lora = self.settings.lora
        token_ids = []
        is_encoder_decoder = getattr(load_config(self.start_model), "is_encoder_decoder", False)
        if lora and not is_encoder_decoder and not resumes_without_token_rows(lora, loop):
            rows = (encoded["input_ids"] for ranking in self.examples for encoded in ranking.inputs)
            token_ids = find_added_tokens(tokenizer, rows)
            # On its base, the saved adapter skips a closing token that is the base's pad token. So must training.
            base_pad_id = get_base_pad_id(self.start_model, tokenizer)
            if not self.settings.layers and self.examples[0].inputs[0]["input_ids"][-1] == base_pad_id:
                tokenizer.pad_token_id = base_pad_id
        load_model = partial(load_with_scalar_head, self.start_model, tokenizer, self.settings.layers)
        return SequenceClassifier(load_model, self.encoder, distributed.compute, lora, token_ids=token_ids)

    def _fit_length_slope(self) -> float:
        stride = math.ceil(len(self.examples) / _MAX_LENGTH_FIT_RANKINGS)
        return fit_length_slope((ranking.response_characters, ranking.ranks) for ranking in self.examples[::stride])

    def train_model(self, distributed: DistributedContext, loop: LoopSettings) -> StageResults:
        model = self._build_model(distributed, loop)
        optimizer = create_optimizer(distributed, model, self.settings.max_grad_norm)
        get_shape = partial(Ranking.get_shape, max_packed_length=model.max_packed_length)
        # The score normalization needs enough rankings, so a small validation set is extended with training rankings.
        validation = list(self.validation)
        missing_count = _MIN_NORMALIZATION_RANKINGS - len(validation)
        extra_rankings = get_epoch_batch(self.examples, missing_count, loop.seed, 0) if missing_count > 0 else []
        length_bias = _LengthBias()

        def start_training(step: int) -> None:
            if step == 0 and self.settings.debias_length:
                length_bias.slope = self._fit_length_slope()
            task.on_start(step)

        def train_batch(batch: list[Ranking]) -> Metrics:
            compute_sums = partial(compute_reward_sums, model, length_slope=length_bias.slope)
            return optimizer.run_update(LossTerm(batch, compute_sums, get_shape, len(batch)))

        @torch.no_grad()
        def score_rankings(rankings: list[Ranking]) -> list[Tensor]:
            return [scores.cpu() for scores in compute_raw_scores(model, rankings)]

        def validate_model() -> SupervisedValidation:
            scores = distributed.map_batches(score_rankings, validation + extra_rankings, get_shape)
            if not torch.cat(scores).isfinite().all():
                raise optimizer.build_divergence_error("The trained model's scores are not finite.")
            result: SupervisedValidation = {
                "scores": [row.tolist() for row in scores[: len(validation)]],
                "losses": [loss.item() for loss in map(_compute_loss, validation, scores, repeat(length_bias.slope))],
                "normalization": Normalization.from_scores(torch.cat(scores)).to_config(),
            }
            return result | {"held_out_loss": fmean(result["losses"])} if validation else result

        def evaluate_step(step: int) -> Metrics:
            metrics = validator.validate_if_due(step)
            return self._measure_selected_step(validator)[0] | metrics if step == self.steps else metrics

        validator = self.create_validator(model, validate_model, distributed.is_main)
        task = self.build_task(train_batch, validator, loop.seed)
        stateful = [*task.stateful, length_bias]
        reward_task = replace(task, on_start=start_training, evaluate_step=evaluate_step, stateful=stateful)
        last_metrics = run_training_loop(optimizer, reward_task, loop)
        metrics, pairs = self._measure_selected_step(validator)

        def save_outputs() -> None:
            if len(pairs):
                gaps = {"score_gaps": pairs.score_gaps.tolist(), "length_gaps": pairs.length_gaps.tolist()}
                write_json(loop.directory / DIAGNOSTICS_FILE, {**pairs.compute_diagnostics(), **gaps})
            provenance = assign_role(Role.REWARD_MODEL_BASE, [self.settings.model])
            provenance |= collect_labeler_provenance(self.corpus)
            config_updates = self.policy.build_config_updates(self.start_model, provenance)
            config_updates[MAX_LENGTH_KEY] = self.max_length
            normalization = Normalization(metrics["score_shift"], metrics["score_scale"])
            # peft would load the adapter of a truncated model onto all layers of its base, and give other scores.
            with_adapter = not self.settings.layers
            with write_atomically(loop.directory / "model") as path:
                model.save_model(path, normalization, config_updates, validator.get_selected_weights(), with_adapter)

        distributed.run_on_main(save_outputs)
        return cast(
            StageResults, last_metrics | metrics | {"step": validator.selected_step, "length_slope": length_bias.slope}
        )

    def _measure_selected_step(self, validator: Validator) -> tuple[Metrics, ScoredPairs]:
        """Accuracy is cross-validated: each half of the prompts is scored by the step that the other half selects."""
        candidates = list(validator.candidates.values())
        selected = validator.results[validator.selected_step]
        metrics = dict(selected["normalization"])
        groups = np.unique(get_group_keys(self.validation), return_inverse=True)[1]
        scores = []
        if self.validation:
            metrics["held_out_loss"] = selected["held_out_loss"]
            losses = torch.tensor([candidate["losses"] for candidate in candidates], dtype=torch.float64)
            choices = select_out_of_fold(losses, torch.from_numpy(groups)).tolist()
            scores = [candidates[choice]["scores"][index] for index, choice in enumerate(choices)]
        pairs = ScoredPairs.from_rankings(self.validation, groups.tolist(), scores)
        if len(pairs):
            metrics |= cast(Metrics, pairs.compute_accuracy()) | {"held_out_pairs": len(pairs)}
        return metrics, pairs

    def log_results(self, results: StageResults) -> None:
        """Also raise if the accuracy is too low for the run to continue."""
        self.log_selected_step(results)
        if "accuracy" in results:
            logger.info(describe_validation(results))
        if self.settings.min_accuracy or self.precedes_policy_training:
            check_accuracy(results, self.settings.min_accuracy)
        if problem := describe_low_accuracy(results):
            logger.warning(problem)
