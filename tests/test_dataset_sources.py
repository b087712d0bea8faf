"""Class labels and split slices, in every source that has them."""

import datasets
import pytest
import tiny
from helpers import build_pair, list_records, load_table

from pipeline import UserError
from pipeline.data.records import Preference, Record

THUMB = datasets.ClassLabel(names=["good", "bad"])
PROMPTS = [{"prompt": f"Say {index}"} for index in range(10)]
CARD = """---
dataset_info:
  features:
  - {name: prompt, dtype: string}
  - {name: response, dtype: string}
  - {name: label, dtype: {class_label: {names: {'0': good, '1': bad}}}}
  splits: [{name: train, num_examples: 3}, {name: test, num_examples: 1}]
---
"""


def list_indices(data, split):
    return [int(record.prompt.split()[1]) for record in list_records(data, split=split)]


def test_a_class_label_is_read_as_its_name_from_every_source(tmp_path, hub):
    rows = [{"prompt": "p", "response": text, "label": label} for text, label in (("a", 1), ("b", 0), ("c", -1))]
    dataset = datasets.Dataset.from_list(rows).cast_column("label", THUMB)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    directory = hub / "org" / "set"
    directory.mkdir(parents=True)
    (directory / "README.md").write_text(CARD)  # Only the card has the names.
    tiny.write_rows(directory / "train.jsonl", rows)
    tiny.write_rows(directory / "test.jsonl", rows[:1])
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path / "a.parquet", tmp_path / "saved", "org/set"):
        assert list_records(source, Preference) == [build_pair("p", "a", "b", (2, 1))]
        assert [record.columns["label"] for record in list_records(source, Record)] == [1, 0, -1]


def test_a_nested_class_label_is_read_as_its_name(tmp_path):
    text = datasets.Value("string")
    turn = {"role": datasets.ClassLabel(names=["assistant", "user"]), "content": text}
    votes = {"votes": datasets.List(datasets.ClassLabel(names=["B", "A"]))}
    features = datasets.Features(prompt=datasets.List(turn), left=text, right=text, review=votes)
    row = {"prompt": [{"role": 1, "content": "p"}], "left": "a", "right": "b", "review": {"votes": [0]}}
    dataset = datasets.Dataset.from_list([row], features)
    dataset.to_parquet(tmp_path / "a.parquet")
    expected = [build_pair([{"role": "user", "content": "p"}], "a", "b", (2, 1))]
    for source in (dataset, tmp_path / "a.parquet"):
        assert list_records(source, columns={"winner": "review.votes.0"}) == expected


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train[:3]", [0, 1, 2]),
        ("train[3:5]", [3, 4]),
        ("train[-2:]", [8, 9]),
        ("train[50%:70%]", [5, 6]),
        ("[9:99]", [9]),
    ],
)
def test_a_slice_selects_the_same_rows_from_every_source(tmp_path, split, expected):
    (tmp_path / "shards").mkdir()
    for name, rows in (("train-0", PROMPTS[:4]), ("train-1", PROMPTS[4:]), ("test", PROMPTS[:1])):
        tiny.write_rows(tmp_path / "shards" / f"{name}.jsonl", rows)
    dataset = datasets.Dataset.from_list(PROMPTS)
    file = tiny.write_rows(tmp_path / "a.jsonl", PROMPTS)
    for source in (
        tmp_path / "shards",
        file,
        PROMPTS,
        datasets.DatasetDict(train=dataset),
        dataset.to_iterable_dataset(),
    ):
        assert list_indices(source, split) == expected


@pytest.mark.parametrize(("split", "message"), [("train[a:b]", "invalid slice"), ("train[20:]", "selects none")])
def test_an_invalid_or_empty_slice_is_rejected(split, message):
    with pytest.raises(UserError, match=message):
        load_table(PROMPTS, split=split)


def test_only_the_named_split_of_a_hub_dataset_is_loaded(hub):
    directory = hub / "org" / "set"
    directory.mkdir(parents=True)
    tiny.write_rows(directory / "train.jsonl", PROMPTS)
    tiny.write_rows(directory / "validation.jsonl", PROMPTS[5:])
    (directory / "test.jsonl").write_text("{ not JSON")
    assert list_indices("org/set", "train[:2]") == [0, 1]
    assert list_indices("org/set", "validation[:2]") == [5, 6]
    assert list_indices("org/set", None) == list(range(10))
    with pytest.raises(UserError, match="did not load from the Hub"):
        load_table("org/set", split="test")
