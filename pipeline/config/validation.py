"""Validate settings against their schema, with a one-line error message that suggests a valid key."""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError

from pipeline.config.trl_names import find_equivalent_keys
from pipeline.utils.errors import UserError

Settings = TypeVar("Settings", bound=BaseModel)

_SYNONYMS = {"lr": "learning_rate", "steps": "max_steps", "grpo": "algorithm", "rloo": "algorithm"}
_MIN_SIMILARITY = 0.75  # That of "rnak" to "rank". "warmup_steps" has 0.67 to "max_steps".
_TYPE_MESSAGES = {"model_type": "expected keys and values", "path_type": "expected one path"}


def validate_settings(settings_class: type[Settings], tree: Mapping[str, object]) -> Settings:
    try:
        return settings_class.model_validate(tree)
    except ValidationError as error:
        # A misspelled key also makes the real one missing, and the misspelling is the more useful message.
        detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    key = ".".join(part for part in detail["loc"] if isinstance(part, str))
    if detail["type"] == "extra_forbidden":
        raise UserError(f"Unknown key `{key}`. {_format_suggestion(key, settings_class)}".strip())
    if detail["type"] == "missing":
        raise UserError(f"Missing required key `{key}`.")
    if detail["type"] == "value_error":
        raise UserError(f"{key or 'recipe'}: {detail['msg'].removeprefix('Value error, ')}.")
    message = _TYPE_MESSAGES.get(detail["type"], detail["msg"].replace("Input", "the value"))
    raise UserError(f"{key or 'recipe'}: {message}, got {detail['input']!r}.")


def iter_keys(annotation: object, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every key of the settings class `annotation`, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from iter_keys(field.annotation, f"{prefix}{name}.")
    for argument in get_args(annotation):
        yield from iter_keys(argument, prefix)


def _format_suggestion(unknown_key: str, settings_class: type[BaseModel]) -> str:
    """Suggest the equivalent of a TRL setting, or else the most similar key, in the nearest section that has one."""
    name = unknown_key.rpartition(".")[2].lower()
    similarities = {key: _compute_similarity(_SYNONYMS.get(name, name), key) for key in iter_keys(settings_class)}
    notes = find_equivalent_keys(name)
    candidates = {key: 1.0 for key in notes if key in similarities}
    candidates = candidates or {key: value for key, value in similarities.items() if value >= _MIN_SIMILARITY}
    if not candidates:
        return ""
    ranks = {key: (_compute_section_distance(unknown_key, key), -similarity) for key, similarity in candidates.items()}
    best_keys = [key for key, rank in ranks.items() if rank == min(ranks.values())]
    common_notes = {notes.get(key, "") for key in best_keys}
    note = common_notes.pop() if len(common_notes) == 1 else ""
    return f"Did you mean `{'` or `'.join(best_keys)}`? {note}"


def _compute_similarity(name: str, key: str) -> float:
    """Compare `name` with the last part of `key`, from 0 to 1. A first word ("kl") or anagram ("stf") is a match."""
    key_name = key.rpartition(".")[2]
    if key_name.startswith(f"{name}_"):
        return _MIN_SIMILARITY
    return 1.0 if sorted(name) == sorted(key_name) else SequenceMatcher(None, name, key_name).ratio()


def _compute_section_distance(key: str, other_key: str) -> int:
    """Count the edges between the sections of two dotted keys, in the tree of sections."""
    return len(_get_enclosing_sections(key) ^ _get_enclosing_sections(other_key))


def _get_enclosing_sections(key: str) -> set[str]:
    return {key[:index] for index, character in enumerate(key) if character == "."}
