"""Parsers for rows with at most one completion: prompts, demonstrations and rated completions."""

from collections.abc import Sequence

from pipeline.data import records
from pipeline.data.formats import values
from pipeline.data.formats.messages import add_reasoning, is_trained, parse_completion, parse_messages
from pipeline.data.formats.prompts import (
    finalize_prompt,
    find_prompt_field,
    is_open_conversation,
    parse_history,
    parse_prompt,
)
from pipeline.data.formats.row import Row, normalize_value
from pipeline.data.records import Demonstration, InvalidRowError, Prompt, RatedCompletion, Record


def build_demonstration(prompt: Prompt, completion: str, trained_turns: tuple[int, ...] = ()) -> Demonstration:
    if not completion.strip():
        raise InvalidRowError("the completion is empty")
    return Demonstration(prompt=prompt, completion=completion, trained_turns=trained_turns)


def uses_completion(row: Row) -> bool:
    """Next to `messages` that end with an assistant turn, a column such as `answer` is metadata unless it is mapped."""
    if "messages" not in row or row.is_mapped("completion") or is_open_conversation(row):
        return True
    return "prompt" in row and not row.is_mapped("messages")


def _find_completion_field(row: Row) -> str:
    if not uses_completion(row):
        return "text" if row.is_mapped("text") else "messages"
    is_prompt = "messages" in row and "completion" in row  # Then a mapping of `messages` selects only the prompt.
    return row.find_field("completion", "text") if is_prompt else row.find_field("completion", "messages", "text")


def parse_prompt_and_completion(row: Row) -> tuple[Prompt, str]:
    name = _find_completion_field(row)
    value = parse_messages(row[name], name) if name == "messages" else row[name]
    turns, completion = parse_completion(value, name)
    if name == "completion" and not turns and "messages" in row and find_prompt_field(row) == "messages":
        turns = parse_messages(row["messages"], "messages")
        turns = turns[:-1] if turns[-1]["role"] == "assistant" else []  # A mapped completion replaces the last turn.
    if reasoning := row.get("reasoning_content"):
        completion = add_reasoning(values.parse_text(reasoning, "reasoning_content"), completion)
    return parse_prompt(row, turns), completion


def _check_completion_is_trained(row: Row) -> None:
    value = row[_find_completion_field(row)]
    if not is_trained(value[-1] if isinstance(value, list) else value):
        raise records.IgnoredRowError("the completion is excluded from the loss")


def _list_trained_history_turns(row: Row, turns: list[records.Message]) -> tuple[int, ...]:
    """The tools that write `history` train on its assistant turns too."""
    if not (history := parse_history(row)):
        return ()
    offset = int(turns[0] != history[0] and turns[0]["role"] == "system")
    raw_turns = values.parse_list(row["history"], "history")
    untrained = {0} | {index for index, raw_turn in enumerate(raw_turns, offset) if not is_trained(raw_turn)}
    indexed_turns = enumerate(turns[: offset + len(history)])
    return tuple(index for index, turn in indexed_turns if turn["role"] == "assistant" and index not in untrained)


def parse_demonstration(row: Row) -> Demonstration:
    prompt, completion = parse_prompt_and_completion(row)
    _check_completion_is_trained(row)
    return build_demonstration(prompt, completion, _list_trained_history_turns(row, records.to_messages(prompt)))


def parse_conversation(row: Row) -> Demonstration:
    raw_turns = values.parse_objects(row["messages"], "messages")
    turns = parse_messages(raw_turns, "messages")
    trained_turns = []
    has_user_turn = False
    for index, (turn, raw_turn) in enumerate(zip(turns, raw_turns, strict=True)):
        has_user_turn |= turn["role"] == "user"
        if has_user_turn and turn["role"] == "assistant" and is_trained(raw_turn):
            trained_turns.append(index)
    if not trained_turns:
        raise InvalidRowError("the conversation has no assistant turn to train on")
    last_index = trained_turns.pop()
    is_prompt_mapped = row.is_mapped("prompt") or row.is_mapped("instruction")
    prompt = (parse_prompt if is_prompt_mapped else finalize_prompt)(row, turns[:last_index])
    offset = len(prompt) - last_index  # 1 if a system turn was prepended.
    return build_demonstration(prompt, turns[last_index]["content"], tuple(index + offset for index in trained_turns))


def _parse_binary_label(row: Row, fields: Sequence[str], has_rating: bool) -> bool | None:
    """All the columns of `fields` that hold a binary label must agree."""
    is_good = None
    if "label" in fields and "label" in row:
        label = row.get("label")
        is_good = values.to_boolean(label)
        if label is not None and is_good is None and not has_rating:  # Next to a rating, `label` may be a comment.
            reason = f"`{row.names['label'][0]}` is not a binary label. Map it to `score` or `rank`, map its `values` "
            reason += "to good and bad, or set `label` to null"
            raise (records.AmbiguousFormatError if isinstance(normalize_value(label), float) else InvalidRowError)(
                reason
            )
    elif "thumbs_down" in fields and "thumbs_down" in row:
        is_good = not values.parse_boolean(row.get("thumbs_down", False), "thumbs_down")
    if is_good is not None and "label" in fields and "label" in row:
        column, *synonyms = row.list_columns("label")
        conflicts = [name for name in synonyms if values.to_boolean(row.cells[name]) is (not is_good)]
        if is_good and "thumbs_down" in fields and values.to_boolean(row.get("thumbs_down")):
            conflicts += row.names["thumbs_down"]
        if conflicts:
            reason = f"the verdicts in `{column}` and `{conflicts[0]}` disagree. Map the column to use"
            raise records.AmbiguousFormatError(reason)
    return is_good


def parse_rated_completion(row: Row) -> RatedCompletion:
    fields = row.select_fields("score", "rank", "label", "thumbs_down")
    name = row.find_field("score", "rank")
    rating = row.get(name) if name in fields else None
    is_good = _parse_binary_label(row, fields, has_rating=rating is not None)
    is_word = isinstance(rating, bool) or (isinstance(rating, str) and not any(map(str.isdigit, rating)))
    if is_good is None and is_word and values.to_boolean(rating) is not None:
        is_good = values.to_boolean(rating)
        rating = None
    if is_good is None and rating is None:
        raise records.IgnoredRowError("the completion is not rated")
    sign = -1 if name == "rank" else 1
    score = float(bool(is_good)) if rating is None else sign * values.parse_number(rating, name)
    prompt, completion = parse_prompt_and_completion(row)
    if is_good:
        _check_completion_is_trained(row)
    if (group := values.parse_identifier(row, "group")) is None and row.is_mapped("group"):
        raise InvalidRowError("`group` is missing")
    labeler = values.parse_identifier(row, "labelled_by")
    return RatedCompletion(
        prompt=prompt,
        completion=completion,
        score=score,
        good=is_good,
        group=group and group.strip().removesuffix(".0"),
        labelled_by=labeler,
    )


def parse_prompt_record(row: Row) -> Record:
    if not row.is_mapped(find_prompt_field(row)) and "messages" in row and is_open_conversation(row):
        return Record(prompt=finalize_prompt(row, parse_messages(row["messages"], "messages")))
    if find_prompt_field(row) not in row:
        raise InvalidRowError("`prompt` is missing")
    return Record(prompt=parse_prompt(row))


def parse_text_prompt(row: Row) -> Record:
    return Record(prompt=values.parse_text(row["text"], "text"))
