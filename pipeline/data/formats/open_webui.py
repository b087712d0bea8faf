"""The parser for Open WebUI's feedback export: a thumb on one message of a chat snapshot."""

import re

from pipeline.data.formats import values
from pipeline.data.formats.messages import add_reasoning, parse_completion
from pipeline.data.formats.prompts import finalize_prompt
from pipeline.data.formats.row import Row, get_nested_value
from pipeline.data.records import IgnoredRowError, InvalidRowError, RatedCompletion

_REASONING_BLOCK = re.compile(r'\s*<details type="reasoning"[^>]*>\s*<summary>[^<]*</summary>(.*?)</details>\s*', re.S)


def is_feedback(row: Row) -> bool:
    return isinstance(row.raw.get("data"), dict) and get_nested_value(row.raw, "meta.message_id") is not None


def _convert_reasoning(message: dict[str, object]) -> dict[str, object]:
    """Open WebUI stores a reasoning trace as a Markdown quote in a collapsible block."""
    content = message.get("content")
    if not isinstance(content, str) or not (match := _REASONING_BLOCK.match(content)):
        return message
    return message | {"content": add_reasoning(re.sub(r"(?m)^> ?", "", match[1]), content[match.end() :])}


def parse_feedback(row: Row) -> RatedCompletion:
    """A chat is a tree, since a completion can be regenerated. The prompt is the path to the rated message."""
    row.used |= {"data.rating": "label", "meta.message_id": "completion"}
    if (rating := get_nested_value(row.raw, "data.rating")) in (None, "", 0):
        raise IgnoredRowError("the completion is not rated")
    is_good = values.parse_boolean(rating, "data.rating")
    history = get_nested_value(row["snapshot"], "chat.chat.history.messages")
    unvisited = dict(values.parse_object(history, "snapshot"))
    path = []
    message_id = get_nested_value(row.raw, "meta.message_id")
    while message_id is not None:
        if (message := unvisited.pop(str(message_id), None)) is None:
            raise InvalidRowError("the snapshot lacks the rated message, or a message before it")
        path.append(values.parse_object(message, "snapshot"))
        message_id = path[-1].get("parentId")
    if any(message.get("files") for message in path):
        raise InvalidRowError("a message has an attached file")
    turns, completion = parse_completion(list(map(_convert_reasoning, reversed(path))), "snapshot")
    if system := get_nested_value(row["snapshot"], "chat.chat.params.system"):
        turns.insert(0, {"role": "system", "content": values.parse_text(system, "system")})
    return RatedCompletion(
        prompt=finalize_prompt(row, turns), completion=completion, score=float(is_good), good=is_good
    )
