"""Continuous batching on a static KV cache: a waiting request takes the row of a finished one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batching import SequenceShape, group_by_token_budget
from pipeline.generation import cuda_graph
from pipeline.generation.kv_cache import StaticKVCache
from pipeline.models.causal_lm import CausalLM
from pipeline.models.logprobs import scale_logits

_GRAPH_STEPS_PER_SYNC = 8  # Checking for finished rows synchronizes the host with the device.
_MIN_FREE_FRACTION = 1 / 8  # A prefill costs a forward pass, so it waits until this fraction of the rows is free.


@dataclass(frozen=True)
class GenerationRequest:
    """`seed` determines the completion's random numbers, so it is independent of its batch and its process.

    `on_progress` is called with the completion's ids so far.
    """

    prompt_ids: list[int]
    seed: tuple[int, ...]
    on_progress: Callable[[list[int]], object] | None = None

    def draw_uniform(self, count: int) -> Tensor:
        return torch.from_numpy(np.random.default_rng(self.seed).random(count, dtype=np.float32))


@dataclass(frozen=True)
class GenerationOutput:
    """`ids` end with a stop token if `finished`. `logprobs` are those of the distribution that was sampled."""

    ids: list[int]
    finished: bool
    logprobs: list[float] = field(compare=False)


def sample_tokens(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return tokens and their log-probabilities, by inverse transform sampling, or greedily at temperature 0.

    logits: [batch, vocabulary], uniform: [batch, 1] in [0, 1) -> [batch, 1], [batch, 1]
    """
    if temperature == 0:
        return logits.argmax(-1, keepdim=True), torch.zeros_like(uniform)
    probabilities = scale_logits(logits, temperature).softmax(-1)
    cumulative = probabilities.cumsum(-1)
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp_(max=logits.shape[-1] - 1)
    # A parallel cumulative sum can increase by a rounding error at a token whose probability is 0.
    return tokens, probabilities.gather(1, tokens).clamp_(min=1e-30).log_()


class ContinuousBatcher:
    """Active requests occupy the first rows. Tensors are only updated in place, as a CUDA graph requires."""

    def __init__(
        self, policy: CausalLM, batch_size: int, max_length: int, max_new_tokens: int, temperature: float
    ) -> None:
        self.policy = policy
        self.max_new_tokens = max_new_tokens
        self.temperature = temperature
        self.cache = StaticKVCache(policy.model, batch_size, max_length)
        self.active_requests: list[tuple[int, int]] = []  # (request index, prompt length) of each row
        with policy.device:
            self.ids = torch.zeros(batch_size, max_length, dtype=torch.long)
            self.uniform = torch.zeros(batch_size, max_length)  # For sampling the token after each position.
            self.logprobs = torch.zeros(batch_size, max_length)  # Of the token after each position.
            self.positions = torch.zeros(batch_size, 1, dtype=torch.long)
            self.last_positions = torch.zeros(batch_size, 1, dtype=torch.long)
            self.done = torch.ones(batch_size, 1, dtype=torch.bool)
            self.stop_ids = torch.tensor(policy.chat.stop_ids)

    def generate_outputs(
        self, requests: Sequence[GenerationRequest], token_budget: int
    ) -> Iterator[tuple[int, GenerationOutput]]:
        """Yield (request index, output) as the requests finish."""
        waiting = deque(enumerate(requests))
        batch_size = self.cache.batch_size
        replay = None
        if cuda_graph.can_capture(self.policy):
            self.cache.extend_width(self.cache.max_width)
            replay = cuda_graph.capture_graph(lambda: self.decode_step(batch_size))
        while waiting or self.active_requests:
            free_count = batch_size - len(self.active_requests)
            if waiting and free_count >= _MIN_FREE_FRACTION * batch_size:
                self.prefill_requests([waiting.popleft() for _ in range(min(free_count, len(waiting)))], token_budget)
            if replay:
                for _ in range(_GRAPH_STEPS_PER_SYNC):
                    replay()
            else:
                self.cache.extend_width(int(self.positions[: len(self.active_requests)].max()) + 1)
                self.decode_step(len(self.active_requests))
            yield from self.evict_finished()
            for row, (index, prompt_length) in enumerate(self.active_requests):
                if on_progress := requests[index].on_progress:
                    on_progress(self.ids[row, prompt_length : int(self.positions[row]) + 1].tolist())

    def prefill_requests(self, requests: list[tuple[int, GenerationRequest]], token_budget: int) -> None:
        """Assign free rows, and cache each prompt except its last token, which is the input of the next step."""
        prefixes = {}
        for row, (index, request) in enumerate(requests, start=len(self.active_requests)):
            position = len(request.prompt_ids) - 1
            self.ids[row, position] = request.prompt_ids[-1]
            self.uniform[row, position : position + self.max_new_tokens] = request.draw_uniform(self.max_new_tokens)
            self.positions[row] = position
            self.last_positions[row] = position + self.max_new_tokens - 1
            self.done[row] = False
            self.active_requests.append((index, position + 1))
            self.cache.extend_width(position + 1)
            if position > 0:
                prefixes[row] = request.prompt_ids[:-1]
        rows = list(prefixes)
        shapes = {row: SequenceShape(1, len(prefix), tuple(prefix)) for row, prefix in prefixes.items()}
        for batch in group_by_token_budget(rows, shapes.__getitem__, token_budget):
            self.cache.prefill_rows([rows[index] for index in batch], [prefixes[rows[index]] for index in batch])

    def decode_step(self, row_count: int) -> None:
        """Sample one token for each of the first `row_count` rows that is not done, with no host synchronization."""
        positions = self.positions[:row_count]
        done = self.done[:row_count]
        logits = self.cache.decode_tokens(self.ids[:row_count].gather(1, positions), positions)
        tokens, logprobs = sample_tokens(logits, self.uniform[:row_count].gather(1, positions), self.temperature)
        for tensor, index, values in ((self.ids, positions + 1, tokens), (self.logprobs, positions, logprobs)):
            tensor.scatter_(1, index, torch.where(done, tensor.gather(1, index), values))
        done |= (tokens == self.stop_ids).any(1, keepdim=True) | (positions == self.last_positions[:row_count])
        positions += ~done

    def evict_finished(self) -> Iterator[tuple[int, GenerationOutput]]:
        """Yield the outputs of the finished requests, and move the last active rows into their rows."""
        done = self.done[: len(self.active_requests), 0].tolist()
        finished_rows = [row for row, is_done in enumerate(done) if is_done]
        for row in finished_rows:
            index, prompt_length = self.active_requests[row]
            end = int(self.positions[row]) + 1
            ids = self.ids[row, prompt_length : end + 1].tolist()
            logprobs = self.logprobs[row, prompt_length - 1 : end].tolist()
            yield index, GenerationOutput(ids, ids[-1] in self.policy.chat.stop_ids, logprobs)
        active_count = done.count(False)
        source_rows = [row for row in range(active_count, len(done)) if not done[row]]
        for target, source in zip(finished_rows, source_rows, strict=False):
            row_state = (self.ids, self.uniform, self.logprobs, self.positions, self.last_positions, self.done)
            for tensor in (*row_state, *self.cache.tensors):
                tensor[target] = tensor[source]
            self.active_requests[target] = self.active_requests[source]
            self.done[source] = True
        del self.active_requests[active_count:]
