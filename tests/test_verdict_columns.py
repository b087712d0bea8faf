"""Explicit mappings, verdicts in every encoding, and the hints that lead to them."""

import csv
import json
import re
import shlex

import pytest
import tiny
from helpers import build_assistant_turn, build_pair, build_user_turn, list_records, load_table
from typer.testing import CliRunner

from pipeline import UserError
from pipeline.cli import app
from pipeline.config.loader import load_recipe
from pipeline.config.yaml_loader import parse_yaml
from pipeline.data.loading import load_records
from pipeline.data.records import Demonstration, Preference, Record

SIDES = {"prompt": "A tree?", "response_a": "Oak", "response_b": "Owl"}
NUMBERED = {"prompt": "A tree?", "response1": "Oak", "response2": "Owl"}
INDEXED = {"prompt": "A tree?", "response_0": "Oak", "response_1": "Owl"}
FIRST_WINS = {"winner_model_a": 1, "winner_model_b": 0, "winner_tie": 0}
TIE_AT_ZERO = {"winner": {1: "A", 2: "B", 0: "tie"}}
RATED = {"prompt": "A tree?", "response": "Oak"}


def list_ranks(rows, **options):
    return [record.ranks for record in list_records(rows, **options)]


def get_error(data, kind=None, **options):
    with pytest.raises(UserError) as error:
        load_table(data, kind, **options)
    return str(error.value)


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (SIDES | FIRST_WINS | {"winner": "B"}, {"winner": "winner"}),
        (SIDES | FIRST_WINS | {"review": "B"}, {"winner": "review"}),
        (SIDES | {"winner": "A", "review": "B"}, {"label": "review"}),
        (SIDES | {"winner": "A", "x": 1, "y": 2}, {"score_a": "x", "score_b": "y"}),
        (SIDES | {"responses": ["x", "y"], "ranks": [1, 2], "v": "B"}, {"winner": "v", "response_a": "response_a"}),
        (SIDES | {"winner": "B", "instruction": "Other"}, {"prompt": "prompt"}),
        (SIDES | {"winner": "B", "prompt": "Other", "Q": "A tree?"}, {"instruction": "Q"}),
        (SIDES | {"response_a": "x", "winner": 2, "p": "Oak", "q": "Owl"}, {"response_1": "p", "response_2": "q"}),
    ],
)
def test_a_mapped_column_wins_over_detected_ones(row, columns):
    (record,) = list_records([row], columns=columns)
    assert (record.responses, record.ranks) == (["Oak", "Owl"], [2, 1])
    assert record.prompt in ("A tree?", [build_user_turn("A tree?")])


def test_a_mapping_selects_the_format():
    row = SIDES | {"winner": "A", "edited": "Elm", "draft": "Eel"}
    assert list_records([row], columns={"chosen": "edited", "rejected": "draft"}) == [
        build_pair("A tree?", "Elm", "Eel")
    ]
    assert list_records([row], columns={"completion": "edited"}) == [Demonstration(prompt="A tree?", completion="Elm")]
    chat = {"messages": [build_user_turn("A tree?"), build_assistant_turn("Eel")], "edited": "Elm"}
    expected = Demonstration(prompt=[build_user_turn("A tree?")], completion="Elm")
    assert list_records([chat], columns={"completion": "edited"}) == [expected]
    pair = {"chosen": [build_user_turn("A tree?"), build_assistant_turn("Elm")], "rejected": "Eel"}
    assert list_records([pair], columns={"messages": "chosen"}) == [expected]
    rated = [RATED | {"score": 9, "ok": False}, RATED | {"response": "Elm", "score": 1, "ok": True}]
    assert list_ranks(rated, columns={"label": "ok"}) == [[2, 1]]


def test_a_row_without_its_mapped_verdict_does_not_use_another_column():
    rows = [SIDES | {"review": review, "label": "A", "score_a": 2, "score_b": 1} for review in ("B", None, "B")]
    assert list_ranks(rows, columns={"winner": "review"}) == [[2, 1], [2, 1]]


