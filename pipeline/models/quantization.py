"""QLoRA (Dettmers et al. 2023): the frozen layers under LoRA in 4-bit NormalFloat, through bitsandbytes."""

from collections.abc import Collection
from importlib.util import find_spec

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pipeline.models.lora import import_bitsandbytes, list_lora_targets
from pipeline.utils.errors import UserError


def check_quantization_available() -> None:
    if find_spec("bitsandbytes") is None:
        raise UserError("`lora.four_bit` needs bitsandbytes, which is not installed: pip install bitsandbytes")


def _load_quantized(model: PreTrainedModel, also_train: Collection[str], device: torch.device) -> PreTrainedModel:
    """Load a copy of `model` with its LoRA targets quantized, one tensor at a time, so `device` never holds it in fp32.

    It is loaded from the state dict and not from disk, which lacks a new head and resized embeddings.
    """
    import_bitsandbytes()
    targets = list_lora_targets(model, also_train)
    skipped = [name for name, layer in model.named_modules() if hasattr(layer, "weight") and name not in targets]
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped)
    # transformers leaves a subclass of nn.Linear, such as Falcon's, in fp32, so such a model is loaded on the CPU.
    subclass_layers = {name: layer for name, layer in targets.items() if type(layer) not in (nn.Linear, Conv1D)}
    options = {"device_map": "cpu" if subclass_layers else device, "dtype": torch.float32, "use_kernels": False}
    quantized = type(model).from_pretrained(
        None, config=model.config, state_dict=model.state_dict(), quantization_config=settings, **options
    )
    quantized.base_model_prefix = model.base_model_prefix
    for name, layer in subclass_layers.items():
        quantized.set_submodule(name, _quantize_layer(layer, device))
    return quantized.to(device)


def _quantize_layer(layer: nn.Linear, device: torch.device) -> nn.Linear:
    from bitsandbytes.nn import Linear4bit, Params4bit  # Only after `import_bitsandbytes`.

    quantized = Linear4bit(layer.in_features, layer.out_features, compute_dtype=torch.float32, device="meta")
    quantized.weight = Params4bit(layer.weight.detach(), quant_type="nf4", compress_statistics=False, module=quantized)
    quantized.bias = layer.bias
    return quantized.to(device).eval()


def quantize_model(model: PreTrainedModel, also_train: Collection[str], device: torch.device) -> PreTrainedModel:
    """Return the quantized model on `device`, and free the weights of `model`."""
    quantized = _load_quantized(model, also_train, device)
    quantized.name_or_path = model.name_or_path
    for layer in list_lora_targets(quantized, also_train).values():
        layer.support_avx512bf16_for_cpu = False  # That kernel repacks the weight, and has no backward pass.
    model.to("meta")
    return quantized


def round_to_quantized(model: PreTrainedModel, also_train: Collection[str]) -> None:
    """Set the weights of `model` to their dequantized values, which are what its adapters were trained on.

    transformers' `dequantize` would replace GPT-2's Conv1D with nn.Linear, whose weights it cannot load back.
    """
    quantized = _load_quantized(model, also_train, model.device)
    from bitsandbytes.functional import dequantize_4bit  # Only after `import_bitsandbytes`.

    for name, layer in list_lora_targets(model, also_train).items():
        weight = quantized.get_submodule(name).weight
        rounded = dequantize_4bit(weight.data, weight.quant_state)
        layer.weight.detach().copy_(rounded.T if isinstance(layer, Conv1D) else rounded)
