"""The records that each schema yields, and the rows and files that are rejected."""

import re

import pytest
from helpers import build_assistant_turn, build_pair, build_user_turn, list_records, load_table

from pipeline import UserError
from pipeline.data.records import Demonstration, Preference, Record

TURNS = [build_user_turn("Hi"), build_assistant_turn("Hello"), build_user_turn("A fruit?")]
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: A fruit?\n\nAssistant: "
SYSTEM = {"role": "system", "content": "Be kind."}
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}, {"from": "human", "value": "A fruit?"}]
TASK = {"prompt": "Hi", "answer1": "a", "answer2": "b"}
VALID_ROW = {"prompt": "p", "chosen": "yes", "rejected": "no"}


def build_demonstration(prompt, completion, *trained_turns):
    return Demonstration(prompt=prompt, completion=completion, trained_turns=trained_turns)


def build_ranking(prompt, responses, ranks, **fields):
    return Preference(prompt=prompt, responses=list(responses), ranks=ranks, **fields)


def build_arena_row(winner):
    sides = {f"conversation_{side}": [build_user_turn("Hi"), build_assistant_turn(side)] for side in "ab"}
    return {**sides, "model_a": "x", "model_b": "y", "winner": winner}


def build_rated_response(response, *ratings):
    return {"response": response, "annotations": {str(i): {"Rating": rating} for i, rating in enumerate(ratings)}}


def build_node(role, text, rank=None, *children, **fields):
    return {"role": role, "text": text, "rank": rank, "replies": list(children), **fields}


def build_studio_task(value, data=TASK, name="pick", to_name="answer1", **fields):
    return {
        "data": data,
        "annotations": [{"result": [{"from_name": name, "to_name": to_name, "value": value}], **fields}],
    }


def build_argilla_record(value):
    return {"fields": TASK, "responses": {"q": [{"value": value, "user_id": "u"}]}, "suggestions": {"q": {"value": 1}}}


