"""The policy with its value model, and the reference model."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.models import loading
from pipeline.models.base import BaseNetwork
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.classifier import load_trained_classifier
from pipeline.models.logprobs import compute_logprobs_and_kl, compute_token_logprobs
from pipeline.models.lora import disable_adapters
from pipeline.models.vocabulary import extend_embeddings
from reward_model.head import ScalarHead
from reward_model.normalization import Normalization


def can_be_value_model(reward_model: str, policy: CausalLM, max_length: int) -> bool:
    """A value model reads prefixes of the policy's token ids, so it must be causal and have the same vocabulary."""
    config = loading.load_config(reward_model)
    tokenizer = loading.load_tokenizer(reward_model)
    return (
        loading.is_decoder(config)
        and config.num_labels == 1
        and policy.chat.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items()
        and config.get_text_config().vocab_size >= policy.model.config.get_text_config().vocab_size
        and loading.get_context_length(config, tokenizer) >= max_length
    )


class ValueModel(BaseNetwork):
    """A separate backbone with a value head. From a reward model, it starts by predicting `weight` times the score."""

    def __init__(self, name: str, policy: CausalLM, weight: float) -> None:
        if loading.is_classifier(loading.load_config(name)):
            model = load_trained_classifier(name)
            saved = Normalization.from_config(model.config)
            head = ScalarHead.create_normalized(model.score, Normalization(saved.shift, saved.scale / weight))
        else:
            model = loading.load_causal_lm(name)
            if model.config.get_text_config().vocab_size < policy.model.config.get_text_config().vocab_size:
                extend_embeddings(model, policy.chat.tokenizer)
            head = ScalarHead.create_zeroed(model.get_output_embeddings().in_features)
        backbone = model.base_model
        super().__init__(lambda: (backbone, ()), policy.chat.tokenizer, policy.compute, policy.lora)
        self.head = head.to(self.device)

    def forward(self, batch: CompletionBatch) -> Tensor:
        """Return the value of the state before each completion token. [completion tokens]"""
        values: Tensor = self.head(batch.compute_hidden_states(self)).squeeze(-1)
        return values


def create_value_head(policy: CausalLM) -> ScalarHead:
    """Return a value head for the hidden states of `policy`."""
    return ScalarHead.create_zeroed(policy.hidden_size).to(policy.device)


class PolicyOutput(NamedTuple):
    """Every tensor is [completion tokens]. The last two need the logits of the reference model."""

    logprobs: Tensor
    values: Tensor | None  # Only if the backbone is shared.
    kls: Tensor | None = None  # Over the whole vocabulary.
    log_ratios: Tensor | None = None  # `logprobs` minus the reference model's.


class ActorCritic(nn.Module):
    """All trained modules. Checkpoints store their weights under the attribute names `policy` and `critic`."""

    def __init__(self, policy: CausalLM, critic: ValueModel | ScalarHead | None, temperature: float) -> None:
        super().__init__()
        self.policy = policy
        self.critic = critic
        self.temperature = temperature
        self.max_packed_length = min(policy.max_packed_length, getattr(critic, "max_packed_length", math.inf))

    def forward(self, batch: CompletionBatch, reference_logits: Tensor | None = None) -> PolicyOutput:
        """reference_logits: [completion tokens, vocabulary]"""
        head = self.critic if isinstance(self.critic, ScalarHead) else None
        logits, hidden = self.policy.compute_logits(batch, with_hidden=head is not None)
        values = head(hidden).squeeze(-1) if head else None
        if reference_logits is None:
            return PolicyOutput(compute_token_logprobs(logits, batch.targets, self.temperature), values)
        logprobs, kls, log_ratios = compute_logprobs_and_kl(logits, reference_logits, batch.targets, self.temperature)
        return PolicyOutput(logprobs, values, kls, log_ratios)

    def compute_values(self, batch: CompletionBatch) -> Tensor:
        """Return the values, with no gradient to the policy. [completion tokens]"""
        if not isinstance(self.critic, ScalarHead):
            assert self.critic
            return self.critic.forward(batch)
        with torch.no_grad():
            states = batch.compute_hidden_states(self.policy)
        return self.critic.forward(states).squeeze(-1)

    @torch.no_grad()
    def transform_values(self, scale: float = 1.0, shift: float = 0.0) -> None:
        """Change the value head, if there is one, so that it predicts `scale * value + shift`."""
        head = self.critic.head if isinstance(self.critic, ValueModel) else self.critic
        if head is not None:
            head.weight.mul_(scale)
            head.bias.mul_(scale).add_(shift)


class ReferenceModel:
    """`policy` as it is now. With LoRA it needs no copy of the model."""

    def __init__(self, policy: CausalLM, temperature: float) -> None:
        self.model = policy if policy.lora else policy.create_frozen_copy()
        self.temperature = temperature

    def __call__(self, batch: CompletionBatch) -> Tensor:
        """Return the log-probabilities. [completion tokens]"""
        return compute_token_logprobs(self.compute_logits(batch), batch.targets, self.temperature)

    @torch.no_grad()
    def compute_logits(self, batch: CompletionBatch) -> Tensor:
        """[completion tokens, vocabulary]"""
        with disable_adapters(self.model) if self.model.lora else nullcontext():
            return self.model.compute_logits(batch)[0]
