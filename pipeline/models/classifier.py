"""A sequence classifier: the reward model in training, and any classifier used as a reward or a judge."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GenericForSequenceClassification

from pipeline.artifacts.migrations import read_format_1_max_length
from pipeline.config.schema import MAX_LENGTH_KEY, LoraSettings, PromptFormat
from pipeline.data.batching import build_length_mask, pad_right
from pipeline.data.chat import ChatTokenizer
from pipeline.data.encoding import ClassifierEncoder, ClassifierInput, PlainEncoder, TemplateEncoder
from pipeline.models import loading
from pipeline.models.base import BaseNetwork, Loader
from pipeline.models.depth import copy_leading_slices, load_truncated_config
from pipeline.models.packing import PackedBatch
from pipeline.models.precision import ComputeSettings
from pipeline.models.vocabulary import extend_embeddings, list_missing_tokens
from pipeline.utils.errors import UserError
from reward_model.head import ScalarHead
from reward_model.normalization import Normalization


def build_training_encoder(name: str, format: PromptFormat, system_prompt: str | None) -> ClassifierEncoder:
    """The input encoder of a reward model that is initialized from `name`."""
    config = loading.load_config(name)
    if not loading.is_decoder(config):
        return PlainEncoder(loading.load_tokenizer(name), format)
    chat = loading.load_chat(name, format, system_prompt, thinking=False)
    # A stock classifier pools the last non-pad token, so the pad token must not be one that ends a completion.
    # A reward model that was trained here keeps the position that it was trained to read.
    is_trained = loading.is_classifier(config) and loading.get_saved_format(config)
    if not is_trained and chat.tokenizer.pad_token_id in (None, *chat.stop_ids, *chat.closing_ids):
        pad_token = "<pad>" if config.model_type == "gemma3n" else "<|reward_pad|>"  # Gemma 3n can take no new token.
        chat.tokenizer.add_special_tokens({"pad_token": pad_token})
        chat = ChatTokenizer(chat.tokenizer, format, chat.stop_ids, thinking=False)  # Registers the new control token.
    return TemplateEncoder(chat)


def build_scoring_encoder(name: str, format: PromptFormat) -> ClassifierEncoder:
    """The input encoder of the trained classifier `name`. A format saved in its config overrides `format`."""
    config = loading.load_config(name)
    tokenizer = loading.load_tokenizer(name)
    saved_format = loading.get_saved_format(config)
    if loading.is_decoder(config) and (saved_format or (format == "chat" and tokenizer.chat_template)):
        return TemplateEncoder(ChatTokenizer(tokenizer, saved_format or format))
    return PlainEncoder(tokenizer, saved_format or format)


def get_scoring_length(name: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    """The maximum input length of the classifier `name`: its training length if known, else its context length."""
    context_length = loading.get_context_length(config, tokenizer)
    trained_length = getattr(config, MAX_LENGTH_KEY, None)
    if trained_length is None and loading.get_saved_format(config):
        trained_length = read_format_1_max_length(name)
    return min(context_length, trained_length or context_length)


def _get_classifier_class(config: PreTrainedConfig) -> type:
    has_remote_class = "AutoModelForSequenceClassification" in getattr(config, "auto_map", ())
    has_own_class = has_remote_class or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if has_own_class or not loading.is_decoder(config) or type(config) not in transformers.MODEL_MAPPING:
        return AutoModelForSequenceClassification
    return _create_generic_class(type(config))


def _create_generic_class(config_class: type[PreTrainedConfig]) -> type:
    """The class that transformers would define, in the way that it defines `LlamaForSequenceClassification`."""
    backbone = transformers.MODEL_MAPPING[config_class]
    family = next(parent for parent in backbone.__mro__ if parent.__name__.endswith("PreTrainedModel"))
    # The module of a class decides whether transformers converts its checkpoints and selects its kernels.
    attributes = {
        "config_class": config_class,
        "base_model_prefix": backbone.base_model_prefix,
        "__module__": backbone.__module__,
    }
    name = f"{config_class.__name__.removesuffix('Config')}ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), attributes)


def load_trained_classifier(name: str) -> PreTrainedModel:
    config = loading.load_config(name)
    if loading.is_classifier(config):
        model, missing = loading.load_weights(_get_classifier_class(config), name, config)
        if not missing:
            return model
    raise UserError(f"{name} has no trained scoring head, so its scores would be random. Train one with `rlhf reward`.")


def _load_one_label(
    name: str, config: PreTrainedConfig | None = None, device_map: str | None = None
) -> tuple[PreTrainedModel, set[str]]:
    config = config or loading.load_config(name)
    config.num_labels = 1
    return loading.load_weights(_get_classifier_class(config), name, config, device_map, ignore_mismatched_sizes=True)


def check_scalar_head(name: str, layers: int | None = None) -> None:
    """Raise what `load_with_scalar_head` would. Reads only the headers of the weight files."""
    model, _ = _load_one_label(name, load_truncated_config(name, layers), "meta")
    list_missing_tokens(model.config, loading.load_tokenizer(name))


def load_with_scalar_head(
    name: str, tokenizer: PreTrainedTokenizerBase, layers: int | None = None
) -> tuple[PreTrainedModel, set[str]]:
    """Load `name` with one output, keeping a head of that shape. Also returns the head's and the new parameters."""
    truncated_config = load_truncated_config(name, layers)
    model, missing = _load_one_label(name, truncated_config)
    head = {key for key, _ in model.named_parameters() if not key.startswith(model.base_model_prefix + ".")}
    if truncated_config and loading.is_decoder(model.config) and missing - head:
        source, missing_in_source = _load_one_label(name)
        copy_leading_slices(source, model, missing - missing_in_source)
        missing &= missing_in_source
    output_name, output_layer = _find_output_layer(model)
    if truncated_config or f"{output_name}.weight" in missing:  # A trained head is valid only on its own last layer.
        nn.init.zeros_(output_layer.weight)  # The first steps would be spent unlearning random scores.
    extend_embeddings(model, tokenizer)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    model.config.problem_type = None
    return model, head | missing


