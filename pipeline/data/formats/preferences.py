"""Parsers for rows that rank several responses to one prompt."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from pipeline.data.formats import values
from pipeline.data.formats.completions import parse_prompt_and_completion
from pipeline.data.formats.messages import (
    HH_ASSISTANT_MARKER,
    HH_TURN,
    parse_completion,
    parse_messages,
    parse_transcript,
)
from pipeline.data.formats.prompts import finalize_prompt, parse_prompt
from pipeline.data.formats.row import Row, normalize_name
from pipeline.data.limits import MAX_RESPONSES
from pipeline.data.readers.grid import is_blank, parse_cell
from pipeline.data.records import AmbiguousFormatError, IgnoredRowError, InvalidRowError, Message, Preference, Prompt

DIFFERENT_PROMPTS = "the two conversations differ before the last response"

_FIRST_WINS = (1, 2)
_SECOND_WINS = (2, 1)
_TIE = (1, 1)
BOTH_BAD = ("tie_(bothbad)", "both_bad", "bothbad", "neither")
RANKS_BY_VERDICT = dict.fromkeys(("tie", "draw", "equal", "same", "both", "both_good", *BOTH_BAD), _TIE)
RANKS_BY_VERDICT |= dict.fromkeys(("a", "model_a", "response_a", "response_1", "first", "a_winner"), _FIRST_WINS)
RANKS_BY_VERDICT |= dict.fromkeys(("b", "model_b", "response_b", "response_2", "second", "b_winner"), _SECOND_WINS)


def is_loser_name(name: str) -> bool:
    """Whether a column or question called `name` selects the worse response."""
    return bool(re.search(r"(?<![a-z])(worse|worst|loser|loses|losing|lost|rejected)(?![a-z])", name.lower()))


def rank_scores(scores: Sequence[float]) -> list[int]:
    """Return dense ranks: the highest score has rank 1, and equal scores have equal ranks."""
    ranks_by_score = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True), 1)}
    return [ranks_by_score[score] for score in scores]


def validate_preference(preference: Preference) -> Preference:
    responses = preference.responses
    if len(responses) != len(preference.ranks):
        raise InvalidRowError("the responses and their ranks differ in length")
    if len(responses) > MAX_RESPONSES:
        raise InvalidRowError(f"the ranking is over the limit of {MAX_RESPONSES} responses")
    if len(set(responses)) < 2:
        raise InvalidRowError("the responses are all the same" if len(responses) > 1 else "there is no second response")
    # An empty winner is usually an unfilled cell, and would train the policy to generate nothing.
    best_rank = min(preference.ranks)
    if not any(text.strip() for text, rank in zip(responses, preference.ranks, strict=True) if rank == best_rank):
        raise InvalidRowError("the winning response is empty")
    return preference


def build_ranking(
    row: Row, prompt: Prompt, responses: Sequence[object], ranks: Sequence[int] = _FIRST_WINS, all_bad: bool = False
) -> Preference:
    preference = Preference(
        prompt=prompt,
        responses=[values.parse_text(response, "a response") for response in responses],
        ranks=list(ranks),
        all_bad=all_bad or ("all_bad" in row and values.parse_boolean(row.get("all_bad", False), "all_bad")),
        margin=values.parse_number(row.get("margin", 0.0), "margin") if "margin" in row else 0.0,
        annotator=row.annotator or values.parse_identifier(row, "annotator"),
        labelled_by=values.parse_identifier(row, "labelled_by"),
    )
    return validate_preference(preference)


def parse_response_pair(
    values_by_field: Mapping[str, object], mismatch_error: type[InvalidRowError] = InvalidRowError
) -> tuple[list[Message], list[str]]:
    """Return the turns that precede both responses, and the two responses."""
    (first_turns, first), (second_turns, second) = map(parse_completion, values_by_field.values(), values_by_field)
    if first_turns != second_turns:
        raise mismatch_error(DIFFERENT_PROMPTS)
    return first_turns, [first, second]


def _read_response_pair(row: Row, *names: str) -> tuple[list[Message], list[str]]:
    return parse_response_pair({name: row[name] for name in names})


def parse_ranking(row: Row) -> Preference:
    name = row.find_field("ranks", "scores")
    items = values.parse_list(row[name], name)
    responses = values.parse_list(row["responses"], "responses")
    if isinstance(row.columns.get("responses"), tuple) and len(responses) == len(items):
        # A row can have fewer responses than the table has columns for.
        filled = [pair for pair in zip(responses, items, strict=True) if not all(map(is_blank, pair))]
        responses = [response for response, _ in filled]
        items = [item for _, item in filled]
    numbers = [values.parse_number(item, name) for item in items]
    if name == "ranks" and not all(number.is_integer() and 0 <= number < 2**31 for number in numbers):
        raise InvalidRowError("`ranks` is not a list of non-negative integers")
    ranks = list(map(int, numbers)) if name == "ranks" else rank_scores(numbers)
    return build_ranking(row, parse_prompt(row), responses, ranks)


def parse_pair(row: Row) -> Preference:
    turns, responses = _read_response_pair(row, "chosen", "rejected")
    if responses[0] != responses[1] and all(response in row.raw for response in responses):
        raise AmbiguousFormatError("`chosen` and `rejected` name other columns. Map `response_a` and `response_b`")
    is_contradicted = responses[0] != responses[1] and (row.get_cell("winner") or None) in ("rejected", responses[1])
    if is_contradicted and not row.is_mapped("chosen"):
        reason = f"the verdicts in `{row.names['winner'][0]}` and `chosen` disagree"
        raise AmbiguousFormatError(f"{reason}. Map `response_a` and `response_b` to use the former, or hide it")
    return build_ranking(row, parse_prompt(row, turns), responses)


def is_transcript(row: Row) -> bool:
    chosen = row.get_cell("chosen")
    prompt = row.get_cell("prompt") or ""
    if not isinstance(prompt, str) or not isinstance(chosen, str):
        return False
    if prompt.strip():
        return bool(HH_TURN.match(prompt)) and prompt.rstrip().endswith(HH_ASSISTANT_MARKER)
    return bool(HH_TURN.match(chosen))


def parse_transcript_pair(row: Row) -> Preference:
    """The responses follow the last `Assistant:` of the common prefix. A response may contain that marker as text."""
    prefix = str(row.get("prompt", ""))
    texts = [prefix + values.parse_text(row[name], name).removeprefix(prefix) for name in ("chosen", "rejected")]
    prompt, marker, _ = os.path.commonprefix(texts).rpartition(HH_ASSISTANT_MARKER)  # noqa: RUF071 (not paths)
    responses = [text[len(prompt + marker) :].removeprefix(" ") for text in texts]
    if not prompt and "\n\n" not in texts[0]:
        raise InvalidRowError("the turns of a transcript need a blank line between them")
    if not prompt or any("\n\nHuman:" in response for response in responses):
        raise InvalidRowError(DIFFERENT_PROMPTS)
    turns = parse_transcript(values.parse_text(prompt, "prompt"))
    return build_ranking(row, finalize_prompt(row, turns), responses)


def parse_openai(row: Row) -> Preference:
    request = row["input"]
    turns, responses = _read_response_pair(row, "preferred_output", "non_preferred_output")
    messages = parse_messages(request.get("messages") if isinstance(request, dict) else request, "input")
    return build_ranking(row, finalize_prompt(row, messages + turns), responses)


def has_rejected_response(row: Row) -> bool:
    """Next to a single completion, an unmapped column named exactly `rejected` may be a boolean label."""
    return "rejected" in row.columns or normalize_name(row.names["rejected"][0]) != "rejected"


def parse_ms_swift(row: Row) -> Preference:
    prompt, chosen = parse_prompt_and_completion(row)
    turns, rejected = parse_completion(row["rejected"], "rejected")
    if turns and finalize_prompt(row, turns) != prompt:
        raise InvalidRowError(DIFFERENT_PROMPTS)
    return build_ranking(row, prompt, [chosen, rejected])


def parse_scored_pair(row: Row) -> Preference:
    turns, responses = _read_response_pair(row, "response_a", "response_b")
    scores = [values.parse_number(row[name], name) for name in ("score_a", "score_b")]
    return build_ranking(row, parse_prompt(row, turns), responses, rank_scores(scores))


def parse_shp(row: Row) -> Preference:
    ranks = _FIRST_WINS if values.parse_boolean(row["labels"], "labels") else _SECOND_WINS
    prompt = values.parse_text(row["prompt" if row.is_mapped("prompt") else "history"], "history")
    return build_ranking(row, prompt, [row["human_ref_a"], row["human_ref_b"]], ranks)


def parse_summary_choice(row: Row) -> Preference:
    """`choice` is the index of the better summary."""
    info = values.parse_object(row["info"], "info")
    parts = [info.get("title") or "", info.get("post") or info.get("article"), "TL;DR:"]
    parts = [row["prompt"]] if row.is_mapped("prompt") else parts
    prompt = "\n\n".join(values.parse_text(part, "info.post") for part in parts if part != "")
    responses = [summary.get("text") for summary in values.parse_objects(row["summaries"], "summaries")]
    ranks = _SECOND_WINS if values.parse_boolean(row["choice"], "choice") else _FIRST_WINS
    return build_ranking(row, prompt, responses, ranks)


def parse_ultrafeedback(row: Row) -> Preference:
    """Rank responses by mean rating. A rating is a string, and is "N/A" where an aspect does not apply."""
    responses = []
    scores = []
    for completion in values.parse_objects(row["completions"], "completions"):
        annotations = completion.get("annotations")
        aspects = annotations.values() if isinstance(annotations, dict) else ()
        ratings = [str(aspect.get("Rating")) for aspect in aspects if isinstance(aspect, dict)]
        if numbers := [float(rating) for rating in ratings if re.fullmatch(r"\d+(\.\d+)?", rating)]:
            responses.append(completion.get("response"))
            scores.append(fmean(numbers))
    return build_ranking(row, parse_prompt(row), responses, rank_scores(scores))


def has_ranked_answers(row: Row) -> bool:
    answers = row.get_cell("answers")
    answers = parse_cell(answers, "answers") if isinstance(answers, str) and "rank" in answers else answers
    return isinstance(answers, list) and any(isinstance(answer, dict) and "rank" in answer for answer in answers)


def parse_nectar(row: Row) -> Preference:
    answers = values.parse_objects(row["answers"], "answers")
    ranks = rank_scores([-values.parse_number(answer.get("rank"), "rank") for answer in answers])
    return build_ranking(row, parse_prompt(row), [answer.get("answer") for answer in answers], ranks)


def _walk_message_tree(row: Row, node: dict[str, object], previous_turns: list[Message]) -> Iterator[Preference]:
    turns = previous_turns + parse_messages({"role": node.get("role"), "content": node.get("text")}, "prompt")
    children = values.parse_objects(node.get("replies") or [], "replies")
    children = [child for child in children if not child.get("deleted")]
    ranked = [child for child in children if child.get("rank") is not None]
    responses = [child.get("text") for child in ranked]
    if turns[-1]["role"] == "user" and len(set(map(str, responses))) > 1:
        ranks = rank_scores([-values.parse_number(child["rank"], "rank") for child in ranked])
        yield build_ranking(row, turns, responses, ranks)
    for child in children:
        yield from _walk_message_tree(row, child, turns)


def parse_message_tree(row: Row) -> list[Preference]:
    """Return a ranking for each user turn with two or more ranked responses. In OASST, rank 0 is best."""
    if not (rankings := list(_walk_message_tree(row, values.parse_object(row["prompt"], "prompt"), []))):
        raise IgnoredRowError("the tree has no ranked responses")
    return rankings
