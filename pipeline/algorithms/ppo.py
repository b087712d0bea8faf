"""PPO (Schulman et al. 2017) with a KL penalty against a reference model (Ziegler et al. 2019).

`PPOTrainer.train_step` is the whole algorithm. REINFORCE, RLOO and GRPO take the same step with no value model, and one
advantage per completion. Every process holds the whole rollout; only the forward and backward passes are sharded.

With a fixed `kl_coef`, the penalty is the log-ratio of each sampled token, in the rewards. With `kl_target`, it is the
KL over the whole vocabulary, in the loss: its gradient has no sampling noise, and a new coefficient acts at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pipeline.algorithms.actor_critic import ActorCritic, ReferenceModel, ValueModel
from pipeline.algorithms.advantages import (
    compute_explained_variance,
    compute_gae,
    compute_sequence_advantages,
    compute_token_rewards,
    compute_value_offset,
    whiten_advantages,
)
from pipeline.algorithms.kl import KL_TARGET_MOMENTUM, KLController
from pipeline.algorithms.rollout import Advantages, RewardNormalizer, Rollout, Scores, compute_rollout_metrics
from pipeline.algorithms.rollout_losses import RolloutLosses
from pipeline.config.schema import PpoSettings
from pipeline.data.batching import build_length_mask
from pipeline.data.encoding import TokenSequence
from pipeline.data.examples import EncodedPrompt
from pipeline.distributed.context import DistributedContext
from pipeline.generation.completions import Completion, generate_completions
from pipeline.models.causal_lm import CausalLM, CompletionBatch, get_sequence_shape
from pipeline.models.kernels.allocator import trim_heap
from pipeline.rewards.normalization import compute_penalties
from pipeline.rewards.scorers import Scorer
from pipeline.training.fsdp import create_optimizer
from pipeline.training.optimization import LossSums, LossTerm, Metrics
from pipeline.training.snapshots import Weights
from pipeline.utils.seeds import SeedStream


class StepResult(NamedTuple):
    metrics: Metrics
    completions: list[Completion]
    scores: Scores


def average_metrics(rows: Sequence[Metrics]) -> Metrics:
    """Return the mean of each metric over the `rows` that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}


