"""LoRA adapters on the linear layers of a model's backbone."""

import logging
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from peft import LoraConfig, PeftModel, TaskType, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pipeline.config.schema import LoraSettings
from pipeline.models.blocks import list_blocks
from pipeline.models.trainable_tokens import build_token_indices, list_token_layers
from pipeline.utils.hashing import hash_value
from pipeline.utils.model_identity import identify_model, resolve_commit

BASE_FINGERPRINT_FILE = "base_fingerprint.txt"
QUANTIZED_BASE_FILE = "base_is_nf4"  # An empty file, beside an adapter that was trained with QLoRA.
# peft refuses an adapter on the `out_proj` of these models, whose fused kernel reads the weight directly.
_MAMBA_MODEL_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def import_bitsandbytes() -> None:
    """Import bitsandbytes with the `kernels` package hidden, before peft or transformers imports it.

    On a CPU with bf16, the import would otherwise download and run a compiled kernel from the Hub, which is not used.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = import_module("kernels")  # A dependency of transformers.
    sys.modules["kernels"] = ModuleType("kernels")
    try:
        import_module("bitsandbytes")
    finally:
        sys.modules["kernels"] = kernels


def list_lora_targets(
    model: PreTrainedModel, also_train: Collection[str], last_layers: int | None = None
) -> dict[str, nn.Linear | Conv1D]:
    """The backbone's linear layers by name, except those in `also_train` and MoE routers, which also return indices."""
    roots = list_blocks(model.base_model)[-last_layers:] if last_layers else [model.base_model]
    backbone = {layer for root in roots for layer in root.modules() if "Router" not in type(layer).__name__}
    if model.config.model_type in _MAMBA_MODEL_TYPES:
        backbone -= {layer for name, layer in model.named_modules() if name.endswith(".out_proj")}
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in backbone and isinstance(layer, nn.Linear | Conv1D) and f"{name}.weight" not in also_train
    }


def list_lora_layers(model: nn.Module) -> list[LoraLayer]:
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


def add_lora(
    model: PreTrainedModel, settings: LoraSettings, also_train: Collection[str] = (), token_ids: Sequence[int] = ()
) -> PeftModel:
    """Add adapters to `model` in place, and freeze all but `also_train` and the rows of the sorted `token_ids`."""
    import_bitsandbytes()
    targets = list_lora_targets(model, also_train, settings.last_layers)
    has_conv1d = any(isinstance(layer, Conv1D) for layer in targets.values())
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=list(targets),
        fan_in_fan_out=has_conv1d,
        trainable_token_indices=build_token_indices(model, token_ids),
    )
    peft_model = get_peft_model(model, config).eval()
    for name in also_train:
        model.get_parameter(name).requires_grad_(True)
    for layer in list_lora_layers(model):
        layer.cast_input_dtype_enabled = False  # Autocast would cast the input back.
    return peft_model


def save_adapter(peft_model: PeftModel, directory: Path, also_train: Collection[str]) -> None:
    """Save in peft's format, with `also_train` as `modules_to_save` and the base model's commit or fingerprint."""
    model = peft_model.get_base_model()
    config = peft_model.peft_config["default"]
    config.revision = resolve_commit(model.loaded_from)
    config.task_type = TaskType.SEQ_CLS if also_train else TaskType.CAUSAL_LM
    peft_model.save_pretrained(directory, save_embedding_layers=False)
    (directory / "README.md").unlink(missing_ok=True)  # An unfilled model card template.
    (directory / BASE_FINGERPRINT_FILE).write_text(hash_value(identify_model(model.loaded_from)))
    if also_train:
        file = directory / "adapter_model.safetensors"
        weights = load_file(file) | {f"base_model.model.{name}": model.get_parameter(name) for name in also_train}
        save_file({name: weight.detach().clone() for name, weight in weights.items()}, file, {"format": "pt"})
        modules = {name.rpartition(".")[0] for name in also_train}
        # peft wraps a head such as RoBERTa's `classifier` whole, so its layers cannot be listed separately.
        prefix = f"{model.base_model_prefix}."
        config.modules_to_save = sorted({name if name.startswith(prefix) else name.split(".")[0] for name in modules})
        config.save_pretrained(directory)


@contextmanager
def disable_adapters(model: nn.Module) -> Iterator[None]:
    """Run `model` as the reference model, without its adapters. No parameter's `requires_grad` changes.

    peft also freezes the adapters that it disables. That is undone immediately: under FSDP a forward pass can replace
    a parameter with its unsharded copy, and peft would then unfreeze only that copy. `PeftModel.disable_adapter`
    handles this by resharding, which would make a later pass on one process wait for an all-gather.
    """
    layers = [*list_lora_layers(model), *list_token_layers(model)]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for layer in layers:
        layer.enable_adapters(False)
    for parameter in trainable:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
