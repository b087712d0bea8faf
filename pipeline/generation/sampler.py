"""The sampler. It samples softmax(logits / temperature), and ignores the generation config saved with a model."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from pipeline.data.batching import SequenceShape, build_length_mask, map_batches, pad_right
from pipeline.generation.continuous_batching import (
    ContinuousBatcher,
    GenerationOutput,
    GenerationRequest,
    sample_tokens,
)
from pipeline.models.causal_lm import CausalLM
from pipeline.models.kernels.allocator import keep_freed_memory

# Sampling stores only keys and values, so the same memory holds far more tokens than in a training pass.
_CACHED_TOKENS_PER_TRAINING_TOKEN = 16
# A row's logits use about as much memory as this many cached tokens, which limits the batch size for short sequences.
_MIN_ROW_TOKENS = 128


@torch.inference_mode()
def sample_requests(
    policy: CausalLM, requests: Sequence[GenerationRequest], max_new_tokens: int, temperature: float, token_budget: int
) -> list[GenerationOutput]:
    """Use continuous batching if the model supports packing at these lengths, and otherwise its own KV cache."""

    def get_shape(request: GenerationRequest) -> SequenceShape:
        return SequenceShape(1, max(_MIN_ROW_TOKENS, len(request.prompt_ids) + max_new_tokens))

    is_trainable = any(parameter.requires_grad for parameter in policy.parameters())  # Optimizer state needs memory.
    capacity = token_budget * _CACHED_TOKENS_PER_TRAINING_TOKEN * (1 if is_trainable else 3)
    lengths = [len(request.prompt_ids) + max_new_tokens for request in requests]
    outputs: dict[int, GenerationOutput] = {}
    with keep_freed_memory(policy.compute), policy.enable_autocast(), policy.cache_weights(min(len(requests), 64)):
        if max(lengths, default=0) > policy.max_packed_length:
            sample_batch = partial(_sample_with_dynamic_cache, policy, max_new_tokens, temperature)
            return map_batches(sample_batch, requests, get_shape, capacity)
        for indices, batch_size in _group_by_length([get_shape(request).length for request in requests], capacity):
            max_length = max(lengths[index] for index in indices)
            batcher = ContinuousBatcher(policy, batch_size, max_length, max_new_tokens, temperature)
            for group_index, output in batcher.generate_outputs([requests[index] for index in indices], token_budget):
                outputs[indices[group_index]] = output
    return [outputs[index] for index in range(len(requests))]


def _group_by_length(lengths: list[int], capacity: int) -> Iterator[tuple[list[int], int]]:
    """Yield (indices, batch size) for each KV cache of at most `capacity` tokens, longest sequences first.

    Every row is as wide as the longest sequence, so one of under half that length joins only to fill an empty row.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        max_length = lengths[order[0]]
        batch_size = min(len(order), max(1, capacity // max_length))
        group_size = max(batch_size, sum(2 * lengths[index] > max_length for index in order))
        yield order[:group_size], batch_size
        order = order[group_size:]


def _sample_with_dynamic_cache(
    policy: CausalLM, max_new_tokens: int, temperature: float, requests: Sequence[GenerationRequest]
) -> list[GenerationOutput]:
    stop_ids = set(policy.chat.stop_ids)
    uniform = torch.stack([request.draw_uniform(max_new_tokens) for request in requests]).to(policy.device)
    # Left padding puts the next token of every row in the same column.
    inputs = pad_right([request.prompt_ids[::-1] for request in requests], 0, policy.device).flip(1)
    mask = build_length_mask([len(request.prompt_ids) for request in requests], policy.device).flip(1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    ids: list[list[int]] = [[] for _ in requests]
    logprobs: list[list[float]] = [[] for _ in requests]
    active = list(range(len(requests)))  # The request index of each row.
    cache = None
    for step in range(max_new_tokens):
        output = policy.model(
            inputs, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1
        )
        cache = output.cache
        inputs, step_logprobs = sample_tokens(output.logits[:, -1], uniform[:, step, None], temperature)
        for index, (token,), (logprob,) in zip(active, inputs.tolist(), step_logprobs.tolist(), strict=True):
            ids[index].append(token)
            logprobs[index].append(logprob)
            if on_progress := requests[index].on_progress:
                on_progress(ids[index])
        unfinished_rows = [row for row, index in enumerate(active) if ids[index][-1] not in stop_ids]
        if not unfinished_rows:
            break
        if len(unfinished_rows) < len(active):
            active = [active[row] for row in unfinished_rows]
            rows = torch.tensor(unfinished_rows, device=policy.device)
            inputs, mask, positions, uniform = (tensor[rows] for tensor in (inputs, mask, positions, uniform))
            cache.reorder_cache(rows)
        positions = positions[:, -1:] + 1
        mask = torch.nn.functional.pad(mask, (0, 1), value=True)
    return [GenerationOutput(ids[index], ids[index][-1] in stop_ids, logprobs[index]) for index in range(len(ids))]
