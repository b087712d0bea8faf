"""Direct preference optimization (Rafailov et al. 2023): the Bradley-Terry loss on the policy's log-ratios."""

import math
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from pipeline.algorithms.actor_critic import ReferenceModel
from pipeline.artifacts.records import StageResults
from pipeline.config.schema import DpoSettings
from pipeline.data.corpus import Corpus, describe_sources
from pipeline.data.examples import RankedSequences, encode_ranked_sequences
from pipeline.distributed.context import DistributedContext
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.stages.base import (
    PolicySettings,
    build_policy_metadata,
    collect_labeler_provenance,
    resumes_without_token_rows,
)
from pipeline.stages.supervised import SupervisedStage
from pipeline.training.fsdp import create_optimizer
from pipeline.training.loop import LoopSettings, run_training_loop
from pipeline.training.optimization import LossSums, LossTerm, Metrics
from pipeline.training.validation import SupervisedValidation
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger
from reward_model.losses import compute_pair_differences, compute_ranking_loss
from reward_model.metrics import compute_win_credit


def compute_dpo_sums(log_ratios: Tensor, rankings: list[RankedSequences], beta: float) -> LossSums:
    """Sum the loss, and the fraction of pairs in the labeled order, over `rankings`.

    log_ratios: log policy - log reference for every response in turn, [response tokens]
    """
    lengths = [sequence.completion_length for ranking in rankings for sequence in ranking.sequences]
    rewards = beta * torch.stack([response_ratios.sum() for response_ratios in log_ratios.split(lengths)])
    response_counts = [len(ranking.ranks) for ranking in rankings]
    losses = []
    accuracies = []
    for ranking, ranking_rewards in zip(rankings, rewards.split(response_counts), strict=True):
        ranks = torch.tensor(ranking.ranks, device=rewards.device)
        losses.append(compute_ranking_loss(ranking_rewards, ranks))
        differences, is_tie = compute_pair_differences(ranking_rewards.detach(), ranks)
        accuracies.append(compute_win_credit(differences.masked_fill(is_tie, 0)).mean())
    return {"loss": torch.stack(losses).sum(), "in_order": torch.stack(accuracies).sum()}


class DpoStage(SupervisedStage[RankedSequences]):
    default_learning_rate = 1e-5
    settings: DpoSettings

    def __init__(self, settings: DpoSettings, corpus: Corpus, policy: PolicySettings, start_model: str) -> None:
        if not corpus.preferences:
            raise UserError("DPO needs `data.preferences`, or labels from `rlhf annotate`.")
        self.corpus = corpus
        self.policy = policy
        origin = describe_sources(corpus.data.preferences)
        rankings = encode_ranked_sequences(corpus.preferences, policy.chat, policy.max_length, origin)
        rankings.reports[0].log_summary(policy.max_length)
        super().__init__(settings, start_model, rankings, corpus.data)

    def train_model(self, distributed: DistributedContext, loop: LoopSettings) -> StageResults:
        lora = self.settings.lora
        examples = [] if resumes_without_token_rows(lora, loop) else self.examples
        training_ids = (sequence.ids for ranking in examples for sequence in ranking.sequences)
        model = CausalLM(self.start_model, self.policy.chat, distributed.compute, lora, training_ids=training_ids)
        reference_model = ReferenceModel(model, temperature=1.0)
        optimizer = create_optimizer(distributed, model, self.settings.max_grad_norm)
        config_updates = self.policy.build_config_updates(self.start_model, collect_labeler_provenance(self.corpus))
        get_shape = partial(RankedSequences.get_shape, max_packed_length=model.max_packed_length)

        def compute_sums(rankings: list[RankedSequences]) -> LossSums:
            sequences = [sequence for ranking in rankings for sequence in ranking.sequences]
            batch = CompletionBatch.from_sequences(sequences, distributed.device)
            reference_logprobs = reference_model(batch)  # First, so that its logits are freed before the policy runs.
            logprobs, _ = model(batch)
            return compute_dpo_sums(logprobs - reference_logprobs, rankings, self.settings.beta)

        def train_batch(batch: list[RankedSequences]) -> Metrics:
            return optimizer.run_update(LossTerm(batch, compute_sums, get_shape, len(batch)))

        @torch.no_grad()
        def compute_means(rankings: list[RankedSequences]) -> list[Metrics]:
            means = {name: total.item() / len(rankings) for name, total in compute_sums(rankings).items()}
            return [means] * len(rankings)

        def validate_model() -> SupervisedValidation:
            if not self.validation:
                return {}
            rows = distributed.map_batches(compute_means, list(self.validation), get_shape)
            return {
                "held_out_loss": fmean(row["loss"] for row in rows),
                "held_out_in_order": fmean(row["in_order"] for row in rows),
            }

        validator = self.create_validator(model, validate_model, distributed.is_main)
        # At step 0 the policy is the reference model, so every log-ratio is 0.
        validator.results[0] = {"held_out_loss": math.log(2), "held_out_in_order": 0.5}
        task = self.build_task(train_batch, validator, loop.seed)
        metadata = build_policy_metadata(self.start_model, model, "model.", config_updates)
        run_training_loop(optimizer, replace(task, policy_metadata=metadata), loop)
        weights = validator.get_selected_weights()
        distributed.run_on_main(lambda: model.save_model(loop.directory / "model", config_updates, weights))
        selected = validator.results[validator.selected_step]
        return {
            "step": validator.selected_step,
            "held_out_loss": selected.get("held_out_loss"),
            "held_out_in_order": selected.get("held_out_in_order"),
        }

    def log_results(self, results: StageResults) -> None:
        self.log_selected_step(results)
        if results["held_out_loss"] is not None:
            logger.info(
                f"Validation loss {results['held_out_loss']:.3f}, from {math.log(2):.3f} before training, with "
                f"{results['held_out_in_order']:.1%} of pairs in order."
            )