def test_a_mapped_field_that_the_format_ignores_is_rejected():
    row = {"prompt": "A tree?", "chosen": "Oak", "rejected": "Owl", "set": 1}
    assert "does not read the mapped field `group`" in get_error([row], columns={"group": "set"})


def test_a_mapped_winner_keeps_the_lists_of_an_arena_file_unwrapped(tmp_path):
    row = {name: json.dumps([text]) for name, text in SIDES.items()} | FIRST_WINS | {"winner": "b_winner"}
    path = write_csv(tmp_path / "a.csv", [row])
    prompt = [build_user_turn("A tree?")]
    assert list_records(path, columns={"winner": "winner"}) == [build_pair(prompt, "Oak", "Owl", (2, 1))]
    assert list_records(path, columns={"winner": None}) == [build_pair(prompt, "Oak", "Owl")]


@pytest.mark.parametrize(
    ("row", "agreeing", "disagreeing", "names"),
    [
        (SIDES | FIRST_WINS, {"winner": "A"}, {"winner": "B"}, "`winner` and `winner_model_*`"),
        (SIDES | {"winner": "A"}, {"choice": "Oak"}, {"choice": "tie"}, "`winner` and `choice`"),
        (SIDES | {"winner": "A"}, {"preference": "left"}, {"preference": "right"}, "`winner` and `preference`"),
        (SIDES | {"winner": "A"}, {"label": "botany"}, {"label": "B"}, "`winner` and `label`"),
        ({"chosen": "Oak", "rejected": "Owl"}, {"winner": "model_b"}, {"winner": "Owl"}, "`winner` and `chosen`"),
        (RATED | {"label": True}, {"thumbs": "up"}, {"thumbs": "down"}, "`label` and `thumbs`"),
        (RATED | {"label": True}, {"thumbs_down": False}, {"thumbs_down": True}, "`label` and `thumbs_down`"),
    ],
)
def test_verdict_columns_that_disagree_are_rejected_at_any_row(row, agreeing, disagreeing, names):
    assert load_table([row | agreeing]).reports[0].skipped == 0
    assert f"row 251: the verdicts in {names} disagree" in get_error([row | agreeing] * 250 + [row | disagreeing])


@pytest.mark.parametrize(
    ("verdicts", "value_map"),
    [
        ([0, 1, 2], {0: "A", 1: "B", 2: "tie"}),
        (["1.0", " 2", "0"], TIE_AT_ZERO["winner"]),
        ([-2, 0.5, 0], {"negative": "A", "positive": "B", 0: "tie"}),
        ([True, "FALSE", "tie"], {True: "A", False: "B"}),
        (["Much better", "worse", "B vs A"], {"much better": "A", "Worse": "B", "B vs A": "tie"}),
    ],
)
def test_values_map_any_encoding_of_a_verdict(verdicts, value_map):
    rows = [NUMBERED | {"winner": verdict} for verdict in verdicts]
    assert list_ranks(rows, values={"winner": value_map}) == [[1, 2], [2, 1], [1, 1]]


def test_values_apply_to_other_fields_and_null_skips_a_row():
    rows = [RATED | {"response": text, "rating": stars} for text, stars in (("a", "*"), ("b", "***"), ("c", "?"))]
    assert list_records(rows, values={"score": {"*": 1, "***": 3, "?": None}}) == [
        build_pair("A tree?", "a", "b", (2, 1))
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": {"winner": {0: "A"}}}, "`winner` is 1, which `values` does not list"),
        ({"values": {"winer": {0: "A"}}}, "Did you mean `winner`"),
        ({"values": {"label": {0: "A"}}}, "has no `label` for `values`"),
        ({"columns": {"prompt": ["response1", "response2"]}}, "maps `prompt` to several columns"),
        ({"columns": {"winner": ["winner", "missing"]}}, "has no column `missing`"),
    ],
)
def test_an_incomplete_or_misdirected_mapping_is_rejected(options, message):
    assert message in get_error([NUMBERED | {"winner": 0}, NUMBERED | {"winner": 1}], **options)


