"""Log-probabilities of given tokens and exact KL divergences, with no temporary the size of the logits."""

from typing import Any

import torch
from torch import Tensor


def _list_chunks(logits: Tensor) -> list[slice]:
    """Row ranges that fit the cache on a CPU, and that amortize kernel launches on other devices."""
    row_count = max(1, (2**20 if logits.is_cpu else 2**26) // logits.shape[-1])
    return [slice(start, start + row_count) for start in range(0, len(logits), row_count)]


def scale_logits(logits: Tensor, temperature: float) -> Tensor:
    """The fp32 logits of the distribution that is both sampled and scored."""
    return logits.float() if temperature == 1 else logits.float() / temperature


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        context.save_for_backward(logits, tokens)
        context.temperature = temperature
        logprobs = logits.new_empty(len(logits), 1, dtype=torch.float32)
        for rows in _list_chunks(logits):
            logprobs[rows] = scale_logits(logits[rows], temperature).log_softmax(-1).gather(-1, tokens[rows, None])
        return logprobs.squeeze(-1)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        logits, tokens = context.saved_tensors
        weights = grad_output[:, None] / context.temperature
        grad_logits = torch.empty_like(logits)
        for rows in _list_chunks(logits):  # d log p(token) / d logits = one_hot(token) - softmax
            probabilities = scale_logits(logits[rows], context.temperature).softmax(-1)
            grad_logits[rows] = probabilities.mul_(-weights[rows]).scatter_add_(-1, tokens[rows, None], weights[rows])
        return grad_logits, None, None


def compute_token_logprobs(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
    """log_softmax(logits / temperature) at `tokens`, in fp32. [n, vocabulary], [n] -> [n]"""
    return _TokenLogprobs.apply(logits, tokens, temperature)


def _compute_log_ratios(logits: Tensor, reference_logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return `log p` and `log p - log reference`; the latter is 0 where both exclude a token. [n, vocabulary]"""
    logprobs = scale_logits(logits, temperature).log_softmax(-1)
    return logprobs, (logprobs - scale_logits(reference_logits, temperature).log_softmax(-1)).nan_to_num_(0.0)


class _TokenLogprobsAndKL(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, logits: Tensor, reference_logits: Tensor, tokens: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        token_logprobs, kls, token_log_ratios = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3))
        for rows in _list_chunks(logits):
            logprobs, log_ratios = _compute_log_ratios(logits[rows], reference_logits[rows], temperature)
            token_logprobs[rows] = logprobs.gather(-1, tokens[rows, None])[:, 0]
            token_log_ratios[rows] = log_ratios.gather(-1, tokens[rows, None])[:, 0]
            kls[rows] = log_ratios.mul_(logprobs.softmax(-1)).sum(-1)
        context.save_for_backward(logits, reference_logits, tokens, kls)
        context.temperature = temperature
        context.mark_non_differentiable(token_log_ratios)
        return token_logprobs, kls, token_log_ratios

    @staticmethod
    def backward(context: Any, grad_logprobs: Tensor, grad_kls: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        logits, reference_logits, tokens, kls = context.saved_tensors
        weights = grad_logprobs[:, None] / context.temperature
        kl_weights = grad_kls[:, None] / context.temperature
        grad_logits = torch.empty_like(logits)
        for rows in _list_chunks(logits):  # d KL / d logits = softmax * (log ratio - KL)
            logprobs, log_ratios = _compute_log_ratios(logits[rows], reference_logits[rows], context.temperature)
            factors = log_ratios.sub_(kls[rows, None]).mul_(kl_weights[rows]).sub_(weights[rows])
            grad_logits[rows] = factors.mul_(logprobs.softmax(-1)).scatter_add_(-1, tokens[rows, None], weights[rows])
        return grad_logits, None, None, None


def compute_logprobs_and_kl(
    logits: Tensor, reference_logits: Tensor, tokens: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-probabilities of `tokens`, KL(logits || reference) over the vocabulary, and the log-ratios of
    `tokens` to the reference, which have no gradient. [n, vocabulary], [n, vocabulary], [n] -> [n], [n], [n]
    """
    return _TokenLogprobsAndKL.apply(logits, reference_logits, tokens, temperature)
