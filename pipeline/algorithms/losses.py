"""The per-token losses of PPO (Schulman et al. 2017) and GRPO. Every tensor is [tokens]."""

import torch
from torch import Tensor

from pipeline.algorithms.kl import estimate_kl_k3


def compute_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_range: float
) -> tuple[Tensor, Tensor]:
    """Return the clipped surrogate loss, and whether clipping removed each token's gradient."""
    ratio = (logprobs - old_logprobs).exp()
    unclipped_loss = -advantages * ratio
    clipped_loss = -advantages * ratio.clamp(1 - clip_range, 1 + clip_range)
    return torch.maximum(unclipped_loss, clipped_loss), clipped_loss > unclipped_loss


def compute_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_range: float) -> Tensor:
    """Return half the squared error, with `values` clipped to `old_values` +/- `clip_range` where that is larger."""
    clipped_values = values.clamp(old_values - clip_range, old_values + clip_range)
    return 0.5 * torch.maximum((values - returns).square(), (clipped_values - returns).square())


def compute_kl_loss(logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Return GRPO's KL term (Shao et al. 2024). As in TRL, the importance ratio gives it the reverse KL's gradient."""
    return estimate_kl_k3(logprobs, reference_logprobs) * (logprobs - old_logprobs).exp()
