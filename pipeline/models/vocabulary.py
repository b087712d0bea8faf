"""Added tokens: those that a data set uses, and embedding rows for those that a model lacks."""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GenericForSequenceClassification

from pipeline.utils.errors import UserError


def find_added_tokens(tokenizer: PreTrainedTokenizerBase, sequences: Iterable[Sequence[int]]) -> list[int]:
    """The ids of the added and special tokens in `sequences`. Pretraining may never have seen them."""
    return sorted(set(tokenizer.added_tokens_decoder).intersection(chain.from_iterable(sequences)))


def list_missing_tokens(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> range:
    """The token ids that have no embedding row. Raises if `extend_embeddings` cannot add them."""
    added_ids = tokenizer.added_tokens_decoder
    token_count = max(len(tokenizer), max(added_ids, default=0) + 1)
    missing_ids = range(getattr(config.get_text_config(), "vocab_size", token_count), token_count)
    problem = f"The tokenizer of {tokenizer.name_or_path} has {token_count} tokens, and the model {missing_ids.start}"
    if any(token_id not in added_ids for token_id in missing_ids if token_id < len(tokenizer)):
        raise UserError(f"{problem}. The excess is not only added tokens, so the tokenizer belongs to another model.")
    if missing_ids and config.model_type == "gemma3n":
        raise UserError(
            f"{problem}. Gemma 3n reads higher ids as audio: rename `<unused>` tokens instead of adding any."
        )
    return missing_ids


@torch.no_grad()
def extend_embeddings(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Add a row for each missing token to every embedding and the LM head.

    A new row is the mean of the others (Hewitt 2021), which bounds its probability by 1 / vocabulary size. It is the
    same in every process and every load, unlike transformers' sample around that mean.
    """
    missing_ids = list_missing_tokens(model.config, tokenizer)
    if not missing_ids:
        return
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    # The generic classifier cannot find the per-layer embeddings of a multimodal backbone, and has no LM head.
    owner = model.get_decoder() if isinstance(model, GenericForSequenceClassification) else model
    owner.resize_token_embeddings(missing_ids.stop, mean_resizing=False)
    for name, parameter in model.named_parameters():
        if parameter.shape != shapes[name]:
            row_count = shapes[name][0]
            parameter[row_count:] = parameter[:row_count].mean(0)
