"""Compute settings, the choice between bf16 and fp32, and bf16 support for stock modules under autocast."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from pipeline.models.packing import PackedBatch
from pipeline.utils.logging import logger

Precision = Literal["auto", "bf16", "fp32"]

_PROBE = "The ferry left at dawn, and by noon we could see the island. Why had nobody told us about the 12 lighthouses?"
# GPT-2, SmolLM2 and DistilBERT measure 0.01 to 0.02. pythia-70m measures 0.38, and its bf16 predictions are noise.
_MAX_BF16_ERROR = 0.08


@dataclass(frozen=True)
class ComputeSettings:
    device: torch.device
    precision: Precision
    gradient_checkpointing: bool = False
    fast_kernels: bool = True  # False: stock modules, with no packing, static KV cache or allocator settings.

    @property
    def uses_cpu_kernels(self) -> bool:
        return self.fast_kernels and self.device.type == "cpu"


@torch.no_grad()
def should_use_bf16(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, is_packed: bool) -> bool:
    """Resolve `precision: auto` for an fp32 `model` on its device: bf16 if it is native and the model tolerates it.

    The error is the change in the last hidden states of one sentence, relative to their variation across tokens.
    """
    if not has_native_bf16(model.device) or getattr(model.config, "is_encoder_decoder", False):
        return False
    ids = tokenizer.encode(_PROBE)[:32][: getattr(model.config, "max_position_embeddings", None)]
    packed = PackedBatch.from_rows([ids], model.device)
    inputs = packed.build_inputs() if is_packed else {"input_ids": packed.ids}
    expected = model.base_model(**inputs)[0][0]
    with torch.autocast(model.device.type, torch.bfloat16):
        actual = model.base_model(**inputs)[0][0]
    error = float((actual - expected).norm() / (expected - expected.mean(0)).norm())
    if error < _MAX_BF16_ERROR:
        return True
    logger.info(f"{model.name_or_path} runs in fp32: its relative bf16 error is {error:.2f} (limit {_MAX_BF16_ERROR}).")
    return False


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


def compute_head_center(model: PreTrainedModel) -> Tensor | None:
    """The vector [hidden] to subtract from each row of the LM head's weight so that its bf16 logits are near 0.

    GPT-2's logits are near -100, where bf16 has a resolution of 0.5. That is 20% noise in each probability, as much as
    PPO's clip range. The subtraction shifts all logits of a position equally, to which softmax is invariant. Logit
    soft-capping is not, so a model that uses it gets None.
    """
    settings = model.config.get_text_config().to_dict()
    is_capped = any(value for key, value in settings.items() if "logit" in key and "cap" in key)
    return None if is_capped else model.get_output_embeddings().weight.detach().mean(0)


class CenteredHead(nn.Linear):
    """Replaces `head` and uses its parameters. `center` is subtracted in fp32, before autocast rounds the weight."""

    center: Tensor | None

    def __init__(self, head: nn.Linear, center: Tensor) -> None:
        super().__init__(head.in_features, head.out_features, device="meta")
        self.weight = head.weight
        self.bias = head.bias
        self.register_buffer("center", center, persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.weight if self.center is None else self.weight - self.center
        return nn.functional.linear(hidden, weight, self.bias)


@contextmanager
def precast_weights(model: PreTrainedModel) -> Iterator[None]:
    """Temporarily replace fp32 linear layers with bf16 copies, which autocast would create in every decoding step."""
    with ExitStack() as stack:
        for name, layer in list(model.named_modules()):
            if type(layer) in (nn.Linear, Conv1D, CenteredHead) and layer.weight.dtype == torch.float32:
                replacement = copy.deepcopy(layer).requires_grad_(False)
                if isinstance(layer, CenteredHead):
                    replacement.weight.sub_(layer.center)
                    replacement.center = None
                stack.callback(model.set_submodule, name, layer)
                model.set_submodule(name, replacement.bfloat16())
        yield