def test_published_numeric_verdicts_need_no_mapping():
    indexed = [{"prompt": "p", "response_0": "a", "response_1": "b", "better_response_id": index} for index in (0, 1)]
    assert list_ranks(indexed) == [[1, 2], [2, 1]]
    context = [build_user_turn("A tree?")]
    signed = [{"context": context, "response1": "a", "response2": "b", "overall_preference": n} for n in (1, -3, 0)]
    assert list_records(signed) == [build_pair(context, "a", "b", ranks) for ranks in ((2, 1), (1, 2), (1, 1))]


def test_a_winner_can_be_the_name_of_a_model():
    rows = [SIDES | {"model_a": first, "model_b": second, "winner": "x"} for first, second in ("xy", "yx")]
    assert list_ranks(rows) == [[1, 2], [2, 1]]


def test_several_annotator_columns_yield_one_label_each(tmp_path):
    rows = [NUMBERED | {"ann": 1, "bo": 2}, NUMBERED | {"ann": None, "bo": 0}]
    source = {"path": str(write_csv(tmp_path / "a.csv", rows)), "columns": {"winner": ["ann", "bo"]}}
    sources = load_recipe({"model": "m", "data": {"preferences": source | {"values": TIE_AT_ZERO}}}).data.preferences
    labels = [(record.annotator, record.ranks) for record in load_records(sources, Preference)]
    assert labels == [("ann", [1, 2]), ("bo", [2, 1]), ("bo", [1, 1])]
    assert len(load_records(sources, Record)) == 2
    scored = [RATED | {"ann": 5, "bo": 1}, RATED | {"response": "Elm", "ann": 4, "bo": 4}]
    assert list_ranks(scored, columns={"score": ["ann", "bo"]}) == [[2, 1]]


def test_a_vector_of_verdicts_is_a_ranking_unless_it_has_a_cycle():
    def read_vector(vector):
        records = list_records([{"prompt": "p", "responses": list("xyz"), "winner": vector}], values=TIE_AT_ZERO)
        return [("".join(record.responses), record.ranks) for record in records]

    assert read_vector([2, 0, 1]) == [("xyz", [2, 1, 2])]
    assert read_vector("[2, 2, 2]") == [("xyz", [3, 2, 1])]
    assert read_vector([1, 2, 1]) == [("xy", [1, 2]), ("xz", [2, 1]), ("yz", [1, 2])]
    assert read_vector([1, None, 2]) == [("xy", [1, 2]), ("yz", [2, 1])]
    with pytest.raises(UserError, match="one verdict for each pair"):
        read_vector([1, 2])


def test_a_vote_applies_to_the_turn_that_it_names():
    def build_side(*completions):
        return [turn for text in completions for turn in (build_user_turn("Go"), build_assistant_turn(text))]

    row = {"conversation_a": build_side("a", "c"), "conversation_b": build_side("b", "d"), "winner": "model_b"}
    table = load_table([row | {"turn": 1}, row | {"turn": 2}, row | {"turn": 2}])
    assert list(table) == [build_pair([build_user_turn("Go")], "a", "b", (2, 1))]
    assert "counts from 1" in get_error([row | {"turn": 0}])


