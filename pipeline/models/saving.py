"""Save a language model so that transformers 4 and 5, llama.cpp's converter and servers all read it as trained."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import httpx2
from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars
from pydantic import JsonValue
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from pipeline.config.schema import SAMPLING_KEY
from pipeline.data.chat import ChatTokenizer
from pipeline.data.templates import has_bos_prefix
from pipeline.utils.atomic_io import read_json_object, write_json
from pipeline.utils.model_identity import is_local, resolve_model

BASE_DTYPE_KEY = "rlhf_base_dtype"  # In the config of a stage's model, whose own weights are fp32.

# Files that training never changes. chat_template.json, special_tokens_map.json and tekken.json are absent, because
# they would override the trained template or special tokens.
_VOCABULARY_FILES = ["tokenizer.model", "tiktoken.model", "spiece.model", "vocab.json", "merges.txt"]
_SOURCE_FILE_PATTERNS = [*_VOCABULARY_FILES, "*processor_config.json", "LICENSE*", "NOTICE*"]
_ROPE_KEY = re.compile("rope|rotary")

JsonObject = dict[str, JsonValue]


def read_base_dtype(config: PreTrainedConfig) -> str:
    """Return the name of the dtype that the base of this model is stored in, such as "bfloat16"."""
    dtype = getattr(config, BASE_DTYPE_KEY, None) or config.dtype or config.get_text_config().dtype or "float32"
    return str(dtype).removeprefix("torch.")


def save_language_model(model: PreTrainedModel, chat: ChatTokenizer, directory: Path, sources: Sequence[str]) -> None:
    """`sources` are the models that `model` derives from, nearest first. They supply what transformers 5 drops."""
    tokenizer = chat.tokenizer
    # Every filter is disabled explicitly: a server applies its own default to a setting that is absent.
    model.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        top_p=1.0,
        min_p=0.0,
        repetition_penalty=1.0,
        **getattr(model.config, SAMPLING_KEY),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=chat.stop_ids,
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    )
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    config = read_json_object(directory / "config.json")
    tokenizer_config = _convert_tokenizer_config(read_json_object(directory / "tokenizer_config.json"), tokenizer)
    for source in filter(None, map(_fetch_source_directory, sources)):
        for file in (file for pattern in _SOURCE_FILE_PATTERNS for file in source.glob(pattern)):
            if file.is_file() and not (directory / file.name).exists():
                shutil.copyfile(file, directory / file.name)
        _restore_rope_keys(config, read_json_object(source / "config.json"))
        # llama.cpp's converter selects Phi-4's vocabulary by this name, which transformers 5 replaces.
        source_class = read_json_object(source / "tokenizer_config.json").get("tokenizer_class")
        if source_class and tokenizer_config["tokenizer_class"] == "TokenizersBackend":
            tokenizer_config["tokenizer_class"] = source_class
    write_json(directory / "config.json", _remove_local_paths(config))
    write_json(directory / "tokenizer_config.json", _remove_local_paths(tokenizer_config))


def _fetch_source_directory(name: str) -> Path | None:
    """For a Hub model, this is its cached snapshot. If the Hub is unreachable, it has only the files already cached."""
    if is_local(name):
        return Path(name)
    repository, revision = resolve_model(name)
    with suppress(OSError, httpx2.HTTPError), disable_progress_bars():
        snapshot_download(repository, revision=revision, allow_patterns=_SOURCE_FILE_PATTERNS)
    files = (try_to_load_from_cache(repository, file, revision=revision) for file in ("config.json", "tokenizer.json"))
    return next((Path(file).parent for file in files if isinstance(file, str)), None)


def _convert_tokenizer_config(config: JsonObject, tokenizer: PreTrainedTokenizerBase) -> JsonObject:
    """Return `config` in the layout of transformers 4, which version 5 also reads."""
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named_tokens := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named_tokens
    added_tokens = tokenizer.added_tokens_decoder.items()
    config["added_tokens_decoder"] = {str(token_id): token.__getstate__() for token_id, token in added_tokens}
    config["add_bos_token"] = has_bos_prefix(tokenizer)
    return {key: value for key, value in config.items() if key not in ("is_local", "local_files_only")}


def _restore_rope_keys(config: JsonObject, source_config: JsonObject) -> None:
    """transformers 4 ignores `rope_parameters`, and silently uses its default `rope_theta` if that key is absent."""
    for key, value in source_config.items():
        section = config.get(key)
        if _ROPE_KEY.search(key):
            config.setdefault(key, value)
        elif isinstance(section, dict) and isinstance(value, dict):
            _restore_rope_keys(section, value)


def _remove_local_paths(config: JsonObject) -> JsonObject:
    """Remove entries such as `_name_or_path` and `tokenizer_file`, which record where the source was loaded from."""
    return {
        key: _remove_local_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.endswith(("name_or_path", "_file")) and isinstance(value, str))
    }
