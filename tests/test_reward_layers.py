"""`reward.layers`: a reward model on the first layers of its backbone."""

from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import pipeline
from pipeline import UserError
from pipeline.models.classifier import SequenceClassifier, check_scalar_head, load_with_scalar_head

IDS = torch.tensor([[5, 9, 7, 11]])


def test_truncation_keeps_the_first_layers_and_loads_in_stock_transformers(any_model, tmp_path):
    load_with_scalar_head(any_model, AutoTokenizer.from_pretrained(any_model), layers=1)[0].save_pretrained(tmp_path)
    truncated = AutoModel.from_pretrained(tmp_path, dtype=torch.float32)
    original = AutoModel.from_pretrained(any_model, dtype=torch.float32)
    last_norm = [module for module in original.children() if "Norm" in type(module).__name__][-1]
    expected = last_norm(original(IDS, output_hidden_states=True).hidden_states[1])
    torch.testing.assert_close(truncated(IDS).last_hidden_state, expected)


@pytest.mark.parametrize("lora", [None, True])
def test_a_truncated_reward_model_learns_and_serves_as_ppo_reward_and_value_model(one_recipe, lora):
    overrides = {"reward": {"layers": 1, "lora": lora, "max_steps": 60}, "data.held_out": 0.25}
    reward = pipeline.reward(one_recipe, overrides)
    assert reward["accuracy"] >= 0.9
    saved, report = AutoModelForSequenceClassification.from_pretrained(reward["model"], output_loading_info=True)
    assert len(saved.transformer.h) == 1 and not report["missing_keys"] and not report["unexpected_keys"]
    assert not (Path(reward["model"]) / "adapter").exists()
    assert Path(pipeline.ppo(one_recipe, overrides)["model"]).is_dir()


def test_active_learning_uses_the_trained_depth_or_else_reward_layers(one_recipe, monkeypatch):
    depths = set()
    compute_features = SequenceClassifier.compute_features

    def record_depth(self, inputs):
        depths.add(len(self.model.transformer.h))
        return compute_features(self, inputs)

    monkeypatch.setattr(SequenceClassifier, "compute_features", record_depth)
    one_recipe["annotate"] = {"labeller": tiny.count_good, "labels": 8}
    pipeline.annotate(one_recipe, {"reward.layers": 1})
    assert depths == {1}
    depths.clear()
    pipeline.reward(one_recipe)
    pipeline.annotate(one_recipe, {"reward.layers": 1, "annotate.labels": 80})
    assert depths == {2}


def test_a_trained_head_is_zeroed_when_layers_are_truncated(trained):
    directory = trained["reward"]["model"]
    tokenizer = AutoTokenizer.from_pretrained(directory)
    assert not load_with_scalar_head(directory, tokenizer, layers=1)[0].score.weight.any()
    assert load_with_scalar_head(directory, tokenizer, layers=2)[0].score.weight.any()


def test_more_layers_than_the_model_has_are_rejected_before_sft(one_recipe):
    with pytest.raises(UserError, match=r"`reward.layers` is 3, but .* has only 2"):
        pipeline.run(one_recipe, {"reward.layers": 3})
    assert not (Path(one_recipe["output_dir"]) / "sft").exists()


@pytest.mark.parametrize("model_type", ["t5", "gpt_neo", "funnel"])
def test_an_architecture_without_a_single_layer_count_is_rejected(model_type, tmp_path):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="cannot be truncated"):
        load_with_scalar_head(str(tmp_path), None, layers=2)
    with pytest.raises(UserError, match="cannot be truncated"):
        check_scalar_head(str(tmp_path), layers=2)
