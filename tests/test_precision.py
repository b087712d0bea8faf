"""bf16 against fp32, with the CPU kernels and with the stock modules that CUDA and MPS use."""

from dataclasses import replace

import pytest
import tiny
import torch
from helpers import BF16, CPU, FP32, read_weights
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from pipeline.config.schema import LoraSettings
from pipeline.data.encoding import TokenSequence
from pipeline.models import precision
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.kernels import linear
from pipeline.models.loading import load_causal_lm, load_chat

BATCH = CompletionBatch.from_sequences([TokenSequence.from_prompt_completion([5, 6], list(range(7, 40)))], CPU)


@pytest.fixture(params=["cpu_kernels", "stock_modules"])
def either_modules(request, monkeypatch):
    monkeypatch.setattr(precision.ComputeSettings, "uses_cpu_kernels", request.param == "cpu_kernels")


def load_policy(directory, compute, **options):
    return CausalLM(str(directory), load_chat(str(directory)), compute, **options)


def compute_logprobs(directory, compute):
    return load_policy(directory, compute)(BATCH)[0]


@pytest.mark.parametrize("shape", [*tiny.SHAPES, "gemma2"])
def test_bf16_logprobs_match_fp32(models, shape, either_modules):
    expected = compute_logprobs(models[shape], FP32)
    torch.testing.assert_close(compute_logprobs(models[shape], BF16), expected, atol=0.03, rtol=0)


def test_centering_keeps_large_logits_accurate_in_bf16(models, tmp_path, either_modules):
    model = AutoModelForCausalLM.from_pretrained(models["neox"])
    model.get_output_embeddings().weight.data += 20 * torch.linspace(-1, 1, 32)
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(models["neox"]).save_pretrained(tmp_path)
    expected = compute_logprobs(tmp_path, FP32)
    with torch.autocast("cpu", torch.bfloat16):
        uncentered = model(BATCH.inputs).logits[BATCH.loss_mask].float().log_softmax(-1)
    assert (uncentered[range(len(expected)), BATCH.targets] - expected).abs().max() > 0.1
    assert (compute_logprobs(tmp_path, BF16) - expected).abs().max() < 0.03
    assert (compute_logprobs(tmp_path, replace(BF16, fast_kernels=False)) - expected).abs().max() < 0.03
    policy = load_policy(tmp_path, BF16)
    with torch.inference_mode(), policy.cache_weights(4):
        assert (policy(BATCH)[0] - expected).abs().max() < 0.03


def test_bf16_gradients_match_fp32(model, monkeypatch, either_modules):
    monkeypatch.setattr(linear, "_CHUNK_ELEMENTS", 1)
    gradients = []
    for compute in (BF16, FP32):
        policy = load_policy(model, compute)
        policy(BATCH)[0].sum().backward()
        gradients.append(torch.cat([parameter.grad.to_dense().flatten() for parameter in policy.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


@pytest.mark.parametrize("compute", [BF16, FP32])
def test_cached_weights_give_the_same_logprobs_and_are_discarded_on_exit(model, monkeypatch, compute, either_modules):
    monkeypatch.setattr(linear, "_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(linear, "_MIN_ONEDNN_ELEMENTS", 1)
    policy = load_policy(model, compute)
    parameter_ids = list(map(id, policy.parameters()))
    with torch.inference_mode(), policy.cache_weights(4):
        cached = policy(BATCH)[0]
    assert list(map(id, policy.parameters())) == parameter_ids
    torch.testing.assert_close(cached, policy(BATCH)[0], atol=0.02 if policy.bf16 else 1e-5, rtol=0)
    policy.model.get_output_embeddings().weight.data.zero_()
    assert policy(BATCH)[0].std() < 0.01


def test_frozen_layers_are_stored_in_bf16_and_give_the_same_logprobs(model, either_modules):
    policy = load_policy(model, BF16)
    for frozen in (policy.create_frozen_copy(), load_policy(model, BF16, lora=LoraSettings())):
        matrices = {name: weight for name, weight in frozen.named_parameters() if ".0." in name and weight.dim() == 2}
        assert {weight.dtype for name, weight in matrices.items() if "lora_" not in name} == {torch.bfloat16}
        assert all(weight.dtype == torch.float32 for weight in frozen.parameters() if weight.requires_grad)
        assert torch.equal(frozen(BATCH)[0], policy(BATCH)[0])


def test_auto_precision_is_bf16_only_with_native_support_and_a_small_error(models, monkeypatch):
    auto = precision.ComputeSettings(CPU, "auto")
    unstable = load_causal_lm(models["neox"])
    for layer in unstable.base_model.layers:  # Very large queries and keys, as in pythia-70m.
        layer.attention.query_key_value.bias.data += 300
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert load_policy(models["neox"], auto).bf16
    assert not CausalLM(lambda: unstable, load_chat(models["neox"]), auto).bf16
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert not load_policy(models["neox"], auto).bf16


def test_merging_lora_does_not_round_the_base_weights(one_recipe, models):
    pipeline.sft(one_recipe, {"sft.lora": True, "sft.learning_rate": 1e-9, "precision": "bf16"})
    base = AutoModelForCausalLM.from_pretrained(models["gpt2"]).state_dict()
    for name, value in read_weights(one_recipe["output_dir"], "sft").items():
        torch.testing.assert_close(value, base[name], atol=1e-6, rtol=0)
