"""Checkpoints that were saved quantized. They are dequantized on loading, since every stage starts from fp32."""

from importlib.util import find_spec
from typing import Literal

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pipeline.models.lora import import_bitsandbytes
from pipeline.utils.errors import UserError

_HEAD_NAMES = ["score", "classifier", "pre_classifier"]


def prepare_dequantization(name: str, config: PreTrainedConfig) -> Literal["bitsandbytes", "float"] | None:
    """Return how the checkpoint `name` is quantized, if it is, and edit its `config` so that it can be dequantized."""
    holders = (config, config.get_text_config())
    settings = next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), None)
    if not settings:
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        if find_spec("bitsandbytes") is None:
            raise UserError(f"{name} is quantized with bitsandbytes, which is not installed: pip install bitsandbytes")
        import_bitsandbytes()
        if skipped := settings.get("llm_int8_skip_modules"):  # An explicit list replaces the default, the model's head.
            settings["llm_int8_skip_modules"] = [*skipped, *_HEAD_NAMES]
        return "bitsandbytes"
    if settings.get("quant_method") in ("fp8", "mxfp4"):
        settings["dequantize"] = True
        return "float"
    raise UserError(
        f"{name} is quantized with {settings.get('quant_method', 'an unknown method')}, and only bitsandbytes, fp8 and "
        "mxfp4 weights can be dequantized. Use the unquantized model, with `lora.four_bit` to save memory."
    )


def dequantize_model(model: PreTrainedModel) -> None:
    """Make `model`, which was loaded after `prepare_dequantization`, a stock fp32 model."""
    if getattr(model, "is_quantized", False):
        conv1d_names = [name for name, layer in model.named_modules() if getattr(layer, "source_cls", None) is Conv1D]
        model.dequantize()
        for name in conv1d_names:  # They are now nn.Linear, whose saved weights GPT-2 would read transposed.
            linear = model.get_submodule(name)
            conv1d = Conv1D(linear.out_features, linear.in_features)
            conv1d.weight = nn.Parameter(linear.weight.detach().T.contiguous())
            conv1d.bias = linear.bias
            model.set_submodule(name, conv1d)
    model.float()
