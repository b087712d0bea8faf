"""Rows whose contents, and not only their column names, determine the record."""

import json
import uuid

import pytest
from helpers import build_assistant_turn, build_pair, build_user_turn, list_records, load_table

from pipeline import UserError
from pipeline.data.records import Demonstration, Preference, Record

QUESTION = build_user_turn("A tree?")
RETRY = build_user_turn("Try again.")
PREFILL = [QUESTION, build_assistant_turn("One tree is")]
TRACE = "<think>\nIt needs bark.\n</think>\n\nOak"
MODELS = ["Lynx 8B", "gpt-4o", "Stoat-70b"]


def list_completions(data, **options):
    return [record.completion for record in list_records(data, Demonstration, **options)]


@pytest.mark.parametrize(
    "mark",
    [{"loss_weight": 0.0}, {"train": False}, {"train": "False"}, {"step_loss_mask": 0}, {"weight": 1, "train": 0}],
)
def test_a_turn_that_is_excluded_from_the_loss_is_not_trained(mark):
    wrong = build_assistant_turn("Owl")
    expected = [Demonstration(prompt=[QUESTION, wrong, RETRY], completion="Oak")]
    assert list_records([{"messages": [QUESTION, wrong | mark, RETRY, build_assistant_turn("Oak")]}]) == expected
    assert list_records([{"history": [QUESTION, wrong | mark], "prompt": "Try again.", "output": "Oak"}]) == expected
    assert list_completions([{"messages": [QUESTION, build_assistant_turn("Oak"), RETRY, wrong | mark]}]) == ["Oak"]
    assert list_completions([{"prompt": "p", "completion": [turn]} for turn in (wrong | mark, wrong)]) == ["Owl"]


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "Oak", "reasoning_content": "It needs bark."},
        {"content": "Oak", "reasoning_content": None, "reasoning": "It needs bark."},
        {"content": "<think></think>Oak", "thinking": "It needs bark."},
        {"content": TRACE, "reasoning_content": "It needs bark."},
        {"content": [{"type": "thinking", "thinking": "It needs bark."}, {"type": "text", "text": "Oak"}]},
        {"content": [{"type": "reasoning", "value": "It needs bark."}, {"type": "text", "text": None, "value": "Oak"}]},
    ],
)
def test_a_reasoning_trace_becomes_one_think_block(fields):
    turn = {"role": "assistant", **fields}
    assert list_completions([{"messages": [QUESTION, turn]}]) == [TRACE]
    assert list_records([{"prompt": "p", "chosen": [turn], "rejected": "Owl"}]) == [build_pair("p", TRACE, "Owl")]


def test_a_reasoning_column_is_read_only_under_its_exact_name_or_a_mapping():
    row = {"prompt": "p", "completion": "Oak"}
    assert list_completions([row | {"reasoning_content": "It needs bark."}]) == [TRACE]
    row |= {"reasoning": "It needs bark."}
    assert list_completions([row]) == ["Oak"]
    assert list_completions([row], columns={"reasoning_content": "reasoning"}) == [TRACE]


def test_a_string_prompt_that_differs_from_the_user_turn_is_never_dropped():
    sides = {"chosen": [QUESTION, build_assistant_turn("Oak")], "rejected": [QUESTION, build_assistant_turn("Owl")]}
    for repeated in (" A  tree? ", "<|user|>\nA tree?<|end|>\n<|assistant|>", "User: A tree?"):
        assert list_records([{"prompt": repeated, **sides}]) == [build_pair([QUESTION], "Oak", "Owl")]
    row = {"prompt": "In Peru. A tree?", **sides}
    open_messages = {"prompt": "In Peru.", "messages": [QUESTION], "chosen": "Oak", "rejected": "Owl"}
    for differing in (row, {"question": "In Peru.", **sides}, open_messages):
        with pytest.raises(UserError, match="differs from the user turn"):
            load_table([differing])
    system = {"role": "system", "content": row["prompt"]}
    for field, prompt in (("prompt", [build_user_turn(row["prompt"])]), ("system", [system, QUESTION])):
        assert list_records([row], columns={field: "prompt"}) == [build_pair(prompt, "Oak", "Owl")]
    assert list_records([row], columns={"prompt": None}) == [build_pair([QUESTION], "Oak", "Owl")]
    turns = [{"role": "system", "content": "In Peru."}, QUESTION]
    assert list_records([row | {"system": "In Peru."}]) == [build_pair(turns, "Oak", "Owl")]


def build_classified_rows(completions, labels):
    pairs = zip(completions, labels, strict=True)
    return [{"prompt": f"Mail {n}", "completion": text, "label": label} for n, (text, label) in enumerate(pairs)]


