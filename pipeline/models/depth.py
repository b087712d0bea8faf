"""`reward.layers`: a backbone that keeps only its first layers."""

from collections.abc import Iterable

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig, PreTrainedModel

from pipeline.models import loading
from pipeline.utils.errors import UserError

_PER_LAYER_CONFIG_KEYS = (
    "layer_types",
    "layers_block_type",
    "mlp_layer_types",
    "attention_window",
    "intermediate_size",
    "activation_sparsity_pattern",
)


def load_truncated_config(name: str, layers: int | None) -> PreTrainedConfig | None:
    """The config of the first `layers` layers of `name`, or None if that is all of them."""
    if not layers:
        return None
    config = loading.load_config(name)
    text_config = config.get_text_config()
    unsupported = UserError(f"The layers of {name} ({config.model_type}) cannot be truncated. Set reward.layers=null.")
    if not hasattr(text_config, "num_hidden_layers") or getattr(config, "is_encoder_decoder", False):
        raise unsupported
    if layers > text_config.num_hidden_layers:
        raise UserError(f"`reward.layers` is {layers}, but {name} has only {text_config.num_hidden_layers}.")
    if layers == text_config.num_hidden_layers:
        return None
    truncated = _truncate_config(text_config, layers)
    if truncated is None:
        counts = [
            str(count) for count in range(1, text_config.num_hidden_layers) if _truncate_config(text_config, count)
        ]
        if not counts:
            raise unsupported
        raise UserError(f"`reward.layers` is {layers}, but {name} can be truncated only to {', '.join(counts)} layers.")
    if text_config is config:
        return truncated
    config.update({key: truncated for key, value in vars(config).items() if value is text_config})
    return config


def _truncate_config(config: PreTrainedConfig, layers: int) -> PreTrainedConfig | None:
    """Return None if the result is invalid, or if transformers alters it, as it does the last layer type of Gemma 4."""
    saved = config.to_dict()
    overrides = {key: saved[key][:layers] for key in _PER_LAYER_CONFIG_KEYS if isinstance(saved.get(key), list)}
    overrides["num_hidden_layers"] = layers
    overrides["use_cache"] = False  # A KV cache fails if no attention layer is left, as can happen in LFM2.
    if shared_count := saved.get("num_kv_shared_layers"):  # They are the last layers.
        overrides["num_kv_shared_layers"] = max(0, shared_count - (config.num_hidden_layers - layers))
    if per_layer := saved.get("per_layer_config"):
        overrides["per_layer_config"] = {index: values for index, values in per_layer.items() if int(index) < layers}
    try:
        with loading.suppress_transformers_logging():
            truncated = type(config).from_dict(saved | overrides)
        truncated.validate()
    except (StrictDataclassError, NotImplementedError, AttributeError, ValueError):
        return None
    is_intact = truncated.to_dict().get("layer_types", [])[:layers] == saved.get("layer_types", [])[:layers]
    return truncated if is_intact else None


@torch.no_grad()
def copy_leading_slices(source: PreTrainedModel, truncated: PreTrainedModel, names: Iterable[str]) -> None:
    """Fill the parameters `names`, which have a slice for each layer, as Gemma's per-layer embeddings do."""
    for name in names:
        parameter = truncated.get_parameter(name)
        parameter.copy_(source.get_parameter(name)[tuple(map(slice, parameter.shape))])
