"""The unit and significance of a comparison, judge failures, training overlap, and the algorithm's name in output."""

import base64
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from helpers import load_table
from scipy import stats

import pipeline
from pipeline.artifacts.run_directory import RunDirectory
from pipeline.config.schema import CommonSettings
from pipeline.config.scorers import ScorerSettings
from pipeline.data.examples import EncodedPrompt
from pipeline.data.records import Record
from pipeline.distributed.context import DistributedContext
from pipeline.evaluation.comparison import compute_outcomes
from pipeline.evaluation.report.charts import plot_loss
from pipeline.evaluation.statistics import fit_bradley_terry
from pipeline.evaluation.verdict import classify_win_rate, format_win_rate
from pipeline.generation.completions import Completion
from pipeline.rewards.judges import open_judge
from pipeline.rewards.prompt_groups import group_by_prompt, select_prompt_rows


def count_characters(completions):
    return [len(completion) for completion in completions]


def build_reference_rows(prompt_count, rows_per_prompt):
    return [
        {"prompt": f"how was show {index}", "reference": 10 * index + row}
        for index in range(prompt_count)
        for row in range(rows_per_prompt)
    ]


def build_model_judge(*scores):
    """A judge that gives every completion of the nth model `scores[n]`. The check before sampling is its first call."""
    remaining = iter([0, *scores])

    def score_completions(completions):
        return [next(remaining)] * len(completions)

    return score_completions


@pytest.fixture
def compare(models, tmp_path):
    def run_comparison(*names, **settings):
        defaults = {"judge": count_characters, "out": tmp_path / "out", "max_new_tokens": 4, "precision": "fp32"}
        return pipeline.compare(*(names or (models["gpt2"], models["neox"])), **defaults | settings)

    return run_comparison


def test_max_prompts_counts_distinct_prompts_independently_of_row_order(compare, tmp_path):
    rows = build_reference_rows(20, 3)
    summary = compare(prompts=rows, max_prompts=6)
    completions = RunDirectory(tmp_path / "out").read_jsonl("replies.jsonl")
    prompts = {completion["prompt"] for completion in completions}
    assert summary["comparisons"][0]["prompts"] == len(prompts) == 6
    assert prompts != {row["prompt"] for row in rows[:18]}
    random.Random(0).shuffle(rows)
    assert compare(prompts=rows, max_prompts=6) == summary
    assert RunDirectory(tmp_path / "out").read_jsonl("replies.jsonl") == completions


def test_a_function_scores_a_completion_against_every_row_of_its_prompt(compare, models, tmp_path):
    scored_references = set()

    def score_completions(reference):
        return [None if value % 10 == 2 else value for value in reference]

    def record_references(reference):
        scored_references.update(reference)
        return reference

    rows = build_reference_rows(4, 3)
    compare(
        models["gpt2"], f"best-of-2:{models['gpt2']}", prompts=rows, judge=score_completions, reward=record_references
    )
    scores = {(line["prompt"], line["score"]) for line in RunDirectory(tmp_path / "out").read_jsonl("replies.jsonl")}
    assert scores == {(f"how was show {index}", 10 * index + 0.5) for index in range(4)}
    assert scored_references == {row["reference"] for row in rows}


@pytest.mark.parametrize(("temperature", "sample_count"), [(1, 12), (0, 1)])
def test_a_single_prompt_is_sampled_once_per_row_unless_decoding_is_greedy(compare, temperature, sample_count):
    summary = compare(prompts=[{"prompt": "how"}] * 20, max_prompts=12, temperature=temperature)
    assert summary["comparisons"][0]["prompts"] == sample_count
    assert "only one distinct prompt" in summary["caveats"][-1]


def test_four_wins_of_four_are_not_significant(compare):
    summary = compare(prompts=build_reference_rows(4, 10), judge=build_model_judge(0, 1))
    assert summary["comparisons"][0]["wins"] == 4
    assert "not significantly different" in summary["verdict"]
    assert "win rate of 100% (95% CI 40 to 100)" in summary["verdict"]


@pytest.mark.parametrize("tie_count", [0, 3, 200])
def test_the_verdict_and_the_printed_interval_agree_with_the_exact_sign_test(tie_count):
    counts = [(wins, total - wins) for total in (1, 4, 5, 6, 17, 30, 250) for wins in range(total + 1)]
    for wins, losses in counts:
        rate = compute_outcomes(np.repeat([1, 0.5, 0], [wins, tie_count, losses]))
        is_significant = stats.binomtest(wins, wins + losses).pvalue < 0.05
        low, high = map(float, re.search(r"95% CI ([\d.]+) to ([\d.]+)", format_win_rate(rate)).groups())
        assert (classify_win_rate(rate) == "better") == (low > 50) == (is_significant and wins > losses)
        assert (classify_win_rate(rate) == "worse") == (high < 50) == (is_significant and wins < losses)


def test_ratings_do_not_separate_models_on_four_prompts():
    ratings = fit_bradley_terry([(1, 0), (2, 0), (2, 1)], np.array([[1.0] * 4, [0.5] * 4, [0.0] * 4]), 0)
    assert ratings[1].low < 0 < ratings[1].value


