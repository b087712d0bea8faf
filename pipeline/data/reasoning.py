"""The text form of a completion with a reasoning trace, which is the same for every model.

A chat template converts it to the model's own markers, and decoding converts those back.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.data.records import Prompt, to_messages

THINK_OPENING = "<think>\n"
THINK_CLOSING = "\n</think>\n\n"

_THINK_BLOCK = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)", re.DOTALL)
# A model whose generation prompt opens the block writes only the closing tag, on a line of its own.
_UNOPENED_THINK_BLOCK = re.compile(r"(?!.*<think>)(.*?)\n</think>\r?\n\s*", re.DOTALL)


class ParsedCompletion(NamedTuple):
    reasoning: str
    answer: str


def split_reasoning(completion: str) -> ParsedCompletion:
    """Split off a leading think block. If the block is never closed, the answer is empty."""
    match = "think>" in completion and (_THINK_BLOCK.match(completion) or _UNOPENED_THINK_BLOCK.match(completion))
    return ParsedCompletion(match[1].strip(), completion[match.end() :]) if match else ParsedCompletion("", completion)


def join_reasoning(reasoning: str, answer: str) -> str:
    return THINK_OPENING + reasoning.strip() + THINK_CLOSING + answer.lstrip() if reasoning.strip() else answer


def has_open_trace(text: str) -> bool:
    return text.lstrip().startswith("<think>") and "</think>" not in text


def get_prefill(prompt: Prompt) -> str | None:
    """Return the start of the assistant's turn, if `prompt` ends with one. The completion continues it."""
    last_turn = to_messages(prompt)[-1]
    return last_turn["content"] if last_turn["role"] == "assistant" else None


def remove_reasoning(prompt: Prompt, responses: Sequence[str]) -> tuple[Prompt, list[str]]:
    """Return what a reward model reads: the prompt and the responses, without any reasoning trace."""
    opening = "<think>" if has_open_trace(get_prefill(prompt) or "") else ""
    return remove_prompt_reasoning(prompt), [split_reasoning(opening + response).answer for response in responses]


def remove_prompt_reasoning(prompt: Prompt) -> Prompt:
    """Return `prompt` without the reasoning traces of its assistant turns."""
    if isinstance(prompt, str):
        return prompt
    return [
        turn | {"content": split_reasoning(turn["content"]).answer} if turn["role"] == "assistant" else turn
        for turn in prompt
    ]
