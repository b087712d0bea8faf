"""Parsers for rows that hold responses in a fixed order, and a verdict that names the better one."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, combinations

from pipeline.data.formats import values
from pipeline.data.formats.messages import parse_alternating_turns
from pipeline.data.formats.preferences import (
    BOTH_BAD,
    DIFFERENT_PROMPTS,
    RANKS_BY_VERDICT,
    build_ranking,
    parse_response_pair,
    rank_scores,
)
from pipeline.data.formats.prompts import finalize_prompt, parse_prompt
from pipeline.data.formats.row import Row, get_canonical_name, get_nested_value, normalize_name, normalize_value
from pipeline.data.limits import MAX_RESPONSES
from pipeline.data.readers.grid import is_blank
from pipeline.data.records import AmbiguousFormatError, IgnoredRowError, InvalidRowError, Preference, Prompt

ONE_HOT_FIELDS = ("winner_model_a", "winner_model_b", "winner_tie")
VERDICT_FIELDS = ("winner", "chosen", "label", "choice")
RESPONSE_PAIRS = {
    "response_a": "response_b",
    "response_1": "response_2",
    "response_0": "response_1",
    "conversation_a": "conversation_b",
}
_MAX_NAME_LENGTH = 500  # Keeps the text of a response out of the cache of `_resolve_name`.


@lru_cache(maxsize=256)
def _select_response_pair(fields: frozenset[str], mapped_fields: frozenset[str]) -> tuple[str, str]:
    pairs = [pair for pair in RESPONSE_PAIRS.items() if not mapped_fields.isdisjoint(pair)] or [*RESPONSE_PAIRS.items()]
    return next((pair for pair in pairs if fields.issuperset(pair)), pairs[0])


def find_response_pair(row: Row) -> tuple[str, str]:
    """Return the names of the two fields that hold the responses."""
    return _select_response_pair(row.fields, row.mapped_fields)


@lru_cache(maxsize=256)
def _resolve_name(text: str, response_columns: tuple[tuple[str, str], ...]) -> str | None:
    """A response is named by its field, its column, or the number in its field. `response_columns` pairs the two."""
    sides: dict[float | str, str] = {}
    for (field, column), side in zip(response_columns, "ab", strict=False):
        sides |= dict.fromkeys(map(normalize_value, (field, normalize_name(column), field[-1])), side)
    if isinstance(number := normalize_value(text), float):
        return sides.get(number)
    names = (normalize_name(text), get_canonical_name(text))
    return next((sides.get(name, name) for name in names if name in sides or name in RANKS_BY_VERDICT), None)


def _is_helpsteer3(row: Row) -> bool:
    """Its `context` is a conversation. In other files with these column names, it holds retrieved passages."""
    context = row.raw.get("context")
    return "response1" in row.raw and isinstance(context, list) and get_nested_value(context, "0.role") is not None


def resolve_verdict(row: Row, column: str, value: object, responses: Sequence[str] = ()) -> str | None:
    """Return the key of `RANKS_BY_VERDICT` that `value`, from `column`, stands for, or None if there is none."""
    if column == "overall_preference" and _is_helpsteer3(row) and isinstance(number := normalize_value(value), float):
        return "a" if number < 0 else "b" if number > 0 else "tie"  # HelpSteer3's scale, from -3 to 3.
    pair = find_response_pair(row)
    response_columns = tuple((field, row.names[field][0]) for field in pair) if row.fields.issuperset(pair) else ()
    verdict = _resolve_name(str(value)[:_MAX_NAME_LENGTH], response_columns)
    if not verdict and (models := [side for side in "ab" if row.cells.get(f"model_{side}") == value]):
        verdict = models[0] if len(models) == 1 and isinstance(value, str) else None
    if isinstance(value, str) and value in responses:
        side = "ab"[responses.index(value)]
        if verdict and RANKS_BY_VERDICT[verdict] != RANKS_BY_VERDICT[side]:
            raise InvalidRowError(f"`{column}` is the text of one response and the name of another verdict")
        return side
    return verdict


def _parse_verdict(row: Row, name: str, value: object, responses: Sequence[str]) -> str:
    column = row.names[name][0]
    if verdict := resolve_verdict(row, column, value, () if name in row.value_maps else responses):
        return verdict
    if isinstance(value, list) or isinstance(normalize_value(value), float):
        raise AmbiguousFormatError(f"`{column}` is {value}, which could mean either response")
    raise InvalidRowError(f"`{column}` is not A, B, tie or both_bad")


def _parse_one_hot_verdict(row: Row) -> str:
    wins = [values.parse_boolean(row.get(name, 0), name) for name in ONE_HOT_FIELDS]
    if sum(wins) != 1:
        raise InvalidRowError("the row needs exactly one verdict")
    return ("a", "b", "tie")[wins.index(True)]


def _read_verdict(row: Row, responses: Sequence[str]) -> str:
    """Return the verdict of `row`. Unless one is mapped, all the columns that hold a verdict must agree."""
    selected = row.fields.intersection(row.select_fields(*VERDICT_FIELDS, *ONE_HOT_FIELDS))
    has_one_hot = not selected.isdisjoint(ONE_HOT_FIELDS)
    fields = [name for name in VERDICT_FIELDS if name in selected]
    verdicts = {}
    if fields and (fields[0] == "winner" or not has_one_hot) and (value := row.get(fields[0])) is not None:
        verdicts[row.names[fields[0]][0]] = _parse_verdict(row, fields[0], value, responses)
    if has_one_hot:
        verdicts["winner_model_*"] = _parse_one_hot_verdict(row)
    if not verdicts:
        raise IgnoredRowError("no winner is marked")
    first_column, verdict = next(iter(verdicts.items()))
    for name in fields:
        for column in row.list_columns(name):
            if column not in verdicts and not is_blank(cell := row.cells[column]):
                with suppress(InvalidRowError, AmbiguousFormatError):  # A `label` may hold anything else.
                    verdicts[column] = resolve_verdict(row, column, row.map_value(cell, name), responses) or verdict
    for column, other in verdicts.items():
        if RANKS_BY_VERDICT[other] != RANKS_BY_VERDICT[verdict]:
            reason = f"the verdicts in `{first_column}` and `{column}` disagree"
            raise AmbiguousFormatError(f"{reason}. Map `winner` to the column to use, or hide the other")
    return verdict


def _build_pair(row: Row, prompt: Prompt, responses: Sequence[str], verdict: str) -> Preference:
    return build_ranking(row, prompt, responses, RANKS_BY_VERDICT[verdict], all_bad=verdict in BOTH_BAD)


def _read_conversation(row: Row, name: str) -> object:
    """In a vote on a conversation, `turn` counts the assistant turns up to the one that was judged."""
    value = row[name]
    if not isinstance(value, list) or len(value) < 4 or row.get("turn") is None:
        return value
    turn = values.parse_number(row["turn"], "turn")
    if turn < 1:
        raise AmbiguousFormatError(f"`turn` is {turn:g}, but counts from 1. Renumber it in `values`, or map it to null")
    turn_count = int(turn) * 2
    return value[: turn_count + len(value) % 2]  # An odd length means a system turn.


def parse_side_by_side(row: Row) -> Preference:
    conversations = {name: _read_conversation(row, name) for name in find_response_pair(row)}
    # Votes on later turns can be most of a valid file, and usually follow different first responses.
    turns, responses = parse_response_pair(conversations, IgnoredRowError if "turn" in row else InvalidRowError)
    return _build_pair(row, parse_prompt(row, turns), responses, _read_verdict(row, responses))


def has_one_hot_verdict(row: Row) -> bool:
    """The columns identify the Arena CSV format even if a mapping hides them."""
    return "winner_model_a" in row or "winner_model_a" in row.raw


def parse_arena_csv(row: Row) -> Preference:
    """Each cell lists one speaker's turns. A multi-turn vote is a preference only if just the last turns differ."""
    names = ("prompt", "response_a", "response_b")
    is_plain_text = any(
        not isinstance(row[name], list) and not str(row[name]).lstrip().startswith("[") for name in names
    )
    prompts, first, second = ([row[name]] if is_plain_text else values.parse_list(row[name], name) for name in names)
    if not len(prompts) == len(first) == len(second) > 0:
        raise InvalidRowError("the row needs two responses to each user turn")
    if first[:-1] != second[:-1]:
        raise InvalidRowError(DIFFERENT_PROMPTS)
    turns = parse_alternating_turns([*chain(*zip(prompts, first, strict=True))][:-1], "prompt")
    responses = [values.parse_text(side[-1], "a response") for side in (first, second)]
    return _build_pair(row, finalize_prompt(row, turns), responses, _read_verdict(row, responses))


