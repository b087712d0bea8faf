"""Sequence packing with prefix sharing: a batch as one unpadded row in which a common prefix is computed once.

Every layer except attention is applied per token, so it runs on the packed row. Attention unpacks its queries, keys
and values to padded rows, and packs its output.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pipeline.data.batching import count_shared_tokens
from pipeline.models.attention import IMPLEMENTATION, build_model_inputs, compute_causal_attention


class PackedBatch(NamedTuple):
    ids: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens]
    unpack_indices: Tensor  # [batch, length]: the index in the packed row of each token of the padded rows
    pack_indices: Tensor  # [tokens]: the flat index in the padded rows of each packed token's first occurrence

    @classmethod
    def from_rows(cls, rows: Sequence[list[int]], device: torch.device) -> "PackedBatch":
        width = max(map(len, rows))
        padded, unpack_indices = np.zeros((2, len(rows), width), dtype=np.int64)
        index_ranges = []
        token_count = 0
        order = sorted(range(len(rows)), key=rows.__getitem__)  # A row's longest prefix match is then its predecessor.
        for previous, index in zip([order[0], *order], order, strict=False):
            row = rows[index]
            prefix_length = 0 if index == previous else count_shared_tokens(rows[previous], row)
            padded[index, : len(row)] = row
            unpack_indices[index, :prefix_length] = unpack_indices[previous, :prefix_length]
            unpack_indices[index, prefix_length : len(row)] = token_count + np.arange(len(row) - prefix_length)
            index_ranges.append(index * width + np.arange(prefix_length, len(row)))
            token_count += len(row) - prefix_length
        pack_indices = np.concatenate(index_ranges)
        arrays = (padded.reshape(1, -1)[:, pack_indices], pack_indices[None] % width, unpack_indices, pack_indices)
        return cls(*(torch.from_numpy(array).to(device) for array in arrays))

    def build_inputs(self) -> dict[str, object]:
        return build_model_inputs(self._compute_attention, self.ids, self.positions)

    def unpack_states(self, states: Tensor) -> Tensor:
        """[1, heads, tokens, dim] -> [batch, heads, length, dim]"""
        padded = states[0].transpose(0, 1).index_select(0, self.unpack_indices.flatten())
        return padded.unflatten(0, self.unpack_indices.shape).transpose(1, 2)

    def pack_output(self, output: Tensor) -> Tensor:
        """[batch, length, heads, dim] -> [1, tokens, heads, dim]"""
        return output.flatten(0, 1).index_select(0, self.pack_indices)[None]

    def _compute_attention(self, module: nn.Module, *states: Tensor, **options: object) -> Tensor:
        query, key, value = map(self.unpack_states, states)
        return self.pack_output(compute_causal_attention(module, query, key, value, **options))


@torch.no_grad()
def enable_packing(model: PreTrainedModel) -> float:
    """Return the maximum sequence length at which the fp32 `model` can run packed.

    It is 0 unless a probe batch gives the same hidden states packed and unpacked: a convolution, a recurrence or a
    custom attention would leak one sequence into the next.
    """
    config = model.config
    # transformers has a public setter for this attribute but no getter. Without it, the model runs unpacked.
    if getattr(config, "_attn_implementation", None) != "sdpa" or config.get_text_config() is not config:
        return 0
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    max_length = float(min(filter(None, windows), default=math.inf))
    rows = [row[: int(min(max_length, 4))] for row in ([5, 6, 7, 8], [9, 8, 7, 6], [5, 6, 9, 9])]
    expected = model.base_model(torch.tensor(rows, device=model.device), use_cache=False)[0]
    packed = PackedBatch.from_rows(rows, model.device)
    with suppress(RuntimeError, TypeError, ValueError, LookupError, AttributeError):
        model.set_attn_implementation(IMPLEMENTATION)
        actual = model.base_model(**packed.build_inputs())[0][0, packed.unpack_indices]
        if (actual - expected).norm() < 1e-3 * (expected - expected.mean((0, 1))).norm():
            return max_length
    model.set_attn_implementation("sdpa")
    return 0
