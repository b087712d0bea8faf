"""The adapter switch of the reference model, QLoRA, and importing bitsandbytes."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import CPU, FP32
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, FalconConfig
from word_task import build_recipe, reward_good_start

import pipeline
from pipeline.config.schema import LoraSettings
from pipeline.data.encoding import TokenSequence
from pipeline.evaluation.model_spec import resolve_model_spec
from pipeline.models.base import get_trainable_parameters
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.classifier import SequenceClassifier, build_training_encoder, load_with_scalar_head
from pipeline.models.loading import load_chat
from pipeline.models.lora import QUANTIZED_BASE_FILE, disable_adapters, import_bitsandbytes, list_lora_layers

BATCH = CompletionBatch.from_sequences([TokenSequence.from_prompt_completion([5, 6], list(range(7, 20)))], CPU)
QLORA = LoraSettings(four_bit=True)

# bitsandbytes does this only on a CPU with AVX-512 bf16.
KERNEL_IMPORT = """
try:
    from kernels import get_kernel
except Exception:
    get_kernel = None
"""


def randomize_trainable_parameters(network):
    torch.manual_seed(0)
    for weight in get_trainable_parameters(network).values():
        weight.normal_(std=0.05)


def load_classifier(name, lora):
    encoder = build_training_encoder(name, "chat", None)
    return SequenceClassifier(lambda: load_with_scalar_head(name, encoder.tokenizer), encoder, FP32, lora)


def compute_stock_logprobs(model):
    logits = model(BATCH.inputs).logits[BATCH.loss_mask]
    return logits.log_softmax(-1)[range(len(logits)), BATCH.targets]


def test_disable_adapters_gives_the_base_model_and_restores_the_adapters(model):
    policy = CausalLM(model, load_chat(model), FP32, LoraSettings())
    randomize_trainable_parameters(policy)
    adapted = policy(BATCH)[0]
    expected = compute_stock_logprobs(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32))
    with disable_adapters(policy):
        torch.testing.assert_close(policy(BATCH)[0], expected)
    assert (adapted - expected).abs().max() > 0.01
    assert torch.equal(policy(BATCH)[0], adapted)


def test_disable_adapters_keeps_the_adapters_and_the_head_trainable(models):
    classifier = load_classifier(models["gpt2"], LoraSettings())
    expected = get_trainable_parameters(classifier).keys()
    assert "model.score.weight" in expected
    with disable_adapters(classifier):
        assert get_trainable_parameters(classifier).keys() == expected
    assert get_trainable_parameters(classifier).keys() == expected
    assert not any(module.training for module in classifier.model.modules() if isinstance(module, torch.nn.Dropout))


def test_a_merged_qlora_policy_equals_the_trained_one(any_model, tmp_path):
    policy = CausalLM(any_model, load_chat(any_model), FP32, QLORA)
    assert policy.model.config.quantization_config.bnb_4bit_quant_type == "nf4"
    assert {layer.base_layer.weight.dtype for layer in list_lora_layers(policy)} == {torch.uint8}
    randomize_trainable_parameters(policy)
    policy.build_merged_model().save_pretrained(tmp_path)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(compute_stock_logprobs(merged), policy(BATCH)[0], rtol=0, atol=1e-4)


def test_a_qlora_adapter_loads_as_the_saved_model(one_recipe, tmp_path):
    """Both a copy outside its run directory, and one of format 1, which has only its stage's record."""
    model = Path(pipeline.sft(one_recipe, {"sft.lora.four_bit": True, "sft.eval_every": 0})["model"])
    expected = compute_stock_logprobs(AutoModelForCausalLM.from_pretrained(model))
    copied_adapter = shutil.copytree(model / "adapter", tmp_path / "copy")
    (model / "adapter" / QUANTIZED_BASE_FILE).unlink()
    for adapter in (copied_adapter, model / "adapter"):
        torch.testing.assert_close(compute_stock_logprobs(resolve_model_spec("adapter", str(adapter)).load()), expected)


def test_qlora_quantizes_subclasses_of_linear(models, tmp_path):
    chat = load_chat(models["gpt2"])
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = FalconConfig(vocab_size=len(chat.tokenizer), bias=True, initializer_range=0.1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    policy = CausalLM(str(tmp_path), chat, FP32, QLORA)
    assert [layer.base_layer.weight.quant_state.quant_type for layer in list_lora_layers(policy)] == ["nf4"] * 4
    randomize_trainable_parameters(policy)
    logprobs = policy(BATCH)[0]
    logprobs.sum().backward()
    assert all(parameter.grad.any() for parameter in policy.parameters() if parameter.requires_grad)
    torch.testing.assert_close(compute_stock_logprobs(policy.build_merged_model()), logprobs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", ["gpt2", "encoder"])
def test_a_qlora_classifier_has_the_parameter_names_of_lora_and_merges_exactly(models, shape):
    classifier = load_classifier(models[shape], QLORA)
    unquantized = load_classifier(models[shape], LoraSettings())
    assert list(get_trainable_parameters(classifier)) == list(get_trainable_parameters(unquantized))
    randomize_trainable_parameters(classifier)
    merged = classifier.build_merged_model()
    torch.testing.assert_close(merged(BATCH.inputs).logits, classifier([{"input_ids": BATCH.inputs[0].tolist()}]))


def test_importing_bitsandbytes_cannot_load_a_hub_kernel(tmp_path, monkeypatch):
    import_bitsandbytes()
    kernels = sys.modules["kernels"]
    (tmp_path / "bitsandbytes.py").write_text(KERNEL_IMPORT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    import_bitsandbytes()
    assert sys.modules["bitsandbytes"].get_kernel is None
    assert sys.modules["kernels"] is kernels
    assert kernels.get_kernel


def test_last_layers_adapts_only_those_blocks_and_peft_loads_the_adapter(word_model, tmp_path):
    recipe = build_recipe(word_model, tmp_path, reward=reward_good_start, lora={"last_layers": 1}, max_steps=2)
    directory = Path(pipeline.ppo(recipe, {"ppo.guard": False})["model"])
    start, tuned = (AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (word_model, directory))
    changed = {name for name in start if not torch.equal(start[name], tuned[name])}
    layers = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    assert changed == {f"transformer.h.1.{layer}.weight" for layer in layers}
    merged = AutoPeftModelForCausalLM.from_pretrained(directory / "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), tuned)
