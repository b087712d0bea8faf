"""Convert a saved model to GGUF with llama.cpp's own converter."""

import json
import mmap
import os
import re
import shutil
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipeline.config.export import ExportDtype
from pipeline.data.chat import ChatTokenizer
from pipeline.data.templates import has_bos_prefix
from pipeline.utils.atomic_io import read_json_object, write_json, write_text
from pipeline.utils.errors import UserError

CONVERTER = "convert_hf_to_gguf.py"
_OUTPUT_TYPES = {"bf16": "bf16", "fp16": "f16", "fp32": "f32"}
_ESCAPE_SEQUENCE = re.compile(r"\\(?:u(00[01][0-9a-f])|.)")
# The metadata key, then the GGUF types of its value: an array (9) of int32 (5). A uint64 length and the values follow.
_TOKEN_TYPES_HEADER = b"tokenizer.ggml.token_type" + struct.pack("<II", 9, 5)
_CONTROL_TOKEN_TYPE = 3
_USER_DEFINED_TOKEN_TYPE = 4


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    python: str
    server: str | None

    @classmethod
    def find_installation(cls, directory: Path | None) -> Self:
        """`directory` is a clone of llama.cpp. Its .venv runs the converter, if it has one."""
        if directory is None and (script := shutil.which(CONVERTER)):
            directory = Path(script).resolve().parent
        if directory is None or not (directory.expanduser() / CONVERTER).is_file():
            location = f"in {directory}" if directory else "on PATH"
            raise UserError(
                f"GGUF is written by llama.cpp's {CONVERTER}, which is not {location}. "
                "Clone https://github.com/ggml-org/llama.cpp, and pass its directory as --llama-cpp or LLAMA_CPP_DIR."
            )
        directory = directory.expanduser().absolute()
        python = shutil.which("python", path=directory / ".venv" / ("Scripts" if os.name == "nt" else "bin"))
        server = shutil.which("llama-server", path=directory / "build" / "bin") or shutil.which("llama-server")
        return cls(directory / CONVERTER, python or sys.executable, server)

    def convert_model(self, directory: Path, target: Path, dtype: ExportDtype, name: str) -> None:
        command = [self.python, str(self.converter), str(directory), f"--outfile={target.name}"]
        command += [f"--outtype={_OUTPUT_TYPES[dtype]}", f"--model-name={name}"]
        # The converter formats braces in --outfile, so it gets a fixed name relative to its working directory.
        process = subprocess.run(command, cwd=target.parent, capture_output=True, encoding="utf-8", errors="replace")
        if process.returncode == 0 and target.is_file():
            return
        cause = next(reversed(process.stderr.strip().splitlines()), f"exit status {process.returncode}")
        if process.returncode < 0:
            cause = f"it was killed by signal {-process.returncode}, possibly for lack of memory"
        elif "No module named 'sentencepiece'" in cause:
            cause = f"it needs sentencepiece, which is not installed: {self.python} -m pip install sentencepiece"
        elif cause.startswith(("ModuleNotFoundError", "ImportError")):
            cause += f". Install llama.cpp's requirements.txt into the environment {self.converter.parent}/.venv"
        elif "tokenizer.model" in cause:
            cause = "it needs the base model's tokenizer.model. Name a base model that has this file with --base"
        raise UserError(f"llama.cpp's converter failed: {cause.rstrip('.')}.")


def adapt_tokenizer_files(directory: Path, chat: ChatTokenizer, prompt_ids: list[int]) -> None:
    """Edit the converter's input, so that llama.cpp encodes a prompt as `prompt_ids` begins, and stops as trained."""
    tokenizer = chat.tokenizer
    config = read_json_object(directory / "tokenizer_config.json")
    # llama.cpp adds BOS and EOS to a rendered chat template too, which transformers does not.
    config["add_bos_token"] = has_bos_prefix(tokenizer) and prompt_ids[0] == tokenizer.bos_token_id
    config["add_eos_token"] = False
    backend = read_json_object(directory / "tokenizer.json")
    if processor := backend.get("post_processor"):
        # Nesting changes no id, and stops the converter from deriving these two flags from the post-processor.
        nested_processor = {"type": "Sequence", "processors": [{"type": "Sequence", "processors": [processor]}]}
        write_json(directory / "tokenizer.json", backend | {"post_processor": nested_processor})
    # For SentencePiece, llama.cpp inserts a space after every special token unless this is false.
    if tokenizer.tokenize(f"{tokenizer.eos_token}a")[1:] == ["a"] and tokenizer.tokenize("a") != ["a"]:
        config["add_prefix_space"] = False
    # llama.cpp's Jinja engine rejects the \u escape sequence that a control character in the system prompt has.
    template = _ESCAPE_SEQUENCE.sub(
        lambda match: chr(int(match[1], 16)) if match[1] else match[0], tokenizer.chat_template
    )
    # llama.cpp stops at EOS and at a fixed list of token names, and ignores generation_config.json's stop tokens.
    if chat.stop_ids[0] != tokenizer.eos_token_id:
        config["eos_token"] = tokenizer.convert_ids_to_tokens(chat.stop_ids[0])
        template = f"{{% set eos_token = {json.dumps(tokenizer.eos_token, ensure_ascii=False)} %}}{template}"
    write_text(directory / "chat_template.jinja", template)
    write_json(directory / "tokenizer_config.json", config)


def mark_user_tokens(file: Path, chat: ChatTokenizer) -> None:
    """Give the type USER_DEFINED to the added tokens that `chat` decodes as text, by editing the GGUF `file` in place.

    The converter gives the type CONTROL to every special token and every `<|name|>`, and servers omit those from text.
    """
    added_tokens = chat.tokenizer.added_tokens_decoder.items()
    token_ids = [token_id for token_id, token in added_tokens if token.content in chat.decode_completion([token_id])]
    with file.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as content:
        header_offset = content.find(_TOKEN_TYPES_HEADER)
        if header_offset < 0:  # The key is optional.
            return
        length_offset = header_offset + len(_TOKEN_TYPES_HEADER)
        (token_count,) = struct.unpack_from("<Q", content, length_offset)
        for token_id in token_ids:
            offset = length_offset + 8 + 4 * token_id
            if token_id < token_count and struct.unpack_from("<i", content, offset) == (_CONTROL_TOKEN_TYPE,):
                struct.pack_into("<i", content, offset, _USER_DEFINED_TOKEN_TYPE)
