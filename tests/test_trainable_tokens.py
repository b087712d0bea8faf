"""Rows of added tokens: trained under LoRA, and created if the tokenizer is larger than the embedding."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from helpers import BF16, CPU, FP32
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import pipeline
from pipeline import UserError
from pipeline.config.schema import LoraSettings
from pipeline.data.encoding import TokenSequence
from pipeline.evaluation.model_spec import resolve_model_spec
from pipeline.generation.continuous_batching import GenerationRequest
from pipeline.generation.sampler import sample_requests
from pipeline.models.base import get_trainable_parameters
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.loading import load_causal_lm, load_chat
from pipeline.models.lora import disable_adapters

SEQUENCE = TokenSequence.from_prompt_completion([1, 5, 6, 2], [7, 1, 8, 0, 9, 2])
BATCH = CompletionBatch.from_sequences([SEQUENCE], CPU)


def load_trained_policy(source, name, compute, four_bit=False):
    policy = CausalLM(source, load_chat(name), compute, LoraSettings(four_bit=four_bit), training_ids=[SEQUENCE.ids])
    torch.manual_seed(0)
    for weight in get_trainable_parameters(policy).values():
        weight.add_(0.05 * torch.randn_like(weight))
    return policy


def compute_logprobs(model, ids=SEQUENCE.ids, prompt_length=4):
    logprobs = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]][prompt_length - 1 :]


def save_with_new_tokens(shape, directory):
    """The tokenizer gains two tokens, and the model is not resized."""
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_language_model(shape, directory))
    tokenizer.add_tokens(["<yes>", "<no>"])
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("shape", ["neox", "llama", "gemma2"])
def test_outputs_and_gradients_equal_those_of_stock_peft(models, shape):
    """Untied; tied with a padding row; and tied with scaled embeddings and capped logits."""
    results = []
    for compute in (FP32, replace(FP32, fast_kernels=False)):
        torch.manual_seed(0)
        policy = load_trained_policy(models[shape], models[shape], compute)
        logprobs = policy(BATCH)[0]
        logprobs.sum().backward()
        rows = {name: weight.grad for name, weight in policy.named_parameters() if "trainable_tokens" in name}
        assert [gradient.shape for gradient in rows.values()] == [(3, 32)] * (2 if shape == "neox" else 1)
        results.append((logprobs, rows))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", ["neox", "llama"])
@pytest.mark.parametrize("compute", [FP32, BF16, replace(BF16, fast_kernels=False)])
def test_the_sampler_uses_the_trained_rows_and_the_reference_model_does_not(models, shape, compute):
    tolerance = {"rtol": 0, "atol": 1e-4 if compute is FP32 else 0.04}
    policy = load_trained_policy(models[shape], models[shape], compute)
    merged = policy.build_merged_model()
    torch.testing.assert_close(policy(BATCH)[0], compute_logprobs(merged), **tolerance)
    (output,) = sample_requests(policy, [GenerationRequest([1, 5, 6, 2], (0,))], 8, 1.0, 1024)
    expected = compute_logprobs(merged, [1, 5, 6, 2, *output.ids])
    torch.testing.assert_close(torch.tensor(output.logprobs), expected, **tolerance)
    with disable_adapters(policy):
        torch.testing.assert_close(policy(BATCH)[0], compute_logprobs(load_causal_lm(models[shape])), **tolerance)


@pytest.mark.parametrize("shape", ["neox", "llama"])
def test_trained_rows_merge_under_qlora(models, shape):
    policy = load_trained_policy(models[shape], models[shape], FP32, four_bit=True)
    torch.testing.assert_close(compute_logprobs(policy.build_merged_model()), policy(BATCH)[0], rtol=0, atol=1e-4)


def test_the_nan_gradient_of_a_frozen_zero_row_does_not_reach_the_trained_rows(tmp_path):
    name = tiny.save_language_model("gemma3n", tmp_path)
    model = load_causal_lm(name)
    model.get_input_embeddings().weight.data[9] = 0
    policy = load_trained_policy(lambda: model, name, FP32)
    policy(BATCH)[0].sum().backward()
    assert all(weight.grad.isfinite().all() for weight in policy.parameters() if weight.requires_grad)


@pytest.mark.parametrize("model_type", ["phi", "llama4_text"])
def test_rows_are_trained_in_a_head_with_a_bias_and_beside_a_misnamed_backbone(models, model_type, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "intermediate_size_mlp": 32, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, vocab_size=400, num_hidden_layers=1, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    policy = load_trained_policy(str(tmp_path), models["gpt2"], FP32)
    logprobs, hidden = policy(BATCH, with_hidden=True)
    logprobs.sum().backward()
    merged = policy.build_merged_model()
    torch.testing.assert_close(logprobs, compute_logprobs(merged), rtol=0, atol=1e-4)
    torch.testing.assert_close(hidden, merged.model(BATCH.inputs)[0][BATCH.loss_mask], rtol=0, atol=1e-4)


def test_a_head_that_differs_from_its_supposedly_tied_embedding_keeps_its_rows(models):
    model = load_causal_lm(models["llama"])
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    expected = compute_logprobs(model)
    policy = CausalLM(lambda: model, load_chat(models["llama"]), FP32, LoraSettings(), training_ids=[SEQUENCE.ids])
    torch.testing.assert_close(policy(BATCH)[0], expected)


@pytest.mark.parametrize(("shape", "lora"), [("neox", True), ("llama", True), ("neox", None)])
def test_new_tokens_are_learned_and_every_saved_form_loads_alike(shape, lora, data, tmp_path):
    """The new rows start equal, so without training them neither token could exceed a probability of 0.5."""
    name = save_with_new_tokens(shape, tmp_path / "base")
    rows = [{"prompt": f"the {noun}", "completion": "<yes>"} for noun in tiny.NOUNS]
    recipe = tiny.build_recipe(name, {"demonstrations": tiny.write_rows(tmp_path / "d.jsonl", rows)}, tmp_path / "run")
    overrides = {"sft": {"lora": lora, "max_steps": 30, "learning_rate": 2e-2, "eval_every": 0}}
    directory = Path(pipeline.sft(recipe, overrides)["model"])
    chat = load_chat(str(directory))
    prompt_ids = chat.encode_prompt([{"role": "user", "content": "the film"}])
    ids = [*prompt_ids, chat.tokenizer.convert_tokens_to_ids("<yes>"), chat.stop_ids[0]]
    expected = compute_logprobs(AutoModelForCausalLM.from_pretrained(directory), ids, len(prompt_ids))
    assert expected.exp().min() > 0.7

    loaded = [resolve_model_spec("model", str(max(directory.parent.glob("checkpoints/*.pt")))).load()]
    if lora:
        loaded.append(resolve_model_spec("model", str(directory / "adapter")).load())
        loaded.append(AutoPeftModelForCausalLM.from_pretrained(directory / "adapter", dtype=torch.float32))
    for model in loaded:
        torch.testing.assert_close(compute_logprobs(model, ids, len(prompt_ids)), expected, rtol=0, atol=1e-4)


def test_ppo_and_the_comparison_accept_a_new_token_in_prompts(tmp_path):
    name = save_with_new_tokens("gpt2", tmp_path / "base")
    data = {
        key: tiny.write_rows(tmp_path / f"{key}.jsonl", [{"prompt": f"<no> {word}"} for word in words])
        for key, words in (("prompts", tiny.NOUNS), ("test_prompts", tiny.GOOD))
    }
    recipe = tiny.build_recipe(name, data, tmp_path / "run")
    pipeline.run(recipe, {"sft.epochs": 0, "ppo": {"reward": tiny.count_good, "critic": "separate", "lora": True}})
    config = json.loads((tmp_path / "run/ppo/model/config.json").read_text())
    assert config["vocab_size"] == len(AutoTokenizer.from_pretrained(name))


def test_rows_are_added_only_if_used_and_start_at_the_mean_in_every_table(tmp_path):
    name = save_with_new_tokens("gemma4", tmp_path)
    chat = load_chat(name)
    original = load_causal_lm(name).state_dict()
    torch.testing.assert_close(
        CausalLM(name, chat, FP32, training_ids=[[1, 5]]).build_merged_model().state_dict(), original
    )
    extended = CausalLM(name, chat, FP32, training_ids=[[len(chat.tokenizer) - 1]]).build_merged_model().state_dict()
    for key in ("lm_head.weight", "model.language_model.embed_tokens_per_layer.weight"):
        torch.testing.assert_close(extended[key], torch.cat([original[key], original[key].mean(0).expand(2, -1)]))


@pytest.mark.parametrize("key", ["model", "reward.model"])
def test_the_tokenizer_of_another_model_is_rejected_before_training(one_recipe, tmp_path, key):
    name = tiny.save_language_model("gpt2", tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(name)
    model.resize_token_embeddings(100)
    model.save_pretrained(name)
    with pytest.raises(UserError, match=r"tokens, and the model 100\. .* belongs to another model"):
        pipeline.run(one_recipe, {key: name})
    assert not (tmp_path / "run" / "sft").exists()


def test_a_checkpoint_without_token_rows_resumes_without_them(one_recipe, monkeypatch):
    overrides = {"sft.lora": True, "sft.eval_every": 0}
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.models.causal_lm.find_added_tokens", lambda *_: [])
        pipeline.sft(one_recipe, overrides)
    for restart in (False, True):
        results = pipeline.sft(one_recipe, overrides | {"sft.max_steps": 5}, restart=restart)
        weights = load_file(Path(results["model"]) / "adapter" / "adapter_model.safetensors")
        assert any("trainable_tokens" in name for name in weights) == restart
