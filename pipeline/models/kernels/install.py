"""Replace the stock modules of a backbone with their CPU-optimized equivalents."""

from functools import partial

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from pipeline.models.kernels.linear import ChunkedLinear, is_multi_process
from pipeline.models.lora import list_lora_layers


def install_cpu_kernels(model: PreTrainedModel, dtype: torch.dtype) -> None:
    for name, module in list(model.base_model.named_modules()):
        if type(module) in (nn.Linear, Conv1D):  # A subclass has its own forward pass.
            model.base_model.set_submodule(name, ChunkedLinear(module, dtype))
        elif isinstance(module, NewGELUActivation):  # GPT-2's activation: the same function in one kernel, not eight.
            model.base_model.set_submodule(name, nn.GELU(approximate="tanh"))
    for layer in list_lora_layers(model):
        if isinstance(layer.base_layer, ChunkedLinear):
            layer.forward = partial(_compute_lora_output, layer)
    # A dense gradient allocates the whole embedding table for every micro-batch.
    model.get_input_embeddings().sparse = not is_multi_process()


def _compute_lora_output(layer: LoraLayer, inputs: Tensor) -> Tensor:
    """peft's forward pass, with one cast of `inputs` and one temporary the size of the output."""
    inputs = inputs.to(layer.base_layer.dtype)
    output = layer.base_layer(inputs)
    if layer.disable_adapters:
        return output
    low_rank = layer.lora_A["default"](inputs).flatten(0, -2)
    up_projection = layer.lora_B["default"].weight.T.to(inputs.dtype)
    return output.flatten(0, -2).addmm(low_rank, up_projection, alpha=layer.scaling["default"]).view_as(output)
