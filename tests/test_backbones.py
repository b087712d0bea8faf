"""Reward and value models on backbones that transformers has no classifier for, and reward adapters in stock peft."""

import re
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from helpers import CPU, FP32
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from pipeline import UserError
from pipeline.algorithms.actor_critic import ActorCritic, ValueModel, create_value_head
from pipeline.config.schema import LoraSettings
from pipeline.data.encoding import TokenSequence
from pipeline.models import classifier
from pipeline.models.base import get_trainable_parameters
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.loading import check_causal_lm, load_chat
from reward_model.normalization import Normalization

IDS = [5, 9, 7, 11, 13, 6, 8, 10]
BATCH = CompletionBatch.from_sequences([TokenSequence.from_prompt_completion(IDS[:2], [*IDS[2:], 0])], CPU)
EXCHANGES = [("how was the film", "good"), ("how", "dull and bad and awful and dull")]


@pytest.fixture(scope="module", params=tiny.SHAPES_WITHOUT_CLASSIFIER)
def backbone(request, tmp_path_factory):
    return tiny.save_language_model(request.param, tmp_path_factory.mktemp("backbone") / request.param)


def perturb_trainable_parameters(network):
    torch.manual_seed(0)
    for weight in get_trainable_parameters(network).values():
        weight.add_(0.05 * torch.randn_like(weight))


def train_one_step(network, compute_loss):
    perturb_trainable_parameters(network)
    compute_loss().backward()
    for parameter in network.parameters():
        if parameter.grad is not None:
            parameter.data.sub_(1e-3 * parameter.grad.to_dense())


def test_a_saved_reward_model_gives_its_scores_in_transformers_and_as_a_value_model(backbone, tmp_path):
    lora = LoraSettings()
    encoder = classifier.build_training_encoder(backbone, "chat", None)
    load = partial(classifier.load_with_scalar_head, backbone, encoder.tokenizer)
    reward = classifier.SequenceClassifier(load, encoder, FP32, lora)
    inputs = [{"input_ids": IDS}, {"input_ids": IDS[:3]}]
    train_one_step(reward, lambda: reward(inputs).sum())
    reward.save_model(tmp_path, Normalization(), {}, None, with_adapter=True)
    expected = reward(inputs)[:, 0]

    scores = classifier.load_trained_classifier(str(tmp_path)).score(
        transformers.AutoModel.from_pretrained(tmp_path)(torch.tensor([IDS])).last_hidden_state[0, [-1, 2]]
    )
    torch.testing.assert_close(scores[:, 0], expected, rtol=0, atol=1e-4)
    value_model = ValueModel(str(tmp_path), CausalLM(backbone, load_chat(backbone), FP32, lora), weight=1.0)
    torch.testing.assert_close(value_model(BATCH)[[-1, 1]], expected, rtol=0, atol=1e-4)


def test_the_shared_critic_reads_the_last_hidden_state(backbone):
    policy = CausalLM(backbone, load_chat(backbone), FP32, LoraSettings(), training_ids=[[0]])
    model = ActorCritic(policy, create_value_head(policy), temperature=1.0)
    train_one_step(model, lambda: sum(model(BATCH)[:2]).sum())
    hidden = policy.build_merged_model().base_model(torch.tensor([IDS])).last_hidden_state[0, 1:]
    torch.testing.assert_close(model(BATCH)[1], model.critic(hidden)[:, 0], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("shape", "layers"), [("gemma4", 2), ("gemma3n", 3), ("gemma3n", 1), ("falcon_h1", 1)])
def test_a_truncated_backbone_computes_its_first_layers(shape, layers, tmp_path):
    name = tiny.save_language_model(shape, tmp_path / "base")
    tokenizer = classifier.build_training_encoder(name, "chat", None).tokenizer
    model, trained_in_full = classifier.load_with_scalar_head(name, tokenizer, layers)
    model.save_pretrained(tmp_path / "truncated")
    assert trained_in_full == {"score.weight"}
    outputs = []
    for model in (
        AutoModelForCausalLM.from_pretrained(name),
        classifier.load_trained_classifier(str(tmp_path / "truncated")),
    ):
        blocks = model.get_decoder().layers
        blocks[layers - 1].register_forward_hook(lambda _, __, output: outputs.append(output))
        model(torch.tensor([IDS]))
    assert len(blocks) == layers
    torch.testing.assert_close(*outputs)


