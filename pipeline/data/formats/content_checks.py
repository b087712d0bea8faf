"""Checks on a sample of rows for columns whose name suggests a field, but whose contents are something else."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from pipeline.data.formats.completions import parse_prompt_and_completion
from pipeline.data.formats.prompts import find_prompt_field
from pipeline.data.formats.row import Row, get_canonical_name, normalize_name, normalize_value
from pipeline.data.formats.values import to_boolean
from pipeline.data.records import AmbiguousFormatError, InvalidRowError, Preference, Prompt, Record, get_completions

ParsedRows = Sequence[tuple[Row, Record]]
ClassLabels = Mapping[str, float | str]
"""The `label` of each completion in a classification task."""

_NUMBERED_ID = re.compile(r"([a-z]{1,12}[_-]?)?\d+(\.0)?", re.IGNORECASE)
_OPAQUE_ID = re.compile(r"(?=.*[a-f])[\da-f][\da-f-]{15,}|(id|resp(onse)?|answer|output|gen|msg)[_-]\d+", re.IGNORECASE)
_MODEL_FAMILIES = "claude|llama|mi[sx]tral|gemini|gemma|qwen|deepseek|phi|grok|palm"
# A name with a parameter count, a known family with a version, or a placeholder such as `model_a`.
_MODEL_NAME = re.compile(rf"\w[ _-]\d+(\.\d+)?b\b|\b(chat)?gpt|\b({_MODEL_FAMILIES})[ _-]?\d|^model[ _-]?\w$", re.I)
# Columns that explain or check a completion, and so are neither the prompt nor a response.
_COMMENTARY_NAME = re.compile(r"solution|explanation|rationale|reason|comment|note|expected|target|reference|truth")
_SENTENCE = re.compile(r"^I['\u2019 ]|[.!?]$")
_MAX_NAME_WORDS = 4
_MIN_PROSE_WORDS = 8
_MIN_SINGLE_CLASS_ROWS = 100  # A sample of a file that is sorted by class has one class.
_AMBIGUOUS_LABEL = (
    "`label` mostly follows from the completion, so it may be a class and not a verdict. Train on every row with "
    "--column label=null, or read it as a verdict with --column label=label"
)


def _is_name(text: str) -> bool:
    return len(text.split()) <= _MAX_NAME_WORDS and not _SENTENCE.search(text)


def _read_implicit_label(row: Row) -> tuple[Prompt, str, float | str] | None:
    """Return the prompt, completion and label of a row whose `label` column has no mapping."""
    is_explicit = row.is_mapped("label") or "label" in row.value_maps
    if "label" in row and not is_explicit and normalize_name(row.names["label"][0]) == "label":
        with suppress(InvalidRowError):
            probe = Row(row.raw, row.columns, row.value_maps)  # Leaves `row.used` unchanged.
            prompt, completion = parse_prompt_and_completion(probe)
            return prompt, completion.strip(), normalize_value(probe["label"])
    return None


def _is_class(completion: str, label: float | str) -> bool:
    """A word such as `bad` or `false` can be a verdict, unless the completion is that word."""
    is_verdict_word = isinstance(label, str) and to_boolean(label) is not None
    return label == completion.lower() or (_is_name(completion) and not is_verdict_word)


def find_class_labels(sample: Sequence[Row]) -> ClassLabels:
    """Return the classes if `label` encodes the completion, and is therefore not a verdict on it.

    A verdict depends on the prompt too: across many prompts, the same completion is sometimes good and sometimes bad.
    """
    labels_by_completion = defaultdict(set)
    completions_by_prompt = defaultdict(set)
    for prompt, completion, label in filter(None, map(_read_implicit_label, sample)):
        labels_by_completion[completion].add(label)
        completions_by_prompt[repr(prompt)].add(completion)
    prompt_count = len(completions_by_prompt)
    labels = set().union(*labels_by_completion.values())
    if (
        prompt_count < (3 if len(labels) > 1 else _MIN_SINGLE_CLASS_ROWS)
        or len(labels_by_completion) > ((prompt_count + 1) / 2 if len(labels) > 1 else 1)
        or any(len(group) > 1 for group in labels_by_completion.values())
        or sum(map(len, completions_by_prompt.values())) > 1.1 * prompt_count
    ):
        return {}
    classes = {completion: label for completion, (label,) in labels_by_completion.items()}
    if not (len(labels) == len(classes) > 1 and all(map(_is_class, classes, classes.values()))):
        raise AmbiguousFormatError(_AMBIGUOUS_LABEL)
    return classes


def check_class_label(row: Row, classes: ClassLabels) -> None:
    """Raise if `row` contradicts the `classes` of the sample. It may add a class."""
    if example := _read_implicit_label(row):
        _, completion, label = example
        if classes.get(completion) != label and label in classes.values():
            raise AmbiguousFormatError(_AMBIGUOUS_LABEL)


def _is_typical(predicate: Callable[[str], object], texts: Sequence[str]) -> bool:
    """Whether `predicate` holds for 80% of `texts`, so that a few damaged cells do not disable a check."""
    return sum(bool(predicate(text.strip())) for text in texts) >= 0.8 * len(texts)


def _list_unused_prose_columns(parsed: ParsedRows) -> list[str]:
    """Return the unused columns that hold sentences, which differ between rows. A list counts once per element."""
    texts_by_column = defaultdict(set)
    for row, _ in parsed:
        for column, value in row.get_unused_fields().items():
            for index, item in enumerate(value[:2] if isinstance(value, list) else [value]):
                if isinstance(item, str) and " " in item.strip():
                    texts_by_column[str(column), index].add(item)
    prompt_count = len({repr(record.prompt) for _, record in parsed})
    columns = [column for (column, _), texts in texts_by_column.items() if len(texts) > prompt_count / 2]
    return [column for column in columns if not _COMMENTARY_NAME.search(column.lower())]


def _are_model_names(parsed: ParsedRows, responses: list[str], has_id_prompts: bool) -> bool:
    """Class labels also repeat, so a name must look like a model's, or its prompts must be ids."""
    names = set(responses)
    if len(names) > len(responses) * 0.75 or not _is_typical(_is_name, responses):
        return False
    has_position_columns = any(normalize_name(column) == "left" for column in parsed[0][0].used)
    match_count = sum(bool(_MODEL_NAME.search(name)) for name in names)
    return match_count > len(names) / 2 or (has_id_prompts and has_position_columns)


