"""Exports served by a real llama-server and Ollama on loopback. Run it with `make serving-check`.

It needs LLAMA_CPP_DIR and llama-server, and downloads SmolLM2-135M-Instruct. `make test` does not collect it.
"""

import io
import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import huggingface_hub.constants
import pytest
import tiny
import torch
import transformers
import trl
from helpers import build_assistant_turn, build_user_turn, find_free_port

import pipeline
from pipeline.models.loading import load_chat
from pipeline.serving.gguf import LlamaCpp
from pipeline.serving.llama_server import encode_served_prompt, start_server

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTER_DATA = Path(__file__).parents[1] / "data" / "starter"
SYSTEM_PROMPT = 'Say """yes""" {{ .System }}\\n\nPARAMETER stop "a" é \v\\u000b'
USER_TOKEN = "<|act|>"
# Where two greedy completions first differ, the server's two most probable tokens must be within this many nats.
TIE_LOGPROB_GAP = 0.1

pytestmark = pytest.mark.skipif(not os.environ.get("LLAMA_CPP_DIR"), reason="LLAMA_CPP_DIR is not set")


@pytest.fixture(scope="module")
def llama_server():
    return LlamaCpp.find_installation(Path(os.environ["LLAMA_CPP_DIR"])).server or pytest.skip("no llama-server")


@pytest.fixture(scope="module")
def smollm2():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        return huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@contextmanager
def serve_with_ollama(directory, home):
    """Yield a client of a new server that has the model of `directory` as `exported`."""
    host = f"127.0.0.1:{find_free_port()}"
    environment = os.environ | {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_MODELS": str(home / "models")}
    environment["OLLAMA_NO_CLOUD"] = "1"
    options = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["ollama", "serve"], **options) as server:
        try:
            client = httpx2.Client(base_url=f"http://{host}", timeout=300, trust_env=False)
            while server.poll() is None:
                with suppress(httpx2.TransportError):
                    client.get("/")
                    break
                time.sleep(0.1)
            subprocess.run(["ollama", "create", "exported", "-f", directory / "Modelfile"], check=True, **options)
            yield client
        finally:
            server.terminate()  # It then stops its own runner.


def assert_same_completion(expected, served, logprobs):
    """Return whether they are equal. If they are not, they must part at a tie."""
    if served.strip() == expected:
        return True
    text = ""
    for token in logprobs:
        text += token["token"]
        if not expected.startswith(text.strip()):
            break
    first, second = token["top_logprobs"]
    assert first["logprob"] - second["logprob"] < TIE_LOGPROB_GAP, (expected, served)
    return False


def check_export(llama_server, model, conversations, directory, dtype=None):
    """Assert that both servers, with no options but temperature 0, reproduce `generate`. Return the export's result."""
    rows = pipeline.generate(model, [{"prompt": turns} for turns in conversations], temperature=0, precision="fp32")
    chat = load_chat(model)
    sampling = transformers.GenerationConfig.from_pretrained(model)
    result = pipeline.export(model, directory / "export", format="ollama", dtype=dtype)
    assert result["same_prompt_tokens"]
    equal_count = 0
    with start_server(llama_server, directory / "export" / "model.gguf", 512) as client:
        defaults = client.get("/props").json()["default_generation_settings"]["params"]
        expected_defaults = {"temperature": sampling.temperature, "top_k": 0, "top_p": 1, "min_p": 0}
        assert {key: defaults[key] for key in expected_defaults} == pytest.approx(expected_defaults)
        for messages, row in zip(conversations, rows, strict=True):
            request = {"messages": messages, "temperature": 0, "max_tokens": sampling.max_new_tokens}
            response = client.post("/v1/chat/completions", json=request | {"logprobs": True, "top_logprobs": 2}).json()
            assert encode_served_prompt(client, messages) == chat.encode_prompt(messages)
            assert response["usage"]["prompt_tokens"] == len(chat.encode_prompt(messages))
            (choice,) = response["choices"]
            text = join_trace(choice["message"].get("reasoning_content"), choice["message"]["content"])
            if assert_same_completion(
                join_trace(row.get("reasoning"), row["completion"]), text, choice["logprobs"]["content"]
            ):
                assert (choice["finish_reason"] == "stop") == row["finished"]
                equal_count += 1
    print(f"llama-server: {equal_count} of {len(rows)} completions are equal")
    if shutil.which("ollama"):
        check_ollama(chat, conversations, rows, directory)
    return result, rows


def check_ollama(chat, conversations, rows, directory):
    equal_count = 0
    with serve_with_ollama(directory / "export", directory) as client:
        for messages, row in zip(conversations, rows, strict=True):
            options = {"temperature": 0, "num_thread": 1, "num_ctx": 512}
            request = {"model": "exported", "messages": messages, "stream": False, "options": options}
            rendered = client.post("/api/chat", json=request | {"_debug_render_only": True}).json()
            expected_ids = chat.encode_prompt(messages)
            prompt = rendered["_debug_info"]["rendered_template"]
            assert chat.tokenizer.encode(prompt, add_special_tokens=False) in (expected_ids, expected_ids[1:])
            response = client.post("/api/chat", json=request | {"logprobs": True, "top_logprobs": 2}).json()
            assert response["prompt_eval_count"] == len(expected_ids)
            text = join_trace(response["message"].get("thinking"), response["message"]["content"])
            equal_count += assert_same_completion(
                join_trace(row.get("reasoning"), row["completion"]), text, response.get("logprobs")
            )
    print(f"Ollama: {equal_count} of {len(rows)} completions are equal")


