"""RLAIF with a judge as the labeler, and rounds of annotation and training."""

from collections import Counter
from itertools import product

import pytest
import tiny
import torch
from helpers import list_records, read_weights

import pipeline
from pipeline import UserError
from pipeline.data.label_store import LabelStore


def read_labels(tmp_path):
    with LabelStore(tmp_path / "run" / "labels.db") as store:
        return list(store.iter_labels())


def count_sources(tmp_path):
    return Counter(source for task, _ in read_labels(tmp_path) for source in task.sources)


def train_round_zero(recipe):
    """Train every stage, without the final evaluation of `pipeline.run`."""
    for train_stage in (pipeline.sft, pipeline.reward, pipeline.ppo):
        train_stage(recipe)


@pytest.mark.parametrize("random_fraction", [0.2, 1])
def test_judge_ranks_distinct_responses_from_newest_and_older_models(one_recipe, tmp_path, random_fraction):
    pipeline.sft(one_recipe)
    one_recipe["annotate"] = {"labeller": tiny.count_good, "labels": 80, "replies": 4, "random_share": random_fraction}
    assert pipeline.annotate(one_recipe)["model_labelled"] == 80
    assert pipeline.annotate(one_recipe)["labels"] == 80
    source_counts = count_sources(tmp_path)
    assert source_counts.keys() == {"sft", "base"}
    assert source_counts["base"] / source_counts.total() == pytest.approx(0.2, abs=0.07)
    test_prompts = {record.prompt for record in list_records(one_recipe["data"]["test_prompts"])}
    for task, label in read_labels(tmp_path):
        assert len({response.strip() for response in task.responses}) == len(task.responses)
        assert task.prompt not in test_prompts
        scores = tiny.count_good(task.responses)
        for first, second in product(range(len(scores)), repeat=2):
            assert (label.ranks[first] < label.ranks[second]) == (scores[first] > scores[second])


@pytest.mark.slow
def test_new_labels_retrain_reward_model_and_policy_but_not_sft(one_recipe, models, tmp_path, capsys):
    pipeline.run(one_recipe)
    round_zero_weights = read_weights(tmp_path / "run", "ppo")
    pipeline.annotate(one_recipe, {"annotate": {"labeller": models["scalar"], "labels": 8}})
    assert count_sources(tmp_path).keys() <= {"round 0", "sft", "base"}
    capsys.readouterr()
    summary = pipeline.run(one_recipe)
    assert capsys.readouterr().out.count("Finished before") == 1
    archived_weights = read_weights(tmp_path / "run" / "archive" / "1", "ppo")
    torch.testing.assert_close(archived_weights, round_zero_weights, rtol=0, atol=0)
    descriptions = {round["round"]: round["labels"] for round in summary["rounds"]}
    assert descriptions == {0: "64 preferences", 1: "72 preferences, 8 model-labelled"}

    # The saved recipe already names the store, which must count once. New settings do not start a new round.
    labels = pipeline.run(tmp_path / "run", ["seed=1"])["stages"]["ppo"]["labels"]
    assert (labels["round"], labels["preferences"], len(read_labels(tmp_path))) == (1, 72, 8)


def test_policy_of_another_base_is_not_sampled_and_exported_labels_count_once(one_recipe, models, tmp_path):
    train_round_zero(one_recipe)
    one_recipe |= {"model": models["neox"], "annotate": {"labeller": models["scalar"], "labels": 8}}
    pipeline.annotate(one_recipe)
    assert count_sources(tmp_path).keys() == {"base"}
    pipeline.export_labels(one_recipe, tmp_path / "export.jsonl")
    rounds = pipeline.run(one_recipe, {"data.preferences": tmp_path / "export.jsonl"})["rounds"]
    assert {round["labels"] for round in rounds} == {
        "64 preferences, another base",
        "8 preferences, all model-labelled",
    }


@pytest.mark.slow
def test_unattended_rounds_train_from_prompts_alone_and_can_be_extended(one_recipe, models, tmp_path):
    one_recipe["data"] = {name: one_recipe["data"][name] for name in ("prompts", "test_prompts")}
    one_recipe["annotate"] = {"labeller": models["scalar"], "labels": 12, "rounds": 2}
    one_recipe["evaluate"] = {"judge": models["scalar"]}
    assert "rounds 1 to 2" in pipeline.run(one_recipe, dry_run=True)["plan"]["annotate"]
    assert not (tmp_path / "run").exists()
    summary = pipeline.run(one_recipe)
    assert sorted(round["round"] for round in summary["rounds"]) == [1, 2]
    assert pipeline.run(one_recipe) == summary

    summary = pipeline.run(one_recipe, ["annotate.rounds=3"])
    assert sorted(round["round"] for round in summary["rounds"]) == [1, 2, 3]
    assert Counter(label.round for _, label in read_labels(tmp_path)) == {1: 12, 2: 12, 3: 12}
    assert summary["judge"]["part_played"] == "labelled the preferences"
    report = (tmp_path / "run" / "report.html").read_text()
    for round in summary["rounds"]:
        row = report.split(f"<strong>Round {round['round']}</strong>")[1]
        assert f"{12 * round['round']} preferences, all model-labelled" in row[:200]
        assert f"{round['win_rate']:.1%}" in row[:400]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["annotate.rounds=2"], "need a `labeller`"),
        (["annotate.labeller=trained"], "cannot be the reward model"),
        (["annotate.rounds=2", "annotate.labeller=absent.py:f"], "annotate.labeller, tried on"),
        (["ppo.guard.judge=people"], "cannot use human judgments"),
    ],
)
def test_invalid_round_settings_fail_before_any_file_is_written(one_recipe, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        pipeline.run(one_recipe, overrides)
    assert not (tmp_path / "run").exists()
