"""Load configs, tokenizers and weights by Hub name or directory, with a one-line error for each cause of failure."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from pipeline.config.schema import FORMAT_KEY, SYSTEM_PROMPT_KEY, THINKING_KEY, PromptFormat
from pipeline.data.chat import ChatTokenizer
from pipeline.data.templates import build_training_template, remove_system_prompt
from pipeline.models.prequantized import dequantize_model, prepare_dequantization
from pipeline.models.vocabulary import list_missing_tokens
from pipeline.utils.errors import UserError, get_first_line
from pipeline.utils.model_identity import pin_revision, resolve_model

# An environment variable and not a recipe key, so that a third party's recipe cannot enable remote code.
TRUST_VARIABLE = "RLHF_TRUST_REMOTE_CODE"


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Hide transformers' load reports and progress bars. The callers of `load_weights` check for missing weights."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    # `disable_progress_bar` would also hide the Hub's download bars.
    hook = transformers.logging.set_tqdm_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(hook)


def _load_pretrained(auto_class: Any, name: str, **options: object) -> Any:
    repository, revision = resolve_model(name)
    is_trusted = os.environ.get(TRUST_VARIABLE) == "1"
    try:
        return auto_class.from_pretrained(repository, revision=revision, trust_remote_code=is_trusted, **options)
    except ImportError as error:  # transformers' message names the package, and spans several lines.
        raise UserError(f"Cannot load the model {name}: {' '.join(str(error).split())}") from error
    except (OSError, ValueError, SafetensorError) as error:
        if "Unrecognized configuration class" in str(error) and "Classification" in auto_class.__name__:
            cause = "transformers has no sequence classifier for its architecture. Set `reward.model` to another model"
        elif "trust_remote_code" in str(error):
            cause = f"it requires remote code. Review that code, and set {TRUST_VARIABLE}=1 to run it"
        elif auto_class is AutoTokenizer:
            cause = f"its tokenizer files are missing or corrupt ({get_first_line(error).rstrip(': ')})"
        elif auto_class is not AutoConfig or (Path(name) / "config.json").exists():
            cause = get_first_line(error)
        elif (Path(name) / "model").is_dir():
            cause = f"it is a stage directory, whose model is {Path(name) / 'model'}"
        elif name.endswith(".py"):
            cause = f"specify a function as {name}:name"
        elif Path(name).exists():
            cause = "expected a directory that contains config.json"
        else:
            cause = "it is not a directory, and the Hub has no such model or revision, needs a login, or is unreachable"
        raise UserError(f"Cannot load the model {name}: {cause.rstrip('.')}.") from error


def load_config(name: str) -> PreTrainedConfig:
    return _load_pretrained(AutoConfig, name)


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    tokenizer = _load_pretrained(AutoTokenizer, name)
    # Without tokenizer files, transformers builds an empty tokenizer, which encodes every text as no tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"The model {name} has no tokenizer files.")
    return tokenizer


def load_weights(
    auto_class: type,
    name: str,
    config: PreTrainedConfig | None = None,
    device_map: str | None = None,
    **options: object,
) -> tuple[PreTrainedModel, set[str]]:
    """Return the model, and the names of the weights that the checkpoint lacks, which are randomly initialized.

    The model is in fp32, because small updates are lost to rounding in bf16. It stays in eval mode, because dropout
    would give the same tokens different scores in each pass. It uses no kernels from the Hub.
    """
    options |= {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
    config = config or load_config(name)
    quantization = prepare_dequantization(name, config)
    # bitsandbytes cannot load to the meta device, and would default to a GPU.
    options["device_map"] = "cpu" if quantization == "bitsandbytes" else device_map
    model, report = _load_pretrained(auto_class, name, config=config, **options)
    if quantization and device_map != "meta":
        dequantize_model(model)
    if model.base_model is model and hasattr(model, "model"):  # Llama 4's prefix names no attribute.
        model.base_model_prefix = "model"
    model.loaded_from = pin_revision(name)  # `name_or_path` has no revision.
    return model.eval(), {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def load_causal_config(name: str) -> PreTrainedConfig:
    config = load_config(name)
    if not is_decoder(config) or is_classifier(config):
        kind = "a classifier" if is_classifier(config) else f"a {config.model_type} model"
        raise UserError(f"{name} is {kind}. `model` must be a causal language model.")
    # Models without attention misinterpret the sampler's padding mask.
    if not getattr(config.get_text_config(), "num_attention_heads", None):
        raise UserError(f"{name} is a {config.model_type} model. Models with no attention layers are not supported.")
    return config


def load_causal_lm(name: str, device_map: str | None = None) -> PreTrainedModel:
    model, missing = load_weights(transformers.AutoModelForCausalLM, name, load_causal_config(name), device_map)
    if missing:
        raise UserError(f"{name} is an incomplete language model: it has no weights for {min(missing)}.")
    return model


def check_causal_lm(name: str) -> PreTrainedConfig:
    """Return the config of `name`, or raise what loading it would. Reads only the headers of the weight files."""
    config = load_causal_lm(name, device_map="meta").config
    list_missing_tokens(config, load_tokenizer(name))
    return config


def load_chat(
    name: str,
    format: PromptFormat | None = None,
    system_prompt: str | None = None,
    tokenizer_from: str | None = None,
    thinking: bool | None = None,
) -> ChatTokenizer:
    """The model's tokenizer with all its stop tokens. A setting that is None has the value that was trained with."""
    config = load_config(name)
    repository, revision = resolve_model(name)
    try:
        eos = transformers.GenerationConfig.from_pretrained(repository, revision=revision).eos_token_id
    except OSError:
        eos = transformers.GenerationConfig.from_model_config(config).eos_token_id
    tokenizer = load_tokenizer(tokenizer_from or name)
    format = format or get_saved_format(config) or "chat"
    thinking = getattr(config, THINKING_KEY, None) if thinking is None else thinking
    if format == "chat":
        if saved_prompt := getattr(config, SYSTEM_PROMPT_KEY, None):
            system_prompt = saved_prompt if system_prompt is None else system_prompt
            if isinstance(tokenizer.chat_template, str):
                tokenizer.chat_template = remove_system_prompt(tokenizer.chat_template)
        tokenizer.chat_template = build_training_template(tokenizer, bool(thinking))
    chat = ChatTokenizer(tokenizer, format, [eos] if isinstance(eos, int) else eos or [], thinking)
    if system_prompt:
        chat.set_system_prompt(system_prompt)
    return chat


def get_saved_format(config: PreTrainedConfig) -> PromptFormat | None:
    return getattr(config, FORMAT_KEY, None)


def is_decoder(config: PreTrainedConfig) -> bool:
    has_remote_lm = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    has_causal_lm = has_remote_lm or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    # BERT-like models are in both mappings: they can run causally, but were not trained to.
    has_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return has_causal_lm and not has_masked_lm and not getattr(config, "is_encoder_decoder", False)


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or [])


def get_context_length(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or tokenizer.model_max_length
    # RoBERTa has two more position embeddings than it can use; its tokenizer has the true limit.
    return int(positions if is_decoder(config) else min(positions, tokenizer.model_max_length))