def join_trace(trace, answer):
    return f"<think>\n{trace.strip()}\n</think>\n\n{answer.strip()}" if trace else answer


def test_tuned_smollm2_is_served_as_it_generates(llama_server, smollm2, tmp_path):
    recipe = {
        "model": smollm2,
        "output_dir": tmp_path / "run",
        "system_prompt": "You answer in one sentence.",
        "data": {"demonstrations": STARTER_DATA / "demonstrations.jsonl", "held_out": 0},
        "sft": {"max_steps": 4, "batch_size": 4, "learning_rate": 1e-4},
        "ppo": {"max_new_tokens": 24, "temperature": 0.7},
    }
    prompts = [json.loads(line)["prompt"] for line in (STARTER_DATA / "test_prompts.jsonl").open()][:6]
    system_turn = {"role": "system", "content": "You are a pirate."}
    conversations = [[*start, build_user_turn(prompt)] for start in ([], [system_turn]) for prompt in prompts]
    result, _ = check_export(llama_server, pipeline.sft(recipe)["model"], conversations, tmp_path)
    assert result["dtype"] == "bf16" and result["kl"] < result["base_kl"] / 10


def save_sentencepiece_files(directory, tokenizer_class, symbols, **options):
    """Write tokenizer.model and its config, with no tokenizer.json."""
    sentencepiece = pytest.importorskip("sentencepiece")
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join([*tiny.WORDS, "model", "be"])] * 4),
        model_writer=file,
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        control_symbols=symbols,
        add_dummy_prefix=tokenizer_class == "LlamaTokenizer",
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    directory.mkdir()
    (directory / "tokenizer.model").write_bytes(file.getvalue())
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>", "mask_token": None}
    config = {"tokenizer_class": tokenizer_class, "add_bos_token": True, "additional_special_tokens": symbols}
    (directory / "tokenizer_config.json").write_text(json.dumps(config | tokens | options))


def save_tiny_model(shape, smollm2, directory):
    """The converter accepts only known BPE pre-tokenizers, so those shapes borrow SmolLM2's vocabulary."""
    if shape == "gemma2":
        save_sentencepiece_files(directory, "GemmaTokenizer", ["<start_of_turn>", "<end_of_turn>"])
    elif shape == "llama":  # Its template has no BOS, and ends a turn with a token that llama.cpp does not know.
        save_sentencepiece_files(directory, "LlamaTokenizer", ["<turn>", "<done>"])
    else:
        shutil.copytree(smollm2, directory, ignore=shutil.ignore_patterns("*.safetensors", "config.json", "gener*"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    if shape == "llama":
        template = tiny.CHATML.replace("<|im_start|>", "<turn>").replace("<|im_end|>", "<done>")
    else:
        name = {"gemma2": "gemma", "phi3": "phi4", "qwen3": "qwen3"}[shape]
        template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer.add_tokens({"qwen3": ["<think>", "</think>"], "phi3": ["<|im_sep|>"]}.get(shape, []))
    vocab_size = len(tokenizer)
    tokenizer.add_tokens([USER_TOKEN, "<unused_token>"], special_tokens=True)  # They have no embedding rows.
    tokenizer.chat_template = template
    tokenizer.save_pretrained(directory)
    config = transformers.AutoConfig.for_model(
        shape,
        vocab_size=vocab_size,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        query_pre_attn_scalar=32,
        rope_theta=500.0,
        **{name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize(
    ("shape", "thinking"), [("qwen3", False), ("qwen3", True), ("phi3", None), ("gemma2", None), ("llama", None)]
)
def test_tiny_models_are_served_as_they_generate(llama_server, smollm2, tmp_path, shape, thinking):
    conversations = [[build_user_turn(f"how was the {noun}")] for noun in tiny.NOUNS[:5]]
    conversations.append([build_user_turn(" the book\n"), build_assistant_turn("good"), *conversations[0]])
    demonstrations = [
        {"prompt": messages, "completion": join_trace("and" if thinking else None, word + USER_TOKEN)}
        for messages, word in zip(conversations, tiny.GOOD + tiny.BAD, strict=True)
    ]
    recipe = {
        "model": save_tiny_model(shape, smollm2, tmp_path / "base"),
        "output_dir": tmp_path / "run",
        "thinking": thinking,
        "system_prompt": None if shape in ("gemma2", "llama") else SYSTEM_PROMPT,
        "data": {"demonstrations": demonstrations, "held_out": 0},
        "sft": {"epochs": 50, "batch_size": 6, "learning_rate": 1e-2},
        "ppo": {"max_new_tokens": 16},
    }
    result, rows = check_export(llama_server, pipeline.sft(recipe)["model"], conversations, tmp_path, "fp32")
    assert result["kl"] < 1e-3
    assert rows[0]["completion"].endswith(USER_TOKEN)
    assert rows[0]["finished"] and rows[0].get("reasoning") == ("and" if thinking else None)
