"""The base class of the causal LM, the sequence classifier and the value model."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from pipeline.config.schema import LoraSettings
from pipeline.models.blocks import enable_gradient_checkpointing
from pipeline.models.kernels.allocator import trim_heap
from pipeline.models.kernels.install import install_cpu_kernels
from pipeline.models.kernels.linear import ChunkedLinear
from pipeline.models.loading import is_decoder
from pipeline.models.lora import QUANTIZED_BASE_FILE, add_lora, save_adapter
from pipeline.models.packing import enable_packing
from pipeline.models.precision import ComputeSettings, should_use_bf16
from pipeline.models.quantization import quantize_model, round_to_quantized
from pipeline.models.trainable_tokens import install_row_updates
from pipeline.models.vocabulary import extend_embeddings

Loader = Callable[[], tuple[PreTrainedModel, Collection[str]]]
"""Returns a new fp32 model on the CPU, and the names of the parameters to train in full even under LoRA."""


def get_trainable_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach() for name, parameter in module.named_parameters() if parameter.requires_grad}


def copy_trainable_parameters(module: nn.Module) -> dict[str, Tensor]:
    """The copies are on the CPU."""
    return {name: weight.to("cpu", copy=True) for name, weight in get_trainable_parameters(module).items()}


def apply_trained_weights(
    model: PreTrainedModel,
    weights: Mapping[str, Tensor],
    lora: LoraSettings | None,
    also_train: Collection[str] = (),
    adapter_directory: Path | None = None,
    token_ids: Sequence[int] = (),
) -> PreTrainedModel:
    """Load `weights` into the initial `model`. LoRA adapters are saved to `adapter_directory`, if given, and merged."""
    if lora and weights and lora.four_bit:
        round_to_quantized(model, also_train)
    peft_model = add_lora(model, lora, also_train, token_ids) if lora and weights else None
    unexpected_keys = model.load_state_dict(weights, strict=False).unexpected_keys
    assert not unexpected_keys, f"trained weights that match no parameter of the model: {unexpected_keys}"
    if peft_model is None:
        return model
    if adapter_directory:
        save_adapter(peft_model, adapter_directory, also_train)
        if lora and lora.four_bit:
            (adapter_directory / QUANTIZED_BASE_FILE).touch()
    return peft_model.merge_and_unload()


class BaseNetwork(nn.Module):
    """A transformers model on its device: frozen, under LoRA or fully trainable. Trainable weights are always fp32."""

    def __init__(
        self,
        load: Loader,
        tokenizer: PreTrainedTokenizerBase,
        compute: ComputeSettings,
        lora: LoraSettings | None = None,
        frozen: bool = False,
        token_ids: Sequence[int] = (),
    ) -> None:
        """Under LoRA, the embedding rows of `token_ids` are trained too."""
        super().__init__()
        self._load_model = load
        self.compute = compute
        self.device = compute.device
        self.lora = lora
        self.token_ids = list(token_ids)
        model, also_train = load()
        if frozen:  # Its inputs are not known in advance.
            extend_embeddings(model, tokenizer)
        self.model = quantize_model(model, also_train, self.device) if lora and lora.four_bit else model
        if lora:
            add_lora(self.model, lora, also_train, token_ids)
        else:
            self.model.requires_grad_(not frozen)
        self.model.to(self.device)
        self.max_packed_length = enable_packing(self.model) if compute.fast_kernels and is_decoder(model.config) else 0
        self.bf16 = compute.precision == "bf16"
        if compute.precision == "auto":
            self.bf16 = should_use_bf16(self.model, tokenizer, is_packed=self.max_packed_length > 0)
        self.compute_dtype = torch.bfloat16 if self.bf16 else torch.float32
        if compute.fast_kernels or self.bf16:  # peft's own pass would bypass a centered head.
            install_row_updates(self.model)
        if compute.gradient_checkpointing and not frozen:
            enable_gradient_checkpointing(self.model)
        if compute.uses_cpu_kernels:
            install_cpu_kernels(self.model, self.compute_dtype)
        self._cast_frozen_layers()
        self._initial_adapter_weights = copy_trainable_parameters(self.model) if lora else {}
        trim_heap(compute)

    def _cast_frozen_layers(self) -> None:
        """Store frozen weights in the dtype that every pass would cast them to: the same results in half the memory."""
        for layer in self.model.base_model.modules():
            if type(layer) in (nn.Linear, Conv1D, ChunkedLinear) and not layer.weight.requires_grad:
                layer.to(self.compute_dtype)
            elif hasattr(layer, "compute_dtype"):  # A 4-bit layer dequantizes to this dtype.
                layer.compute_dtype = self.compute_dtype

    def create_frozen_copy(self) -> Self:
        frozen = copy.deepcopy(self).requires_grad_(False)
        frozen._cast_frozen_layers()
        return frozen

    def load_initial_weights(self) -> dict[str, Tensor]:
        """Return values of the trainable parameters that give the model as it was before training."""
        if self.lora:
            return self._initial_adapter_weights
        weights = self._load_model()[0].state_dict()
        return {name: weights[name] for name in get_trainable_parameters(self.model)}

    def enable_autocast(self) -> torch.autocast:
        """Per network, and not Accelerate's global setting, because some models are inaccurate in bf16."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def build_merged_model(
        self, weights: Mapping[str, Tensor] | None = None, adapter_directory: Path | None = None
    ) -> PreTrainedModel:
        """A stock fp32 transformers model. It is loaded again, so that frozen weights are not rounded to bf16.

        `weights` is an earlier result of `get_trainable_parameters`; None is the current weights, and {} the initial.
        """
        model, also_train = self._load_model()
        weights = get_trainable_parameters(self.model) if weights is None else weights
        return apply_trained_weights(model, weights, self.lora, also_train, adapter_directory, self.token_ids)
