"""Best-of-n sampling: select the highest-reward completion of the n sampled for each prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.distributed.context import DistributedContext
from pipeline.generation.completions import Completion
from pipeline.rewards.normalization import build_score_tensor, compute_penalties, compute_score_std, standardize_scores
from pipeline.rewards.scorers import Scorer
from pipeline.utils.logging import logger


def compute_kl_bound(count: int) -> float:
    """Return the upper bound on best-of-`count` KL from the sampled model (Beirami et al. 2024); exact without ties."""
    return math.log(count) - (count - 1) / count


@dataclass(frozen=True)
class BestOfNSelector:
    """As in PPO, a truncated completion loses `unfinished_penalty` standard deviations of the score."""

    reward: Scorer
    unfinished_penalty: float
    distributed: DistributedContext

    def select_best(self, completions: Sequence[Completion], count: int) -> list[Completion]:
        """Return the best of every `count` consecutive completions; an unscored one only if all are unscored."""
        truncated_before = self.reward.truncated_count
        scores = build_score_tensor(self.distributed.map_sharded(self.reward, completions))
        if truncated := sum(self.distributed.gather_objects(self.reward.truncated_count - truncated_before)):
            logger.warning(f"{truncated} of {len(scores)} completions exceeded the best-of-n reward's input length.")
        penalties = compute_penalties([completion.finished for completion in completions], self.unfinished_penalty)
        rewards = standardize_scores(scores, compute_score_std(scores)) - penalties
        indices = rewards.nan_to_num(-math.inf).view(-1, count).argmax(1).tolist()
        return [completions[row * count + index] for row, index in enumerate(indices)]