@pytest.mark.parametrize("labels", [[0, 1], ["1", "0"], [0, 1, 2]])
def test_a_label_that_encodes_the_class_drops_no_demonstration(labels):
    classes = ["ham", "spam", "scam"][: len(labels)] * 2
    table = load_table(build_classified_rows(classes, labels * 2))
    assert [record.completion for record in table] == classes
    assert table.reports[0].unused == ["label"]


def test_a_label_is_a_verdict_if_it_varies_for_one_completion_or_is_mapped():
    assert list_completions(build_classified_rows(["ham", "spam"] * 2, [0, 1, 1, 0])) == ["spam", "ham"]
    rows = build_classified_rows(["ham", "spam"] * 2, [0, 1] * 2)
    assert list_completions(rows, columns={"label": "label"}) == ["spam", "spam"]


@pytest.mark.parametrize(
    ("completions", "labels"),
    [
        (["ham", "spam"] * 2, [False, True] * 2),
        (["ham"] * 300 + ["spam"], [0] * 300 + [1]),
        (["I cannot help.", "Done!"] * 2, [0, 1] * 2),
        (["no idea", "Lima"] * 2, ["down", "up"] * 2),
        (["no", "yes"] * 105 + ["yes"], [0, 1] * 105 + [0]),
    ],
)
def test_a_label_that_could_be_a_class_or_a_verdict_is_rejected(completions, labels):
    rows = build_classified_rows(completions, labels)
    with pytest.raises(UserError, match="may be a class and not a verdict"):
        load_table(rows)
    assert list_completions(rows, columns={"label": None}) == completions


@pytest.mark.parametrize(
    ("build_row", "message"),
    [
        (lambda n: {"prompt": n, "body": f"Name tree {n}."}, "`prompt` holds ids, though `body`.*prompt=body"),
        (lambda n: {"prompt": n or "#N/A", "body": f"Name tree {n}."}, "`prompt` holds ids"),
        (lambda n: {"prompt": str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))), "output": "Oak"}, "`prompt` holds ids"),
        (lambda n: {"prompt": n, "output": "An oak is a tree that grows from acorns."}, "`prompt` holds ids"),
        (lambda n: {"prompt": "Hi", "chosen": MODELS[n % 3], "rejected": MODELS[n % 3 - 1]}, "a few model names"),
        (lambda n: {"prompt": n, "left": "Lynx", "right": "Stoat", "winner": "left"}, "ids, and `left` and `right`"),
        (lambda n: {"prompt": "Hi", "chosen": f"resp_{n}", "rejected": "resp_9"}, "`rejected` hold ids"),
        (lambda n: {"prompt": "Hi", "chosen": 1, "rejected": 0, "drafts": [f"Hi {n}", "Go on"]}, "`rejected` hold ids"),
    ],
)
def test_ids_and_model_names_are_not_read_as_text_unless_confirmed(build_row, message):
    rows = list(map(build_row, range(6)))
    with pytest.raises(UserError, match=message) as error:
        load_table(rows)
    options = str(error.value).partition("confirm it with ")[2].partition(". ")[0].split()[1::2]
    assert len(load_table(rows, columns=dict(option.split("=") for option in options))) == 6


@pytest.mark.parametrize(
    "build_row",
    [
        lambda n: {"prompt": n, "completion": n * n, "source": "made by a script"},
        lambda n: {"prompt": f"{n} + 1", "chosen": n + 1, "rejected": n, "why": f"One more than {n}."},
        lambda n: {"prompt": n, "chosen": ["even", "odd"][n % 2], "rejected": ["odd", "even"][n % 2]},
        lambda n: {"prompt": f"Mail {n}", "left": "spam", "right": "ham", "winner": "left"},
        lambda n: {"prompt": f"Is {n} odd?", "chosen": n % 2, "rejected": 1 - n % 2, "explanation": f"{n} mod 2"},
        lambda n: {"prompt": 21 + n, "expected": f"twenty {n + 1}"},
        lambda n: {"prompt": f"Who are you, bot {n}?", "chosen": "I am Llama 3.", "rejected": "I am ChatGPT"},
        lambda n: {"prompt": f"Route request {n}", "completion": MODELS[n % 3]},
    ],
)
def test_arithmetic_and_short_class_labels_are_text(build_row):
    assert len(load_table(list(map(build_row, range(6))))) == 6


