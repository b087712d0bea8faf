"""Estimate the KL divergence from the reference model, and hold it at a target."""

from dataclasses import dataclass

from torch import Tensor

from pipeline.training.loop import StateDict

KL_TARGET_TOLERANCE = 0.25  # Relative to the target.
KL_TARGET_MOMENTUM = 0.5  # Adam's beta1. At 0.9, updates lag the coefficient and KL oscillates around the target.

_SLOPE_DECAY = 0.6  # Per minibatch.
_MIN_SLOPE = 0.02
_MAX_KL_RATIO = 4.0
_GAIN_EXPONENT = 0.15
_MAX_GAIN = 1000.0
_OVERSHOOT_RATIO = 2.0
_RATE_FACTOR = 1.5  # Per step.
_MAX_RATE_SCALE = 10.0


def estimate_kl_k3(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Estimate KL(sampled || other) per token, with low variance and never below 0. [...], [...] -> [...]"""
    log_ratio = other_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


@dataclass
class KLController:
    """Sets `coefficient` so that the KL per sequence settles at `target`. Without a `target` it is constant.

    At the optimum of a KL-penalized objective, a token's advantage is the coefficient times its log-ratio to the
    reference model. The slope of a regression of the one on the other is thus the coefficient that holds KL where it
    is, whatever the reward. That slope is multiplied by `kl / target`: there is no penalty at the start, and no
    integrator to wind up on the way to the target. `gain` corrects a slope that is too low, as for a reward of noise.
    """

    coefficient: float
    target: float | None
    covariance: float = 0.0  # Decayed sums of the regression.
    variance: float = 0.0
    gain: float = 1.0

    def __post_init__(self) -> None:
        if self.target:
            self.coefficient = 0.0

    def update_slope(self, covariance: float, variance: float) -> None:
        """Add the means of `advantage * x` and `x * x` in a minibatch, where `x` is the log-ratio minus its mean."""
        self.covariance = _SLOPE_DECAY * self.covariance + covariance
        self.variance = _SLOPE_DECAY * self.variance + variance

    def update_coefficient(self, kl: float) -> None:
        """`kl` is per sequence."""
        assert self.target
        ratio = min(max(kl / self.target, 0.0), _MAX_KL_RATIO)
        self.gain = min(max(self.gain * ratio**_GAIN_EXPONENT, 1.0), _MAX_GAIN)
        slope = self.covariance / self.variance if self.variance else 0.0
        self.coefficient = self.gain * max(slope, _MIN_SLOPE) * ratio

    def reset_coefficient(self, factor: float) -> None:
        """After the policy was reset: multiply a fixed coefficient by `factor`, and discard an adapted one."""
        self.coefficient = 0.0 if self.target else factor * self.coefficient
        self.covariance = 0.0
        self.variance = 0.0
        self.gain = 1.0

    def state_dict(self) -> StateDict:
        return {"kl_coef": self.coefficient, "kl_control": [self.covariance, self.variance, self.gain]}

    def load_state_dict(self, state: StateDict) -> None:
        self.coefficient = state["kl_coef"]
        self.covariance, self.variance, self.gain = state["kl_control"]


@dataclass
class LearningRateController:
    """Scales the default learning rate, so that KL reaches `target` in the first third of `steps` without overshoot."""

    target: float
    steps: int
    scale: float = 1.0
    can_increase: bool = True
    previous_kl: float = 0.0

    def update_scale(self, step: int, kl: float) -> None:
        """`kl` is that of the rollout after `step` updates of the policy. KL grows with the square of a change."""
        ratio = kl / self.target
        self.can_increase &= ratio < 1 - KL_TARGET_TOLERANCE
        if ratio > _OVERSHOOT_RATIO and kl > self.previous_kl:  # A lower rate would also slow the return.
            self.scale /= _RATE_FACTOR
        elif self.can_increase and step and ratio < (3 * step / self.steps) ** 2:
            self.scale *= _RATE_FACTOR
        self.scale = min(max(self.scale, 1 / _MAX_RATE_SCALE), _MAX_RATE_SCALE)
        self.previous_kl = kl

    def state_dict(self) -> StateDict:
        return {"rate_control": [self.scale, self.can_increase, self.previous_kl]}

    def load_state_dict(self, state: StateDict) -> None:
        self.scale, self.can_increase, self.previous_kl = state["rate_control"]