def simulate_false_positive_rate(prompt_count, rows_per_prompt, trial_count):
    """Two equally good models, each with a random quality per prompt that all rows of that prompt share."""
    table = load_table(build_reference_rows(prompt_count, rows_per_prompt), Record)
    records = group_by_prompt(list(select_prompt_rows(table, 500)), temperature=1)
    generator = np.random.default_rng(0)
    scores = {}

    def score_completions(completions, reference):
        return [scores[text][row] for text, row in zip(completions, reference, strict=True)]

    distributed = DistributedContext(CommonSettings(precision="fp32"))
    sides = [[Completion(EncodedPrompt(record, []), text, [], True) for record in records] for text in "ab"]
    false_count = 0
    for _ in range(trial_count):
        for text in "ab":
            scores[text] = generator.normal(size=prompt_count).repeat(10) + generator.normal(0, 0.3, 10 * prompt_count)
        judge = open_judge([ScorerSettings(function=score_completions)], records, "chat", distributed, None)
        false_count += classify_win_rate(compute_outcomes(judge.compute_credits(*sides))) != "inconclusive"
    return false_count / trial_count


@pytest.mark.parametrize(("prompt_count", "rows_per_prompt", "trial_count"), [(4, 8, 200), (12, 4, 400), (63, 3, 300)])
def test_the_false_positive_rate_is_at_most_5_percent_with_repeated_prompts(prompt_count, rows_per_prompt, trial_count):
    assert simulate_false_positive_rate(prompt_count, rows_per_prompt, trial_count) <= 0.05


@pytest.mark.parametrize("prompt_count", [4, 8, 63, 256, 500])
def test_the_exact_false_positive_rate_is_at_most_5_percent(prompt_count):
    win_counts = np.arange(prompt_count + 1)
    verdicts = [
        classify_win_rate(compute_outcomes(np.repeat([1, 0], [wins, prompt_count - wins]))) for wins in win_counts
    ]
    is_false = np.array(verdicts) != "inconclusive"
    assert stats.binom.pmf(win_counts[is_false], prompt_count, 0.5).sum() <= 0.05


def test_an_unscored_model_gets_no_verdict_and_does_not_affect_other_comparisons(compare, models, tmp_path):
    names = [models[shape] for shape in tiny.SHAPES]
    summary = compare(*names, prompts=build_reference_rows(8, 1), judge=build_model_judge(-2, None, -1))
    unscored, scored, _ = summary["comparisons"]
    assert (unscored["win_rate"], unscored["failures"], scored["wins"]) == (None, 8, 8)
    assert f"{names[2]} is better than" in summary["verdict"] and f"no verdict on {names[1]}" in summary["verdict"]
    assert [rating["model"] for rating in summary["ratings"]] == [names[2], names[0]]
    assert [metrics["judge_score"] for metrics in summary["models"].values()] == [-2, None, -1]
    lines = RunDirectory(tmp_path / "out").read_jsonl("replies.jsonl")
    assert {line["score"] for line in lines if line["model"] == names[1]} == {None}
    assert not any("NaN" in (tmp_path / "out" / name).read_text() for name in ("summary.json", "replies.jsonl"))


def test_a_run_finishes_if_the_judge_scores_nothing(one_recipe, tmp_path):
    one_recipe["ppo"]["guard"] = False  # The last step is saved, so there is a tuned model to judge.
    overrides = {"sft.epochs": 0, "ppo.reward": count_characters, "alternatives": ["best-of-2"]}
    summary = pipeline.run(one_recipe, overrides | {"evaluate.judge": lambda completions: [None] * len(completions)})
    assert "there is no verdict" in summary["verdict"] and not summary["checkpoints"] and not summary["ratings"]
    assert "no verdict" in (tmp_path / "run" / "ppo" / "model" / "README.md").read_text()


def test_completions_that_the_judge_truncates_are_counted_once(compare, models, tmp_path):
    judge = [{"model": models["scalar"]}, {"function": count_characters}]
    summary = compare(prompts=build_reference_rows(3, 4), judge=judge, max_new_tokens=100)
    assert 0 < summary["judge"]["truncated"] <= 6
    assert any(caveat.startswith(f"{summary['judge']['truncated']} completions") for caveat in summary["caveats"])


@pytest.fixture(scope="module")
def finished_run(models, tmp_path_factory):
    """SFT on texts, then PPO on 5 prompts, which validation repeats. The 8 test prompts have 3 rows each."""
    directory = tmp_path_factory.mktemp("project")
    files = {
        "demonstrations": [
            {"text": f"how was {name} {index}? good"} for name in ("film", "show") for index in range(8)
        ],
        "prompts": [{"prompt": f"how was book {index}"} for index in range(5)],
        "test_prompts": build_reference_rows(8, 3),
    }
    data = {name: tiny.write_rows(directory / f"{name}.jsonl", rows) for name, rows in files.items()}
    recipe = tiny.build_recipe(models["gpt2"], data, directory / "run")
    pipeline.run(recipe, {"format": "text", "ppo.reward": count_characters})
    return RunDirectory(directory / "run")


