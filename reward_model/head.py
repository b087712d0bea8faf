"""The scalar head that turns a hidden state into a score or a value."""

import torch
from torch import Tensor, nn

from reward_model.normalization import Normalization


class ScalarHead(nn.Linear):
    """A linear layer that stays in fp32 under autocast: bf16 has too little precision to order close scores."""

    def forward(self, hidden: Tensor) -> Tensor:
        """[..., hidden] -> [..., outputs]"""
        with torch.autocast(hidden.device.type, enabled=False):
            return super().forward(hidden.float())

    @classmethod
    def create_zeroed(cls, hidden_size: int) -> "ScalarHead":
        """Return a head that predicts 0, the mean of a normalized reward."""
        head = cls(hidden_size, 1)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        return head

    @classmethod
    def from_linear(cls, linear: nn.Linear) -> "ScalarHead":
        """Return a head that shares the parameters of `linear`."""
        head = cls(linear.in_features, linear.out_features, device="meta")
        head.weight = linear.weight
        head.bias = linear.bias
        return head

    @classmethod
    def create_normalized(cls, linear: nn.Linear, normalization: Normalization) -> "ScalarHead":
        """Return a new head whose output is the normalized output of `linear`."""
        head = cls.create_zeroed(linear.in_features)
        with torch.no_grad():
            head.weight.copy_(linear.weight / normalization.scale)
            head.bias.copy_(normalization(head.bias if linear.bias is None else linear.bias))
        return head


def compute_label_score(logits: Tensor, label: int, exclusive: bool = True) -> Tensor:
    """Return the log-odds of `label`, which unlike its probability do not saturate. [batch, labels] -> [batch]

    `exclusive` is False for a multi-label classifier, which has an independent sigmoid for each label.
    """
    if logits.shape[-1] == 1 or not exclusive:
        return logits[:, label]
    other_logits = torch.cat([logits[:, :label], logits[:, label + 1 :]], dim=-1)
    return logits[:, label] - other_logits.logsumexp(-1)
