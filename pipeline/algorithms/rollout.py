"""The data of one policy gradient step. Tensors are on the CPU, with one right-padded row per completion."""

from dataclasses import asdict, dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from pipeline.algorithms.kl import estimate_kl_k3
from pipeline.generation.completions import Completion
from pipeline.rewards.normalization import (
    CALIBRATION_ROLLOUTS,
    build_score_tensor,
    compute_initial_std,
    compute_score_std,
    standardize_scores,
)
from pipeline.training.loop import StateDict
from pipeline.training.optimization import Metrics
from pipeline.utils.logging import logger


@dataclass(frozen=True)
class Rollout:
    """Every tensor is [completions, tokens]."""

    completions: list[Completion]
    mask: Tensor  # True at real tokens.
    logprobs: Tensor  # Under the policy that sampled them.
    sampler_logprobs: Tensor  # The same, as rounded by the sampler.
    reference_logprobs: Tensor | None  # None under `kl_target`, where the loss runs the reference model.


@dataclass(frozen=True)
class Scores:
    """Every tensor is [completions], with NaN where the reward returned None."""

    raw: Tensor
    standardized: Tensor  # (raw - mean) / scale
    truncation_penalties: Tensor  # In the units of `standardized`; 0 for a finished completion, and never NaN.
    scale: float  # 0 while all scores have been equal.
    scorer_truncated_count: int  # Completions whose end the reward model did not read.


@dataclass(frozen=True)
class Advantages:
    """Every tensor is [completions, tokens]. Only PPO has the fields after `advantages`."""

    advantages: Tensor
    values: Tensor | None = None
    returns: Tensor | None = None  # The regression targets of the value model.
    value_offset: float = 0.0
    explained_variance: float = 0.0


@dataclass
class RewardNormalizer:
    """Standardizes scores, and counts those that the reward could not compute in full. Fields are checkpoint keys."""

    score_stds: list[float] = field(default_factory=list)  # Of the first rollouts whose scores differed.
    is_critic_scaled: bool = False
    unscored_count: int = 0
    scorer_truncated_count: int = 0

    @property
    def initial_std(self) -> float:
        return compute_initial_std(self.score_stds)

    def normalize_scores(self, raw_scores: list[float | None], penalties: Tensor, truncated_count: int) -> Scores:
        raw = build_score_tensor(raw_scores)
        std = compute_score_std(raw)
        if std and len(self.score_stds) < CALIBRATION_ROLLOUTS:
            self.score_stds.append(std)
        self.unscored_count += raw_scores.count(None)
        self.scorer_truncated_count += truncated_count
        scale = max(std, self.initial_std)
        return Scores(raw, standardize_scores(raw, scale), penalties, scale, truncated_count)

    def state_dict(self) -> StateDict:
        return asdict(self)

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state)
        if not self.is_critic_scaled:  # Only format 1 wrote checkpoints without standardizing any scores.
            logger.warning(
                "This checkpoint was trained on raw scores, and the remaining steps use standardized ones, so the "
                "penalties and `reward` change units here. Use --restart for one objective throughout."
            )


def compute_rollout_metrics(rollout: Rollout, scores: Scores, kl_coef: float, exact_kl: float = 0.0) -> Metrics:
    """docs/metrics.md defines each key. `exact_kl` is the KL per sequence of a rollout with no `reference_logprobs`."""
    kls = torch.full_like(scores.raw, exact_kl)
    metrics = {}
    if rollout.reference_logprobs is not None:
        kls = (rollout.logprobs - rollout.reference_logprobs).sum(1)
        metrics["kl_k3"] = estimate_kl_k3(rollout.logprobs, rollout.reference_logprobs).sum(1).mean().item()
    penalties = scores.truncation_penalties + kl_coef * kls
    return metrics | {
        "score": scores.raw.nanmean().item(),
        "score_std": compute_score_std(scores.raw),
        "score_scale": scores.scale,
        "unscored": scores.raw.isnan().double().mean().item(),
        "reward": (scores.raw - (scores.scale or 1.0) * penalties).nanmean().item(),
        "kl": kls.mean().item(),
        "entropy": -rollout.logprobs[rollout.mask].mean().item(),
        "reply_length": fmean(len(completion.ids) for completion in rollout.completions),
        "finished": fmean(completion.finished for completion in rollout.completions),
        "scorer_truncated": scores.scorer_truncated_count / len(rollout.completions),
    }
