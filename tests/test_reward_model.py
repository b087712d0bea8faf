"""Reward model training, and scoring with trained and third-party classifiers."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from forked import ForkedProcess
from helpers import FP32, build_trainer, load_table, plan_stage
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import pipeline
from pipeline import UserError
from pipeline.config.scorers import ScorerSettings
from pipeline.data.examples import EncodedPrompt, Ranking
from pipeline.data.records import Record
from pipeline.data.splits import split_table
from pipeline.generation.completions import Completion
from pipeline.models.classifier import SequenceClassifier, load_with_scalar_head
from pipeline.rewards.pairwise_metrics import ScoredPairs
from pipeline.rewards.scorers import Scorer
from pipeline.stages.reward import compute_reward_sums

EXCHANGES = [("how was the film", "good"), ("how", "dull and bad and awful and dull"), ("the book and the play", "")]

PLAIN_TRANSFORMERS = """
import json, sys
from transformers import AutoModelForSequenceClassification, AutoTokenizer
model = AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
chats = [[{"role": "user", "content": p}, {"role": "assistant", "content": r}] for p, r in json.loads(sys.argv[2])]
batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
print(json.dumps(model(**batch).logits[:, 0].tolist()))
"""


def compute_scores(parts, exchanges, format="chat"):
    scorer = Scorer([ScorerSettings.model_validate(part) for part in parts], [], format, FP32, 1024)
    return scorer([Completion(EncodedPrompt(Record(prompt=prompt), []), text, [], True) for prompt, text in exchanges])


def read_config(directory):
    return json.loads((Path(directory) / "config.json").read_text())


def test_a_score_is_batch_invariant_and_matches_plain_transformers(trained, tmp_path):
    directory = trained["reward"]["model"]
    config = read_config(directory)
    batched = compute_scores([directory], EXCHANGES)
    assert config["pad_token_id"] not in (None, config["eos_token_id"])
    assert [compute_scores([directory], [exchange])[0] for exchange in EXCHANGES] == pytest.approx(batched, abs=1e-5)

    (tmp_path / "score.py").write_text(PLAIN_TRANSFORMERS)
    output, _ = ForkedProcess(tmp_path / "score.py", directory, json.dumps(EXCHANGES)).communicate()
    raw = json.loads(output.splitlines()[-1])
    normalized = [(score - config["score_shift"]) / config["score_scale"] for score in raw]
    assert normalized == pytest.approx(batched, abs=1e-5)


def test_the_responses_of_a_ranking_use_prefix_sharing(recipe, tmp_path):
    row = {"prompt": "how", "responses": ["good", "great", "bad", "dull"], "ranks": [2, 1, 3, 2]}
    recipe["data"] = {"preferences": tiny.write_rows(tmp_path / "p.jsonl", [row])}
    reward = plan_stage("reward", recipe)
    rows = []
    model = SequenceClassifier(
        lambda: load_with_scalar_head(recipe["model"], reward.encoder.tokenizer), reward.encoder, FP32
    )
    model.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel()))
    compute_reward_sums(model, reward.examples)
    (ranking,) = reward.examples
    prompt = len(reward.encoder.chat.encode_prompt([{"role": "user", "content": "how"}]))
    assert (
        len(rows) == 1 and prompt < rows[0] <= sum(len(encoded["input_ids"]) for encoded in ranking.inputs) - 3 * prompt
    )


def build_preferences(prompts):
    return load_table([{"prompt": prompt, "chosen": str(i), "rejected": "no"} for i, prompt in enumerate(prompts)])


def test_records_with_the_same_prompt_are_in_the_same_split():
    parts = split_table(build_preferences([f"q{i % 100}" for i in range(400)]), 0.2, 500)
    assert 40 <= len(parts.validation) <= 120
    assert not {record.prompt for record in parts.train} & {record.prompt for record in parts.validation}


@pytest.mark.parametrize(
    "prompts", [["same"] * 300, ["same"] * 300 + ["a", "b"], [""] * 300 + list(map(str, range(400)))]
)
def test_an_empty_or_dominant_prompt_splits_by_record(prompts):
    validation = split_table(build_preferences(prompts), 0.2, 500).validation
    assert 35 <= sum(record.prompt == prompts[0] for record in validation) <= 85


def assert_normalized(directory, records):
    exchanges = [(record.prompt, response) for record in records for response in record.responses]
    scores = torch.tensor(compute_scores([directory], exchanges))
    assert (scores.mean().item(), scores.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-4)


def test_saved_scores_have_zero_mean_and_unit_variance(recipe):
    overrides = {"data.held_out": 0.7}
    records = split_table(load_table(recipe["data"]["preferences"]), 0.7, 500).validation
    directory = pipeline.reward(recipe, overrides)["model"]
    assert_normalized(directory, records)


def test_an_untrained_head_is_rejected(model, trained, tmp_path):
    headless = shutil.copytree(trained["reward"]["model"], tmp_path / "headless") / "model.safetensors"
    save_file({name: value for name, value in load_file(headless).items() if "score" not in name}, headless)
    for directory in (model, headless.parent):
        with pytest.raises(UserError, match="no trained scoring head"):
            compute_scores([directory], EXCHANGES)


def compute_logits(directory, *texts):
    model = AutoModelForSequenceClassification.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    return model(**tokenizer(*texts, return_tensors="pt")).logits[0].detach()


def test_a_reward_with_a_different_tokenizer_matches_plain_transformers(ppo_recipe, models):
    trainer, prompts = build_trainer(ppo_recipe, {"ppo.reward": models["scalar"]})
    step = trainer.train_step(prompts[:6], 0)
    expected = [
        compute_logits(models["scalar"], [completion.prompt.record.prompt], [completion.text]).item()
        for completion in step.completions
    ]
    assert step.scores.raw.tolist() == pytest.approx(expected, abs=1e-5)


def test_classifier_input_in_the_text_format_and_with_reply_only(models):
    directory = models["scalar"]
    exchange = [("the film was", " good")]
    assert compute_scores([directory], exchange, "text") == pytest.approx(
        compute_logits(directory, "the film was good").tolist()
    )
    assert compute_scores([{"model": directory, "reply_only": True}], exchange) == pytest.approx(
        compute_logits(directory, "good").tolist()
    )


@pytest.mark.parametrize("label", [None, "nice"])
def test_a_classifier_with_several_labels_requires_a_valid_label(models, label):
    with pytest.raises(UserError, match="clean, rude, toxic"):
        compute_scores([{"model": models["toxicity"], "label": label}], EXCHANGES)


def test_a_negative_weight_negates_a_score_in_a_sum(models):
    parts = [
        {"model": models["toxicity"], "label": "toxic", "weight": -2},
        {"function": tiny.count_good, "weight": 0.5},
    ]
    toxic = compute_logits(models["toxicity"], *EXCHANGES[0]).softmax(-1)[2]
    assert compute_scores(parts, EXCHANGES[:1]) == pytest.approx([-2 * toxic.logit().item() + 0.5], abs=1e-5)


def test_a_third_party_decoder_without_a_pad_token_matches_plain_transformers(models, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(models["gpt2"], num_labels=1).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(models["gpt2"]).save_pretrained(tmp_path)
    expected = [compute_logits(tmp_path, prompt + text).item() for prompt, text in EXCHANGES]
    assert compute_scores([tmp_path], EXCHANGES, "text") == pytest.approx(expected, abs=1e-5)


def test_a_decoder_learns_the_preferences(trained):
    assert trained["reward"]["accuracy"] >= 0.9


@pytest.mark.parametrize("lora", [None, True])
@pytest.mark.parametrize("start", ["encoder", "toxicity"])
def test_an_encoder_learns_the_preferences_and_is_saved_as_it_was_trained(one_recipe, models, start, lora):
    overrides = {"reward.model": models[start], "reward.lora": lora, "reward.max_steps": 50, "data.held_out": 0.7}
    records = split_table(plan_stage("reward", one_recipe, overrides).corpus.preferences, 0.7, 500).validation
    results = pipeline.reward(one_recipe, overrides)
    assert results["accuracy"] >= 0.9
    assert_normalized(results["model"], records)


def test_accuracy_and_the_length_baseline():
    rankings = [
        Ranking([], ranks=[1, 2, 2], margin=0, response_characters=[8, 3, 1]),
        Ranking([], ranks=[1, 2], margin=0, response_characters=[1, 6]),
        Ranking([], ranks=[1, 1], margin=0, response_characters=[1, 1]),
    ]
    scores = [[1.0, 2, 3], [1.0, 0], [0.0, 9]]
    pairs = ScoredPairs.from_rankings(rankings, [1, 2, 3], scores)
    result = pairs.compute_accuracy()
    assert (result["accuracy"], result["longer_wins"], len(pairs)) == pytest.approx((1 / 3, 2 / 3, 3))
