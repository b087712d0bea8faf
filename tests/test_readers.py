"""Every container, encoding and dialect yields the same records, or an error that names the cause."""

import csv
import datetime
import gzip
import io
import json
import sys
from unittest import mock

import datasets
import openpyxl
import pandas
import pytest
import tiny
from helpers import build_assistant_turn, build_pair, build_user_turn, list_records, load_table
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.worksheet.worksheet import Worksheet

import pipeline
from pipeline import UserError
from pipeline.config.loader import load_sources
from pipeline.data import limits
from pipeline.data.readers import xlsx_reader
from pipeline.data.sources import open_parts

HEADER = ["prompt", "chosen", "rejected"]
CELLS = [
    ["Un café, s\u2019il vous plaît?", "007", "7"],
    ['Say "hi"; twice', " Hi,\nhi. ", "NA"],
    ["2024-01-02", "1.50", "null"],
]
ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
RECORDS = [build_pair(*cells) for cells in CELLS]


def to_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def to_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_file(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_workbook(path, number_formats=(), **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    for cell, number_format in number_formats:
        sheet[cell].number_format = number_format
    workbook.save(path)
    return path


FILE_CONTENTS = {
    "a.jsonl": to_jsonl(ROWS),
    "blank-lines.jsonl": to_jsonl(ROWS).replace("}\n", "}\n\n"),
    "list.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": pandas.DataFrame(ROWS).to_json(),
    "split.json": pandas.DataFrame(ROWS).to_json(orient="split"),
    "index.json": pandas.DataFrame(ROWS).to_json(orient="index"),
    "notes.csv": to_csv([[*HEADER, "Notes (who, when)"], *CELLS], delimiter=";"),
    "trailing.csv": to_csv([HEADER, *([*cells, ""] for cells in CELLS)]),
    "a.csv": to_csv([HEADER, *CELLS]),
    "a.tsv": to_csv([HEADER, *CELLS], delimiter="\t"),
    "semicolons.CSV": "sep=;\n" + to_csv([HEADER, *CELLS], delimiter=";"),
    "quoted.csv": to_csv([HEADER, *CELLS], quoting=csv.QUOTE_ALL),
    "titled.csv": to_csv([["Prompt"], ["Round 1, May", "", ""], [], [" Prompt", "CHOSEN ", "Rejected"], *CELLS]),
    "spaced-header.csv": "prompt, chosen, rejected\n" + to_csv(CELLS),
    "blank-rows.csv": to_csv([HEADER, ["", "", ""], CELLS[0], [], *CELLS[1:]]),
    "indexed.csv": pandas.DataFrame(ROWS).to_csv(lineterminator="\n"),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_text_files_load_in_every_encoding_and_newline_style(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"):
        for newline in ("\n", "\r\n"):
            content = FILE_CONTENTS[name].replace("\n", newline).encode(encoding)
            assert list_records(write_file(tmp_path / name, content)) == RECORDS, (encoding, newline)
    assert list_records(write_file(tmp_path / f"{name}.gz", gzip.compress(content))) == RECORDS


def test_cp1252_is_detected_after_a_long_ascii_prefix(tmp_path):
    content = ("prompt\n" + "a" * 99_999 + "\n" + "b" * 99_999 + "\n£5, or more\n").encode("cp1252")
    assert list_records(write_file(tmp_path / "a.csv", content))[-1].prompt == "£5, or more"


def test_csv_with_spaces_after_delimiters_and_malformed_rows(tmp_path):
    text = 'prompt, chosen, rejected\nHi, "Yes, please", No\nHi, Yes, please, No\n, a, b\nHi, Yes, No\nHo, Yes, No\n'
    table = load_table(write_file(tmp_path / "a.csv", text))
    assert table[0] == build_pair("Hi", "Yes, please", "No")
    assert [(reason[:22], locations) for reason, locations in table.reports[0].skips.items()] == [
        ("the row has more cells", ["line 3"]),
        ("the prompt's cell is e", ["line 4"]),
    ]


def test_csv_padding_is_detected_after_an_unpadded_quoted_cell(tmp_path):
    path = write_file(tmp_path / "a.csv", 'prompt, chosen, rejected\nHi,"Yes,\nplease", No\nHo, 007, NA\n')
    assert list_records(path) == [build_pair("Hi", "Yes,\nplease", "No"), build_pair("Ho", "007", "NA")]


def test_quoted_lines_are_not_headers_and_an_extra_delimiter_skips_its_row(tmp_path):
    prompt = "A table:\nquestion,answer,context\n| Prompt | Chosen | Rejected |"
    text = to_csv([["prompt", "notes"], [prompt, ""]]) + "Hi, who are you?,\n"
    assert [record.prompt for record in list_records(write_file(tmp_path / "a.csv", text))] == [prompt]


def test_a_vertically_merged_cell_is_repeated_in_its_rows(tmp_path):
    rows = [["context", "question"], ["Text", "Who?"], [None, "When?"], [None, "Hi"]]
    path = write_workbook(tmp_path / "a.xlsx", Data=rows)
    workbook = openpyxl.load_workbook(path)
    workbook.active.merge_cells("A2:A3")
    workbook.save(path)
    assert [record.prompt for record in list_records(path)] == ["Who?\n\nText", "When?\n\nText", "Hi"]


def test_messages_in_cells_are_parsed_as_json_or_python_literals(tmp_path):
    cells = [json.dumps([build_user_turn("Hi")]), repr([build_assistant_turn("It's me")]), '["a list"]']
    assert list_records(write_file(tmp_path / "a.csv", to_csv([HEADER, cells]))) == [
        build_pair([build_user_turn("Hi")], "It's me", cells[2])
    ]


def test_xlsx_detects_the_data_sheet_and_its_header_row(tmp_path):
    rows = [["Labels"], [], *([None, *cells] for cells in (HEADER, *CELLS))]
    assert list_records(write_workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Data=rows)) == RECORDS
    two_sheets = write_workbook(tmp_path / "b.xlsx", May=rows, June=rows[:4])
    with pytest.raises(UserError, match="sheets May, June"):
        load_table(two_sheets)
    assert list_records(two_sheets, sheet="June") == RECORDS[:1]


def test_xlsx_numbers_are_read_as_displayed_and_other_types_are_skipped(tmp_path):
    rows = [HEADER, ["a", 7, 7], ["b", 1.5, 0.1 + 0.2], ["c", True, None]]
    rows += [["d", datetime.date(2024, 1, 2), "x"], ["e", "x", "=1+1"], ["f", "x", "#NAME?"]]
    table = load_table(write_workbook(tmp_path / "a.xlsx", [("B2", "000"), ("B3", "0.00")], Data=rows))
    assert list(table) == [build_pair("a", "007", "7"), build_pair("b", "1.50", "0.3"), build_pair("c", "TRUE", "")]
    assert list(table.reports[0].skips.values()) == [["row 5"], ["row 6"], ["row 7"]]


@pytest.mark.parametrize("name", ["_reader", "_get_source", "_shared_strings", "_date_formats", "_timedelta_formats"])
def test_xlsx_falls_back_to_the_public_api_if_a_private_name_is_missing(tmp_path, monkeypatch, name):
    rows = [["Title"], [], HEADER, ["a", 7, 1.5], [None, "b", "c"], [], ["d", "e", "=1+1"]]
    rows += [["f", datetime.date(2024, 1, 2), "g"], ["h", "i", "j"]]
    path = write_workbook(tmp_path / "a.xlsx", [("B4", "000")], Notes=[["Read me"]], Data=rows)
    workbook = openpyxl.load_workbook(path)
    workbook["Data"].merge_cells("A4:A5")
    workbook.save(path)

    def get_attribute(instance, attribute):
        """Hide `name` from the reader only, since openpyxl uses it internally."""
        if attribute == name and sys._getframe(1).f_globals is vars(xlsx_reader):
            raise AttributeError(attribute)
        return object.__getattribute__(instance, attribute)

    if name == "_reader":
        monkeypatch.setitem(sys.modules, "openpyxl.worksheet._reader", None)
    for cls in (ReadOnlyWorksheet, openpyxl.Workbook):
        monkeypatch.setattr(cls, "__getattribute__", get_attribute)
    with mock.patch.object(ReadOnlyWorksheet, "iter_rows", autospec=True, side_effect=Worksheet.iter_rows) as iter_rows:
        table = load_table(path)
    assert iter_rows.called
    assert list(table) == [build_pair("a", "007", "1.5"), build_pair("a", "b", "c"), build_pair("h", "i", "j")]
    assert list(table.reports[0].skips.values()) == [["row 7"], ["row 8"]]


def test_parquet_datasets_and_lists(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset, test=datasets.Dataset.from_list(ROWS[:1])).save_to_disk(tmp_path / "two")
    for source in (tmp_path / "a.parquet", tmp_path / "one", tmp_path / "two", dataset.with_format("numpy"), ROWS):
        assert list_records(source) == RECORDS
    assert list_records([{"path": tmp_path / "two", "split": "test"}, dataset]) == RECORDS[:1] + RECORDS


def test_numpy_arrays_in_pandas_rows_become_lists(tmp_path):
    datasets.Dataset.from_list([{**ROWS[0], "prompt": [build_user_turn("Hi")]}]).to_parquet(tmp_path / "a.parquet")
    frame = pandas.read_parquet(tmp_path / "a.parquet")
    assert list_records(frame.to_dict("records")) == [build_pair([build_user_turn("Hi")], "007", "7")]
    with pytest.raises(UserError, match="a list of dicts"):
        load_table(frame)


def test_a_hub_dataset_is_selected_by_config_and_split(hub):
    directory = hub / "org" / "set"
    directory.mkdir(parents=True)
    configs = {"first": {"train": ROWS[:1]}, "second": {"train": ROWS[1:2], "test": ROWS[2:]}}
    card = []
    for config, splits in configs.items():
        files = [{"split": split, "path": f"{config}-{split}.parquet"} for split in splits]
        card.append({"config_name": config, "data_files": files})
        for file in files:
            datasets.Dataset.from_list(splits[file["split"]]).to_parquet(directory / file["path"])
    write_file(directory / "README.md", f"---\nconfigs: {json.dumps(card)}\n---\n")
    assert list_records("org/set", config="second", split="test") == RECORDS[2:]
    for options, message in (({}, "first.*second.*--config"), ({"config": "first", "split": "dev"}, "one of: train")):
        with pytest.raises(UserError, match=message):
            load_table("org/set", **options)


def test_the_cache_key_of_a_hub_dataset_follows_its_contents(hub, monkeypatch):
    def get_cache_key():
        (source,) = load_sources("org/set", {})
        (part,) = open_parts(source, bool)
        return part.identity

    path = hub / "org" / "set" / "train.parquet"
    datasets.Dataset.from_list(ROWS).to_parquet(path)
    cache_key = get_cache_key()
    assert get_cache_key() == cache_key
    datasets.Dataset.from_list(ROWS[:1]).to_parquet(path)
    assert get_cache_key() not in (cache_key, None)
    cache_key = get_cache_key()
    monkeypatch.setattr(datasets.config, "IN_MEMORY_MAX_SIZE", 10**9)  # A split in memory would have no cache file.
    assert get_cache_key() == cache_key


def test_a_directory_excludes_other_splits_and_a_glob_reads_every_match(tmp_path):
    directory = tmp_path / "labels [May]"
    write_file(directory / "1.csv", to_csv([HEADER, CELLS[0]]))
    write_file(directory / "2-train.jsonl", to_jsonl(ROWS[1:2]))
    write_file(directory / "3_test.jsonl", to_jsonl(ROWS[2:]))
    for ignored_name in ("README.md", "~$lock.xlsx", "._1.csv"):
        write_file(directory / ignored_name, "ignored")
    assert list_records(directory) == RECORDS[:2]
    assert pipeline.check_data(directory)["other_splits"] == ["3_test.jsonl"]
    assert list_records(directory, split="2-train") == RECORDS[1:2]
    assert list_records(directory, split="test") == RECORDS[2:]
    assert list_records(directory / "*.jsonl") == RECORDS[1:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b', "line 2: not valid JSON"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"},\n', "ends before the `]`"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "`prompt` is given twice"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", "prompt,chosen,rejected\n", "has no rows"),
        ("a.csv", 'prompt,completion\na,b\nc,"d\ne,f\n', "line 3: a cell opens with a quote"),
        ("a.csv", "prompt,completion,completion\na,b,c\n", "two columns are named `completion`"),
        ("a.csv", "prompt\ncafé\n".encode() + "café".encode("cp1252"), "line [23]: the file mixes encodings"),
        ("a.jsonl.gz", gzip.compress(to_jsonl(ROWS).encode())[:-9], "ended before"),
        ("a.xlsx", "prompt\na\n", "not an xlsx file"),
        ("a.parquet", "prompt\na\n", "not a Parquet file"),
        ("a.docx", "", "a data file ends in"),
        ("a.jsonl", '{"prompt": ' + "[" * 100_000, "limit of 200 levels"),
        ("a.jsonl", '{"prompt": ' + "[" * 300 + "]" * 300 + "}", "limit of 200 levels"),
        (
            "a.jsonl",
            '{"prompt": "a"}\n{"prompt": "' + "a" * (limits.MAX_CHARACTERS + 1) + '"}',
            "line 2: the row is over",
        ),
        ("a.csv", "prompt\n" + "a" * (limits.MAX_CHARACTERS + 1), "line 2: the row is over"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_corrupt_file_raises_with_its_name_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_table(write_file(tmp_path / name, content))


def test_line_numbers_are_correct_across_buffer_refills(tmp_path):
    rows = [{**ROWS[0], "prompt": "x" * 999}] * 300
    table = load_table(write_file(tmp_path / "a.jsonl", to_jsonl([*rows, {"prompt": "y" * 200_000}, {}])))
    assert table.reports[0].skips == {"`chosen` is missing": ["line 301", "line 302"]}


texts = st.text(st.sampled_from(" \t\n,;|\"'\\aé1.\u2028\u4e2d\U0001f600"), min_size=1, max_size=12).filter(str.strip)
cell_rows = st.lists(st.lists(texts, min_size=3, max_size=3, unique=True), min_size=1, max_size=5)


@given(cell_rows, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]))
def test_arbitrary_text_round_trips_through_csv_and_xlsx(tmp_path_factory, cells, delimiter, encoding):
    directory = tmp_path_factory.mktemp("cells")
    expected = [build_pair(*row) for row in cells]
    content = to_csv([HEADER, *cells], delimiter=delimiter).encode(encoding)
    assert list_records(write_file(directory / "a.csv", content)) == expected
    assert list_records(write_workbook(directory / "a.xlsx", Data=[HEADER, *cells])) == expected


def build_conversation(exchanges):
    """Each exchange is (user text, assistant text, is trained). The last assistant turn is always trained."""
    turns = []
    for user_text, assistant_text, is_trained in exchanges:
        weight = int(is_trained or assistant_text == exchanges[-1][1])
        turns += [build_user_turn(user_text), build_assistant_turn(assistant_text) | {"weight": weight}]
    return turns


conversations = st.lists(st.tuples(texts, texts, st.booleans()), min_size=1, max_size=3).map(build_conversation)
prompts = texts | conversations.map(lambda turns: turns[:-1])
row_strategies = [
    st.fixed_dictionaries({"question": texts, "system": texts, "context": texts, "level": st.integers(0, 9)}),
    st.fixed_dictionaries({"messages": conversations}),
    st.fixed_dictionaries(
        {
            "prompt": prompts,
            "responses": st.lists(texts, min_size=3, max_size=3, unique=True),
            "ranks": st.lists(st.integers(1, 3), min_size=3, max_size=3),
        },
        optional={"margin": st.floats(0, 9), "all_bad": st.booleans(), "annotator": texts},
    ),
]


@given(st.one_of(st.lists(rows, min_size=1, max_size=4) for rows in row_strategies))
def test_conversion_preserves_records_and_is_idempotent(tmp_path_factory, rows):
    directory = tmp_path_factory.mktemp("converted")
    pipeline.convert_data(tiny.write_rows(directory / "a.jsonl", rows), directory / "b.jsonl")
    pipeline.convert_data(directory / "b.jsonl", directory / "c.jsonl")
    before, after = (
        [vars(record) | {"columns": None} for record in list_records(data)] for data in (rows, directory / "b.jsonl")
    )
    assert before == after
    assert (directory / "b.jsonl").read_bytes() == (directory / "c.jsonl").read_bytes()