def get_base_pad_id(name: str, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The pad token that a classifier skips if it is an adapter on `name`, since an adapter has no model config."""
    pad_id = getattr(loading.load_config(name).get_text_config(), "pad_token_id", None)
    return pad_id if pad_id in tokenizer.added_tokens_decoder else None


def _list_pooled_indices(rows: Sequence[list[int]], pad_id: int | None) -> list[int]:
    """The index of each row's last non-pad token, which a stock decoder classifier reads."""
    return [next((index for index in reversed(range(len(row))) if row[index] != pad_id), 0) for row in rows]


def _find_output_layer(model: PreTrainedModel) -> tuple[str, nn.Linear]:
    return [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)][-1]


class SequenceClassifier(BaseNetwork):
    def __init__(
        self,
        load: Loader,
        encoder: ClassifierEncoder,
        compute: ComputeSettings,
        lora: LoraSettings | None = None,
        frozen: bool = False,
        token_ids: Sequence[int] = (),
    ) -> None:
        super().__init__(load, encoder.tokenizer, compute, lora, frozen, token_ids)
        self.encoder = encoder
        self.is_decoder = loading.is_decoder(self.model.config)
        name, output_layer = _find_output_layer(self.model)
        self.model.set_submodule(name, ScalarHead.from_linear(output_layer))

    def forward(self, inputs: Sequence[ClassifierInput]) -> Tensor:
        """Unnormalized logits, equal to the model's for each input alone. [inputs, labels]"""
        pad_id = self.model.config.get_text_config().pad_token_id
        rows = [encoded["input_ids"] for encoded in inputs]
        if max(map(len, rows)) <= self.max_packed_length and len(inputs[0]) == 1 and hasattr(self.model, "score"):
            return self._score_packed(rows, pad_id)
        if pad_id is None and self.is_decoder and len(inputs) > 1:  # The model cannot find the end of a padded row.
            return torch.cat([self([encoded]) for encoded in inputs])
        batch = {"input_ids": pad_right(rows, pad_id or 0, self.device)}
        for key in inputs[0].keys() - {"input_ids"}:
            batch[key] = pad_right([encoded[key] for encoded in inputs], 0, self.device)
        with self.enable_autocast():
            if self.is_decoder:
                return self.model(**batch, use_cache=False).logits
            batch["attention_mask"] = build_length_mask([len(row) for row in rows], self.device).long()
            return self.model(**batch).logits

    def _score_packed(self, rows: list[list[int]], pad_id: int | None) -> Tensor:
        last_indices = _list_pooled_indices(rows, pad_id)
        packed = PackedBatch.from_rows(rows, self.device)
        with self.enable_autocast():
            hidden = self.model.base_model(**packed.build_inputs())[0][0]
            return self.model.score(hidden[packed.unpack_indices[range(len(rows)), last_indices]])

    @torch.no_grad()
    def compute_features(self, inputs: Sequence[ClassifierInput]) -> list[Tensor]:
        """For each input, its unnormalized score followed by the head's input, on the CPU. [1 + hidden]"""
        captured: list[Tensor] = []
        with _find_output_layer(self.model)[1].register_forward_pre_hook(lambda _, args: captured.append(args[0])):
            scores = self(inputs)
        pad_id = self.model.config.get_text_config().pad_token_id
        last_indices = _list_pooled_indices([encoded["input_ids"] for encoded in inputs], pad_id)
        features = captured[0][range(len(inputs)), last_indices] if captured[0].dim() == 3 else captured[0]
        return list(torch.cat([scores, features.float()], dim=1).cpu())

    def save_model(
        self,
        directory: Path,
        normalization: Normalization,
        metadata: Mapping[str, object],
        weights: Mapping[str, Tensor] | None,
        with_adapter: bool,
    ) -> None:
        model = self.build_merged_model(weights, directory / "adapter" if with_adapter else None)
        model.config.update({**metadata, **normalization.to_config()})
        model.save_pretrained(directory)
        self.encoder.tokenizer.padding_side = "right"  # Left padding would shift GPT-2's positions, and so its score.
        self.encoder.tokenizer.save_pretrained(directory)
        if (directory / "adapter").is_dir():
            tokenizer = copy.deepcopy(self.encoder.tokenizer)
            if (pad_id := get_base_pad_id(model.loaded_from, tokenizer)) is not None:
                tokenizer.pad_token_id = pad_id
            tokenizer.save_pretrained(directory / "adapter")
