"""Run a GGUF file in llama-server on loopback, and compare it with the trained model."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from statistics import fmean

import httpx2
import torch

from pipeline.data.chat import ChatTokenizer
from pipeline.data.records import InvalidRowError, Message
from pipeline.serving.divergence import DEFAULT_PROMPTS, ReferenceSample, compute_kl
from pipeline.utils.errors import get_first_line
from pipeline.utils.logging import logger

_TIMEOUT_SECONDS = 600
_TOP_TOKEN_COUNT = 256
_TEST_CONVERSATION: list[Message] = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "Is the café open on 24/12/2025?"},
    {"role": "assistant", "content": "Yes.\n\nIt's open until 18:00."},
    {"role": "user", "content": "Thanks! And    tomorrow?"},
]


class ServerError(Exception):
    """llama-server did not start, or rejected a request."""


def compare_served_model(
    executable: str | None, model: Path, chat: ChatTokenizer, samples: Sequence[ReferenceSample]
) -> tuple[float, bool] | tuple[None, None]:
    """Return the KL per token, and whether the server's prompts have the ids of training. None is not measured."""
    if executable is None:
        logger.info("llama-server is not on PATH or in llama.cpp's build/bin, so the GGUF file was not run.")
        return None, None
    context_length = max(len(sample.prompt_ids) + len(sample.completion_ids) for sample in samples) + 1
    try:
        with start_server(executable, model, context_length) as client:
            return _measure_kl(client, samples, chat.stop_ids[0]), _compare_prompt_tokens(client, chat)
    except ServerError as error:
        logger.warning(f"{executable} cannot run the GGUF file: {error}")
        return None, None


@contextmanager
def start_server(executable: str, model: Path, context_length: int) -> Iterator[httpx2.Client]:
    """Yield a client of a server with default settings: the LLAMA_* variables of the environment are not passed on."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [executable, "--model", str(model), "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    command += ["--ctx-size", str(context_length), "--parallel", "1", "--threads", str(torch.get_num_threads())]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=_TIMEOUT_SECONDS, trust_env=False) as client,
        subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server,
    ):
        try:
            if not _wait_until_healthy(server, client):
                log.seek(0)
                errors = (line.strip() for line in log if "error" in line.lower())
                raise ServerError(next(errors, "it did not start"))
            yield client
        except httpx2.HTTPError as error:
            cause = error.response.text if isinstance(error, httpx2.HTTPStatusError) else get_first_line(error)
            raise ServerError(cause) from error
        finally:
            server.kill()


def _wait_until_healthy(server: subprocess.Popen[bytes], client: httpx2.Client) -> bool:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if client.get("/health").is_success:
                return True
        time.sleep(0.1)
    return False


def encode_served_prompt(client: httpx2.Client, messages: list[Message]) -> list[int]:
    """Return the ids that the server's chat endpoint would sample after."""
    prompt = client.post("/apply-template", json={"messages": messages}).raise_for_status().json()["prompt"]
    return client.post("/tokenize", json={"content": prompt, "add_special": True}).raise_for_status().json()["tokens"]


def _compare_prompt_tokens(client: httpx2.Client, chat: ChatTokenizer) -> bool:
    conversations = [[{"role": "user", "content": prompt}] for prompt in DEFAULT_PROMPTS]
    for messages in [*conversations, _TEST_CONVERSATION[1:], _TEST_CONVERSATION]:
        with suppress(InvalidRowError):  # Some templates reject a system message.
            expected_ids = chat.encode_prompt(messages)
            served_ids = encode_served_prompt(client, messages)
            if served_ids != expected_ids:
                index = [first == second for first, second in zip_longest(served_ids, expected_ids)].index(False)
                served, expected = (
                    chat.tokenizer.convert_ids_to_tokens(ids[index : index + 4]) for ids in (served_ids, expected_ids)
                )
                logger.warning(f"llama-server encodes a prompt with {served} where training had {expected}.")
                return False
    return True


def _measure_kl(client: httpx2.Client, samples: Sequence[ReferenceSample], stop_id: int) -> float:
    """Return the KL per token over the server's most probable tokens. It returns them for one position per request."""
    # The bias applies after the probabilities are read. Without it, a partial UTF-8 character would get none.
    request = {"n_predict": 1, "n_probs": _TOP_TOKEN_COUNT, "cache_prompt": True, "logit_bias": [[stop_id, 1000]]}
    token_kls = []
    for sample in samples:
        for index, reference_logprobs in enumerate(sample.logprobs):
            prompt = sample.prompt_ids + sample.completion_ids[:index]
            response = client.post("/completion", json=request | {"prompt": prompt}).raise_for_status().json()
            tokens = response["completion_probabilities"][0]["top_logprobs"]
            tokens = [token for token in tokens if token["id"] < len(reference_logprobs)]
            logprobs = torch.tensor([token["logprob"] for token in tokens], dtype=torch.float64)
            token_kls.append(compute_kl(reference_logprobs[[token["id"] for token in tokens]], logprobs).item())
    return fmean(token_kls)