def test_a_depth_that_gemma4_cannot_have_is_rejected_with_those_that_it_can(tmp_path):
    with pytest.raises(UserError, match="only to 2 layers"):
        classifier.check_scalar_head(tiny.save_language_model("gemma4", tmp_path), layers=3)


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    config = transformers.Gemma3nConfig()
    config.save_pretrained(tmp_path)

    def require_timm(*_, **__):
        raise ImportError(
            "\nTimmWrapperModel requires the timm library. You can install it with pip:\n`pip install timm`."
        )

    monkeypatch.setattr(transformers.Gemma3nForConditionalGeneration, "from_pretrained", require_timm)
    with pytest.raises(UserError, match=r"Cannot load the model .* `pip install timm`"):
        check_causal_lm(str(tmp_path))


def compute_stock_scores(model, tokenizer):
    chats = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}] for prompt, text in EXCHANGES
    ]
    return model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]


def compute_own_scores(name):
    encoder = classifier.build_scoring_encoder(name, "chat")
    model = classifier.SequenceClassifier(
        lambda: (classifier.load_trained_classifier(name), ()), encoder, FP32, frozen=True
    )
    inputs = [encoder(prompt, [text], 128)[0] for prompt, text in EXCHANGES]
    scores = model(inputs)[:, 0]
    torch.testing.assert_close(torch.stack(model.compute_features(inputs))[:, 1:] @ model.model.score.weight[0], scores)
    return scores


@pytest.mark.parametrize("shape", ["gpt2", "llama"])
def test_a_reward_adapter_on_a_base_whose_pad_token_is_eos_gives_our_scores_in_peft(shape, data, tmp_path):
    """GPT-2's conversations end with that token, and ChatML's with a newline after it."""
    name = tiny.save_language_model(shape, tmp_path / "base")
    config = transformers.AutoConfig.from_pretrained(name)
    config.pad_token_id = config.eos_token_id
    config.save_pretrained(name)
    directory = pipeline.reward(tiny.build_recipe(name, data, tmp_path / "run"), {"reward.lora": True})["model"]
    adapter = Path(directory) / "adapter"
    model = AutoPeftModelForSequenceClassification.from_pretrained(adapter, num_labels=1, dtype=torch.float32)
    assert model.peft_config["default"].task_type == "SEQ_CLS"
    expected = compute_own_scores(directory)
    assert (expected[0] - expected[1]).abs() > 1e-3
    torch.testing.assert_close(compute_stock_scores(model, AutoTokenizer.from_pretrained(adapter)), expected)
    pad_id = classifier.build_training_encoder(directory, "chat", None).tokenizer.pad_token_id
    assert pad_id == transformers.AutoConfig.from_pretrained(directory).pad_token_id


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_an_encoder_reward_adapter_gives_our_scores_in_peft(model_type, tmp_path):
    tokenizer = tiny.build_word_tokenizer()
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), pad_token_id=0, **sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    encoder = classifier.build_training_encoder(str(tmp_path / "base"), "chat", None)
    load = partial(classifier.load_with_scalar_head, str(tmp_path / "base"), encoder.tokenizer)
    reward = classifier.SequenceClassifier(load, encoder, FP32, LoraSettings(), token_ids=[2, 3])
    perturb_trainable_parameters(reward)
    reward.save_model(tmp_path, Normalization(), {}, None, with_adapter=True)
    model = AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter", num_labels=1)
    torch.testing.assert_close(model(torch.tensor([[2, *IDS, 3]])).logits, reward([{"input_ids": [2, *IDS, 3]}]))


def test_the_documented_code_loads_a_reward_model_and_its_adapter(data, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, "_extra_content", {})
    recipe = tiny.build_recipe(tiny.save_language_model("lfm2", tmp_path / "base"), data, tmp_path / "run")
    directory = pipeline.reward(recipe, {"reward.lora": True})["model"]
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs" / "models.md").read_text()
    namespace = {"__name__": __name__}
    model_code, adapter_code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for code in (model_code, adapter_code):
        exec(code, namespace)
        namespace["model"].config.pad_token_id = AutoTokenizer.from_pretrained(directory).pad_token_id
        scores = compute_stock_scores(namespace["model"], AutoTokenizer.from_pretrained(directory))
        torch.testing.assert_close(scores, compute_own_scores(directory))
