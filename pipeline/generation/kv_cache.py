"""A static KV cache for continuous batching.

Each row has its own length, so a new request can reuse the row of a finished one, and the tensor shapes of a decoding
step do not depend on the rows' contents.
"""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pipeline.models.attention import build_model_inputs, compute_causal_attention, compute_masked_attention
from pipeline.models.packing import PackedBatch

_WIDTH_MULTIPLE = 16


def _pad_width(width: int) -> int:
    return math.ceil(width / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE


class StaticKVCache:
    """For a model that supports packing. Attention reads `width` positions, which can be extended to `max_length`."""

    def __init__(self, model: PreTrainedModel, batch_size: int, max_length: int) -> None:
        self.model = model
        self.batch_size = batch_size
        self.max_width = _pad_width(max_length)
        self.width = 0
        self.tensors: list[Tensor] = []  # [batch, KV heads, width, dim]: the keys, then the values, of each layer
        self._buffers: list[Tensor] = []  # The flat storage of each tensor, allocated for `max_width`.

    def extend_width(self, width: int) -> None:
        """Extend each tensor inside its buffer, keeping it contiguous: a CPU would copy a strided one in every step."""
        padding = _pad_width(width) - self.width
        if padding > 0:
            self.width += padding
            for index, buffer in enumerate(self._buffers):
                padded = nn.functional.pad(self.tensors[index], (0, 0, 0, padding))
                self.tensors[index] = buffer[: padded.numel()].view_as(padded).copy_(padded)

    def prefill_rows(self, rows: Sequence[int], prefixes: Sequence[list[int]]) -> None:
        """Write the keys and values of `prefixes` to `rows`, in one packed pass."""
        packed = PackedBatch.from_rows(prefixes, self.model.device)
        row_indices = torch.tensor(rows, device=self.model.device)
        tensor_indices = count()

        def compute_attention(module: nn.Module, *packed_states: Tensor, **options: object) -> Tensor:
            query, key, value = map(packed.unpack_states, packed_states)
            for states in (key, value):
                self._get_tensor(next(tensor_indices), states)[row_indices, :, : states.shape[2]] = states
            return packed.pack_output(compute_causal_attention(module, query, key, value, **options))

        self.model.base_model(**build_model_inputs(compute_attention, packed.ids, packed.positions))

    def decode_tokens(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Append a token to each of the first n rows, and return the logits. [n, 1], [n, 1] -> [n, vocabulary]"""
        write_index = positions[:, :, None, None]
        is_masked = torch.arange(self.width, device=positions.device) > write_index
        tensor_indices = count()
        mask = None

        def compute_attention(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            nonlocal mask
            if mask is None:
                mask = query.new_zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)
            keys = self._get_tensor(next(tensor_indices), key)[: len(key)]
            values = self._get_tensor(next(tensor_indices), value)[: len(value)]
            keys.scatter_(2, write_index.expand_as(key), key)
            values.scatter_(2, write_index.expand_as(value), value)
            return compute_masked_attention(query, keys, values, mask, options.get("scaling"))

        return self.model(**build_model_inputs(compute_attention, tokens, positions)).logits[:, 0]

    def _get_tensor(self, index: int, states: Tensor) -> Tensor:
        """Return `self.tensors[index]`. The first call allocates it with the heads, dim and dtype of `states`."""
        if index == len(self.tensors):
            _, head_count, _, head_dim = states.shape
            shape = (self.batch_size, head_count, self.width, head_dim)
            self._buffers.append(states.new_empty(self.batch_size * head_count * self.max_width * head_dim))
            self.tensors.append(self._buffers[-1][: math.prod(shape)].view(shape).zero_())
        return self.tensors[index]
