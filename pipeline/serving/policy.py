"""The model to export, with the template and sampling settings that `generate` uses for it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedModel

from pipeline.config.commands import ModelSettings, SamplingSettings
from pipeline.config.export import ExportDtype
from pipeline.config.schema import FORMAT_KEY, SAMPLING_KEY
from pipeline.data.records import Record
from pipeline.data.templates import has_bos_prefix
from pipeline.evaluation.model_spec import resolve_models
from pipeline.evaluation.sampling import MultiModelEncoder, resolve_sampling
from pipeline.models.loading import load_causal_lm, load_config
from pipeline.models.saving import BASE_DTYPE_KEY, read_base_dtype, save_language_model
from pipeline.models.vocabulary import extend_embeddings
from pipeline.serving.divergence import MAX_LENGTH, MAX_NEW_TOKENS, ReferenceSample, measure_model_kl
from pipeline.serving.origin import find_original_model, select_policy

_TEXT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


class TrainedPolicy:
    """No weights are read until `load_model` is called."""

    def __init__(self, model: str, base: str | None) -> None:
        settings = SamplingSettings(models=[ModelSettings(name=model, model=select_policy(model))])
        (self.spec,) = resolve_models(settings.models)
        self.base = find_original_model(self.spec, base)
        self.sampling = resolve_sampling(settings, [self.spec])
        limits = replace(self.sampling, max_length=MAX_LENGTH, max_new_tokens=MAX_NEW_TOKENS)
        self._encoder = MultiModelEncoder([self.spec], limits)
        self.chat = self._encoder.chats[model]
        if self.chat.format == "text":  # It was trained with no template, so a chat endpoint must add nothing.
            bos_prefix = "{{ bos_token }}" if has_bos_prefix(self.chat.tokenizer) else ""
            self.chat.tokenizer.chat_template = bos_prefix + _TEXT_TEMPLATE

    def load_model(self) -> PreTrainedModel:
        """Every token gets an embedding row, as in `generate`. llama.cpp's converter rejects a token that has none."""
        model = self.spec.load()
        extend_embeddings(model, self.chat.tokenizer)
        return model

    def encode_prompts(self, records: Sequence[Record]) -> list[list[int]]:
        return [prompt.ids for prompt in self._encoder.encode_prompts(records)[self.spec.name]]

    def get_base_dtype(self) -> ExportDtype:
        """The base's own config comes first, because older releases did not record its dtype."""
        name = read_base_dtype(load_config(self.base) if self.base else self.spec.config)
        return "bf16" if name == "bfloat16" else "fp16" if name == "float16" else "fp32"

    def measure_base_kl(self, samples: Sequence[ReferenceSample]) -> float | None:
        """Return None if the base is unknown, or has no embedding row for a token of `samples`."""
        max_id = max(max(sample.prompt_ids + sample.completion_ids) for sample in samples)
        if self.base is None or max_id >= load_config(self.base).get_text_config().vocab_size:
            return None
        return measure_model_kl(load_causal_lm(self.base), samples)

    def save_model(self, model: PreTrainedModel, directory: Path) -> None:
        # A checkpoint's settings are only in `spec.config`.
        model.config.update({key: value for key, value in vars(self.spec.config).items() if key.startswith("rlhf_")})
        vars(model.config).pop(BASE_DTYPE_KEY, None)
        sampling = {"max_new_tokens": self.sampling.max_new_tokens, "temperature": self.sampling.temperature}
        model.config.update({SAMPLING_KEY: sampling, FORMAT_KEY: self.chat.format})
        sources = dict.fromkeys(filter(None, (self.spec.tokenizer_path, self.spec.base_path, self.base)))
        save_language_model(model, self.chat, directory, list(sources))
