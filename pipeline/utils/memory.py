"""Detect out-of-memory errors, and retry with smaller micro-batches."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from pipeline.utils.logging import logger

Result = TypeVar("Result")

MEMORY_ADVICE = "Lower `max_length`, or in training set activation_checkpointing=true or use `lora`."
_MIN_TOKEN_BUDGET = 8
_OOM_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "Invalid buffer size", "ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA raises `torch.OutOfMemoryError`, so other backends are matched by their messages."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in _OOM_MESSAGES)


def retry_on_oom(function: Callable[[int], Result], token_budget: int) -> tuple[Result, int]:
    """Call `function(token_budget)`, halving the budget after an out-of-memory error. Return (result, final budget)."""
    while True:
        try:
            return function(token_budget), token_budget
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or token_budget <= _MIN_TOKEN_BUDGET:
                raise
        gc.collect()  # Outside the `except` block, whose traceback references the tensors of the failed pass.
        torch.cuda.empty_cache()
        token_budget //= 2
        logger.warning(f"Out of memory. Retrying with micro_batch_tokens={token_budget}.")