def parse_verdict_vector(row: Row) -> list[Preference]:
    """`winner` has a verdict for each pair of `responses`, in the order (1, 2), (1, 3), ..., (2, 3), ...

    Verdicts that no ranking satisfies, as in a cycle, yield one preference per pair.
    """
    cells = values.parse_list(row["responses"], "responses")
    responses = [values.parse_text(cell, "a response") for cell in cells if cell is not None]
    if (winner := row.get("winner")) is None:
        raise IgnoredRowError("no winner is marked")
    if isinstance(winner, str) and winner.lstrip().startswith("["):
        winner = row.map_value(values.parse_list(winner, "winner"), "winner")
    items = winner if isinstance(winner, list) else [winner]
    if len(items) != len(responses) * (len(responses) - 1) // 2 or len(responses) > MAX_RESPONSES:
        raise InvalidRowError(f"`winner` needs one verdict for each pair of at most {MAX_RESPONSES} responses")
    verdicts = {
        pair: _parse_verdict(row, "winner", item, ())
        for pair, item in zip(combinations(range(len(responses)), 2), items, strict=True)
        if item is not None
    }
    if not verdicts:
        raise IgnoredRowError("no winner is marked")
    win_counts = [0] * len(responses)
    for (first, second), verdict in verdicts.items():
        win_counts[first] += RANKS_BY_VERDICT[verdict][1] - 1
        win_counts[second] += RANKS_BY_VERDICT[verdict][0] - 1
    prompt = parse_prompt(row)
    is_ranking = len(verdicts) == len(items) and all(
        tuple(rank_scores([win_counts[index] for index in pair])) == RANKS_BY_VERDICT[verdict]
        for pair, verdict in verdicts.items()
    )
    if is_ranking:
        all_bad = all(verdict in BOTH_BAD for verdict in verdicts.values())
        return [build_ranking(row, prompt, responses, rank_scores(win_counts), all_bad)]
    pairs = [([responses[index] for index in pair], verdict) for pair, verdict in verdicts.items()]
    distinct_pairs = [(texts, verdict) for texts, verdict in pairs if texts[0] != texts[1]]
    return [_build_pair(row, prompt, texts, verdict) for texts, verdict in distinct_pairs or pairs]