def test_a_run_and_its_checkpoint_curve_count_distinct_prompts(finished_run):
    summary = finished_run.read_json("summary.json")
    assert {comparison["prompts"] for comparison in summary["comparisons"]} == {8}
    assert {point["prompts"] for point in summary["checkpoints"]} == {5}


def test_the_model_card_gives_the_length_controlled_rate_with_its_interval(finished_run):
    card = (Path(finished_run.get_model_path("ppo")) / "README.md").read_text()
    for comparison in finished_run.read_json("summary.json")["comparisons"]:
        rate = comparison["length_controlled"]
        expected = f"{rate['win_rate']:.1%} (95% CI {100 * rate['low']:.1f} to {100 * rate['high']:.1f})"
        assert comparison["model"] != "ppo" or f"length-controlled {expected}" in card


def test_compare_counts_the_prompts_that_each_model_was_trained_on(compare, finished_run, models):
    prompts = ["How was film 1?", "how was film 2", "how was book 3", "how was book 3", "how was show 4", "a new one"]
    names = models["gpt2"], finished_run.get_model_path("sft"), finished_run.get_model_path("ppo")
    summary = compare(*names, prompts=[{"prompt": prompt, "row": row} for row, prompt in enumerate(prompts)])
    assert [metrics["trained_prompts"] for metrics in summary["models"].values()] == [None, 2, 3]
    finding = f"{names[2]} was trained on 3 of the 5 prompts"
    assert finding in summary["verdict"] and finding in summary["caveats"][-1]


def test_compare_reads_the_data_of_a_moved_format_1_run(compare, tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "format-1.tar.xz", tmp_path, filter="data")
    names = tmp_path / "base", tmp_path / "run" / "sft" / "model"
    summary = compare(*names, prompts=tmp_path / "demonstrations.jsonl", max_prompts=10)
    assert "trained on 10 of the 10 prompts" in summary["verdict"]
    assert "trained on" not in compare(*names, prompts=tmp_path / "test_prompts.jsonl")["verdict"]

    # Format 1 trained on variants of its test prompts.
    test_prompt = json.loads((tmp_path / "test_prompts.jsonl").read_text().splitlines()[0])["prompt"]
    rows = [{"prompt": prompt, "completion": "good"} for prompt in (test_prompt.upper(), "another")]
    tiny.write_rows(tmp_path / "demonstrations.jsonl", rows)
    assert "trained on 1 of the 8" in compare(*names, prompts=tmp_path / "test_prompts.jsonl")["verdict"]


def test_compare_reports_training_data_that_it_cannot_read(compare, one_recipe):
    rows = [{"prompt": f"how was film {index}", "completion": "good"} for index in range(8)]
    model = pipeline.sft(one_recipe, {"data.demonstrations": rows})["model"]
    summary = compare(one_recipe["model"], model, prompts=rows)
    assert "could not be checked" in summary["caveats"][-1] and "rows were not saved" in summary["caveats"][-1]


@pytest.mark.parametrize(("algorithm", "is_tuned"), [("grpo", True), ("rloo", False)])
def test_the_output_names_the_configured_algorithm(one_recipe, tmp_path, capsys, algorithm, is_tuned):
    """The judge is also the reward, so a caveat states its role. A constant reward selects step 0."""
    reward = count_characters if is_tuned else lambda completions: [0] * len(completions)
    one_recipe["ppo"] |= {"algorithm": algorithm, "reward": reward, "guard": not is_tuned, "unfinished_penalty": 0}
    summary = pipeline.run(one_recipe, {"sft.epochs": 0, "alternatives": ["best-of-2"]})
    name = algorithm.upper()
    assert summary["verdict"].startswith(f"{name} is" if is_tuned else f"{name} did not improve")
    assert list(summary["models"]) == ["base", "best-of-2", "ppo"]
    assert summary["judge"]["part_played"] == "supplied PPO's reward"

    report = re.sub(r"<[^>]*>", " ", (tmp_path / "run" / "report.html").read_text())
    card = (tmp_path / "run" / "ppo" / "model" / "README.md").read_text()
    terminal = capsys.readouterr().out.partition("\ncompare\n")[2]
    assert f"{name} against base" in terminal
    for text in (report, card, terminal):
        assert name in text
        assert not re.search(r"PPO|(?<![\w/.])ppo(?![\w/.])", text)  # Paths and recipe keys keep `ppo`.


def test_the_loss_chart_plots_every_validation():
    def count_markers(validated_steps):
        steps = [
            {"step": step, "loss": 1} | ({"held_out_loss": 2} if step in validated_steps else {}) for step in range(12)
        ]
        svg = base64.b64decode(plot_loss(steps, 5).data_url.partition(",")[2]).decode()
        return len(re.findall(r"<use [^>]*fill: #d9822b", svg))

    assert count_markers([2, 5, 11]) == count_markers([11]) + 2