def _describe_responses(parsed: ParsedRows, prose_columns: list[str], has_id_prompts: bool) -> str | None:
    """Return what the responses are, if they are not text."""
    responses = [response for _, record in parsed for response in get_completions(record)]
    if _is_typical(_OPAQUE_ID.fullmatch, responses):
        return "ids"
    # Numbers are the responses in arithmetic, unless other columns hold the texts that they could refer to.
    if _is_typical(_NUMBERED_ID.fullmatch, responses) and len(prose_columns) >= (
        1 if set(responses) <= set("01") else 2
    ):
        return "ids"
    return "a few model names" if _are_model_names(parsed, responses, has_id_prompts) else None


def check_text_fields(parsed: ParsedRows) -> None:
    """Raise if an unmapped prompt or response field holds ids or model names throughout the sample."""
    row, first_record = parsed[0]
    prompt_field = find_prompt_field(row)
    prompts = [record.prompt if isinstance(record.prompt, str) else "" for _, record in parsed]
    are_opaque = _is_typical(_OPAQUE_ID.fullmatch, prompts)
    has_id_prompts = are_opaque or _is_typical(_NUMBERED_ID.fullmatch, prompts)
    prose_columns = _list_unused_prose_columns(parsed)
    problems = []
    suspect_fields: list[str] = []
    response_fields = {
        field: column for column, field in row.used.items() if field.startswith(("response_", "chosen", "rejected"))
    }
    is_checked = (
        isinstance(first_record, Preference) and response_fields and not any(map(row.is_mapped, response_fields))
    )
    if is_checked and (description := _describe_responses(parsed, prose_columns, has_id_prompts)):
        problems.append(f"`{'` and `'.join(response_fields.values())}` hold {description}")
        suspect_fields += response_fields
    if has_id_prompts and prompt_field in row and not row.is_mapped(prompt_field):
        # A number is the prompt in tasks such as spelling numbers, whose completions are short.
        completions = [completion for _, record in parsed for completion in get_completions(record)]
        prose_count = sum(len(set(completion.split())) >= _MIN_PROSE_WORDS for completion in completions)
        has_prose = _is_typical(str.isdecimal, prompts) and len(parsed) > 3 and prose_count > len(completions) / 2
        candidates = [column for column in prose_columns if get_canonical_name(column) != "completion"]
        if are_opaque or problems or has_prose or candidates:
            problem = f"`{row.names[prompt_field][0]}` holds ids"
            problems.insert(0, problem + (f", though `{candidates[0]}` could be the prompt" if candidates else ""))
            suspect_fields.append(prompt_field)
    if problems:
        options = " ".join(f"--column {shlex.quote(f'{field}={row.names[field][0]}')}" for field in suspect_fields)
        advice = f"If these are the texts to train on, confirm it with {options}"
        raise AmbiguousFormatError(f"{', and '.join(problems)}. {advice}", *suspect_fields)
