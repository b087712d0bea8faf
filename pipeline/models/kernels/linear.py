"""A CPU linear layer that computes in bf16 or fp32 with no temporary as large as its weight.

Under autocast, every pass keeps a bf16 copy of every weight, and every micro-batch allocates every gradient twice
before accumulating it. This layer casts its weight in cache-sized chunks, and accumulates in `weight.grad` in place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_CHUNK_ELEMENTS = 3 * 2**20
_MIN_ONEDNN_ELEMENTS = 2**16  # For a smaller weight, building the oneDNN kernel takes longer than the product.

WeightChunk = tuple[slice, Tensor, Tensor | None]
"""A range of output features, with its weight and bias in the compute dtype."""


def is_multi_process() -> bool:
    """DDP and FSDP reduce gradients in autograd hooks, which need dense gradients that autograd itself accumulates."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@cache
def _has_onednn(dtype: torch.dtype) -> bool:
    """Whether torch's private oneDNN operators exist and work in `dtype`. The fallback is `nn.functional.linear`."""
    ones = torch.ones(2, 2, dtype=dtype)
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(ones, 2)
        output = torch.ops.mkldnn._linear_pointwise(ones, packed, None, "none", [], "")
    except (AttributeError, RuntimeError, TypeError):
        return False
    return "AVX" in torch.backends.cpu.get_cpu_capability() and torch.equal(output, 2 * ones)


def _should_use_onednn(weight: Tensor) -> bool:
    return weight.numel() >= _MIN_ONEDNN_ELEMENTS and _has_onednn(weight.dtype)


@cache
def _is_mkl_slow() -> bool:
    """torch dispatches fp32 to MKL. It is faster than oneDNN, except on AMD with AVX-512, where it is half as fast."""
    capabilities = torch.cpu.get_capabilities()
    return "AMD" in capabilities.get("cpu_name", "") and capabilities.get("avx512_f", False)


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias"""
    if weight.is_mkldnn or (weight.dtype == torch.float32 and _is_mkl_slow() and _should_use_onednn(weight)):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    # For 3D inputs with the strides of a slice, torch would copy the weight once per row.
    return nn.functional.linear(inputs if inputs.dim() == 2 else inputs.flatten().view(inputs.shape), weight, bias)


class ChunkedLinear(nn.Module):
    """Replaces `layer` and uses its parameters. `center` [in_features] is subtracted from each row of the weight."""

    center: Tensor | None

    def __init__(self, layer: nn.Linear | Conv1D, dtype: torch.dtype, center: Tensor | None = None) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        self.dtype = dtype
        self.is_transposed = isinstance(layer, Conv1D)
        self.out_features, self.in_features = self.to_output_major(self.weight).shape
        self.register_buffer("center", center, persistent=False)
        self.prepacked_chunks: list[WeightChunk] = []

    def to_output_major(self, weight: Tensor) -> Tensor:
        """View the weight or its gradient as [out_features, in_features]."""
        return weight.T if self.is_transposed else weight

    def iter_chunks(self) -> Iterator[WeightChunk]:
        weight = self.to_output_major(self.weight.detach())
        chunk_size = max(64, _CHUNK_ELEMENTS // self.in_features // 64 * 64)
        for start in range(0, self.out_features, chunk_size):
            features = slice(start, start + chunk_size)
            chunk = weight[features] if self.center is None else weight[features] - self.center
            bias = None if self.bias is None else self.bias.detach()[features].to(self.dtype)
            yield features, chunk.to(self.dtype), bias

    def compute_output(self, inputs: Tensor) -> Tensor:
        for features, weight, bias in self.prepacked_chunks or self.iter_chunks():
            chunk_output = _apply_linear(inputs, weight, bias)
            if chunk_output.shape[-1] == self.out_features:
                return chunk_output
            if features.start == 0:
                output = chunk_output.new_empty(*chunk_output.shape[:-1], self.out_features)
            output[..., features] = chunk_output
        return output

    def forward(self, inputs: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.compute_output(inputs.to(self.dtype))
        return _Linear.apply(inputs.to(self.dtype), self.weight, self.bias, self)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, _: Tensor | None, layer: ChunkedLinear) -> Tensor:
        context.layer = layer
        context.save_for_backward(inputs if weight.requires_grad else None)
        return layer.compute_output(inputs).detach()  # With a bias it is a view, which could not be edited in place.

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        layer = context.layer
        (inputs,) = context.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad, _ = context.needs_input_grad
        grad_rows = grad_output.reshape(-1, layer.out_features)
        inplace = needs_weight_grad and layer.weight.grad is not None and not is_multi_process()
        grad_weight = torch.zeros_like(layer.weight) if needs_weight_grad and not inplace else None
        grad_input = None
        for features, weight, _ in layer.iter_chunks():
            grad_chunk = grad_rows[:, features].contiguous()
            if needs_input_grad:
                term = _apply_linear(grad_chunk, weight.T)
                grad_input = term if grad_input is None else grad_input.float().add_(term)
            if needs_weight_grad:
                rows = inputs.reshape(-1, layer.in_features).T
                term = _apply_linear(rows, grad_chunk.T).T if layer.is_transposed else _apply_linear(grad_chunk.T, rows)
                layer.to_output_major(layer.weight.grad if inplace else grad_weight)[features].add_(term)
        if grad_input is not None:
            grad_input = grad_input.view(*grad_output.shape[:-1], layer.in_features)
        return grad_input, grad_weight, grad_rows.sum(0) if needs_bias_grad else None, None


@contextmanager
def prepack_weights(model: nn.Module, batch_size: int) -> Iterator[None]:
    """Cast the weights and reorder them for oneDNN once, for many no-grad passes of about `batch_size` tokens.

    Otherwise that takes most of the time of a decoding step.
    """
    layers = [module for module in model.modules() if isinstance(module, ChunkedLinear)]
    try:
        for layer in layers:
            for features, weight, bias in layer.iter_chunks():
                if _should_use_onednn(weight):
                    weight = torch.ops.mkldnn._reorder_linear_weight(weight, batch_size)
                layer.prepacked_chunks.append((features, weight, bias))
        yield
    finally:
        for layer in layers:
            layer.prepacked_chunks.clear()
