"""Where the CPU optimizations apply, `fast_kernels: false`, and the fallback for torch's private oneDNN operators."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU, FP32
from transformers import AutoModelForCausalLM

from pipeline.config.schema import LoraSettings
from pipeline.data.encoding import TokenSequence
from pipeline.generation import sampler
from pipeline.generation.continuous_batching import GenerationRequest
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.kernels import allocator, linear
from pipeline.models.loading import load_chat

STOCK = replace(FP32, fast_kernels=False)
ROWS = [([5, 6, 7], list(range(8, 30))), ([5, 6], [9, 10])]
BATCH = CompletionBatch.from_sequences([TokenSequence.from_prompt_completion(*row) for row in ROWS], CPU)
REQUESTS = [GenerationRequest(list(range(5, 6 + 3 * index)), (0, index)) for index in range(4)]


def load_policy(name, compute, lora=None):
    torch.manual_seed(0)
    policy = CausalLM(name, load_chat(name), compute, lora)
    for parameter_name, parameter in policy.named_parameters():
        if "lora_B" in parameter_name:
            parameter.data.normal_(std=0.05)
    return policy


@pytest.mark.parametrize("lora", [None, LoraSettings()])
def test_fast_kernels_false_runs_stock_modules_with_the_same_results(model, lora, monkeypatch):
    default = load_policy(model, FP32, lora)
    expected_outputs = sampler.sample_requests(default, REQUESTS, 12, 1.0, 1024)
    monkeypatch.delattr(sampler, "ContinuousBatcher")
    stock = load_policy(model, STOCK, lora)
    for module in stock.model.modules():
        assert type(module).__module__.partition(".")[0] in ("torch", "transformers", "peft")
        assert "forward" not in vars(module)
        assert not isinstance(module, torch.nn.GELU)
    assert stock.max_packed_length == 0
    assert not stock.model.get_input_embeddings().sparse
    torch.testing.assert_close(stock(BATCH)[0], default(BATCH)[0], rtol=0, atol=1e-5)
    assert sampler.sample_requests(stock, REQUESTS, 12, 1.0, 1024) == expected_outputs


@pytest.mark.parametrize(
    "compute", [STOCK, replace(FP32, device=torch.device("cuda")), replace(FP32, device=torch.device("mps"))]
)
def test_cpu_kernels_and_allocator_settings_need_a_cpu_and_fast_kernels(compute, monkeypatch):
    monkeypatch.delattr(ctypes, "CDLL")
    allocator._load_glibc.cache_clear()
    assert not compute.uses_cpu_kernels
    with allocator.keep_freed_memory(compute):
        allocator.trim_heap(compute)


def raise_runtime_error(*_):
    raise RuntimeError("the operator's schema has changed")


@pytest.mark.parametrize("operators", [SimpleNamespace(), SimpleNamespace(_reorder_linear_weight=raise_runtime_error)])
def test_chunked_linear_falls_back_when_the_onednn_operators_are_missing_or_fail(monkeypatch, operators):
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    monkeypatch.setattr(linear, "_is_mkl_slow", lambda: True)
    monkeypatch.setattr(linear, "_has_onednn", linear._has_onednn.__wrapped__)
    stock = torch.nn.Linear(256, 256)
    layer = linear.ChunkedLinear(stock, torch.float32)
    inputs = torch.randn(3, 256, requires_grad=True)
    gradients = [torch.autograd.grad(module(inputs).sum(), (inputs, stock.weight)) for module in (layer, stock)]
    torch.testing.assert_close(*gradients)
    with torch.no_grad(), linear.prepack_weights(layer, 3):
        torch.testing.assert_close(layer(inputs), stock(inputs))


@pytest.mark.parametrize("is_mkl_slow", [False, True])
def test_the_fp32_product_of_each_library_equals_the_stock_layer(monkeypatch, is_mkl_slow):
    monkeypatch.setattr(linear, "_is_mkl_slow", lambda: is_mkl_slow)
    stock = torch.nn.Linear(256, 256)
    inputs = torch.randn(3, 256, requires_grad=True)
    outputs = [module(inputs) for module in (linear.ChunkedLinear(stock, torch.float32), stock)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), (inputs, stock.weight)) for output in outputs))


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="oneDNN is used only with AVX")
def test_the_installed_torch_has_the_onednn_operators():
    assert linear._has_onednn(torch.float32)


def test_multi_process_gradients_are_dense_and_reach_autograd_hooks(model, monkeypatch):
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    logits = stock(BATCH.inputs).logits[BATCH.loss_mask]
    logits.log_softmax(-1)[range(len(logits)), BATCH.targets].sum().backward()
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    policy = load_policy(model, FP32)
    hooked = {}
    for name, parameter in policy.model.named_parameters():
        parameter.grad = torch.zeros_like(parameter)
        parameter.register_hook(lambda gradient, name=name: hooked.update({name: gradient}))
    policy(BATCH)[0].sum().backward()
    expected = {name: parameter.grad for name, parameter in stock.named_parameters()}
    torch.testing.assert_close(hooked, expected, rtol=1e-3, atol=1e-4)
