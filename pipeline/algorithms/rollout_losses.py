"""The losses of one rollout and their metrics, summed over the completion tokens of a micro-batch."""

from typing import NamedTuple

from torch import Tensor

from pipeline.algorithms.actor_critic import ActorCritic, ReferenceModel
from pipeline.algorithms.kl import estimate_kl_k3
from pipeline.algorithms.losses import compute_kl_loss, compute_policy_loss, compute_value_loss
from pipeline.algorithms.rollout import Advantages, Rollout, Scores
from pipeline.config.schema import PpoSettings
from pipeline.models.causal_lm import CompletionBatch
from pipeline.training.optimization import LossSums


class RolloutLosses(NamedTuple):
    """A micro-batch is a list of `rows` of the rollout."""

    model: ActorCritic
    reference_model: ReferenceModel
    settings: PpoSettings
    rollout: Rollout
    scores: Scores
    advantages: Advantages

    def compute_policy_sums(self, rows: list[int], kl_coef: float, is_on_policy: bool) -> LossSums:
        """`is_on_policy` is True until the rollout's first update, and makes the probability ratio exactly 1."""
        settings = self.settings
        batch = self._build_batch(rows)
        output = self.model(batch, self.reference_model.compute_logits(batch) if settings.kl_target else None)
        logprobs = output.logprobs
        old_logprobs = logprobs.detach() if is_on_policy else self._select_tokens(self.rollout.logprobs, rows)
        advantages = self._select_tokens(self.advantages.advantages, rows)
        losses, is_clipped = compute_policy_loss(logprobs, old_logprobs, advantages, settings.clip_range)
        sums = {} if output.values is None else self.compute_value_sums(rows, output.values)
        if settings.kl_target:
            centered_log_ratios = output.log_ratios - output.kls.detach()
            sums["kl_loss"] = output.kls.sum()
            sums["log_ratio_covariance"] = (advantages * centered_log_ratios).sum()
            sums["log_ratio_variance"] = centered_log_ratios.square().sum()
        elif settings.algorithm == "grpo":
            assert self.rollout.reference_logprobs is not None
            reference_logprobs = self._select_tokens(self.rollout.reference_logprobs, rows)
            sums["kl_loss"] = compute_kl_loss(logprobs, old_logprobs, reference_logprobs).sum()
        if is_on_policy:
            sampler_logprobs = self._select_tokens(self.rollout.sampler_logprobs, rows)
            sums["logprob_mismatch"] = (old_logprobs - sampler_logprobs).abs().sum()
        return sums | {
            "loss": losses.sum() + sums.get("loss", 0) + kl_coef * sums.get("kl_loss", 0),
            "policy_loss": losses.sum(),
            "ratio": (logprobs - old_logprobs).exp().sum(),
            "clip_fraction": is_clipped.sum(),
            "approx_kl": estimate_kl_k3(old_logprobs, logprobs).sum(),
        }

    def compute_value_sums(self, rows: list[int], values: Tensor | None = None) -> LossSums:
        """A completion that the reward did not score is excluded."""
        assert self.advantages.values is not None and self.advantages.returns is not None
        settings = self.settings
        values = self.model.compute_values(self._build_batch(rows)) if values is None else values
        old_values = self._select_tokens(self.advantages.values, rows)
        returns = self._select_tokens(self.advantages.returns, rows)
        is_scored = self._select_tokens(~self.scores.raw.isnan()[:, None].expand_as(self.rollout.mask), rows)
        total = (compute_value_loss(values, old_values, returns, settings.value_clip_range) * is_scored).sum()
        return {"loss": settings.value_coef * total, "value_loss": total}

    def _build_batch(self, rows: list[int]) -> CompletionBatch:
        sequences = [self.rollout.completions[row].sequence for row in rows]
        return CompletionBatch.from_sequences(sequences, self.model.policy.device)

    def _select_tokens(self, tensor: Tensor, rows: list[int]) -> Tensor:
        """[completions, tokens] -> [real tokens of `rows`], on the device"""
        return tensor[rows][self.rollout.mask[rows]].to(self.model.policy.device)
