"""`rlhf score`, against scores from plain transformers and worked examples."""

import json

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

import pipeline
from pipeline.cli import app
from reward_model.calibration import compute_calibration_bins, compute_calibration_error


def test_metrics_match_plain_transformers(models, tmp_path):
    words = tiny.GOOD + tiny.BAD
    rows = [
        {"prompt": noun, "chosen": " ".join(words[i % 6 :][:2]), "rejected": " ".join(words[: 1 + i % 4][::-1])}
        for i, noun in enumerate(tiny.NOUNS * 2)
        if i % 6
    ]
    tie = {"prompt": "how", "responses": ["good", "bad"], "ranks": [1, 1]}
    same = {"prompt": "how", "chosen": "Good", "rejected": "good"}  # identical after tokenization
    path = tiny.write_rows(tmp_path / "p.jsonl", [tie, same, *rows])
    result = json.loads(CliRunner().invoke(app, ["score", models["scalar"], path, "--json"]).stdout)

    model = AutoModelForSequenceClassification.from_pretrained(models["scalar"])
    tokenizer = AutoTokenizer.from_pretrained(models["scalar"])

    def compute_score(row, side):
        return model(**tokenizer(row["prompt"], row[side], return_tensors="pt")).logits.item()

    gaps = np.array([compute_score(row, "chosen") - compute_score(row, "rejected") for row in rows])
    lengths = np.array([len(row["chosen"]) - len(row["rejected"]) for row in rows])
    assert (result["pairs"], result["skipped"]) == (len(rows), 1) and 0 < result["accuracy"] < 1
    assert result["accuracy"] == pytest.approx((gaps > 0).mean())
    assert result["longer_wins"] == pytest.approx((np.sign(lengths) / 2 + 0.5).mean())
    assert result["shorter_won"]["accuracy"] == pytest.approx((gaps[lengths < 0] > 0).mean())
    both_orders = np.corrcoef([*gaps, *-gaps], [*lengths, *-lengths])[0, 1]
    assert result["length_correlation"] == pytest.approx(both_orders, abs=1e-4)
    worst = gaps.argmin()
    mistake = result["mistakes"][0]
    assert (mistake["place"], mistake["scored_higher"]) == (f"line {worst + 3}", rows[worst]["rejected"])
    assert mistake["confidence"] == pytest.approx(1 / (1 + np.exp(gaps[worst])), abs=1e-5)


def test_training_data_is_flagged_and_inverted_labels_have_zero_accuracy(trained, data):
    output = CliRunner().invoke(app, ["score", trained["reward"]["model"], data["preferences"]]).stdout
    assert "so these metrics are inflated" in output
    swapped = [{"prompt": f"how was the {noun}", "chosen": "awful", "rejected": "good"} for noun in tiny.NOUNS]
    result = pipeline.score(trained["reward"]["model"], swapped)
    assert (result["accuracy"], result["trained_on"]) == (0, [])


def test_invalid_models_and_data_are_rejected(models, data):
    ties = [{"prompt": "how", "responses": ["good", "bad"], "ranks": [1, 1]}]
    for model, source, message in [
        ("gpt2", data["preferences"], "no trained scoring head"),
        ("toxicity", data["preferences"], "has several labels"),
        ("scalar", data["prompts"], "holds prompts, not preferences"),
        ("scalar", ties, "only ties"),
    ]:
        with pytest.raises(pipeline.UserError, match=message):
            pipeline.score(models[model], source)


def test_calibration_of_worked_gaps():
    gap_75 = np.log(3)
    gap_95 = np.log(19)
    bins = compute_calibration_bins(torch.tensor([gap_75] * 3 + [-gap_75, gap_95, -gap_95, 0.0], dtype=torch.float64))
    rows = [[row[key] for key in ("low", "high", "pairs", "confidence", "accuracy")] for row in bins]
    assert np.allclose(rows, [(0.5, 0.6, 1, 0.5, 0.5), (0.7, 0.8, 4, 0.75, 0.75), (0.9, 1, 2, 0.95, 0.5)])
    assert compute_calibration_error(bins) == pytest.approx(2 * 0.45 / 7)
