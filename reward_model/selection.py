"""Two-fold cross-validation of checkpoint selection, for an accuracy estimate without selection bias."""

import torch
from torch import Tensor


def select_out_of_fold(losses: Tensor, groups: Tensor) -> Tensor:
    """Return, for each ranking, the index of the checkpoint with the lowest loss on the other fold (the last, if tied).

    A ranking that is scored by that checkpoint took no part in selecting it. With more folds the selections would be
    correlated, and a binomial confidence interval too narrow.

    losses: [checkpoints, rankings]; groups: [rankings], numbered from 0 and kept in one fold -> [rankings]
    """
    folds = groups % 2
    fold_losses = torch.zeros(len(losses), 2, dtype=losses.dtype).index_add_(1, folds, losses)
    best_checkpoints = len(losses) - 1 - fold_losses.flip(0).argmin(0)
    return best_checkpoints[1 - folds]