@dataclass
class PPOTrainer:
    """The caller sets the learning rate of `optimizer` before each step."""

    distributed: DistributedContext
    model: ActorCritic
    scorer: Scorer
    settings: PpoSettings
    seed: int
    build_lm_loss: Callable[[int], LossTerm[TokenSequence]] | None = None  # An added loss term, by update index.

    def __post_init__(self) -> None:
        self.reference_model = ReferenceModel(self.model.policy, self.settings.temperature)
        self.optimizer = create_optimizer(self.distributed, self.model, self.settings.max_grad_norm)
        if self.settings.kl_target:
            self.optimizer.set_momentum(KL_TARGET_MOMENTUM)
        self.kl_controller = KLController(self.settings.kl_coef, self.settings.kl_target)
        self.normalizer = RewardNormalizer()
        # These first steps train only the value model.
        self.critic_warmup_steps = 0 if self.model.critic is None else self.settings.critic_warmup
        self._get_shape = partial(get_sequence_shape, max_packed_length=self.model.max_packed_length)

    def train_step(self, prompts: Sequence[EncodedPrompt], step: int) -> StepResult:
        """Sample `group_size` completions of each prompt, and update the policy and the value model on them."""
        prompts = [prompt for prompt in prompts for _ in range(self.settings.group_size)]
        completions = self.sample_completions(self.model.policy, prompts, (self.seed, SeedStream.ROLLOUT, step))
        rollout = self.build_rollout(completions)
        scores = self.score_completions(completions)
        rewards = self.compute_rewards(rollout, scores)
        advantages = self.compute_advantages(rollout, scores, rewards)
        metrics = self.run_ppo_epochs(rollout, scores, advantages, step)
        metrics |= compute_rollout_metrics(rollout, scores, self.settings.kl_coef, metrics.get("kl", 0.0))
        return StepResult(metrics, completions, scores)

    def sample_completions(
        self, policy: CausalLM, prompts: Sequence[EncodedPrompt], seed: tuple[int, ...]
    ) -> list[Completion]:
        settings = self.settings
        completions = generate_completions(
            self.distributed, policy, prompts, seed, settings.max_new_tokens, settings.temperature
        )
        if policy.lora:  # LoRA runs are short of memory: return freed heap pages to the OS, at the cost of page faults.
            trim_heap(policy.compute)
        return completions

    def build_rollout(self, completions: list[Completion]) -> Rollout:
        """Compute the log-probabilities of `completions` under the policy and, if needed, the reference model."""
        mask = build_length_mask([len(completion.ids) for completion in completions])
        reference_logprobs = None if self.settings.kl_target else self.run_forward(self.reference_model, completions)
        sampler_logprobs = pad_sequence([torch.tensor(item.logprobs) for item in completions], batch_first=True)
        logprobs = sampler_logprobs
        # Before any update the policy equals the reference model, so the KL would be only the sampler's rounding error.
        if reference_logprobs is not None and not self.optimizer.update_count:
            logprobs = self.run_forward(lambda batch: self.model(batch).logprobs, completions)
        return Rollout(completions, mask, logprobs, sampler_logprobs, reference_logprobs)

    def score_completions(self, completions: list[Completion]) -> Scores:
        """Score and standardize `completions`. If the reward returns None, the score is NaN and is not trained on."""
        previous_count = self.scorer.truncated_count  # Inputs that exceeded the reward model's `max_length`.
        raw_scores = self.distributed.map_sharded(self.scorer, completions)
        truncated_count = sum(self.distributed.gather_objects(self.scorer.truncated_count - previous_count))
        is_finished = [completion.finished for completion in completions]  # False if it reached `max_new_tokens`.
        truncation_penalties = compute_penalties(is_finished, self.settings.unfinished_penalty)
        scores = self.normalizer.normalize_scores(raw_scores, truncation_penalties, truncated_count)
        # A value model initialized from a reward model predicts raw scores: convert it once to standardized units.
        if not self.normalizer.is_critic_scaled:
            self.model.transform_values(scale=1 / scores.scale if scores.scale else 0.0)  # 0: all scores are equal.
            self.normalizer.is_critic_scaled = True
        return scores

    def compute_rewards(self, rollout: Rollout, scores: Scores) -> Tensor:
        """Return the score less the truncation penalty at the last token, and any sampled KL penalty at every token."""
        final_rewards = (scores.standardized.nan_to_num(0.0) - scores.truncation_penalties).float()
        reference_logprobs = rollout.logprobs if rollout.reference_logprobs is None else rollout.reference_logprobs
        kl_coef = self.kl_controller.coefficient
        return compute_token_rewards(final_rewards, rollout.logprobs, reference_logprobs, rollout.mask, kl_coef)

    def compute_advantages(self, rollout: Rollout, scores: Scores, rewards: Tensor) -> Advantages:
        """Run GAE on the value model's predictions. Without one, subtract a baseline from other completions.

        A constant error in the values would reward or penalize stopping, so GAE runs twice. The value model's targets
        use its own predictions. The advantages use those plus `offset`, their mean error, which `run_ppo_epochs` then
        adds to the value head. GRPO ignores `rewards` and uses `scores`, because its KL penalty is in the loss.
        """
        settings = self.settings
        if self.model.critic is None:
            advantages = compute_sequence_advantages(settings.algorithm, scores, rewards, settings.group_size)
            return Advantages(advantages.float().view(-1, 1).expand_as(rewards))
        values = self.run_forward(self.model.compute_values, rollout.completions)
        run_gae = partial(compute_gae, gamma=settings.gamma, gae_lambda=settings.gae_lambda)
        _, returns = run_gae(rewards, values, rollout.mask)
        mask = rollout.mask & ~scores.raw.isnan()[:, None]
        offset = compute_value_offset(rewards, values, mask, settings.gamma)
        corrected_values = values + offset
        advantages, corrected_returns = run_gae(rewards, corrected_values, mask)
        explained_variance = compute_explained_variance(corrected_values[mask], corrected_returns[mask])
        return Advantages(whiten_advantages(advantages, mask), values, returns, offset, explained_variance)

    def run_ppo_epochs(self, rollout: Rollout, scores: Scores, advantages: Advantages, step: int) -> Metrics:
        """Take one optimizer step on the clipped losses for each minibatch of each epoch. Return the mean metrics."""
        losses = RolloutLosses(self.model, self.reference_model, self.settings, rollout, scores, advantages)
        is_warmup = step < self.critic_warmup_steps
        minibatches = self._split_minibatches(len(rollout.completions), step)
        updates = []
        for index, rows in enumerate(minibatches):
            kl_coef = self.kl_controller.coefficient
            terms: list[LossTerm[int] | LossTerm[TokenSequence]] = []
            if is_warmup or isinstance(self.model.critic, ValueModel):  # A shared value head runs in the policy's pass.
                terms.append(self._build_term(rollout, rows, losses.compute_value_sums))
            if not is_warmup:
                compute_policy_sums = partial(losses.compute_policy_sums, kl_coef=kl_coef, is_on_policy=index == 0)
                terms.append(self._build_term(rollout, rows, compute_policy_sums))
                if self.build_lm_loss:
                    terms.append(self.build_lm_loss(step * len(minibatches) + index))
            update = self.optimizer.run_update(*terms) | {"kl_coef": kl_coef}
            if self.settings.kl_target and not is_warmup:
                mean_length = int(rollout.mask[rows].sum()) / len(rows)
                self._update_kl_controller(update, mean_length, is_first_epoch=index < self.settings.minibatches)
            updates.append(update)
        metrics = average_metrics(updates)
        if self.model.critic is not None:
            self.model.transform_values(shift=advantages.value_offset)
            metrics |= {"value_offset": advantages.value_offset, "explained_variance": advantages.explained_variance}
        return metrics | {"optimizer_steps": self.optimizer.update_count}

    def _update_kl_controller(self, update: Metrics, mean_length: float, is_first_epoch: bool) -> None:
        """Replaces the regression's terms in `update` with the KL per sequence."""
        covariance = update.pop("log_ratio_covariance")
        variance = update.pop("log_ratio_variance")
        if self.optimizer.skipped_in_a_row:  # The update was not finite.
            return
        update["kl"] = update["kl_loss"] * mean_length
        if is_first_epoch:  # Later, overfitting would inflate the slope.
            self.kl_controller.update_slope(covariance, variance)
        self.kl_controller.update_coefficient(update["kl"])

    def load_policy_weights(self, get_weights: Callable[[], Weights]) -> None:
        """Replace the policy's trainable weights with those that `get_weights` returns on the main process."""
        weights = get_weights() if self.distributed.is_main else {}
        names = self.distributed.run_on_main(lambda: list(weights))
        # One tensor at a time, because the collective allocates its size for every rank on every device.
        received = {
            f"policy.model.{name}": self.distributed.run_on_main(partial(weights.__getitem__, name)) for name in names
        }
        self.optimizer.load_weights(received)

    @torch.no_grad()
    def run_forward(self, model: Callable[[CompletionBatch], Tensor], completions: list[Completion]) -> Tensor:
        """Return the output of `model` for each completion token, computed in micro-batches. [completions, tokens]"""

        def run_batch(sequences: list[TokenSequence]) -> list[Tensor]:
            outputs = model(CompletionBatch.from_sequences(sequences, self.distributed.device)).cpu()
            return [row.clone() for row in outputs.split([sequence.completion_length for sequence in sequences])]

        sequences = [completion.sequence for completion in completions]
        return pad_sequence(self.distributed.map_batches(run_batch, sequences, self._get_shape), batch_first=True)

    def _split_minibatches(self, row_count: int, step: int) -> list[list[int]]:
        """Shuffle the rows once per epoch. The completions of a prompt stay adjacent, so that they share its prefix."""
        rng = np.random.default_rng([self.seed, SeedStream.MINIBATCHES, step])
        groups = np.arange(row_count).reshape(-1, self.settings.group_size)
        orders = [rng.permutation(groups).flatten() for _ in range(self.settings.epochs)]
        return [rows.tolist() for order in orders for rows in np.array_split(order, self.settings.minibatches)]

    def _build_term(
        self, rollout: Rollout, rows: list[int], compute_sums: Callable[[list[int]], LossSums]
    ) -> LossTerm[int]:
        """Return the mean of `compute_sums` over the completion tokens in `rows`."""
        token_count = int(rollout.mask[rows].sum())
        return LossTerm(rows, compute_sums, lambda row: self._get_shape(rollout.completions[row].sequence), token_count)
