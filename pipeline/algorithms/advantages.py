"""Per-token rewards and advantage estimators. Rows are right-padded, and `mask` is True at real tokens."""

import math

import torch
from torch import Tensor

from pipeline.algorithms.rollout import Scores


def compute_token_rewards(
    scores: Tensor, logprobs: Tensor, reference_logprobs: Tensor, mask: Tensor, kl_coef: float
) -> Tensor:
    """Return the KL penalty at every token, plus the score at the last real token.

    The penalty is the plain log-ratio: as a reward, no other estimator has the gradient of the KL divergence.

    scores: [completions]; the others: [completions, tokens] -> [completions, tokens]
    """
    rewards = torch.where(mask, -kl_coef * (logprobs - reference_logprobs), 0.0)
    return rewards.scatter_add(1, mask.sum(1, keepdim=True) - 1, scores[:, None])


def compute_gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """Return the advantages and the returns of GAE (Schulman et al. 2015). All are [completions, tokens]."""
    values = torch.where(mask, values, 0.0)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = torch.where(mask, rewards, 0.0) + gamma * next_values - values
    for position in reversed(range(advantages.shape[1] - 1)):
        advantages[:, position] += gamma * gae_lambda * advantages[:, position + 1]
    return advantages, advantages + values


def whiten_advantages(advantages: Tensor, mask: Tensor) -> Tensor:
    """Normalize to mean 0 and variance 1 over the real tokens. [completions, tokens] -> [completions, tokens]"""
    if not mask.any():
        return torch.zeros_like(advantages)
    variance, mean = torch.var_mean(advantages[mask], correction=0)
    return torch.where(mask, (advantages - mean) * torch.rsqrt(variance + 1e-8), 0.0)


def compute_explained_variance(values: Tensor, returns: Tensor) -> float:
    """Return 1 for a perfect value model, and 0 for one that is no better than a constant. [tokens], [tokens]"""
    variance = returns.var(correction=0) if len(returns) else 0.0
    return float(1 - (returns - values).var(correction=0) / variance) if variance > 1e-12 else 0.0


def compute_value_offset(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float) -> float:
    """Return the mean of the Monte Carlo returns minus `values`; 0 for an empty `mask`. All are [completions, tokens].

    With `gae_lambda` below 1, a constant error in the values reaches only the last tokens of each completion, and so
    rewards or penalizes stopping. Adding this offset to the values removes that error.
    """
    residuals, _ = compute_gae(rewards, values, mask, gamma, gae_lambda=1.0)
    return residuals[mask].mean().item() if mask.any() else 0.0


def compute_sequence_advantages(algorithm: str, scores: Scores, rewards: Tensor, group_size: int) -> Tensor:
    """Return the advantages of an `algorithm` with no value model. rewards: [completions, tokens] -> [prompts, group]

    From here on, an unscored completion is NaN. It takes no part in any baseline, and its advantage is 0.
    """

    def group_by_prompt(values: Tensor) -> Tensor:
        return values.double().masked_fill(scores.raw.isnan(), math.nan).view(-1, group_size)

    if algorithm == "grpo":  # Its KL term is in the loss, and the truncation penalty is not standardized.
        penalties = center_groups(group_by_prompt(scores.truncation_penalties))
        return compute_grpo_advantages(group_by_prompt(scores.standardized)) - penalties
    totals = group_by_prompt(rewards.sum(1))
    return compute_rloo_advantages(totals) if algorithm == "rloo" else compute_reinforce_advantages(totals)


def compute_reinforce_advantages(totals: Tensor) -> Tensor:
    """Subtract the mean reward of the rollout. [prompts, group] -> [prompts, group]"""
    return (totals - totals.nanmean()).nan_to_num(0.0)


def compute_rloo_advantages(totals: Tensor) -> Tensor:
    """Subtract the mean of the prompt's other completions (Ahmadian et al. 2024). [prompts, group] -> same"""
    scored_count = (~totals.isnan()).sum(1, keepdim=True)
    return center_groups(totals) * scored_count / (scored_count - 1).clamp(min=1)


def compute_grpo_advantages(scores: Tensor) -> Tensor:
    """Standardize `scores`, without penalties, within each prompt (Shao et al. 2024). [prompts, group] -> same"""
    centered = center_groups(scores)
    scored_count = (~scores.isnan()).sum(1, keepdim=True)
    variance = centered.square().sum(1, keepdim=True) / (scored_count - 1).clamp(min=1)
    return centered / (variance.sqrt() + 1e-4)


def center_groups(values: Tensor) -> Tensor:
    """Subtract each row's mean. NaN is excluded from the mean, and becomes 0. [prompts, group] -> same"""
    return (values - values.nanmean(1, keepdim=True)).nan_to_num(0.0)