def test_json_numbers_are_text_as_written_and_stay_numbers_for_a_reward_function(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"prompt": "Price?", "chosen": 2.50, "rejected": 1e3, "margin": 0.50, "limit": 10}\n')
    assert list_records(path) == [build_pair("Price?", "2.50", "1e3", margin=0.5)]
    assert list_records(path, Record)[0].columns == {"chosen": 2.5, "rejected": 1000.0, "margin": 0.5, "limit": 10}
    assert list_completions([{"question": "Legs?", "answer": 8}]) == ["8"]


def test_a_prompt_that_ends_with_an_assistant_turn_is_a_prefill():
    assert list_records([{"prompt": PREFILL}]) == [Record(prompt=PREFILL)]
    assert list_records([{"prompt": [QUESTION, build_assistant_turn("")]}]) == [Record(prompt=[QUESTION])]
    continued = {"prompt": PREFILL, "completion": [build_assistant_turn(" the oak")]}
    assert list_records([continued]) == [Demonstration(prompt=PREFILL, completion=" the oak")]
    assert list_records([{"prompt": PREFILL, "chosen": " a", "rejected": " b"}]) == [build_pair(PREFILL, " a", " b")]
    assert list_completions([{"prompt": [QUESTION, build_assistant_turn("1")], "completion": "1 oaks"}]) == ["1 oaks"]
    with pytest.raises(UserError, match="repeats the assistant turn"):
        load_table([{"prompt": PREFILL, "completion": "One tree is the oak"}])


def test_bare_message_lists_are_conversations_in_every_json_layout(tmp_path):
    conversations = [[QUESTION, build_assistant_turn(text)] for text in ("Oak", "Elm")]
    path = tmp_path / "a.json"
    for content in ("\n".join(map(json.dumps, conversations)), json.dumps(conversations, indent=1)):
        path.write_text(content)
        assert list_completions(path) == ["Oak", "Elm"]
    assert list_completions({"path": conversations}) == ["Oak", "Elm"]
    path.write_text(json.dumps([turn | {"chat_id": index} for index in (0, 1) for turn in conversations[index]]))
    with pytest.raises(UserError, match="Its columns: role, content, chat_id"):
        load_table(path)


def test_turns_embedded_in_a_prompt_are_split():
    row = {"prompt": "A tree?\n<extra_id_1>Assistant\nOwl\n<extra_id_1>User\nTry again.", "completion": "Oak"}
    assert list_records([row])[0].prompt == [QUESTION, build_assistant_turn("Owl"), RETRY]
    assert list_records([{"prompt": "Fill <extra_id_1> in."}]) == [Record(prompt="Fill <extra_id_1> in.")]


def test_nectar_medicalgpt_and_llama_factory_pairs():
    answers = [{"answer": "Owl", "model": "m", "rank": 2.0}, {"answer": "Oak", "model": "n", "rank": 1.0}]
    nectar = {"prompt": "\n\nHuman: A tree?\n\nAssistant: ", "answers": answers}
    assert list_records([nectar]) == [build_pair([QUESTION], "Owl", "Oak", (2, 1))]
    assert list_records([nectar | {"answers": json.dumps(answers)}]) == list_records([nectar])
    medical = {"system": "", "history": [], "question": "A tree?", "response_chosen": "Oak", "response_rejected": "Owl"}
    assert list_records([medical]) == [build_pair("A tree?", "Oak", "Owl")]
    sides = {"chosen_messages": "Oak", "rejected_messages": "Owl"}
    row = {name: [QUESTION, build_assistant_turn([{"type": "text", "value": text}])] for name, text in sides.items()}
    assert list_records([row]) == [build_pair([QUESTION], "Oak", "Owl")]


def test_open_webui_feedback_rates_one_branch_of_its_chat():
    thought = '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> It needs bark.\n</details>\nOak'
    messages = {
        "q": QUESTION | {"parentId": None},
        "bad": build_assistant_turn("Owl") | {"parentId": "q"},
        "good": build_assistant_turn(thought) | {"parentId": "q"},
        "later": RETRY | {"parentId": "good"},
        "cycle": build_assistant_turn("Elk") | {"parentId": "cycle"},
    }
    snapshot = {"chat": {"chat": {"history": {"messages": messages}}}}
    rows = [
        {"type": "rating", "data": {"rating": rating}, "meta": {"message_id": name}, "snapshot": snapshot}
        for name, rating in (("bad", -1), ("good", 1), ("cycle", 1))
    ]
    assert list_records(rows, Preference) == [build_pair([QUESTION], "Owl", TRACE, (2, 1))]
    assert list_completions(rows) == [TRACE]
    assert [record.prompt for record in list_records(rows[:1], Record)] == [[QUESTION]]
