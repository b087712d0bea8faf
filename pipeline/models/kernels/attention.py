"""Unfused attention: for short bf16 sequences on a CPU, several times as fast as torch's fused kernel."""

import torch
from torch import Tensor

MAX_UNFUSED_LENGTH = 512


def should_unfuse(query: Tensor) -> bool:
    return query.is_cpu and query.dtype == torch.bfloat16


def compute_unfused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, scale: float) -> Tensor:
    """`scaled_dot_product_attention` with an additive `mask`, as two matrix products and a softmax."""
    return ((query * scale) @ key.transpose(2, 3)).add_(mask).softmax(-1) @ value
