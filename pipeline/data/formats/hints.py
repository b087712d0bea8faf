"""The end of an error message about a file's format: its columns, and a mapping that fits a sample of its rows."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

from pipeline.data.formats.preferences import RANKS_BY_VERDICT, is_loser_name
from pipeline.data.formats.prompts import PROMPT_FIELDS
from pipeline.data.formats.registry import FIELDS
from pipeline.data.formats.row import Row, get_canonical_name, normalize_name, normalize_value
from pipeline.data.formats.side_by_side import RESPONSE_PAIRS, VERDICT_FIELDS, find_response_pair, resolve_verdict
from pipeline.data.formats.values import to_boolean
from pipeline.data.readers.grid import is_blank
from pipeline.data.records import AmbiguousFormatError, Demonstration, Preference, Record
from pipeline.utils.logging import truncate_text

Suggestions = dict[str, list[str]]
"""The columns to map to each field. An empty list means that the sample does not show which."""

_ANY_COLUMN = "COLUMN"
_ANY_VERDICT = "VERDICT"
_VERDICT_NAME = re.compile(
    r"winner|won\b|prefer|better|best|choice|verdict|vote|pick|select|label|(annotator|rater|judge)_\d"
)
_METADATA_NAME = re.compile(r"(^|_)(id|idx|index|turn|round|worker|annotator|judge|rater)$|^(model|unnamed|is_)")
_GENERAL_HINT = (
    "Map a field with --column FIELD=COLUMN (null hides it) and its values with --value FIELD.OLD=NEW, or with "
    "`columns` and `values` in a recipe."
)
_MAX_VERDICT_LENGTH = 40
_MAX_VERDICT_COUNT = 11
# The most common meanings of a set of numbers. The first set that covers the file's values is suggested.
_NUMBER_CONVENTIONS = [
    {"1": "A", "2": "B"},
    {"0": "A", "1": "B"},
    {"1": "A", "2": "B", "0": "tie"},
    {"1": "A", "2": "B", "3": "tie"},
]
_SIGNED_CONVENTION = {"negative": "A", "positive": "B", "0": "tie"}


def _split_cell(cell: object) -> list[object]:
    """Return the elements of a list, which a CSV file holds as text, or else `cell` alone."""
    if isinstance(cell, str) and (match := re.fullmatch(r"\[([-\d., ]+)\]", cell)):
        return list(match[1].split(","))
    return cell if isinstance(cell, list) else [cell]


def _is_permutation(items: list[float | str]) -> bool:
    return set(items) in (set(range(len(items))), set(range(1, len(items) + 1)))


def _has_verdict_name(column: str) -> bool:
    return bool(_VERDICT_NAME.search(normalize_name(column)))


def _get_stem(column: str) -> str | None:
    """`result_x` and `Result 2` have the stem `result`."""
    match = re.fullmatch(r"(|.*_)(\w|left|right|first|second)", normalize_name(column))
    return match and match[1]


class _ColumnProfile:
    """The non-blank `cells` of a sample by column, and the columns without a field that hold verdicts or text."""

    def __init__(self, sample: Sequence[Row]) -> None:
        self.fields = {field: names for row in sample for field, names in row.names.items() if field in FIELDS}
        self.cells: dict[str, list[object]] = {}
        for row in sample:
            for column, cell in row.cells.items():
                if not is_blank(cell):
                    self.cells.setdefault(str(column), []).append(cell)
        self._verdict_words = {*RANKS_BY_VERDICT, *map(get_canonical_name, self.cells)}
        assigned = {column for field, names in self.fields.items() if field != "text" for column in names}
        free = [column for column in self.cells if column not in assigned]
        self.verdict_columns = sorted(filter(self._is_verdict, free), key=lambda name: not _has_verdict_name(name))
        self.text_columns = [name for name in free if self._is_text(name) and not self._is_verdict(name)]

    def has_field(self, *fields: str) -> bool:
        return not self.fields.keys().isdisjoint(fields)

    def list_values(self, *columns: str) -> set[float | str]:
        items = (item for column in columns for cell in self.cells.get(column, ()) for item in _split_cell(cell))
        return {normalize_value(item) for item in items if item is not None}

    def list_siblings(self, column: str) -> list[str]:
        """Return the columns that differ from `column` only by a final letter or digit, including itself."""
        stem = _get_stem(column)
        return [column] if stem is None else [name for name in self.cells if _get_stem(name) == stem]

    def find_responses(self) -> list[str]:
        """Return the group of sibling text columns that has the longest texts."""
        groups = defaultdict(list)
        for column in self.text_columns:
            groups[_get_stem(column)].append(column)
        siblings = [sorted(group) for stem, group in groups.items() if stem is not None and len(group) > 1]
        return max(siblings, key=lambda group: len(str(self.cells[group[0]])), default=[])

    def find_score_columns(self, responses: Sequence[str]) -> list[str]:
        """Return sibling columns with one number for each of `responses`, such as `rank_a` and `rank_b`."""
        suffixes = [normalize_name(name)[-1:] for name in responses]
        for column in self.cells if len(responses) > 1 else ():
            stem = _get_stem(column)
            siblings = sorted(self.list_siblings(column))
            are_numbers = all(isinstance(value, float) for value in self.list_values(*siblings))
            if not stem or len(siblings) != len(responses) or siblings == responses or not are_numbers:
                continue
            if get_canonical_name(stem[:-1]) in ("score", "rank"):
                return siblings
            if [normalize_name(name)[-1] for name in siblings] == suffixes and not _METADATA_NAME.search(stem[:-1]):
                # Numbered columns can also be annotators, who sometimes agree.
                rows = zip(*(self.cells[name] for name in siblings), strict=False)
                are_distinct = all(len(set(map(str, cells))) > 1 for cells in rows)
                if column in self.verdict_columns[:1] and (suffixes[0].isalpha() or are_distinct):
                    return siblings
        return []

    def find_group_columns(self) -> list[str]:
        """Return the first id column whose values each occur in a few rows."""
        ids = [name for name in self.cells if re.search("(^|_)(id|group|pair)$", normalize_name(name))]
        return [name for name in ids if 1.5 < len(self.cells[name]) / len(self.list_values(name) or [0]) < 10][:1]

    def _is_verdict(self, column: str) -> bool:
        values = self.list_values(column)
        if not 0 < len(values) <= _MAX_VERDICT_COUNT or any(len(str(value)) > _MAX_VERDICT_LENGTH for value in values):
            return False
        words = [value for value in values if isinstance(value, str) and to_boolean(value) is None]
        are_codes = all(abs(value) <= 3 for value in values if isinstance(value, float))
        are_codes &= all(get_canonical_name(word) in self._verdict_words for word in words)
        if _has_verdict_name(column):
            return are_codes or len(values) < len(self.cells[column])
        return are_codes and len(values) > 1 and not _METADATA_NAME.search(normalize_name(column))

    def _is_text(self, column: str) -> bool:
        has_words = any(isinstance(value, str) for value in self.list_values(column))
        return has_words and not _METADATA_NAME.search(normalize_name(column))


def _suggest_side_by_side(
    profile: _ColumnProfile, row: Row, responses: list[str]
) -> tuple[Suggestions, dict[str, str]]:
    """Return the columns for the responses and the verdict, and replacements for the verdicts if they need any."""
    first_response = profile.fields.get("response_1") or profile.fields.get("response_a", [])
    all_responses = sorted([name for column in first_response for name in profile.list_siblings(column)] or responses)
    if not profile.has_field(*VERDICT_FIELDS, "score_a") and (columns := profile.find_score_columns(all_responses)):
        return {"responses": all_responses, "ranks" if "rank" in columns[0].lower() else "scores": columns}, {}
    verdict_field = next((name for name in VERDICT_FIELDS if name in profile.fields), None)
    if verdict_field and not row.annotator:
        verdict_columns = profile.fields[verdict_field]
    else:  # There may be one column for each annotator.
        first_columns = profile.fields.get("winner") or profile.verdict_columns[:1]
        siblings = [name for column in first_columns for name in profile.list_siblings(column)]
        verdict_columns = [name for name in siblings if name not in profile.text_columns]
    cells = [(column, cell) for column in verdict_columns for cell in profile.cells.get(column, ())]
    vectors = [list(map(normalize_value, _split_cell(cell))) for _, cell in cells]
    is_vector = any(len(vector) > 1 for vector in vectors)
    list_length = max((len(_split_cell(cell)) for cell in profile.cells.get("responses", ())), default=0)
    is_permutation = is_vector and len(set(map(tuple, vectors))) > 1 and all(map(_is_permutation, vectors))
    if is_permutation or (list_length > 2 and vectors and not is_vector):  # Neither holds verdicts on pairs.
        return {"responses": all_responses, "ranks": []}, {}
    if is_vector:
        suggestions = {"responses": all_responses}
    elif profile.has_field("responses"):
        suggestions = {}
    else:
        suggestions = dict(zip(find_response_pair(row), (responses[:1], responses[1:2]), strict=True))
        mapping = {field: names[0] for field, names in suggestions.items() if names and field not in row}
        row = Row(row.raw, {**row.columns, **mapping}, row.value_maps)
    texts = {
        str(cell)
        for field in find_response_pair(row)
        for name in row.names.get(field, ())
        for cell in profile.cells.get(name, ())
    }
    is_readable = False
    with suppress(AmbiguousFormatError):
        verdicts = [(column, item) for column, cell in cells for item in _split_cell(cell) if str(item) not in texts]
        verdicts = [(column, row.map_value(item, "winner")) for column, item in verdicts]
        is_readable = all(item is None or resolve_verdict(row, column, item) for column, item in verdicts)
    if not profile.has_field("ranks", "scores", "score_a", "winner_model_a") and not (verdict_field and is_readable):
        suggestions["winner"] = verdict_columns
    values = profile.list_values(*verdict_columns)
    if len(values) > _MAX_VERDICT_COUNT:
        return suggestions, {}
    has_third_response = len(all_responses) > 2 and not is_vector
    codes = {} if is_readable else _suggest_verdicts(row, verdict_columns, values, has_third_response)
    if any(map(is_loser_name, verdict_columns)) and "winner" not in row.value_maps:
        codes = {_format_value(value): _ANY_VERDICT for value in sorted(values, key=str)}
    return suggestions, codes


def _suggest_rated(profile: _ColumnProfile, has_prompt: bool) -> Suggestions:
    suggestions: Suggestions = {} if profile.has_field("text", "messages") else {"completion": []}
    if not profile.has_field("label", "score", "rank"):
        columns = profile.verdict_columns[:1]
        is_binary = all(to_boolean(value) is not None for value in profile.list_values(*columns))
        suggestions["label" if is_binary else "score"] = columns
    if not has_prompt and (group_columns := profile.find_group_columns()):
        suggestions["group"] = group_columns
    return suggestions


def _suggest_mapping(
    sample: Sequence[Row], expected_kind: type[Record] | None, suspect_fields: Collection[str]
) -> tuple[Suggestions, dict[str, str]]:
    """Return the columns for the fields that `sample` lacks, and replacements for the values of `winner`."""
    profile = _ColumnProfile(sample)
    responses = [] if expected_kind is Record else profile.find_responses()
    has_prompt = profile.has_field(*PROMPT_FIELDS, "messages", "conversation_a", "snapshot")
    has_prompt |= profile.has_field("context", "history") and len(profile.fields) > 1  # Alone, neither is a prompt.
    text_count = len(profile.text_columns) + has_prompt
    has_verdict = bool(profile.verdict_columns) or profile.has_field("winner", "choice", "label")
    is_pair = profile.has_field("chosen", "rejected")
    is_comparison = expected_kind in (None, Preference)
    prompt_columns = [name for name in profile.text_columns if name not in responses]
    suggestions = {"prompt": prompt_columns if len(prompt_columns) == 1 else []}
    verdicts: dict[str, str] = {}
    if expected_kind is Record:
        others: Suggestions = {}
    elif (
        profile.has_field(*RESPONSE_PAIRS, *RESPONSE_PAIRS.values(), "responses")
        or (responses and (has_verdict or (is_comparison and text_count > 2)))
        or (has_verdict and text_count > 2 and not is_pair and not profile.has_field("completion"))
    ):
        others, verdicts = _suggest_side_by_side(profile, max(sample, key=lambda row: len(row.names)), responses)
    elif (has_verdict or profile.has_field("score", "rank")) and is_comparison and not is_pair:
        others = _suggest_rated(profile, has_prompt)
    elif (
        is_pair
        or expected_kind is Preference
        or (is_comparison and text_count > 2 and "completion" not in profile.fields)
    ):
        others = {"chosen": [], "rejected": []}
    else:
        needs_completion = expected_kind is Demonstration or text_count > 1
        others = {"completion": []} if needs_completion and not profile.has_field("messages") else {}
    is_only_text = expected_kind is not Record and text_count == 1 and not others.keys().isdisjoint(("label", "score"))
    if (has_prompt or is_only_text) and set(suspect_fields).isdisjoint(PROMPT_FIELDS):
        del suggestions["prompt"]
    suggestions |= {
        field: names for field, names in others.items() if field in suspect_fields or field not in profile.fields
    }
    return {field: names or [_ANY_COLUMN] for field, names in suggestions.items()}, verdicts


def _guess_number_meanings(row: Row, numbers: set[float], has_third_response: bool) -> dict[str, str]:
    if has_third_response:  # A third number may name that response, and not a tie.
        return {}
    first = 0 if find_response_pair(row)[0] == "response_0" else 1
    # Two indices and a code for a tie. -1, 0 and 1 are a signed scale, unless the responses are numbered from 0.
    if len(numbers) == 3 and numbers > {first, first + 1} and min(numbers) >= -1:
        (tie,) = numbers - {first, first + 1}
        return {str(first): "A", str(first + 1): "B", _format_value(tie): "tie"}
    if min(numbers, default=0) < 0:
        return _SIGNED_CONVENTION
    return next((codes for codes in _NUMBER_CONVENTIONS if numbers and numbers <= set(map(float, codes))), {})


def _is_first_response_flag(row: Row, column: str) -> bool:
    """A flag such as `a_wins` or `response_1_better` is 1 where an index would be 0."""
    name = normalize_name(column)
    prefix = re.sub(r"(?<=\d)_.*", "", name)
    return (
        bool(re.search(r"(^|_)(a|x|first|left)(_|$)", name)) or get_canonical_name(prefix) == find_response_pair(row)[0]
    )


def _suggest_verdicts(
    row: Row, columns: Sequence[str], values: set[float | str], has_third_response: bool
) -> dict[str, str]:
    """Return a replacement for each of the `values` of `columns` that is not a verdict."""
    if len(columns) == 1 and _is_first_response_flag(row, columns[0]):
        flags = {_format_value(value): to_boolean(value) for value in sorted(values, key=str)}
        if None not in flags.values() and not values >= {0, -1}:
            return {value: "A" if flag else "B" for value, flag in flags.items()}
    value_map = row.value_maps.get("winner", {})
    unmapped = values - value_map.keys()
    numbers = {value for value in unmapped if isinstance(value, float)}
    words = sorted(word for word in unmapped if isinstance(word, str) and normalize_name(word) not in RANKS_BY_VERDICT)
    codes = {} if value_map else _guess_number_meanings(row, numbers, has_third_response)
    codes = codes or dict.fromkeys(map(_format_value, sorted(numbers)), _ANY_VERDICT)
    return codes | dict.fromkeys(words, _ANY_VERDICT)


def _format_value(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def _format_yaml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_format_yaml(key)}: {_format_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return _format_yaml(value[0]) if len(value) == 1 else f"[{', '.join(map(_format_yaml, value))}]"
    return str(value) if re.fullmatch(r"\w+", str(value)) else json.dumps(value, ensure_ascii=False)


def build_mapping_hint(
    sample: Sequence[Row], expected_kind: type[Record] | None, suspect_fields: Collection[str] = ()
) -> str:
    """List each column of `sample` once, and suggest a mapping for the missing fields and the `suspect_fields`."""
    column_names = dict.fromkeys(truncate_text(str(column)) for row in sample for column in row.raw)
    listing = f"Its columns: {', '.join(column_names)}."
    columns, verdicts = _suggest_mapping(sample, expected_kind, suspect_fields)
    options = [("--column", f"{field}={name}") for field, names in columns.items() for name in names]
    options += [("--value", f"winner.{value}={verdict}") for value, verdict in verdicts.items()]
    if not options:
        return f"{listing} {_GENERAL_HINT}"
    settings = {"path": "FILE", "columns": columns, "values": {"winner": verdicts} if verdicts else None}
    recipe = _format_yaml({key: value for key, value in settings.items() if value})
    command = " ".join(f"{option} {shlex.quote(argument)}" for option, argument in options)
    ending = "Other fields are `completion`, `score`, `label`, `group`, `response_a`, `response_b` and `winner`."
    if columns.keys() & {"scores", "ranks"}:
        ending = "There is one score or rank for each response. The highest score wins, or the lowest rank."
    elif verdicts:
        ending = (
            "A verdict is A for the first response, B for the second, or tie. Check these guesses against the data."
        )
    return f"{listing} Map them with {command}, or in a recipe {recipe}. {ending}"
