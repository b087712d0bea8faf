"""Detection of training records that contain a test prompt, or a typographic variant of one."""

import os
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.data import splits
from pipeline.data.mapping import map_table
from pipeline.data.records import Record, RecordT, get_completions, get_first_user_turn, join_prompt
from pipeline.data.table import Table, hash_item

_CLOSING_PUNCTUATION = (
    ".?!,;:\N{IDEOGRAPHIC FULL STOP}\N{IDEOGRAPHIC COMMA}\N{ARABIC QUESTION MARK}\N{DEVANAGARI DANDA}"
)
_QUOTES = re.compile('["`\u00ab\u00b4\u00bb\u02bc\u2018-\u201f\u2039\u203a\u300c-\u300f\uff02\uff07\uff40]')
# Inverted ! and ?, the soft hyphen, and zero-width characters.
_IGNORED = re.compile("[\u00a1\u00bf\u00ad\u200b\u2060\ufeff]")
_SUPERSCRIPT_OR_SUBSCRIPT = re.compile("[\u00b2\u00b3\u00b9\u2070-\u209f]")
# Thai, Lao, Myanmar, Khmer, kana and Han put no space between words.
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_WORD_END = re.compile(rf"'?(?:$| |[{_CLOSING_PUNCTUATION}](?!\d))")
_REST_OF_QUESTION = re.compile(r" [^.?!]+\?")


def normalize_text(text: str) -> str:
    """Unify letter case, Unicode form, quote style and whitespace."""
    if text.isascii():
        return " ".join(text.lower().replace('"', "'").replace("`", "'").split())
    text = _QUOTES.sub("'", _IGNORED.sub("", text))
    text = _SUPERSCRIPT_OR_SUBSCRIPT.sub("\0\\g<0>", text)  # NFKC alone would equate 2 squared with 22
    return " ".join(unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).split())


def normalize_prompt(text: str) -> str:
    """`normalize_text` without closing punctuation, unless the prompt consists of nothing else."""
    text = normalize_text(text)
    stem = text.rstrip(f"{_CLOSING_PUNCTUATION}' ")
    return stem + "'" * text.count("'", len(stem)) if stem else text


@dataclass(frozen=True)
class Match:
    """The entries of a `PromptIndex` that one training record contains."""

    in_text: list[int]
    in_first_turn: list[int]


class PromptIndex:
    """The normalized test prompts and their first user turns, sorted for prefix search."""

    def __init__(self, test_prompts: Table[Record]) -> None:
        texts = [(join_prompt(record.prompt), get_first_user_turn(record.prompt)) for record in test_prompts]
        self.entries_by_row = [set(map(normalize_prompt, pair)) - {""} for pair in texts]
        self.entries = sorted(set[str]().union(*self.entries_by_row))
        self.indices = {entry: index for index, entry in enumerate(self.entries)}
        self.questions = {
            normalize_prompt(text) for pair in texts for text in pair if normalize_text(text).endswith("?")
        }

    def match_record(self, record: Record) -> Match:
        prompt_text = join_prompt(record.prompt)
        prompt = normalize_prompt(prompt_text)
        first_turn = prompt if isinstance(record.prompt, str) else normalize_prompt(get_first_user_turn(record.prompt))
        in_text = self._get_indices(prompt)
        # A test prompt can also end inside a completion, if it extends the record's prompt, which may be empty.
        position = bisect_left(self.entries, prompt)
        if position < len(self.entries) and self.entries[position].startswith(prompt):
            for completion in get_completions(record):
                in_text += self._find_prefixes(normalize_text(prompt_text + completion), len(prompt))
        return Match(in_text, self._get_indices(first_turn))

    def _get_indices(self, entry: str) -> list[int]:
        return [self.indices[entry]] if entry in self.indices else []

    def _find_prefixes(self, text: str, prompt_length: int) -> Iterator[int]:
        """Yield the indices of the entries, longer than `prompt_length`, that `text` begins with."""
        prefix = text
        while len(prefix) > prompt_length and (index := bisect_right(self.entries, prefix) - 1) >= 0:
            entry = self.entries[index]
            if not prefix.startswith(entry):
                prefix = os.path.commonprefix([prefix, entry])  # noqa: RUF071 - these are not paths
                continue
            if len(entry) > prompt_length and self._is_word_boundary(entry, text):
                yield index
            prefix = entry[:-1]

    def _is_word_boundary(self, entry: str, text: str) -> bool:
        """False if `text` continues the last word of `entry`, or extends it to a longer question."""
        end = len(entry)
        if entry in self.questions and _REST_OF_QUESTION.match(text, end):
            return False
        ends_in_symbol = unicodedata.category(entry[-1])[0] in "PS"
        return ends_in_symbol or bool(_WORD_END.match(text, end) or _UNSPACED_SCRIPT.search(text, end - 1, end + 1))

    def find_matches(self, records: Table[Record]) -> Iterator[tuple[int, list[int]]]:
        """Yield the row of each record that contains a test prompt, and the indices of the matching entries."""
        if not self.entries:
            return
        settings = [self.entries, sorted(self.questions)]
        matches = map_table(records, Match, lambda record, _: [self.match_record(record)], "leaks", lambda: settings)
        is_distinctive = splits.has_distinctive_first_turn(records)
        for row in np.flatnonzero(matches.content_hashes != hash_item(Match([], []))).tolist():
            match = matches[row]
            if indices := match.in_text + (match.in_first_turn if is_distinctive[row] else []):
                yield row, indices


def remove_leaks(records: Table[RecordT], test_prompts: Table[Record]) -> Table[RecordT]:
    """Return the `records` that contain no test prompt, or all of them if the data has only one prompt."""
    is_leak = np.zeros(len(records), dtype=bool)
    is_leak[[row for row, _ in PromptIndex(test_prompts).find_matches(records)]] = True
    is_single_prompt = len(records) > 1 and is_leak.all() and splits.has_one_prompt(test_prompts)
    return records if is_single_prompt else records[~is_leak]


def find_leaked_prompts(records: Table[Record], test_prompts: Table[Record]) -> np.ndarray:
    """For each of `test_prompts`, whether one of `records` contains it."""
    index = PromptIndex(test_prompts)
    leaked = {index.entries[entry] for _, indices in index.find_matches(records) for entry in indices}
    return np.array([not leaked.isdisjoint(entries) for entries in index.entries_by_row], dtype=bool)
