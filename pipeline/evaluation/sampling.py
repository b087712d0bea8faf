"""Tokenize the same prompts for several models, and sample each model with the same settings."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from transformers import PreTrainedConfig

from pipeline.config.commands import SamplingSettings
from pipeline.config.schema import (
    FORMAT_KEY,
    SAMPLING_KEY,
    SYSTEM_PROMPT_KEY,
    THINKING_KEY,
    PpoSettings,
    PromptFormat,
    get_thinking_budget,
)
from pipeline.data.encoding import TokenSequence, encode_full_completion, encode_prompt
from pipeline.data.examples import EncodedPrompt
from pipeline.data.load_report import TruncationStats
from pipeline.data.reasoning import split_reasoning
from pipeline.data.records import Demonstration, InvalidRowError, Record
from pipeline.distributed.context import DistributedContext
from pipeline.evaluation.model_spec import ModelSpec
from pipeline.generation.completions import Completion, generate_completions
from pipeline.models.causal_lm import CausalLM
from pipeline.models.loading import get_context_length, get_saved_format
from pipeline.rewards.best_of_n import BestOfNSelector
from pipeline.rewards.scorers import Scorer
from pipeline.stages.base import PolicySettings
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger

RecordT = TypeVar("RecordT", bound=Record)
EncodedT = TypeVar("EncodedT")


@dataclass(frozen=True)
class SamplingConfig:
    format: PromptFormat
    system_prompt: str | None
    max_length: int
    max_new_tokens: int
    temperature: float
    seed: int
    thinking: bool | None = None

    @classmethod
    def from_policy(cls, policy: PolicySettings, seed: int) -> Self:
        chat = policy.chat
        return cls(
            chat.format,
            chat.system_prompt,
            policy.max_length,
            policy.max_new_tokens,
            policy.temperature,
            seed,
            chat.thinking,
        )


def resolve_sampling(settings: SamplingSettings, specs: Sequence[ModelSpec]) -> SamplingConfig:
    """An unset option defaults to the value saved in the configs of the models that this library trained."""
    if bool(settings.reward) != any(spec.best_of > 1 for spec in specs):
        raise UserError("Best-of-n needs --reward, and --reward needs a best-of-n with n of 2 or more.")
    configs = [spec.config for spec in specs if get_saved_format(spec.config)]
    format = settings.format or ("text" if _get_common_value(configs, FORMAT_KEY, "--format") == "text" else "chat")
    system_prompt = settings.system_prompt
    if system_prompt is None and format == "chat":
        system_prompt = _get_common_value(configs, SYSTEM_PROMPT_KEY, "--system-prompt")
    thinking = settings.thinking
    if thinking is None and _get_common_value(configs, THINKING_KEY, "--thinking"):
        thinking = True
    saved = PpoSettings(**getattr(configs[-1], SAMPLING_KEY, {}) if configs else {})
    max_new_tokens = settings.max_new_tokens or saved.max_new_tokens
    max_length = settings.max_length
    if thinking and not settings.max_new_tokens:
        if configs and getattr(configs[-1], THINKING_KEY, None):  # It may have been trained at a greater `max_length`.
            max_length = max(max_length, 2 * max_new_tokens)
        else:
            limits = (getattr(spec.config.get_text_config(), "max_position_embeddings", max_length) for spec in specs)
            max_new_tokens = get_thinking_budget(min(max_length, *limits))
    temperature = saved.temperature if settings.temperature is None else settings.temperature
    return SamplingConfig(format, system_prompt, max_length, max_new_tokens, temperature, settings.seed, thinking)


def _get_common_value(configs: Sequence[PreTrainedConfig], key: str, option: str) -> str | None:
    values = {getattr(config, key, None) for config in configs}
    if len(values) > 1:
        raise UserError(f"The models were trained with different settings for {option}. Pass {option} explicitly.")
    return next(iter(values), None)


def build_selector(
    settings: SamplingSettings, prompts: Iterable[Record], format: PromptFormat, distributed: DistributedContext
) -> BestOfNSelector | None:
    if not settings.reward:
        return None
    reward = Scorer(settings.reward, prompts, format, distributed.compute, distributed.token_budget)
    return BestOfNSelector(reward, PpoSettings().unfinished_penalty, distributed)


class MultiModelEncoder:
    """Results are keyed by model name. A record that one model cannot encode is skipped for all models."""

    def __init__(self, specs: Sequence[ModelSpec], sampling: SamplingConfig) -> None:
        self.sampling = sampling
        self.chats = {
            spec.name: spec.load_chat(sampling.format, sampling.system_prompt, sampling.thinking) for spec in specs
        }
        # The shortest context limits all models, so that no model sees more of a prompt than another.
        context_lengths = [get_context_length(spec.config, self.chats[spec.name].tokenizer) for spec in specs]
        self.max_length = min(sampling.max_length, *context_lengths)
        self.max_prompt_length = self.max_length - sampling.max_new_tokens
        if self.max_prompt_length <= 0:
            raise UserError(
                f"max_new_tokens={sampling.max_new_tokens} leaves no room for a prompt in {self.max_length} tokens."
            )

    def encode_prompt(self, name: str, record: Record, truncation: TruncationStats | None = None) -> EncodedPrompt:
        return EncodedPrompt(record, encode_prompt(self.chats[name], record.prompt, self.max_prompt_length, truncation))

    def encode_prompts(self, records: Sequence[Record]) -> dict[str, list[EncodedPrompt]]:
        truncation = {name: TruncationStats() for name in self.chats}
        prompts, skip_reasons = self._encode_records(
            records, lambda name, record: self.encode_prompt(name, record, truncation[name])
        )
        if skip_reasons.total() == len(records):
            raise UserError(f"None of the prompts can be used: {skip_reasons.most_common(1)[0][0]}.")
        for reason, count in skip_reasons.items():
            logger.warning(f"Skipped {count} of {len(records)} prompts: {reason}.")
        if truncated_count := max(stats.prompts for stats in truncation.values()):
            logger.info(f"Truncated {truncated_count} of {len(records)} prompts to {self.max_prompt_length} tokens.")
        return prompts

    def encode_demonstrations(self, records: Sequence[Demonstration]) -> dict[str, list[tuple[TokenSequence, int]]]:
        """Return the tokens of each demonstration, and the size of its completion in UTF-8 bytes."""

        def encode_record(name: str, record: Demonstration) -> tuple[TokenSequence, int]:
            if not self.sampling.thinking:  # Only some templates would drop the trace.
                record = replace(record, completion=split_reasoning(record.completion).answer)
            return encode_full_completion(self.chats[name], record, self.max_length), len(record.completion.encode())

        demonstrations, skip_reasons = self._encode_records(records, encode_record)
        for reason, count in skip_reasons.items():
            logger.info(f"Skipped {count} of {len(records)} demonstrations for bits per byte: {reason}.")
        return demonstrations

    def _encode_records(
        self, records: Sequence[RecordT], encode_record: Callable[[str, RecordT], EncodedT]
    ) -> tuple[dict[str, list[EncodedT]], Counter[str]]:
        rows = []
        skip_reasons: Counter[str] = Counter()
        for record in records:
            try:
                rows.append({name: encode_record(name, record) for name in self.chats})
            except InvalidRowError as error:
                skip_reasons[str(error)] += 1
        return {name: [row[name] for row in rows] for name in self.chats}, skip_reasons


class ModelSampler:
    """Loads the weights of `spec`, and holds them until it is deleted."""

    def __init__(self, spec: ModelSpec, encoder: MultiModelEncoder, distributed: DistributedContext) -> None:
        self.spec = spec
        self.encoder = encoder
        self.distributed = distributed
        self.model = CausalLM(spec.load, encoder.chats[spec.name], distributed.compute, frozen=True)
        self.postprocess = spec.build_postprocessor(self.model.chat)

    def sample_completions(
        self, prompts: Sequence[EncodedPrompt], stream: tuple[int, ...], selector: BestOfNSelector | None = None
    ) -> list[Completion]:
        """Return one postprocessed completion per prompt. `stream` is appended to the seed."""
        config = self.encoder.sampling
        best_of = self.spec.best_of
        repeated = [prompt for prompt in prompts for _ in range(best_of)]
        sampled = generate_completions(
            self.distributed, self.model, repeated, (config.seed, *stream), config.max_new_tokens, config.temperature
        )
        completions = list(map(self.postprocess, sampled))
        return selector.select_best(completions, best_of) if selector and best_of > 1 else completions
