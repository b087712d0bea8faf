"""Generate decoded completions for prompts, across all processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NotRequired, TypedDict

from pipeline.data.chat import ChatTokenizer
from pipeline.data.encoding import TokenSequence
from pipeline.data.examples import EncodedPrompt
from pipeline.data.reasoning import split_reasoning
from pipeline.distributed.context import DistributedContext
from pipeline.generation.continuous_batching import GenerationRequest
from pipeline.generation.sampler import sample_requests
from pipeline.models.causal_lm import CausalLM


class CompletionText(TypedDict):
    completion: str
    reasoning: NotRequired[str]


@dataclass(frozen=True)
class Completion:
    """`ids` exclude the prompt. They end with a stop token if `finished`; otherwise the completion is truncated.

    `text` includes the reasoning trace, if there is one. `thinking` is the setting that it was sampled under.
    """

    prompt: EncodedPrompt
    text: str
    ids: list[int]
    finished: bool
    logprobs: list[float] = field(default_factory=list, compare=False)  # From the sampler; empty if loaded from a file.
    thinking: bool = False

    @property
    def answer(self) -> str:
        """The text without its reasoning trace, which reward models and judges read."""
        return split_reasoning(self.text).answer

    def get_text_fields(self) -> CompletionText:
        """Under `thinking`, the trace is separate from the completion, in output files and for reward functions."""
        if not self.thinking:
            return {"completion": self.text}
        reasoning, answer = split_reasoning(self.text)
        return {"completion": answer, "reasoning": reasoning}

    @property
    def sequence(self) -> TokenSequence:
        return TokenSequence.from_prompt_completion(self.prompt.ids, self.ids)


def build_probe_completion(prompt: EncodedPrompt, chat: ChatTokenizer) -> Completion:
    """A placeholder completion, to check that a reward or a judge runs before training or sampling starts."""
    text = "This is a test completion."
    ids = [*chat.tokenizer.encode(text, add_special_tokens=False), chat.stop_ids[0]]
    return Completion(prompt, text, ids, finished=True, thinking=bool(chat.thinking))


def generate_completions(
    distributed: DistributedContext,
    policy: CausalLM,
    prompts: Sequence[EncodedPrompt],
    seed: tuple[int, ...],
    max_new_tokens: int,
    temperature: float,
) -> list[Completion]:
    """Sample one completion per prompt. Each process samples its shard, and every process returns all of them."""
    requests = [GenerationRequest(prompt.ids, (*seed, index)) for index, prompt in enumerate(prompts)]
    outputs = distributed.map_sharded(
        lambda shard: distributed.retry_on_oom(partial(sample_requests, policy, shard, max_new_tokens, temperature)),
        requests,
    )
    completions = []
    for prompt, output in zip(prompts, outputs, strict=True):
        text = policy.chat.decode_completion(output.ids, prompt.record.prompt)
        thinking = bool(policy.chat.thinking)
        completions.append(Completion(prompt, text, output.ids, output.finished, output.logprobs, thinking))
    return completions
