"""Tokenization and truncation of one record, for a causal LM or a classifier.

Truncation removes the oldest turns first, then part of the last user turn, and the end of the completion last.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Protocol, Self

import msgspec
from transformers import PreTrainedTokenizerBase

from pipeline.config.schema import PromptFormat
from pipeline.data.chat import ChatTokenizer
from pipeline.data.load_report import TruncationStats
from pipeline.data.reasoning import get_prefill, split_reasoning
from pipeline.data.records import Demonstration, InvalidRowError, Message, Prompt, to_messages, to_text

ClassifierInput = dict[str, list[int]]
"""`input_ids`, and `token_type_ids` for the models that take them."""


class TokenSequence(msgspec.Struct, frozen=True):
    """`completion_mask` is True for the tokens that the model is trained to produce."""

    ids: list[int]
    completion_mask: list[bool] = msgspec.field(name="is_reply")  # The serialized name is hashed into stage.json.

    @classmethod
    def from_prompt_completion(cls, prompt_ids: list[int], completion_ids: list[int]) -> Self:
        return cls(prompt_ids + completion_ids, [False] * len(prompt_ids) + [True] * len(completion_ids))

    @property
    def completion_length(self) -> int:
        return sum(self.completion_mask)


def _truncate_messages(
    messages: list[Message],
    budget: int,
    max_length: int,
    count_tokens: Callable[[list[Message]], int],
    format: PromptFormat,
) -> list[Message]:
    """Return as much of `messages` as fits in `budget` tokens, the length that the completion leaves free.

    The last user turn keeps `max_length // 8` tokens even beyond `budget`, since a completion needs its context.
    The system turn, a prefill and the template's tokens are never removed, so they alone can exceed `max_length`.
    """
    system = messages[:1] if messages[0]["role"] == "system" else []
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    first = bisect_left(user_indices, True, key=lambda index: count_tokens(system + messages[index:]) <= budget)
    if first < len(user_indices):
        return system + messages[user_indices[first] :]
    prefill = [] if get_prefill(messages) is None else messages[-1:]
    text = messages[-1 - len(prefill)]["content"]

    def keep_characters(count: int) -> list[Message]:
        # A chat turn's instruction is at its start or its end. Plain text is continued from its end.
        head = count // 2 if format == "chat" else 0
        return [*system, {"role": "user", "content": text[:head] + text[len(text) - count + head :]}, *prefill]

    budget = min(max_length, max(budget, count_tokens(keep_characters(0)) + max_length // 8))
    bound = max(1, 8 * max_length)  # An exponential search, so that a very long turn is not tokenized repeatedly.
    while bound < len(text) and count_tokens(keep_characters(bound)) <= budget:
        bound *= 2
    counts = range(min(bound, len(text)) + 1)
    first_over_budget = bisect_left(counts, True, key=lambda count: count_tokens(keep_characters(count)) > budget)
    return keep_characters(max(0, first_over_budget - 1))


def _get_messages(chat: ChatTokenizer, prompt: Prompt, completion: str = "") -> list[Message]:
    messages = to_messages(prompt)
    chat.check_not_templated(messages, completion)
    if chat.format == "text" and len(messages) > 1:
        raise InvalidRowError("a conversation needs `format: chat`")
    return messages


def _fit_prompt(
    chat: ChatTokenizer, messages: list[Message], budget: int, max_length: int, truncation: TruncationStats
) -> tuple[list[Message], list[int]]:
    """Return the prompt and its ids, truncated to `budget` tokens if possible, and to `max_length` at most."""
    ids = chat.encode_prompt(messages)
    full_length = len(ids)
    if full_length > budget:
        messages = _truncate_messages(
            messages, min(budget, max_length), max_length, lambda turns: len(chat.encode_prompt(turns)), chat.format
        )
        ids = chat.encode_prompt(messages)
    if len(ids) > max_length:
        raise InvalidRowError("the system prompt, prefill and template alone exceed `max_length`")
    truncation.prompts += len(ids) < full_length
    return messages, ids


def _fit_exchange(
    chat: ChatTokenizer,
    messages: list[Message],
    completions: Sequence[str],
    max_length: int,
    truncation: TruncationStats,
) -> tuple[list[Message], list[int], list[list[int]]]:
    """Return the prompt, truncated to fit the longest completion; its ids; and each completion's untruncated ids."""
    prompt_ids, completions_ids = chat.encode_exchange(messages, completions)
    longest = max(map(len, completions_ids))
    if len(prompt_ids) + longest > max_length:
        max_prompt_length = max_length - len(chat.closing_ids) - 1
        messages, prompt_ids = _fit_prompt(chat, messages, max_length - longest, max_prompt_length, truncation)
        truncation.completions += len(prompt_ids) + longest > max_length
    return messages, prompt_ids, completions_ids


def _build_sequence(chat: ChatTokenizer, prompt_ids: list[int], ids: list[int], max_length: int) -> TokenSequence:
    """A truncated completion gets no stop token, so that the model does not learn to stop in mid-sentence."""
    completion_ids = chat.truncate_after_stop(ids)[: max(0, max_length - len(prompt_ids))]
    return TokenSequence.from_prompt_completion(prompt_ids, completion_ids)


def encode_prompt(
    chat: ChatTokenizer, prompt: Prompt, max_length: int, truncation: TruncationStats | None = None
) -> list[int]:
    return _fit_prompt(chat, _get_messages(chat, prompt), max_length, max_length, truncation or TruncationStats())[1]