@pytest.mark.parametrize(
    ("row", "record"),
    [
        ({"prompt": "Hi", "answer_id": 4}, Record(prompt="Hi", columns={"answer_id": 4})),
        ({"messages": TURNS}, Record(prompt=TURNS, columns={"messages": TURNS})),
        ({"prompt": HH}, Record(prompt=TURNS)),
        ({"prompt": "Hi", "context": "secret"}, Record(prompt="Hi", columns={"context": "secret"})),
        (
            {"messages": [build_user_turn("Hi"), build_assistant_turn("It is 4")], "answer": "4"},
            build_demonstration([build_user_turn("Hi")], "It is 4"),
        ),
        (
            {"messages": [TURNS[0], {**TURNS[1], "loss": False}, TURNS[2], build_assistant_turn("Fig")]},
            build_demonstration(TURNS, "Fig"),
        ),
        ({"prompt": "A fruit?", "messages": TURNS, "chosen": "a", "rejected": "b"}, build_pair(TURNS, "a", "b")),
        ({"text": " Once upon"}, build_demonstration("", " Once upon")),
        ({"prompt": "a ", "completion": " b "}, build_demonstration("a ", " b ")),
        ({" Question": "Hi", "ANSWER": "Hello"}, build_demonstration("Hi", "Hello")),
        ({"prompt": TURNS, "completion": [build_assistant_turn("Fig")]}, build_demonstration(TURNS, "Fig")),
        ({"messages": [*TURNS, build_assistant_turn("Fig")]}, build_demonstration(TURNS, "Fig", 1)),
        (
            {"messages": [TURNS[0], {**TURNS[1], "weight": 0}, TURNS[2], build_assistant_turn("Fig")]},
            build_demonstration(TURNS, "Fig"),
        ),
        (
            {
                "messages": [
                    build_user_turn([{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]),
                    build_assistant_turn("Yo"),
                ]
            },
            build_demonstration([build_user_turn("Hi")], "Yo"),
        ),
        (
            {"system": "Be kind.", "conversations": [*SHAREGPT, {"from": "gpt", "value": "Fig"}]},
            build_demonstration([SYSTEM, *TURNS], "Fig", 2),
        ),
        ({"instruction": "Sum up.", "context": "Text", "response": "T"}, build_demonstration("Sum up.\n\nText", "T")),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, build_demonstration("Hi", "Hello")),
        (
            {"instruction": "A fruit?", "output": "Fig", "system": "Be kind.", "history": [["Hi", "Hello"]]},
            build_demonstration([SYSTEM, *TURNS], "Fig", 2),
        ),
        ({"prompt": "Hi", "chosen": "a", "rejected": "", "margin": 2}, build_pair("Hi", "a", "", margin=2)),
        ({"id": "q-1", "chosen": "The soup", "rejected": "The sound"}, build_pair("", "The soup", "The sound")),
        (
            {"system": "Be kind.", "question": "Hi", "chosen": "a", "rejected": "b"},
            build_pair([SYSTEM, build_user_turn("Hi")], "a", "b"),
        ),
        (
            {
                "prompt": "Hi",
                **{
                    name: [build_user_turn("Hi"), build_assistant_turn(name[0])]
                    for name in ("chosen", "rejected", "messages")
                },
            },
            build_pair([build_user_turn("Hi")], "c", "r"),
        ),
        (
            {"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "a"}, "rejected": build_assistant_turn("b")},
            build_pair(TURNS, "a", "b"),
        ),
        ({"chosen": HH + "Fig, or plum.", "rejected": HH + "Fig"}, build_pair(TURNS, "Fig, or plum.", "Fig")),
        ({"chosen": HH + "Fig\n\nAssistant: Plum", "rejected": HH}, build_pair(TURNS, "Fig\n\nAssistant: Plum", "")),
        ({"prompt": HH.rstrip(), "chosen": " Fig", "rejected": " Fir"}, build_pair(TURNS, "Fig", "Fir")),
        (
            {
                "input": {"messages": TURNS},
                "preferred_output": [build_assistant_turn("a")],
                "non_preferred_output": [build_assistant_turn("b")],
            },
            build_pair(TURNS, "a", "b"),
        ),
        ({"messages": [*TURNS, build_assistant_turn("a")], "rejected_response": "b"}, build_pair(TURNS, "a", "b")),
        (
            {"prompt": "Hi", "responses": list("abc"), "ranks": ["2", 1, 2.0], "all_bad": True, "labelled_by": "m"},
            build_ranking("Hi", "abc", [2, 1, 2], all_bad=True, labelled_by="m"),
        ),
        ({"prompt": "Hi", "responses": list("abc"), "scores": [1, 9, 5]}, build_ranking("Hi", "abc", [3, 1, 2])),
        ({"history": "Hi", "human_ref_A": "a", "human_ref_B": "b", "labels": 1}, build_pair("Hi", "a", "b")),
        ({"history": "Hi", "human_ref_A": "a", "human_ref_B": "b", "labels": 0}, build_pair("Hi", "a", "b", (2, 1))),
        (
            {"info": {"title": "T", "post": "P"}, "summaries": [{"text": " a"}, {"text": " b"}], "choice": 1},
            build_pair("T\n\nP\n\nTL;DR:", " a", " b", (2, 1)),
        ),
        (build_arena_row("model_b"), build_pair([build_user_turn("Hi")], "a", "b", (2, 1))),
        (build_arena_row("tie"), build_pair([build_user_turn("Hi")], "a", "b", (1, 1))),
        (build_arena_row("tie (bothbad)"), build_pair([build_user_turn("Hi")], "a", "b", (1, 1), all_bad=True)),
        (
            {"prompt": '["Hi"]', "response_a": '["a"]', "response_b": '["b"]'}
            | {"winner_model_a": "0", "winner_model_b": "1", "winner_tie": "0"},
            build_pair([build_user_turn("Hi")], "a", "b", (2, 1)),
        ),
        (
            {"prompt": "Hi", "Answer A": "x", "Answer B": "y", "chosen": "B", "rejected": "A"},
            build_pair("Hi", "x", "y", (2, 1)),
        ),
        ({**TASK, "winner": 1}, build_pair("Hi", "a", "b")),
        (
            {
                "instruction": "Hi",
                "completions": [
                    build_rated_response("a", "3", "4"),
                    build_rated_response("b", "4", "N/A"),
                    build_rated_response("c"),
                ],
            },
            build_pair("Hi", "a", "b", (2, 1)),
        ),
        (build_studio_task({"selected": "right"}, completed_by=7), build_pair("Hi", "a", "b", (2, 1), annotator="7")),
        (build_studio_task({"selected": "right"}, to_name="answer2"), build_pair("Hi", "a", "b")),
        (
            build_studio_task(
                {"ranker": {"pick": [2, 1]}}, {"prompt": "Hi", "items": [{"id": i, "body": f"r{i}"} for i in (1, 2)]}
            ),
            build_pair("Hi", "r2", "r1"),
        ),
        (build_argilla_record(["answer2", "answer1"]), build_pair("Hi", "b", "a", annotator="u")),
        (
            build_argilla_record([{"value": "answer1", "rank": 2}, {"value": "answer2", "rank": 1}]),
            build_pair("Hi", "a", "b", (2, 1), annotator="u"),
        ),
        (build_argilla_record("answer2"), build_pair("Hi", "a", "b", (2, 1), annotator="u")),
    ],
)
def test_a_row_in_every_schema_parses_to_the_expected_record(row, record):
    assert list_records([row]) == [record]


def test_a_message_tree_yields_one_ranking_per_user_turn_with_ranked_responses():
    follow_up = build_node(
        "prompter", "A fruit?", None, build_node("assistant", "Fig", 0), build_node("assistant", "Fir", 1)
    )
    children = [
        build_node("assistant", "Go", 1),
        build_node("assistant", "Hello", 0, follow_up),
        build_node("assistant", "Unranked"),
    ]
    root = build_node("prompter", "Hi", None, *children, build_node("assistant", "Spam", 2, deleted=True))
    expected = [build_pair(TURNS[:1], "Go", "Hello", (2, 1)), build_pair(TURNS, "Fig", "Fir")]
    assert list_records([{"message_tree_id": "t", "prompt": root}]) == expected


def test_canceled_tasks_drafts_predictions_and_suggestions_are_skipped():
    predicted = {"data": TASK, "annotations": [], "predictions": build_studio_task({"selected": "left"})["annotations"]}
    table = load_table(
        [
            build_studio_task({"selected": "left"}, was_cancelled=True),
            predicted,
            build_studio_task({"selected": "right"}),
        ]
    )
    assert list(table) == [build_pair("Hi", "a", "b", (2, 1))]
    assert table.reports[0].skipped == 2

    responses = {"q.responses": ["answer1", "answer2", "answer1"], "q.responses.users": ["t", "u", "v"]}
    flat = {**TASK, **responses, "q.responses.status": ["draft", "submitted", "discarded"]}
    table = load_table([flat, {**TASK, "q.suggestion": "answer1"}])
    assert list(table) == [build_pair("Hi", "a", "b", (2, 1), annotator="u")]
    assert table.reports[0].skipped == 3


def test_two_verdicts_need_a_mapping_and_a_comment_is_not_a_verdict():
    helpful, safer = (
        build_studio_task({"selected": side}, name=name) for name, side in (("helpful", "left"), ("safer", "right"))
    )
    helpful["annotations"][0]["result"] += safer["annotations"][0]["result"]
    with pytest.raises(UserError, match="helpful, safer"):
        load_table([helpful])
    assert list_records([helpful], columns={"winner": "helpful"}) == [build_pair("Hi", "a", "b")]
    safer["annotations"][0]["result"].append({"from_name": "why", "value": {"text": ["It is kinder."]}})
    assert list_records([safer]) == [build_pair("Hi", "a", "b", (2, 1))]


def test_demonstrations_are_selected_from_all_ratings_of_a_prompt():
    scored = [{"prompt": "p", "response": str(i), "rating": i, "feedback": "Too long"} for i in range(40)]
    assert list_records(scored, Demonstration) == [build_demonstration("p", "39")]
    votes = [{"prompt": "p", "response": completion, "thumbs_down": i > 1} for i, completion in enumerate("abaa")]
    assert list_records(votes, Demonstration) == [build_demonstration("p", "b")]


def test_scores_become_rankings_within_a_prompt():
    scored = [("p", "a", "2"), ("q", "a", 1), ("p ", "b", "4,5"), ("alone", "a", 5), ("q", "b", 1), ("p", "a", 9)]
    rows = [{"prompt": prompt, "response": completion, "score": score} for prompt, completion, score in scored]
    table = load_table(rows)
    assert list(table) == [build_pair("p", "a", "b"), build_pair("q", "a", "b", (1, 1))]  # a's mean is 5.5
    assert table.reports[0].skips == {"no other completion of its prompt is rated": ["row 4"]}
    assert list_records(rows, Demonstration) == [build_demonstration("p", "a")]
    by_rank = [{"prompt": "p", "response": completion, "rank": rank} for completion, rank in (("a", 2), ("b", 1))]
    assert list_records(by_rank) == [build_pair("p", "a", "b", (2, 1))]


@pytest.mark.parametrize(("up", "down"), [(True, False), ("1", "0"), ("Thumbs up", "\U0001f44e"), (1, -1)])
def test_a_negative_label_never_becomes_a_demonstration(up, down):
    votes = [("p", "a", down), ("p", "b", up), ("q", "c", down), ("r", "d", down), ("r", "e", down), ("s", "f", up)]
    rows = [
        {"messages": [build_user_turn(prompt), build_assistant_turn(completion)], "label": label}
        for prompt, completion, label in votes
    ]
    assert [record.completion for record in list_records(rows, Demonstration)] == ["b", "f"]
    expected = [
        build_pair([build_user_turn("p")], "a", "b", (2, 1)),
        build_pair([build_user_turn("r")], "d", "e", (1, 1), all_bad=True),
    ]
    assert list_records(rows) == expected


def test_a_labeled_row_after_the_schema_sample_is_not_a_demonstration():
    rows = [{"prompt": "p", "completion": str(i)} for i in range(300)]
    assert len(load_table([*rows, {"prompt": "p", "completion": "wrong", "label": False}])) == 300


def test_a_large_group_is_split_into_rankings_with_both_high_and_low_scores():
    records = list_records([{"text": str(i), "label": i < 50} for i in range(100)])
    assert sorted(int(completion) for record in records for completion in record.responses) == list(range(100))
    for record in records:
        assert len(record.ranks) <= 16
        assert set(record.ranks) == {1, 2}
        assert record.ranks == [1 if int(completion) < 50 else 2 for completion in record.responses]


def test_completions_and_labels_in_a_prompt_file_are_only_columns():
    row = {"question": "2+2?", "answer": 4, "label": "sums"}
    assert list_records([row], Record) == [Record(prompt="2+2?", columns=row)]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**VALID_ROW, "rejected": "yes"}, "the responses are all the same"),
        ({**VALID_ROW, "rejected": None}, "`rejected` is missing"),
        ({**VALID_ROW, "rejected": float("nan")}, "`rejected` is missing"),
        ({**VALID_ROW, "prompt": None}, "`prompt` is missing"),
        ({"chosen": "a", "rejected": "b"}, "`prompt` is missing"),
        ({**VALID_ROW, "chosen": ""}, "the winning response is empty"),
        ({**VALID_ROW, "chosen": True}, "`chosen` is not text"),
        ({**VALID_ROW, "margin": "1,000"}, "`margin` is not a number"),
        ({**VALID_ROW, "prompt": "a\ud83d"}, "`prompt` holds half of a Unicode surrogate pair"),
        ({**VALID_ROW, "prompt": [{"role": "tool", "content": "x"}]}, "a turn is a tool call"),
        ({**VALID_ROW, "prompt": [build_user_turn([{"type": "image_url"}])]}, "a message has a part that is not text"),
        ({"prompt": "a", "responses": ["b", "c"], "ranks": [1]}, "the responses and their ranks differ in length"),
        ({"prompt": "a", "responses": ["b", "c"], "ranks": [1, 1.5]}, "`ranks` is not a list of non-negative integers"),
        ({"chosen": HH + "a", "rejected": "\n\nHuman: Yo\n\nAssistant: b"}, "the two conversations differ"),
        ({"prompt": "a", "completion": "b"}, "`chosen` is missing"),
        ({**VALID_ROW, "images": ["cat.jpg"]}, "the row has images"),
        ({**TASK, "answer1": "B", "winner": "B"}, "`winner` is the text of one response"),
        (7, "the row is not an object"),
    ],
)
def test_an_invalid_row_is_skipped_with_its_reason_and_location(row, reason):
    table = load_table([VALID_ROW, row, VALID_ROW])
    ((actual_reason, locations),) = table.reports[0].skips.items()
    assert len(table) == 2
    assert actual_reason.startswith(reason)
    assert locations == ["row 2"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"Q": "a", "Good": "b", "Bad": "c"}, "Its columns: Q, Good, Bad. Map them with --column prompt=COLUMN"),
        ({"prompt": "a", "chosen": "b", "rejcted": "c"}, "columns: {rejected: COLUMN}"),
        ({"Frage": "Wie geht es?", "chosen": "b", "rejected": "c"}, "`Frage` could be one"),
        ({"prompt": "a", "response": "b", "answer": "c"}, "both `response` and `answer` could be the completion"),
        ({"prompt": "a", "response_a": "b", "response_b": "c", "winner": 1}, "could mean either response"),
        ({"prompt": "a", "response": "b", "label": 4}, "not a binary label"),
        (
            build_studio_task({"choices": ["Rude"]}, {"prompt": "a", "response": "b"}),
            "annotations that no known format uses (pick)",
        ),
        (
            build_studio_task({"choices": ["Yes"]}, {"prompt": "a", "response": "b"}, "is_toxic"),
            "no known format uses (is_toxic)",
        ),
        (build_argilla_record(1), "is in no known format"),
        ({**TASK, "winner": -1}, "could mean either response"),
        ({"prompt": "Translate", "input": "cat", "output": "chat"}, "`input` is not part of the prompt"),
        ({"prompt": "a", "response": "Awful", "rejected": "yes"}, "is in no known format"),
        ({"prompt": "a", "response": "Awful", "winner": "no"}, "is in no known format"),
        ({"prompt": "a", "A": "b", "B": "c", "chosen": "A", "rejected": "B"}, "name other columns"),
        (build_studio_task({"ranker": {"good": [1], "bad": [2]}}), "sorted into buckets"),
    ],
)
def test_an_unknown_or_ambiguous_format_raises_with_the_cause(row, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_table([row])


def test_a_column_mapping_renames_fields_follows_dotted_paths_and_hides_fields():
    row = {"Q": "Hi", "out": {"all": ["a", "b"]}, "prompt": "not this", "margin": "wide"}
    columns = {"prompt": "q", "chosen": "out.all.1", "rejected": "out.all.0", "margin": None}
    assert list_records([row], columns=columns) == [build_pair("Hi", "b", "a")]
    assert list_records([VALID_ROW], columns={"chosen": "rejected", "rejected": "chosen"}) == [
        build_pair("p", "no", "yes")
    ]
    separate_input = {"prompt": "Translate", "input": "cat", "output": "chat"}
    assert list_records([separate_input], columns={"context": "input"}) == [
        build_demonstration("Translate\n\ncat", "chat")
    ]
    for invalid_columns, message in (({"promt": "Q"}, "Did you mean `prompt`"), ({"prompt": "X"}, "has no column `X`")):
        with pytest.raises(UserError, match=message):
            load_table([row], columns=invalid_columns)


def test_a_file_of_another_kind_or_with_mostly_invalid_rows_is_rejected():
    with pytest.raises(UserError, match="holds demonstrations, not preferences"):
        load_table([{"prompt": "a", "completion": "b"}], Preference)
    with pytest.raises(UserError, match="2 of 3 rows cannot be used"):
        load_table([VALID_ROW, {"prompt": "a"}, {"prompt": "b"}])
    with pytest.raises(UserError, match="a score alone is neither good nor bad"):
        load_table([{"prompt": "a", "completion": "b", "score": 1}], Demonstration)


def test_a_mapping_that_no_format_reads_is_named():
    with pytest.raises(UserError, match="no known format that reads the mapped `score`"):
        list_records([{"prompt": "Hi?", "chosen": "Yes", "rejected": "No", "q": 3}], columns={"score": "q"})
