"""Parse `key=value` overrides, and apply dotted keys to a nested tree of settings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from pipeline.config.schema import DATA_KEYS
from pipeline.config.yaml_loader import MAX_DEPTH, parse_yaml
from pipeline.utils.errors import UserError

# Key path suffixes of scorers and data sources. A mapping there replaces the old value and is not merged into it.
_REPLACED_KEYS = [["judge"], ["labeller"], ["ppo", "reward"], *(["data", name] for name in DATA_KEYS)]


def parse_value(value: object, key: str) -> object:
    """Parse a string that is a YAML null, boolean, list or mapping. `key` names the value in error messages.

    Other strings are unchanged, so that a `#` or `: ` in a system prompt survives. The schema converts numbers.
    """
    if isinstance(value, str) and (value.lower() in ("null", "true", "false", "") or value.startswith(("[", "{"))):
        return parse_yaml(value, key)
    return value


def parse_override(override: str) -> tuple[str, object]:
    key, separator, text = override.partition("=")
    if not separator or not key.strip():
        raise UserError(f"Write an override as key=value, with no spaces around the =: got {override!r}.")
    return key.strip(), parse_value(text, key)


def flatten_settings(
    items: Iterable[tuple[object, object]], prefix: Sequence[str] = ()
) -> Iterator[tuple[list[str], object]]:
    """Yield (key path, value) for nested and dotted keys alike, so that setting one key preserves its siblings."""
    for key, value in items:
        keys = [*prefix, *str(key).split(".")]
        if len(keys) > MAX_DEPTH:
            raise UserError(f"A recipe key is nested over the limit of {MAX_DEPTH} levels.")
        is_replaced = keys[-1:] in _REPLACED_KEYS or keys[-2:] in _REPLACED_KEYS
        if isinstance(value, Mapping) and (value or len(keys) == 1) and not is_replaced:
            yield from flatten_settings(value.items(), keys)
        else:
            yield keys, value


def set_value(tree: object, keys: list[str], value: object) -> object:
    """Return a copy of `tree` with `value` at the key path `keys`. The index of a list's only item is optional."""
    if not keys:
        return value
    key, *child_keys = keys
    if isinstance(tree, list):
        if key.isdecimal() and int(key) < len(tree):
            index = int(key)
            return [*tree[:index], set_value(tree[index], child_keys, value), *tree[index + 1 :]]
        if len(tree) != 1:
            raise UserError(f"`{key}` needs the 0-based index of a list item, as in ppo.reward.0.weight.")
        return [set_value(tree[0], keys, value)]
    if isinstance(tree, str):  # A scorer's shorthand, as in `evaluate.judge=NAME evaluate.judge.label=POSITIVE`.
        tree = {"function" if ":" in Path(tree).name else "model": tree}
    section = tree if isinstance(tree, dict) else {}
    return section | {key: set_value(section.get(key), child_keys, value)}
