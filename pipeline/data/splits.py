"""Train/validation splits by prompt. Membership depends on a hash of the text, so it is stable as rows are added."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Generic

import numpy as np

from pipeline.data.records import Record, get_completions, get_first_user_turn, join_prompt
from pipeline.data.table import Item, Table, serialize_item
from pipeline.utils.hashing import hash_bytes

_EMPTY_TEXT_KEY = np.uint64(int.from_bytes(hash_bytes(b"")))


class SplitSalt(IntEnum):
    """Odd multipliers of the group keys, which make the splits independent. Stored fingerprints depend on them."""

    VALIDATION = 1
    TEST = 0x9E3779B97F4A7C15
    PPO_VALIDATION = 0xC2B2AE3D27D4EB4F


@dataclass(frozen=True)
class Split(Generic[Item]):
    train: Table[Item]
    validation: Table[Item]


def _hash_words(text: str) -> bytes:
    return hash_bytes(" ".join(text.split()).encode())


def hash_prompt(record: Record) -> bytes:
    """Differences in whitespace are ignored."""
    return _hash_words(join_prompt(record.prompt))


def compute_split_keys(record: Record) -> bytes:
    """Return three 8-byte hashes: of the first user turn, of the prompt, and of the prompt with its completions.

    The branches of one conversation have the same first user turn.
    """
    prompt_key = hash_prompt(record)
    record_key = hash_bytes(prompt_key + serialize_item(sorted(get_completions(record))))
    has_one_turn = isinstance(record.prompt, str) or len(record.prompt) == 1
    first_turn_key = prompt_key if has_one_turn else _hash_words(get_first_user_turn(record.prompt))
    return first_turn_key + prompt_key + record_key


def get_prompt_keys(table: Table[object]) -> np.ndarray:
    return table.keys[:, 1]


def _is_distinctive(keys: np.ndarray) -> np.ndarray:
    """False for the key of an empty text, and for a key that more than half of the rows have."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray((keys != _EMPTY_TEXT_KEY) & (counts[inverse] <= max(1, len(keys) / 2)))


def has_distinctive_first_turn(table: Table[object]) -> np.ndarray:
    return _is_distinctive(table.keys[:, 0])


def get_group_keys(table: Table[object]) -> np.ndarray:
    """Return each item's first distinctive split key. Items with equal keys are on the same side of every split."""
    first_turn_keys, prompt_keys, record_keys = table.keys.T
    fallback_keys = np.where(_is_distinctive(prompt_keys), prompt_keys, record_keys)
    return np.where(_is_distinctive(first_turn_keys), first_turn_keys, fallback_keys)


def _compute_quantiles(table: Table[object], salt: int) -> np.ndarray:
    """Map each item's group key to a uniform number in [0, 1]."""
    return get_group_keys(table) * np.uint64(salt) / 2.0**64


def mask_validation_candidates(table: Table[object], fraction: float) -> np.ndarray:
    """True for the items that `split_table` can select for validation with its default salt, at any `max_count`."""
    return _compute_quantiles(table, SplitSalt.VALIDATION) < fraction


def split_table(table: Table[Item], fraction: float, max_count: int, salt: int = SplitSalt.VALIDATION) -> Split[Item]:
    """Select about `fraction` of the items for validation, up to about `max_count`, and never all of them."""
    quantiles = _compute_quantiles(table, salt)
    selected = np.sort(quantiles[quantiles < fraction])[:max_count]
    threshold = selected[-1] if len(selected) and selected[-1] < quantiles.max() else -1.0
    return Split(table[quantiles > threshold], table[quantiles <= threshold])


def count_prompts(table: Table[object]) -> int:
    return len(np.unique(get_prompt_keys(table)))


def has_one_prompt(table: Table[object]) -> bool:
    return count_prompts(table) == 1


def deduplicate_by_key(table: Table[Item], keys: np.ndarray) -> Table[Item]:
    """Keep the first item of each key. A table with a single prompt is kept whole, since sampling needs its repeats."""
    return table if has_one_prompt(table) else table[np.sort(np.unique(keys, return_index=True)[1])]


def deduplicate_prompts(table: Table[Item]) -> Table[Item]:
    return deduplicate_by_key(table, get_prompt_keys(table))


def drop_dominant_prompts(table: Table[Item], others: list[Table[object]]) -> Table[Item]:
    """Drop the prompts that most rows of one of `others` have: as test prompts, they would exclude those rows."""
    dominant_keys = np.concatenate([keys[~_is_distinctive(keys)] for keys in map(get_prompt_keys, others)])
    return table if has_one_prompt(table) else table[~np.isin(get_prompt_keys(table), dominant_keys)]


def drop_exact_matches(table: Table[Item], test_prompts: Table[Record]) -> Table[Item]:
    """Drop the items that have a test prompt, ignoring whitespace. A table with a single prompt is kept whole."""
    if len(table) > 1 and has_one_prompt(table) and has_one_prompt(test_prompts):
        return table
    keys = np.setdiff1d(test_prompts.keys[:, :2], [_EMPTY_TEXT_KEY])
    return table[~(np.isin(get_group_keys(table), keys) | np.isin(get_prompt_keys(table), keys))]
