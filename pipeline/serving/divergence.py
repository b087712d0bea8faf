"""The KL per token between the trained model and another, on completions that the trained model sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pipeline.data.chat import ChatTokenizer
from pipeline.distributed.context import get_default_token_budget
from pipeline.generation.continuous_batching import GenerationRequest
from pipeline.generation.sampler import sample_requests
from pipeline.models.causal_lm import CausalLM
from pipeline.models.precision import ComputeSettings

DEFAULT_PROMPTS = (
    "Why is the sky blue?",
    "My order has not arrived. What should I do?",
    "Write a short poem about rain.",
    "What is 17 times 6?",
    "Write a Python function that reverses a string.",
    "Translate into French: the train leaves at noon.",
    "Give me three tips for sleeping better.",
    "The film was long, but",
)
# `ReferenceSample.logprobs` then total at most 0.5 GB, for a vocabulary of 262,000 tokens.
MAX_PROMPTS = 16
MAX_NEW_TOKENS = 32
MAX_LENGTH = 8192


@dataclass(frozen=True)
class ReferenceSample:
    prompt_ids: list[int]
    completion_ids: list[int]
    logprobs: Tensor  # [completion tokens, vocabulary], under the trained model in fp32


@torch.inference_mode()
def _compute_logprobs(model: PreTrainedModel, prompt_ids: list[int], completion_ids: list[int]) -> Tensor:
    """[completion tokens, vocabulary]"""
    input_ids = torch.tensor([prompt_ids + completion_ids[:-1]])
    logits = model(input_ids=input_ids, logits_to_keep=len(completion_ids), use_cache=False).logits
    return logits[0, -len(completion_ids) :].log_softmax(-1)


def sample_references(
    model: PreTrainedModel, chat: ChatTokenizer, prompts: Sequence[list[int]]
) -> list[ReferenceSample]:
    """Sample at temperature 1 on the CPU, with stock modules."""
    compute = ComputeSettings(torch.device("cpu"), "fp32", fast_kernels=False)
    policy = CausalLM(lambda: model, chat, compute, frozen=True)
    requests = [GenerationRequest(ids, (0, index)) for index, ids in enumerate(prompts)]
    outputs = sample_requests(policy, requests, MAX_NEW_TOKENS, 1.0, get_default_token_budget(compute.device))
    return [
        ReferenceSample(ids, output.ids, _compute_logprobs(model, ids, output.ids))
        for ids, output in zip(prompts, outputs, strict=True)
    ]


def compute_kl(reference_logprobs: Tensor, logprobs: Tensor) -> Tensor:
    """Return the sum of p log(p / q) - p + q, where p is the reference. [..., tokens], [..., tokens] -> [...]

    Over the whole vocabulary this is KL(p || q). No term is negative, so a subset of tokens gives a lower bound.
    """
    # A model can mask a token with a logit of -inf.
    log_p, log_q = (values.double().clamp(min=-100) for values in (reference_logprobs, logprobs))
    return (log_p.exp() * (log_p - log_q - 1) + log_q.exp()).clamp(min=0).sum(-1)


def measure_model_kl(model: PreTrainedModel, samples: Sequence[ReferenceSample]) -> float:
    token_kls = []
    for sample in samples:
        logprobs = _compute_logprobs(model, sample.prompt_ids, sample.completion_ids)
        vocab_size = min(logprobs.shape[1], sample.logprobs.shape[1])  # Training can add embedding rows.
        token_kls += compute_kl(sample.logprobs[:, :vocab_size], logprobs[:, :vocab_size]).tolist()
    return fmean(token_kls)
