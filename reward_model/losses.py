"""The Bradley-Terry loss over rankings."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def compute_pair_differences(scores: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each pair in one ranking, the better response's score minus the worse one's, and whether they tie.

    scores, ranks: [K], where a lower rank is better -> [K(K-1)/2], [K(K-1)/2]
    """
    first, second = torch.triu_indices(len(scores), len(scores), offset=1).to(scores.device)
    direction = torch.where(ranks[first] <= ranks[second], 1.0, -1.0)
    return direction * (scores[first] - scores[second]), ranks[first] == ranks[second]


def compute_ranking_loss(scores: Tensor, ranks: Tensor, margin: float = 0.0) -> Tensor:
    """Return the mean loss over the pairs of one ranking, so that all rankings have equal weight. [K], [K] -> []

    A tie is half a win for each side, which pulls the two scores together. `margin` applies to untied pairs.
    """
    differences, tied = compute_pair_differences(scores, ranks)
    return binary_cross_entropy_with_logits(differences - margin * ~tied, torch.where(tied, 0.5, 1.0))
