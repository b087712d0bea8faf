"""Length-controlled win rates and Bradley-Terry ratings. A credit is 1 for a win, 0.5 for a tie and 0 for a loss."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from reward_model.metrics import Estimate

_ELO_PER_LOGIT = 400 / math.log(10)

# Standard deviations of Gaussian priors, in log-odds. They keep a fit finite when one side always wins. The length
# prior is much wider, so that any effect that length could explain is attributed to length.
_QUALITY_PRIOR_STD = 3.0
_LENGTH_PRIOR_STD = 100.0


def _fit_logistic(features: np.ndarray, credits: np.ndarray, prior_stds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the MAP weights of a logistic regression and their covariance. [n, k], [n], [k] -> [k], [k, k]"""

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ weights
        loss = (np.logaddexp(0, logits) - credits * logits).sum() + ((weights / prior_stds) ** 2).sum() / 2
        return loss, features.T @ (special.expit(logits) - credits) + weights / prior_stds**2

    def compute_hessian(weights: np.ndarray) -> np.ndarray:
        probabilities = special.expit(features @ weights)
        return (features.T * probabilities * (1 - probabilities)) @ features + np.diag(prior_stds**-2.0)

    start = np.zeros(len(prior_stds))
    fit = optimize.minimize(
        compute_loss_and_gradient, start, jac=True, hess=compute_hessian, method="trust-exact", tol=1e-8
    )
    return fit.x, np.linalg.inv(compute_hessian(fit.x))


def estimate_length_controlled_rate(credits: np.ndarray, length_gaps: np.ndarray) -> Estimate:
    """Return the expected win rate between completions of equal length. credits, length_gaps: [prompts]

    This is AlpacaEval's regression on tanh of the scaled length gap, plus a term for the sign of the gap. Without that
    term, a judge that prefers the longer completion by any margin would bias the result.
    """
    scaled_gaps = length_gaps / (length_gaps.std() or 1.0)
    features = np.stack([np.ones(len(credits)), np.tanh(scaled_gaps), np.sign(scaled_gaps)], axis=1)
    prior_stds = np.array([_QUALITY_PRIOR_STD, _LENGTH_PRIOR_STD, _LENGTH_PRIOR_STD])
    weights, covariance = _fit_logistic(features, credits, prior_stds)
    radius = special.ndtri(0.975) * math.sqrt(covariance[0, 0])
    return Estimate(*special.expit(weights[0] + np.array([0, -radius, radius])).tolist())


def fit_bradley_terry(pairs: Sequence[tuple[int, int]], credits: np.ndarray, anchor: int) -> list[Estimate]:
    """Return each model's rating in Elo points above the model with index `anchor`.

    A completion is compared with that of every other model, so the confidence intervals are clustered by prompt.

    pairs: model indices; credits: [pairs, prompts], of the first model of each pair, NaN where the judge failed
    """
    design = np.delete(np.eye(max(map(max, pairs)) + 1), anchor, axis=1)  # [models, models - 1]
    contrasts = np.stack([design[first] - design[second] for first, second in pairs])
    pair_indices, prompt_indices = np.nonzero(~np.isnan(credits))
    prior_stds = np.full(design.shape[1], _QUALITY_PRIOR_STD)
    weights, covariance = _fit_logistic(contrasts[pair_indices], credits[pair_indices, prompt_indices], prior_stds)

    gradients = np.nan_to_num(credits - special.expit(contrasts @ weights)[:, None]).T @ contrasts  # [prompts, k]
    sandwich_covariance = covariance @ (gradients.T @ gradients + np.diag(prior_stds**-2.0)) @ covariance
    # The sandwich estimate collapses on a few unanimous prompts, so the model-based variance is its lower bound.
    variances = np.maximum(np.diag(sandwich_covariance), np.diag(covariance))
    quantile = special.stdtrit(max(1, len(set(prompt_indices)) - 1), 0.975)  # Student's t, with a prompt as the unit
    ratings = _ELO_PER_LOGIT * design @ weights
    radii = _ELO_PER_LOGIT * quantile * design @ np.sqrt(variances)
    return [Estimate(*row) for row in np.stack([ratings, ratings - radii, ratings + radii], axis=1).tolist()]
