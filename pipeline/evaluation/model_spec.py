"""Resolve a Hub name, model directory, LoRA adapter or checkpoint to a model that is loaded on demand."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from peft import PeftConfig, PeftModel
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from pipeline.artifacts.base_models import find_base_model
from pipeline.artifacts.checkpoints import read_checkpoint
from pipeline.artifacts.migrations import is_format_1_qlora_adapter, read_format_1_base_fingerprint
from pipeline.config.commands import ModelSettings
from pipeline.config.schema import LoraSettings, PromptFormat
from pipeline.data.chat import ChatTokenizer
from pipeline.data.reasoning import get_prefill
from pipeline.generation.completions import Completion
from pipeline.models import loading
from pipeline.models.base import apply_trained_weights
from pipeline.models.lora import BASE_FINGERPRINT_FILE, QUANTIZED_BASE_FILE, import_bitsandbytes
from pipeline.models.quantization import check_quantization_available, round_to_quantized
from pipeline.models.vocabulary import extend_embeddings
from pipeline.utils.atomic_io import read_json_object
from pipeline.utils.errors import UserError, get_first_line
from pipeline.utils.model_identity import is_local, resolve_model

_NEXT_TURN = re.compile(r"\s*(?:^|\n)(?:User|Assistant|System):")


@dataclass(frozen=True)
class ModelSpec:
    """A model's location and config. No weights are read until `load` is called."""

    name: str
    path: str
    base_path: str  # The source of the config and the stop tokens.
    tokenizer_path: str
    config: PreTrainedConfig
    load: Callable[[], PreTrainedModel]
    best_of: int = 1

    def load_chat(self, format: PromptFormat, system_prompt: str | None, thinking: bool | None = None) -> ChatTokenizer:
        return loading.load_chat(self.base_path, format, system_prompt, self.tokenizer_path, thinking)

    def build_postprocessor(self, chat: ChatTokenizer) -> Callable[[Completion], Completion]:
        """Return the function that prepares a sampled completion for a judge.

        A chat completion is stripped, so that surrounding whitespace cannot affect its score. A base model was not
        trained to stop after its turn and continues the transcript, so its completion is also cut at the next turn.
        """
        if chat.format == "text":
            return lambda completion: completion
        if loading.get_saved_format(self.config) or loading.load_tokenizer(self.tokenizer_path).chat_template:
            return _strip_whitespace
        return lambda completion: _strip_whitespace(_truncate_at_next_turn(completion, chat))


def _strip_whitespace(completion: Completion) -> Completion:
    is_continuation = get_prefill(completion.prompt.record.prompt) is not None
    return replace(completion, text=completion.text.rstrip() if is_continuation else completion.text.strip())


def _truncate_at_next_turn(completion: Completion, chat: ChatTokenizer) -> Completion:
    """In a plain transcript, the next role marker is the stop sequence, so the result counts as finished."""
    match = _NEXT_TURN.search(completion.text)
    if not match:
        return completion
    text = completion.text[: match.start()]
    prefixes = (completion.ids[:end] for end in range(1, len(completion.ids) + 1))
    ids = next(prefix for prefix in prefixes if len(chat.decode_completion(prefix)) >= len(text))
    return replace(completion, text=text, ids=ids, finished=True, logprobs=[])


def resolve_models(models: Iterable[ModelSettings]) -> list[ModelSpec]:
    """A repeated name gets a suffix, as in `gpt2 (2)`."""
    name_counts: Counter[str] = Counter()
    specs = []
    for model in models:
        name_counts[model.name] += 1
        name = model.name if name_counts[model.name] == 1 else f"{model.name} ({name_counts[model.name]})"
        specs.append(replace(resolve_model_spec(name, model.model), best_of=model.best_of))
    return specs


def resolve_model_spec(name: str, path: str) -> ModelSpec:
    if path.endswith(".pt"):
        return _resolve_checkpoint(name, path)
    if not _has_file(path, "config.json") and _has_file(path, "adapter_config.json"):
        return _resolve_adapter(name, path)
    return ModelSpec(name, path, path, path, loading.load_causal_config(path), partial(loading.load_causal_lm, path))


def _has_file(model: str, file_name: str) -> bool:
    repository, revision = resolve_model(model)
    try:
        return bool(cached_file(repository, file_name, revision=revision))
    except (OSError, ValueError):
        return False


def _find_adapter_base(path: str, config: PeftConfig) -> str:
    base_path = config.base_model_name_or_path or ""
    if not is_local(base_path):
        return f"{base_path}@{config.revision}" if config.revision else base_path
    file = Path(path) / BASE_FINGERPRINT_FILE
    fingerprint = file.read_text() if file.is_file() else read_format_1_base_fingerprint(Path(path))
    return find_base_model(path, base_path, fingerprint)


def _resolve_adapter(name: str, path: str) -> ModelSpec:
    repository, revision = resolve_model(path)
    try:
        base_path = _find_adapter_base(path, PeftConfig.from_pretrained(repository, revision=revision))
        config = loading.load_causal_config(base_path)
    except (UserError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is an adapter whose base model cannot be found. {get_first_line(error)}") from error
    if Path(path).name == "adapter":  # The settings that a stage trained with are in the config of its merged model.
        merged_config = read_json_object(Path(path).parent / "config.json")
        config.update({key: value for key, value in merged_config.items() if key.startswith("rlhf_")})
    tokenizer_path = path if _has_file(path, "tokenizer_config.json") else base_path

    def load_model() -> PreTrainedModel:
        import_bitsandbytes()
        model = loading.load_causal_lm(base_path)
        extend_embeddings(model, loading.load_tokenizer(tokenizer_path))
        if _has_file(path, QUANTIZED_BASE_FILE) or is_format_1_qlora_adapter(Path(path)):
            check_quantization_available()
            round_to_quantized(model, also_train=())
        try:
            return PeftModel.from_pretrained(model, repository, revision=revision).merge_and_unload().eval()
        except Exception as error:  # peft has no exception type of its own, and cannot merge prefix tuning.
            raise UserError(f"Cannot merge the adapter {path} into {base_path}: {get_first_line(error)}") from error

    return ModelSpec(name, path, base_path, tokenizer_path, config, load_model)


def _resolve_checkpoint(name: str, path: str) -> ModelSpec:
    origin = (read_checkpoint(Path(path)) or {}).get("policy")
    if not origin:
        raise UserError(f"{path} is missing, corrupt, or not a checkpoint of a language model.")
    base_path = find_base_model(path, origin["start"], origin["fingerprint"])
    config = loading.load_causal_config(base_path)
    config.update(origin["config"])

    def load_model() -> PreTrainedModel:
        weights = (read_checkpoint(Path(path)) or {})["learner"]["weights"]
        prefix = origin["prefix"]
        policy_weights = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        lora = LoraSettings(**origin["lora"]) if origin["lora"] else None
        model = loading.load_causal_lm(base_path)
        if origin.get("vocab_size", 0) > config.get_text_config().vocab_size:
            extend_embeddings(model, loading.load_tokenizer(base_path))
        return apply_trained_weights(model, policy_weights, lora, token_ids=origin.get("token_ids", ()))

    return ModelSpec(name, path, base_path, base_path, config, load_model)