def test_only_a_mapped_group_limits_which_completions_are_compared():
    rows = [{"text": text, "label": text.isupper(), "group": index // 2} for index, text in enumerate("aBCd")]
    assert list_records(rows, columns={"group": "group"}) == [
        build_pair("", "a", "B", (2, 1)),
        build_pair("", "C", "d"),
    ]
    assert list_ranks(rows) == [[2, 1, 1, 2]]


HINT_CASES = {
    "annotators": (
        [NUMBERED | {"row id": 7, "rater1": 1, "rater2": 0}, NUMBERED | {"row id": 8, "rater1": 2, "rater2": 2}],
        [[1, 2], [1, 1], [2, 1], [2, 1]],
    ),
    "index": ([SIDES | {"label": index} for index in (1, 0)], [[2, 1], [1, 2]]),
    "flag": ([SIDES | {"a_wins": flag} for flag in (1, 0)], [[1, 2], [2, 1]]),
    "scores": ([NUMBERED | {"score1": score, "score2": 2} for score in (1, 3)], [[2, 1], [1, 2]]),
    "numbered flag": ([NUMBERED | {"response1_better": flag} for flag in (1, 0)], [[1, 2], [2, 1]]),
    "boolean flag": ([SIDES | {"a_better": flag} for flag in (True, False)], [[1, 2], [2, 1]]),
    "one-hot": ([SIDES | {"winner_a": flag, "winner_b": 1 - flag} for flag in (1, 0)], [[1, 2], [2, 1]]),
    "numbered one-hot": ([NUMBERED | {"label1": flag, "label2": 1 - flag} for flag in (1, 0)], [[1, 2], [2, 1]]),
    "ranks": ([SIDES | {"rank_a": rank, "rank_b": 3 - rank} for rank in (1, 2)], [[1, 2], [2, 1]]),
    "ratings": ([SIDES | {"helpfulness_a": score, "helpfulness_b": 2} for score in (1, 3)], [[2, 1], [1, 2]]),
    "index with a tie": ([INDEXED | {"winner": index} for index in (0, 1, 2)], [[1, 2], [2, 1], [1, 1]]),
    "index with a negative tie": ([INDEXED | {"winner": index} for index in (0, 1, -1)], [[1, 2], [2, 1], [1, 1]]),
    "negative tie": ([NUMBERED | {"winner": number} for number in (1, 2, -1)], [[1, 2], [2, 1], [1, 1]]),
    "signed": ([NUMBERED | {"gap": gap} for gap in (-2, 1, 0)], [[1, 2], [2, 1], [1, 1]]),
    "words": (
        [{"Ticket": "A tree?", "Draft X": "Oak", "Draft Y": "Owl", "Pick": pick} for pick in ("Draft Y", "tie")],
        [[2, 1], [1, 1]],
    ),
    "vector": ([{"query": "p", "try 1": "x", "try 2": "y", "try 3": "z", "better": [2, 0, 1]}], [[2, 1, 2]]),
    "numbered vector": ([NUMBERED | {"response3": "Elk", "winner": [2, 0, 1]}], [[2, 1, 2]]),
    "groups": (
        [
            {"Mood": mood, "Text": f"Day {n}", "set_id": 5 + n // 2}
            for n, mood in enumerate(["up", "down", "down", "up"])
        ],
        [[1, 2], [2, 1]],
    ),
}


@pytest.mark.parametrize("name", HINT_CASES)
def test_the_hint_for_verdict_columns_works_as_options_and_in_a_recipe(tmp_path, name):
    rows, expected = HINT_CASES[name]
    for path in (tiny.write_rows(tmp_path / "a.jsonl", rows), write_csv(tmp_path / "a.csv", rows)):
        message = get_error(path, Preference)
        assert f"Its columns: {', '.join(rows[0])}. " in message
        assert not re.search("chosen|rejected", message)
        options, recipe = re.search(r"Map them with (.*), or in a recipe (\{.*\})", message).groups()
        assert list_ranks(parse_yaml(recipe, "hint") | {"path": path}) == expected
        arguments = ["data", "convert", str(path), str(tmp_path / "out.jsonl"), "--force", *shlex.split(options)]
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
        assert list_ranks(tmp_path / "out.jsonl") == expected


@pytest.mark.parametrize("kind", [None, Preference, Demonstration])
def test_the_hint_for_a_verdict_between_unnamed_responses_offers_a_winner(kind):
    rows = [{"Task": "A tree?", "Ours": "Oak", "Baseline": "Owl", "Outcome": outcome} for outcome in (1, 2)]
    message = get_error(rows, kind)
    assert "--column winner=Outcome" in message
    assert "chosen" not in message


@pytest.mark.parametrize(
    ("rows", "placeholder"),
    [
        ([SIDES | {"worse": side} for side in "AB"], "winner.a=VERDICT"),
        ([SIDES | {"loser": number} for number in (1, 2)], "winner.1=VERDICT"),
        ([NUMBERED | {"response3": "Elk", "winner": number} for number in (1, 2, 3)], "winner.3=VERDICT"),
        ([{"prompt": "p", "responses": list("xyz"), "winner": index} for index in range(3)], "ranks=COLUMN"),
        (
            [{"prompt": "p", "responses": list("xyz"), "order": order} for order in ([2, 1, 3], [3, 2, 1])],
            "ranks=COLUMN",
        ),
    ],
)
def test_the_hint_guesses_no_direction_for_a_column_that_is_not_a_pairwise_winner(rows, placeholder):
    message = get_error(rows, Preference)
    assert placeholder in message
    assert not re.search("=(A|B|tie)\\b", message)


def test_overall_preference_beside_a_passage_is_not_a_signed_scale():
    rows = [NUMBERED | {"context": "Trees are plants.", "overall_preference": number} for number in (1, 2)]
    assert list_ranks(rows, columns={"context": "context"}) == [[1, 2], [2, 1]]


def test_a_verdict_for_the_last_of_three_responses_selects_that_response():
    (record,) = list_records([INDEXED | {"response_2": "Elm", "winner": "response_2"}])
    assert record.get_winner().completion == "Elm"


def test_a_mapped_column_may_first_occur_after_the_sample():
    rows = [SIDES | {"ann": "A"}] * 210 + [SIDES | {"bo": "B"}]
    assert list_ranks(rows, columns={"winner": ["ann", "bo"]}) == [[1, 2]] * 210 + [[2, 1]]
    assert "has no column `cy`" in get_error(rows, columns={"winner": ["ann", "cy"]})


@pytest.mark.parametrize("blank", [None, ""])
def test_responses_and_ranks_in_several_columns_stay_aligned(blank):
    row = {"prompt": "p", "x": "Oak", "y": blank, "z": "Owl", "rx": 2, "ry": blank, "rz": 1}
    table = load_table(
        [row, row | {"ry": 1, "rz": blank}], columns={"responses": list("xyz"), "ranks": ["rx", "ry", "rz"]}
    )
    assert list(table) == [build_pair("p", "Oak", "Owl", (2, 1))]


def build_studio_task(data, **result):
    return {"data": data, "annotations": [{"result": [{"from_name": "pick"} | result]}]}


@pytest.mark.parametrize(
    ("data", "to_name", "columns"),
    [(INDEXED, "response_1", {}), (NUMBERED, "response2", {"response_a": "response2", "response_b": "response1"})],
)
def test_label_studio_left_is_the_field_that_to_name_starts_with(data, to_name, columns):
    task = build_studio_task(data, to_name=to_name, value={"selected": "left"})
    assert list_records([task], columns=columns)[0].get_winner().completion == "Owl"


def test_a_question_that_selects_the_worse_response_is_not_the_winner():
    task = build_studio_task(SIDES, from_name="worse", value={"choices": ["A"]})
    assert "worse" in get_error([task])
    assert list_ranks([task], columns={"winner": "worse"}, values={"winner": {"A": "B", "B": "A"}}) == [[2, 1]]


def test_a_refusal_lists_every_column_once():
    row = {f"a rather long column name {index}": "x" for index in range(40)}
    assert f"Its columns: {', '.join(row)}. " in get_error([row, row])
    nested = {"prompt": True, "chosen": "a", "rejected": "b", "meta": {"by": "ann"}, "empty": None}
    assert f"Its columns: {', '.join(nested)}. " in get_error([nested], columns={"annotator": "meta.by"})
