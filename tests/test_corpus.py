"""Splits, data derived from preferences, and the `rlhf data` commands."""

import hashlib
import json
import re
from pathlib import Path

import pytest
import tiny
from helpers import build_assistant_turn, build_user_turn, list_records, load_table
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import pipeline
from pipeline.cli import app
from pipeline.config.loader import load_recipe
from pipeline.data.chat import ChatTokenizer
from pipeline.data.corpus import Corpus
from pipeline.data.formats.registry import SCHEMAS
from pipeline.data.records import Demonstration, Preference, Record
from pipeline.data.splits import SplitSalt, mask_validation_candidates, split_table
from pipeline.models.loading import load_chat

DOCS = (Path(__file__).parent.parent / "docs" / "formats.md").read_text(encoding="utf-8")


def load_corpus(**data):
    return Corpus(load_recipe({"model": "m", "data": data}).data)


def build_pairs(prompts):
    return [{"prompt": prompt, "chosen": f"good {index}", "rejected": "bad"} for index, prompt in enumerate(prompts)]


def run_data_command(*arguments):
    return CliRunner().invoke(app, ["data", *map(str, arguments)], catch_exceptions=False)


def test_preferences_alone_supply_demonstrations_and_prompts():
    rows = [
        {"prompt": "a", "responses": ["x", "best"], "ranks": [2, 1]},
        {"prompt": "b", "responses": ["x", "y"], "ranks": [1, 1]},
        {"prompt": "b", "responses": ["x", "y"], "ranks": [1, 2], "all_bad": True},
    ]
    corpus = load_corpus(preferences=rows, held_out=0)
    assert list(corpus.demonstrations) == [Demonstration(prompt="a", completion="best")]
    assert list(corpus.prompts) == [Record(prompt="a"), Record(prompt="b")]


@pytest.mark.parametrize("is_explicit", [True, False])
def test_test_prompts_are_excluded_from_every_stage(data, is_explicit):
    test_rows = [{"prompt": [build_user_turn(f"how was the {noun} ")]} for noun in tiny.NOUNS]
    corpus = load_corpus(**{**data, "test_prompts": test_rows if is_explicit else None})
    test_prompts = (
        {f"how was the {noun}" for noun in tiny.NOUNS}
        if is_explicit
        else {record.prompt for record in corpus.test_prompts}
    )
    for records in (corpus.demonstrations, corpus.preferences, corpus.prompts):
        assert 50 < len(records) < 64
        assert not test_prompts & {record.prompt for record in records}


def test_a_dominant_prompt_is_a_test_prompt_only_if_listed_explicitly():
    rows = build_pairs(["common"] * 60 + list(map(str, range(40))))
    assert len(load_corpus(preferences=rows, test_prompts=[{"prompt": "common"}]).preferences) == 40
    assert "common" not in {record.prompt for record in load_corpus(preferences=rows, held_out=0.99).test_prompts}


def test_a_file_with_one_prompt_runs_with_a_validation_split(one_recipe, capsys):
    summary = pipeline.run(one_recipe | {"data": {"preferences": build_pairs(["how"] * 100)}})
    assert 4 <= summary["stages"]["reward"]["held_out_pairs"] <= 20
    assert "All the prompts are the same" in capsys.readouterr().out


@given(st.integers(20, 200), st.integers(1, 200), st.integers(1, 50))
def test_a_training_row_stays_in_the_training_split_as_rows_are_added(row_count, added_count, max_count):
    table = load_table([{"prompt": f"q{index}"} for index in range(row_count + added_count)])
    old, new = (split_table(rows, 0.2, max_count) for rows in (table[:row_count], table))
    assert {record.prompt for record in old.train} <= {record.prompt for record in new.train}
    assert len(new.validation) <= max_count


@pytest.mark.parametrize(
    ("salt", "multiplier"),
    [(SplitSalt.VALIDATION, 1), (SplitSalt.TEST, 0x9E3779B97F4A7C15), (SplitSalt.PPO_VALIDATION, 0xC2B2AE3D27D4EB4F)],
)
def test_split_membership_follows_the_salted_hash_of_the_prompt(salt, multiplier):
    prompts = [f"q{index}" for index in range(100)]
    keys = {prompt: int.from_bytes(hashlib.blake2b(prompt.encode(), digest_size=8).digest()) for prompt in prompts}
    expected = [prompt for prompt in prompts if keys[prompt] * multiplier % 2**64 < 0.3 * 2**64]
    table = load_table([{"prompt": prompt} for prompt in prompts])
    assert [record.prompt for record in split_table(table, 0.3, 100, salt).validation] == expected
    if salt is SplitSalt.VALIDATION:
        assert [record.prompt for record in table[mask_validation_candidates(table, 0.3)]] == expected


