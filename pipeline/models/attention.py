"""An attention implementation that calls a function passed to `forward`, for packed batches and the static KV cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from pipeline.models.kernels.attention import MAX_UNFUSED_LENGTH, compute_unfused_attention, should_unfuse

IMPLEMENTATION = "sdpa_with_override"
_sdpa = AttentionInterface()["sdpa"]


def build_model_inputs(attend: Callable[..., Tensor], ids: Tensor, positions: Tensor) -> dict[str, object]:
    """Arguments of `forward` that make every layer call `attend`, which has `compute_causal_attention`'s signature.

    The mask is a placeholder: a model passes a 4D mask through, and does not build its own.
    """
    mask = ids.new_ones((1, 1, 1, 1), dtype=torch.bool)
    return {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "use_cache": False, "attend": attend}


def _dispatch_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    attend = options.pop("attend", None)
    if attend is None:
        return _sdpa(module, query, key, value, mask, **options)
    return attend(module, query.to(value.dtype), key.to(value.dtype), value, **options), None


AttentionInterface.register(IMPLEMENTATION, _dispatch_attention)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])


def compute_causal_attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """query: [batch, heads, length, dim]; key, value: [batch, KV heads, length, dim] -> [batch, length, heads, dim]"""
    length = query.shape[2]
    if not should_unfuse(query) or length > MAX_UNFUSED_LENGTH:
        return _sdpa(module, query, key, value, None, **options)[0]
    mask = query.new_full((length, length), -torch.inf).triu_(1).repeat(query.shape[1] // key.shape[1], 1)
    return compute_masked_attention(query, key, value, mask, options.get("scaling"))


def compute_masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """The query heads of one KV head are stacked along the query axis, and `mask` is added to the stacked scores.

    query: [batch, heads, queries, dim]; key, value: [batch, KV heads, keys, dim] -> [batch, queries, heads, dim]
    """
    batch_size, head_count, query_count, head_dim = query.shape
    stacked = query.reshape(batch_size, key.shape[1], -1, head_dim)
    kernel = compute_unfused_attention if should_unfuse(query) else nn.functional.scaled_dot_product_attention
    output = kernel(stacked, key, value, mask, scale=scale or head_dim**-0.5)
    return output.reshape(batch_size, head_count, query_count, -1).transpose(1, 2)
