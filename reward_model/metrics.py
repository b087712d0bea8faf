"""Win credit, and the confidence interval of a rate. Importable without torch."""

import math
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import scipy  # Loads its subpackages on first use, which keeps this import fast.

if TYPE_CHECKING:
    from torch import Tensor

Values = TypeVar("Values", "Tensor", np.ndarray, float)


class Estimate(NamedTuple):
    """A point estimate with the bounds of its confidence interval."""

    value: float
    low: float
    high: float


def compute_win_credit(differences: Values) -> Values:
    """Return 1 for a positive difference, 0.5 for zero and 0 for a negative one. NumPy input keeps its NaNs."""
    signs = differences.sign() if hasattr(differences, "sign") else np.sign(differences)
    return (signs + 1) / 2


def compute_tango_interval(wins: float, losses: float, ties: float = 0, alpha: float = 0.05) -> Estimate:
    """Return the mean win credit with Tango's (1998) score interval, which is Wilson's if there are no ties."""
    count = wins + losses + ties
    observed_lead = (wins - losses) / count
    z = float(scipy.special.ndtri(1 - alpha / 2))

    def compute_excess(lead: float) -> float:
        """Negative if the score test does not reject `lead`, the probability of a win minus that of a loss."""
        linear_term = (2 * count - wins + losses) * lead - wins - losses
        discriminant = max(0.0, linear_term**2 + 8 * count * losses * lead * (1 - lead))
        loss_probability = (math.sqrt(discriminant) - linear_term) / (4 * count)
        variance = count * max(0.0, 2 * loss_probability + lead * (1 - lead))
        return abs(wins - losses - count * lead) - z * math.sqrt(variance)

    def find_bound(extreme_lead: float) -> float:
        if observed_lead == extreme_lead:
            return (1 + extreme_lead) / 2
        start = observed_lead + (extreme_lead - observed_lead) * 1e-9
        return (1 + float(scipy.optimize.brentq(compute_excess, start, extreme_lead))) / 2

    return Estimate((wins + ties / 2) / count, find_bound(-1.0), find_bound(1.0))


def estimate_rate(wins: float, losses: float, ties: float = 0, alpha: float = 0.05) -> Estimate:
    """Return the win rate, with a tie as half a win, and its `1 - alpha` confidence interval.

    The interval excludes 0.5 only if the exact two-sided sign test rejects 0.5 at level `alpha`: Tango's interval is
    widened to cover the Clopper-Pearson interval of the untied pairs, scaled by their fraction of all pairs. With no
    ties, the result covers both the Wilson and the Clopper-Pearson interval. The counts may be fractional, and must
    not all be 0.
    """
    tango = compute_tango_interval(wins, losses, ties, alpha)
    untied_fraction = (wins + losses) / (wins + losses + ties)
    exact_low = float(scipy.special.betaincinv(wins, losses + 1, alpha / 2)) if wins else 0.0
    exact_high = float(scipy.special.betaincinv(wins + 1, losses, 1 - alpha / 2)) if losses else 1.0
    low = min(tango.low, 0.5 + (exact_low - 0.5) * untied_fraction)
    high = max(tango.high, 0.5 + (exact_high - 0.5) * untied_fraction)
    return Estimate(tango.value, low, high)


def estimate_clustered_rate(wins: "Tensor", trials: "Tensor") -> Estimate:
    """Return `estimate_rate` at the effective sample size (Korn and Graubard 1998). wins, trials: [prompts]

    The pairs of one prompt are correlated. The effective sample size is the number of independent trials that would
    give the variance observed between prompts, and at most the number of trials.
    """
    total = trials.double().sum().item()
    rate = wins.double().sum().item() / total
    variance = (wins.double() - rate * trials.double()).square().sum().item() / total**2
    sample_size = min(total, rate * (1 - rate) / variance) if variance > 1e-15 else len(trials)
    return estimate_rate(rate * sample_size, (1 - rate) * sample_size)._replace(value=rate)


def format_rate(value: float, low: float, high: float, digits: int = 1) -> str:
    """Return text such as "95.0% (95% CI 92.1 to 97.0)", with `digits` decimals.

    A bound gets more decimals if rounding would hide which side of 50% it is on.
    """

    def format_bound(bound: float) -> str:
        decimals = digits
        while bound != 0.5 and round(100 * bound, decimals) == 50 and decimals < 6:
            decimals += 1
        return f"{100 * bound:.{decimals}f}"

    return f"{value:.{digits}%} (95% CI {format_bound(low)} to {format_bound(high)})"