def encode_demonstration(
    chat: ChatTokenizer, demonstration: Demonstration, max_length: int, truncation: TruncationStats | None = None
) -> list[TokenSequence]:
    """Tokenize each trained assistant turn after exactly the prompt that it would be generated from.

    The result is one sequence, unless the template rewrites earlier turns as the conversation grows.
    """
    original = _get_messages(chat, demonstration.prompt, demonstration.completion)
    reasoning, answer = split_reasoning(demonstration.completion)
    if reasoning and not answer and (chat.has_reasoning_markers or not chat.keeps_reasoning):
        raise InvalidRowError("the completion has a reasoning trace and no answer")
    truncation = truncation or TruncationStats()
    completions = [demonstration.completion]
    messages, last_prompt_ids, last_ids = _fit_exchange(chat, original, completions, max_length, truncation)
    dropped_count = len(original) - len(messages)
    first_assistant_index = 2 if messages[0]["role"] == "system" else 1
    exchanges = [
        chat.encode_exchange(messages[:index], [messages[index]["content"]], allow_prefill=False)
        for turn in demonstration.trained_turns
        if (index := turn - dropped_count) >= first_assistant_index
    ]

    sequences: list[TokenSequence] = []
    for prompt_ids, (completion_ids,) in [*exchanges, (last_prompt_ids, last_ids)]:
        sequence = _build_sequence(chat, prompt_ids, completion_ids, max_length)
        if sequences and prompt_ids[: len(sequences[-1].ids)] == sequences[-1].ids:
            earlier_mask = sequences.pop().completion_mask
            sequence.completion_mask[: len(earlier_mask)] = earlier_mask
        if sequence.completion_length:
            sequences.append(sequence)
    return sequences


def encode_responses(
    chat: ChatTokenizer, prompt: Prompt, responses: Sequence[str], max_length: int, truncation: TruncationStats
) -> list[TokenSequence]:
    """Return one sequence for each response, all with the same prompt ids."""
    messages = _get_messages(chat, prompt, responses[0])
    _, prompt_ids, responses_ids = _fit_exchange(chat, messages, responses, max_length, truncation)
    return [_build_sequence(chat, prompt_ids, ids, max_length) for ids in responses_ids]


def encode_full_completion(chat: ChatTokenizer, demonstration: Demonstration, max_length: int) -> TokenSequence:
    """Mask only the last completion, untruncated and without a stop token: the same text under any tokenizer."""
    messages = _get_messages(chat, demonstration.prompt)
    truncation = TruncationStats()
    _, prompt_ids, (ids,) = _fit_exchange(chat, messages, [demonstration.completion], max_length, truncation)
    completion_ids = chat.truncate_after_stop(ids)[:-1]
    if truncation.completions or not completion_ids:
        raise InvalidRowError("the completion is empty or too long")
    return TokenSequence.from_prompt_completion(prompt_ids, completion_ids)


class ClassifierEncoder(Protocol):
    """Tokenizes responses for a classifier, identically in training and in scoring."""

    tokenizer: PreTrainedTokenizerBase
    format: PromptFormat

    def __call__(
        self, prompt: Prompt, responses: Sequence[str], max_length: int, truncation: TruncationStats | None = None
    ) -> list[ClassifierInput]: ...


class TemplateEncoder:
    """For decoders: the conversation as the template renders it. A truncated response keeps its closing tokens."""

    def __init__(self, chat: ChatTokenizer) -> None:
        chat.prepare_for_scoring()
        self.chat = chat
        self.tokenizer = chat.tokenizer
        self.format = chat.format

    def __call__(
        self, prompt: Prompt, responses: Sequence[str], max_length: int, truncation: TruncationStats | None = None
    ) -> list[ClassifierInput]:
        messages = to_messages(to_text(prompt) if self.format == "text" else prompt)
        truncation = truncation or TruncationStats()
        _, prompt_ids, responses_ids = _fit_exchange(self.chat, messages, responses, max_length, truncation)
        closing_ids = self.chat.closing_ids
        rows = [prompt_ids + ids for ids in responses_ids]
        return [
            {"input_ids": row if len(row) <= max_length else row[: max_length - len(closing_ids)] + closing_ids}
            for row in rows
        ]


class PlainEncoder:
    """For classifiers with no template: one text if the response continues the prompt, otherwise a text pair."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, format: PromptFormat) -> None:
        self.tokenizer = tokenizer
        self.format = format
        tokenizer.truncation_side = "right"

    def __call__(
        self, prompt: Prompt, responses: Sequence[str], max_length: int, truncation: TruncationStats | None = None
    ) -> list[ClassifierInput]:
        messages = to_messages(prompt)
        inputs = [self._encode_pair(messages, response) for response in responses]
        excess = max(len(encoded["input_ids"]) for encoded in inputs) - max_length
        if excess <= 0:
            return inputs
        full_length = self._count_tokens(messages)
        messages = _truncate_messages(messages, full_length - excess, max_length, self._count_tokens, self.format)
        if truncation:
            truncation.prompts += self._count_tokens(messages) < full_length
            truncation.completions += self._count_tokens(messages) > full_length - excess
        return [self._encode_pair(messages, response, truncation=True, max_length=max_length) for response in responses]

    def _count_tokens(self, messages: list[Message]) -> int:
        return len(self.tokenizer.encode(to_text(messages), add_special_tokens=False))

    def _encode_pair(self, messages: list[Message], response: str, **options: int) -> ClassifierInput:
        prompt = to_text(messages)
        if self.format == "text" or not prompt:
            texts = [prompt + response]
        else:
            texts = [prompt, response] if self.tokenizer.sep_token else [f"{prompt}\n\n{response}"]
        encoded = dict(self.tokenizer(*texts, split_special_tokens=True, return_attention_mask=False, **options))
        return encoded if encoded["input_ids"] else {"input_ids": [self.tokenizer.eos_token_id]}
