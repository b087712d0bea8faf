"""Assemble a row's prompt from its prompt, context, history and system fields."""

import re
from itertools import chain

from pipeline.data.formats.messages import parse_alternating_turns, parse_embedded_turns, parse_messages
from pipeline.data.formats.row import Row, normalize_name
from pipeline.data.formats.values import parse_list, parse_objects, parse_text
from pipeline.data.readers.grid import SheetRow
from pipeline.data.records import InvalidRowError, Message, Prompt, to_messages

PROMPT_FIELDS = ("prompt", "instruction", "input")
_TURN_MARKUP = re.compile(r"<[^<>\s]{1,40}>|\[/?INST\]|\b(?:system|user|human|assistant|model)\b|[\s:#]", re.IGNORECASE)


def finalize_prompt(row: Row, prompt: Prompt, can_prefill: bool = False) -> Prompt:
    """Check that `prompt` ends with a user turn, and prepend the `system` field of `row` if it has no system turn.

    If `can_prefill`, one assistant turn may follow that user turn, as a prefill that the completion continues.
    """
    turns = to_messages(prompt)
    has_prefill = can_prefill and len(turns) > 1 and turns[-1]["role"] == "assistant"
    if not turns or turns[-2 if has_prefill else -1]["role"] != "user":
        raise InvalidRowError("the prompt does not end with a user turn")
    if has_prefill and not turns[-1]["content"].strip():
        prompt = turns = turns[:-1]
    if (system := row.get("system")) and turns[0]["role"] != "system":
        return [{"role": "system", "content": parse_text(system, "system")}, *turns]
    return prompt


def is_open_conversation(row: Row) -> bool:
    """Whether `row` has `messages` that end with a user turn."""
    try:
        return parse_messages(parse_objects(row["messages"], "messages")[-1:], "messages")[0]["role"] == "user"
    except InvalidRowError:
        return False


def find_prompt_field(row: Row) -> str:
    """A mapped `input` or `context` is added to the prompt, and replaces none."""
    name = row.find_field("prompt", "instruction")
    if name in row or row.is_mapped(name):
        return name
    return next((name for name in ("input", "messages", "context") if name in row), name)


def _parse_prompt_fields(row: Row) -> Prompt | None:
    name = find_prompt_field(row)
    if name not in row:
        has_null_prompt = "prompt" not in row.columns and "prompt" in map(normalize_name, row.raw)
        if has_null_prompt or row.is_mapped(name):
            raise InvalidRowError("`prompt` is missing")
        return None
    if "messages" in row and name not in row.columns and is_open_conversation(row):
        turns = parse_messages(row["messages"], "messages")
        text = row.get_cell(name)
        return _merge_prompt(row, text, turns) if isinstance(text, str) and name in ("prompt", "instruction") else turns
    value = row[name]
    if name == "messages" or isinstance(value, list):
        return parse_messages(value, name)
    parts = [parse_text(value, name)]
    for extra in ("context", "input"):
        # Next to `prompt` these must be mapped: they may already be part of it, or be meant for a reward function.
        if extra != name and (name != "prompt" or extra in row.columns) and row.get(extra) is not None:
            parts.append(parse_text(row[extra], extra))
    prompt = "\n\n".join(filter(str.strip, parts)) if len(parts) > 1 else parts[0]
    if isinstance(row.raw, SheetRow) and not prompt.strip():
        raise InvalidRowError("the prompt's cell is empty")
    return parse_embedded_turns(prompt) or prompt


def parse_history(row: Row) -> list[Message]:
    """Parse Alpaca's `history`: a list of [user, assistant] pairs, or of messages."""
    if not (items := parse_list(row.get("history", []), "history")):
        return []
    pairs = [item for item in items if isinstance(item, list | tuple) and len(item) == 2]
    if len(pairs) == len(items):
        return parse_alternating_turns(chain.from_iterable(pairs), "history")
    return parse_messages(items, "history")


def _is_part_of_turns(prompt: str, turns: list[Message]) -> bool:
    """Whether `turns` contain all of `prompt`, apart from whitespace and any markup between turns."""
    text = "\n".join(turn["content"] for turn in turns)
    return prompt in text or _TURN_MARKUP.sub("", prompt) in _TURN_MARKUP.sub("", text)


def _merge_prompt(row: Row, prompt: Prompt, turns: list[Message]) -> list[Message]:
    """Combine the prompt field with the `turns` that precede the completion in its own field."""
    if isinstance(prompt, list):
        return turns if prompt in (turns[: len(prompt)], turns[-len(prompt) :]) else prompt + turns
    if any(prompt.strip() == turn["content"].strip() for turn in turns):
        return turns
    name = find_prompt_field(row)
    if row.is_mapped(name) and turns[-1]["role"] == "user":
        return [*turns[:-1], *to_messages(prompt)]
    if not _is_part_of_turns(prompt, to_messages(finalize_prompt(row, turns))):
        column = row.names[name][0]
        raise InvalidRowError(
            f"`{column}` differs from the user turn before the completion: map `prompt` to `{column}` to replace that "
            f"turn, `system` to `{column}` to keep both, or `{name}` to null"
        )
    return turns


def parse_prompt(row: Row, turns: list[Message] | None = None) -> Prompt:
    """Return the prompt of `row`. `turns` precede the completion in its own field, and often repeat the prompt."""
    if turns:
        has_prompt = row.get(row.find_field("prompt", "instruction")) is not None
        return finalize_prompt(row, _merge_prompt(row, _parse_prompt_fields(row) or "", turns) if has_prompt else turns)
    prompt = _parse_prompt_fields(row)
    if prompt is not None and "history" in row and (history := parse_history(row)):
        return finalize_prompt(row, history + to_messages(prompt))
    return finalize_prompt(row, prompt or "", can_prefill="prompt" in row)
