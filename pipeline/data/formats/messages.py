"""Parsers for the turns of a conversation, as message objects or as a transcript in one string."""

import re
from collections.abc import Iterable
from itertools import cycle

from pipeline.data.formats.row import normalize_name
from pipeline.data.formats.values import parse_number, parse_objects, parse_text, to_boolean
from pipeline.data.reasoning import join_reasoning, split_reasoning
from pipeline.data.records import InvalidRowError, Message

# The turn markers of Anthropic's HH transcripts.
HH_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
HH_ASSISTANT_MARKER = "\n\nAssistant:"
_HELPSTEER_TURN = re.compile(r"(?:^|\n)<extra_id_[01]>(System|User|Assistant)(?:\n|\Z)")

_ROLES = dict.fromkeys(("system", "developer"), "system") | dict.fromkeys(("user", "human", "prompter"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant")
_LOSS_KEYS = ("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REASONING_PART_TYPES = ("reasoning", "reasoning_text", "thinking")


def add_reasoning(reasoning: str, completion: str) -> str:
    """A `completion` that already starts with a reasoning trace keeps its own."""
    parsed = split_reasoning(completion)
    return join_reasoning(reasoning, parsed.answer) if reasoning.strip() and not parsed.reasoning else completion


def _join_parts(parts: list[object]) -> tuple[str, str]:
    """Return the reasoning trace and the text of a list of content parts."""
    traces: list[str] = []
    texts: list[str] = []
    for part in parts:
        part_type = str(part.get("type") or "text") if isinstance(part, dict) else ""
        if not isinstance(part, dict) or not part_type.endswith(("text", *_REASONING_PART_TYPES)):
            raise InvalidRowError("a message has a part that is not text")
        # Arrow gives every part the keys of all the others, with null values.
        text = parse_text(
            next((part[key] for key in ("text", "value", part_type) if part.get(key) is not None), None), "text"
        )
        (traces if part_type in _REASONING_PART_TYPES else texts).append(text)
    return "\n\n".join(traces), "".join(texts)


def _parse_message(fields: dict[str, object]) -> Message:
    if "role" not in fields:
        fields = {normalize_name(name): value for name, value in fields.items()}
    role = _ROLES.get(str(fields.get("role") or fields.get("from")).strip().lower())
    if role is None or fields.get("tool_calls") or fields.get("function_call"):
        raise InvalidRowError("a turn is a tool call, or its role is not system, user or assistant")
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    reasoning, text = _join_parts(content) if isinstance(content, list) else ("", parse_text(content, "content"))
    if role != "assistant":
        return {"role": role, "content": text}
    for key in _REASONING_KEYS:
        if key in fields and not reasoning and isinstance(fields[key], str):
            reasoning = parse_text(fields[key], key)
    return {"role": role, "content": add_reasoning(reasoning, text) if reasoning else text}


def parse_messages(value: object, name: str) -> list[Message]:
    turns = [value] if isinstance(value, dict) else parse_objects(value, name)
    if not turns:
        raise InvalidRowError(f"`{name}` has no messages")
    return list(map(_parse_message, turns))


def is_trained(turn: object) -> bool:
    """False for a raw message that has zero or false under any of `_LOSS_KEYS`."""
    marks = {key: turn[key] for key in _LOSS_KEYS if turn.get(key) is not None} if isinstance(turn, dict) else {}
    return all(parse_number(mark, key) if to_boolean(mark) is None else to_boolean(mark) for key, mark in marks.items())


def parse_alternating_turns(texts: Iterable[object], name: str) -> list[Message]:
    roles = cycle(("user", "assistant"))
    return [{"role": next(roles), "content": parse_text(text, name)} for text in texts]


def parse_transcript(text: str, turn_marker: re.Pattern[str] = HH_TURN) -> list[Message]:
    """Text before the first `turn_marker` is a user turn."""
    opening, *parts = turn_marker.split(text)
    turns = [*([("user", opening)] if opening else []), *zip(parts[::2], parts[1::2], strict=True)]
    return [{"role": _ROLES[speaker.lower()], "content": content} for speaker, content in turns]


def parse_embedded_turns(prompt: str) -> list[Message] | None:
    """Return the turns of a `prompt` that is a transcript in Anthropic's or HelpSteer's markup."""
    if prompt.startswith("\n\nHuman:") and prompt.rstrip().endswith(HH_ASSISTANT_MARKER):
        return parse_transcript(prompt.rstrip().removesuffix(HH_ASSISTANT_MARKER))
    is_helpsteer = "<extra_id_" in prompt and _HELPSTEER_TURN.search(prompt)
    return parse_transcript(prompt, _HELPSTEER_TURN) if is_helpsteer else None


def parse_completion(value: object, name: str) -> tuple[list[Message], str]:
    """Return the preceding turns and the text of a completion that is given as a string or as messages."""
    if not isinstance(value, list | dict):
        return [], parse_text(value, name)
    *turns, last = parse_messages(value, name)
    if last["role"] != "assistant":
        raise InvalidRowError(f"`{name}` does not end with an assistant turn")
    return turns, last["content"]
