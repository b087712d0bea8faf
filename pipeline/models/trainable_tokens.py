"""Embedding and LM head rows that are trained under LoRA, through peft's `trainable_token_indices`.

Adapters on the other layers cannot tell apart tokens whose rows are untrained, and so nearly equal.
"""

from collections.abc import Sequence
from functools import partial

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers import PreTrainedModel


def build_token_indices(model: PreTrainedModel, token_ids: Sequence[int]) -> dict[str, list[int]] | None:
    """The value of `trainable_token_indices`. peft itself makes a tied head share the rows of the input embedding."""
    if not token_ids:
        return None
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    layers = [embedding]
    if head is not None and head.weight is not embedding.weight:
        # If the config claims a tie that the checkpoint breaks, peft would copy the embedding's rows into the head.
        layers = [head] if getattr(model.config, "tie_word_embeddings", False) else [embedding, head]
    return {name: list(token_ids) for name, module in model.named_modules() if module in layers}


def list_token_layers(model: nn.Module) -> list[TrainableTokensLayer]:
    return [module for module in model.modules() if isinstance(module, TrainableTokensLayer)]


def install_row_updates(model: PreTrainedModel) -> None:
    """Run each frozen layer as it is, and add the change in its trained rows to the output.

    peft's forward pass copies the whole weight, computes its whole gradient and synchronizes with the host.
    """
    for layer in list_token_layers(model):
        token_ids = torch.tensor(layer.token_indices["default"], device=model.device)
        compute_output = _embed_tokens if isinstance(layer.base_layer, nn.Embedding) else _compute_logits
        layer.forward = partial(compute_output, layer, token_ids)


def _compute_row_change(layer: TrainableTokensLayer) -> Tensor:
    """[trained tokens, hidden]. Despite its name, peft's `trainable_tokens_delta` holds the rows themselves."""
    return layer.trainable_tokens_delta["default"] - layer.trainable_tokens_original["default"]


def _embed_tokens(layer: TrainableTokensLayer, token_ids: Tensor, ids: Tensor) -> Tensor:
    embedding = layer.base_layer
    output = embedding(ids)
    if layer.disable_adapters:
        return output
    trained_ids = layer.token_indices["default"]
    padding_index = trained_ids.index(embedding.padding_idx) if embedding.padding_idx in trained_ids else None
    indices = torch.searchsorted(token_ids, ids.contiguous()).clamp_(max=len(token_ids) - 1)
    change = nn.functional.embedding(indices, _compute_row_change(layer), padding_index)
    # Not a product with the mask, which would pass on the NaN gradient that Gemma 3n has at an all-zero pad row.
    change = torch.where((token_ids[indices] == ids)[..., None], change, 0)
    return output + change * getattr(embedding, "embed_scale", 1)


def _compute_logits(layer: TrainableTokensLayer, token_ids: Tensor, hidden: Tensor) -> Tensor:
    logits = layer.base_layer(hidden)
    if layer.disable_adapters:
        return logits
    change = nn.functional.linear(hidden, _compute_row_change(layer))
    return logits.index_add_(-1, token_ids, change.to(logits.dtype))
