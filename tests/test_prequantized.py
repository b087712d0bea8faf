"""Checkpoints that were saved quantized."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import pipeline
from pipeline import UserError
from pipeline.models.classifier import check_scalar_head, load_with_scalar_head
from pipeline.models.loading import check_causal_lm, load_causal_lm
from pipeline.models.lora import import_bitsandbytes

IDS = torch.tensor([[5, 9, 7, 11]])


def set_quantization_config(directory, settings):
    file = Path(directory) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))


def assert_loads_as(name, expected_logits, tolerance):
    """The checkpoint passes the checks, serves as a reward model's backbone, and is saved as a stock fp32 model."""
    check_causal_lm(name)
    check_scalar_head(name)
    model = load_causal_lm(name)
    reward, trained_in_full = load_with_scalar_head(name, AutoTokenizer.from_pretrained(name))
    assert trained_in_full == {"score.weight"}
    torch.testing.assert_close(reward.base_model(IDS)[0], model.base_model(IDS)[0])
    assert not reward(IDS).logits.any()
    model.save_pretrained(f"{name}/saved")
    saved = AutoModelForCausalLM.from_pretrained(f"{name}/saved")
    assert not hasattr(saved.config, "quantization_config")
    torch.testing.assert_close(saved(IDS).logits, expected_logits, rtol=0, atol=tolerance, check_dtype=True)


@pytest.mark.parametrize(
    ("shape", "options", "tolerance"),
    [
        ("gpt2", {"load_in_4bit": True}, 1e-4),
        (
            "llama",
            {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head"]},
            1e-4,
        ),
        ("neox", {"load_in_8bit": True}, 0.05),  # 8-bit layers also round their inputs.
    ],
)
def test_a_bitsandbytes_checkpoint_is_dequantized(models, shape, options, tolerance, tmp_path):
    import_bitsandbytes()
    settings = BitsAndBytesConfig(bnb_4bit_quant_type="nf4", **options)
    model = AutoModelForCausalLM.from_pretrained(models[shape], quantization_config=settings, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(models[shape]).save_pretrained(tmp_path)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    assert_loads_as(str(tmp_path), model(IDS).logits, tolerance)


def test_an_fp8_checkpoint_is_dequantized(tmp_path):
    name = tiny.save_language_model("qwen3", tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(name)
    weights = load_file(tmp_path / "model.safetensors")
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        weights[key] = (weights[key] * 64).to(torch.float8_e4m3fn)
        weights[f"{key}_scale_inv"] = torch.full([size // 16 for size in weights[key].shape], 1 / 64)
        expected.get_parameter(key).data = weights[key].float() / 64
    save_file(weights, tmp_path / "model.safetensors")
    set_quantization_config(name, {"quant_method": "fp8", "weight_block_size": [16, 16]})
    assert_loads_as(name, expected(IDS).logits, 1e-4)


def test_an_mxfp4_checkpoint_is_dequantized(tmp_path):
    tokenizer = tiny.build_byte_tokenizer(eos_token="<|endoftext|>")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    config = transformers.GptOssConfig(vocab_size=len(tokenizer), num_local_experts=4, **sizes)
    expected = AutoModelForCausalLM.from_config(config)
    expected.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for key in [key for key in weights if key.endswith("_proj")]:
        expert_count, _, output_size = weights.pop(key).shape
        # Each byte holds two FP4 values, here 1.0 and -0.5, and each block has the scale 2 ** (124 - 127).
        weights[f"{key}_blocks"] = torch.full((expert_count, output_size, 1, 16), 0x92, dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.full((expert_count, output_size, 1), 124, dtype=torch.uint8)
        expected.get_parameter(key).data.copy_(torch.tensor([1.0, -0.5]).repeat(16)[:, None] / 8)
    save_file(weights, tmp_path / "model.safetensors")
    set_quantization_config(tmp_path, {"quant_method": "mxfp4"})
    assert_loads_as(str(tmp_path), expected(IDS).logits, 1e-4)


@pytest.mark.parametrize(("key", "method"), [("model", "gptq"), ("reward.model", "awq"), ("model", None)])
def test_another_method_is_rejected_by_name_in_a_dry_run(one_recipe, tmp_path, key, method):
    name = tiny.save_language_model("llama", tmp_path / "base")
    set_quantization_config(name, {"bits": 4} | ({"quant_method": method} if method else {}))
    with pytest.raises(UserError, match=f"quantized with {method or 'an unknown method'}.*Use the unquantized model"):
        pipeline.run(one_recipe, {key: name}, dry_run=True)