@pytest.mark.parametrize("format", ["chat", "text"])
def test_prompt_and_completion_ids_match_the_full_conversation(model, format):
    chat = load_chat(model, format)
    prompt = "how was the film and the book and the play and the song and the"
    for completion in (" good", " good and\n\nbad"):
        prompt_ids, (completion_ids,) = chat.encode_exchange([build_user_turn(prompt)], [completion])
        if format == "chat":
            turns = [build_user_turn(prompt), build_assistant_turn(completion)]
            expected_ids = chat.tokenizer.apply_chat_template(turns)["input_ids"]
        else:
            expected_ids = chat.tokenizer(prompt + completion + chat.tokenizer.eos_token).input_ids
        assert chat.tokenizer.decode(prompt_ids + completion_ids) == chat.tokenizer.decode(expected_ids)
        assert prompt_ids + completion_ids == expected_ids or expected_ids[: len(prompt_ids)] != prompt_ids


def test_a_template_that_trims_completions_is_applied():
    template = tiny.CHATML.replace("m['content']", "m['content'] | trim")
    chat = ChatTokenizer(tiny.build_byte_tokenizer(eos_token="<|im_end|>", chat_template=template), "chat")
    assert (
        chat.tokenizer.decode(chat.encode_exchange([build_user_turn("how")], [" good \n"])[1][0]) == "good<|im_end|>\n"
    )


def test_check_reports_row_statistics(tmp_path):
    rows = [
        {"prompt": "a", "responses": ["long one", "mid", "x", "y"], "ranks": [1, 2, 2, 3], "note": "n"},
        {"prompt": "b", "chosen": "x", "rejected": "longer"},
        {"prompt": "b", "chosen": "x", "rejected": "longer"},
        {"prompt": "b", "chosen": "longer", "rejected": "x"},
        {"prompt": "c", "chosen": "x", "rejected": "x"},
    ]
    path = tiny.write_rows(tmp_path / "a.jsonl", rows)
    summary = json.loads(run_data_command("check", path, "--json").stdout)
    expected = {"kind": "preferences", "format": "pairs + ranking", "rows": 5, "kept": 4, "skipped": 1, "pairs": 8}
    expected |= {"ties": 1, "duplicates": 1, "contradictions": 1, "longer_wins": 5.5 / 8}
    assert {key: summary[key] for key in expected} == expected
    assert (summary["characters"]["reply"]["max"], summary["skips"][0]["places"]) == (8, ["line 5"])
    output = run_data_command("check", path).stdout
    assert "1 because the responses are all the same (line 5)" in output and re.search(r"Not used +note", output)


def test_check_with_a_model_shows_truncation_and_trained_tokens(models, tmp_path):
    untrained = build_assistant_turn("bad") | {"weight": 0}
    rows = [
        {"messages": [build_user_turn("how"), untrained, build_user_turn("and \x1b[2J"), build_assistant_turn("good")]},
        {"prompt": "the film " * 99, "completion": "good"},
    ]
    output = run_data_command("check", tiny.write_rows(tmp_path / "a.jsonl", rows), "--model", models["llama"]).stdout
    assert re.findall(r"\[\[(.*?)\]\]", output) == ["double brackets", "good<|im_end|>"]
    assert "1 to fit 128 tokens" in output and "\x1b" not in output
    for model in ("gpt2", "encoder"):
        model_summary = pipeline.check_data(build_pairs(["how"]), model=models[model])["model"]
        assert [segments[-1]["text"].split()[0][:3] for segments in model_summary["example"]] == ["goo", "bad"]


def test_convert_takes_a_mapping_and_overwrites_only_with_force(tmp_path):
    source = tmp_path / "a.csv"
    output_path = tmp_path / "out.jsonl"
    source.write_text("Q;chosen;rejected\nHow so?;007;7\n")
    result = run_data_command("convert", source, output_path)
    assert result.exit_code == 1 and "--column prompt=Q" in result.stderr and not output_path.exists()
    output_path.write_text('{"prompt": "precious"}\n')
    assert "--force" in run_data_command("convert", source, output_path, "--column", "prompt=Q").stderr
    assert (
        "being read" in run_data_command("convert", output_path, output_path, "--force").stderr
        and "precious" in output_path.read_text()
    )
    assert run_data_command("convert", source, output_path, "--column", "prompt=Q", "--force").exit_code == 0
    assert json.loads(output_path.read_text()) == {"prompt": "How so?", "responses": ["007", "7"], "ranks": [1, 2]}


def test_every_format_has_an_example_in_the_docs_that_reads_as_that_format(tmp_path):
    blocks = re.findall(r"^### `([\w-]+)`.*?```(\w+)\n(.*?)```", DOCS, re.DOTALL | re.MULTILINE)
    assert {name for name, *_ in blocks} == {schema.name for schema in SCHEMAS} | {"label-studio", "argilla"}
    for name, extension, content in blocks:
        (tmp_path / f"a.{extension}").write_text(content, encoding="utf-8")
        summary = pipeline.check_data(tmp_path / f"a.{extension}")
        assert (summary["format"], summary["skipped"]) == (name, 0)
        if summary["kind"] == "preferences":  # In every documented example, the correct response wins.
            records = list_records(tmp_path / f"a.{extension}", Preference)
            assert {record.get_winner().completion.strip() for record in records} == {"Lima."}, name


def test_check_lists_the_column_names_of_an_unrecognized_file(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Question,Good answer,Bad answer\nhow,good,bad\n")
    assert "Its columns: Question, Good answer, Bad answer." in " ".join(run_data_command("check", path).stdout.split())
