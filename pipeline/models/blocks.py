"""Transformer blocks: the unit of gradient checkpointing and of FSDP sharding."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from pipeline.utils.errors import UserError


def list_blocks(network: nn.Module) -> list[GradientCheckpointingLayer]:
    blocks = [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not blocks:
        raise UserError(
            "This model has no GradientCheckpointingLayer, which `activation_checkpointing`, `lora.last_layers` and "
            "FSDP need."
        )
    return blocks


def enable_gradient_checkpointing(model: nn.Module) -> None:
    """transformers' `gradient_checkpointing_enable` works only in training mode, which would enable dropout."""
    for block in list_blocks(model):
        block.forward = partial(_run_checkpointed, block)


def _run_checkpointed(block: nn.Module, *inputs: object, **options: object) -> object:
    forward = partial(type(block).forward, block, **options)
    return checkpoint(forward, *inputs, use_reentrant=False) if torch.is_grad_enabled() else forward(*inputs)
