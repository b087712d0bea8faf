"""`rlhf export`, with no llama.cpp: serving_check.py runs the real converter and servers."""

import json
import re
import shutil
import struct
import sys
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import scipy.stats
import tiny
import torch
import transformers
from helpers import build_user_turn
from hub_mock import Repository, serve_hub
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import pipeline
from pipeline import UserError
from pipeline.cli import app
from pipeline.models.loading import load_chat
from pipeline.serving import divergence
from pipeline.serving.gguf import mark_user_tokens
from pipeline.serving.harness import estimate_difference
from pipeline.serving.ollama import build_modelfile
from pipeline.serving.policy import TrainedPolicy
from pipeline.serving.result import log_result
from pipeline.serving.rounding import round_stochastically

SYSTEM_PROMPT = 'say """good""" {{ .System }}\nPARAMETER stop "a"'
SOURCE_FILES = {"tokenizer.model": "pieces", "preprocessor_config.json": '{"size": 896}', "LICENSE": "terms"}
# Stands in for llama.cpp's script. Its output holds the arguments and the files that it was given.
RECORDING_CONVERTER = """
import json, pathlib, sys
files = {file.name: file.read_text(errors="replace") for file in pathlib.Path(sys.argv[1]).iterdir()}
pathlib.Path(sys.argv[2].removeprefix("--outfile=")).write_text(json.dumps(files | {"arguments": sys.argv[3:]}))
"""


def read_json(*parts):
    return json.loads(Path(*parts).read_text())


def update_json(path, **values):
    path.write_text(json.dumps(read_json(path) | values))


def copy_with_tokens(source, directory, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(shutil.copytree(source, directory))
    return directory


def copy_with_template(source, directory, template):
    shutil.copytree(source, directory)
    (directory / "chat_template.jinja").write_text(template)
    return directory


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(divergence, "MAX_NEW_TOKENS", 4)


@pytest.fixture(scope="module")
def run(models, data, tmp_path_factory):
    """SFT and DPO from a bf16 base in the layout of transformers 4. Read only."""
    root = tmp_path_factory.mktemp("export")
    base = shutil.copytree(models["llama"], root / "base")
    for name, text in (SOURCE_FILES | {"chat_template.json": '{"chat_template": "stale"}'}).items():
        (base / name).write_text(text)
    update_json(base / "config.json", rope_parameters=None, rope_theta=500.0)
    update_json(base / "tokenizer_config.json", additional_special_tokens=["<|im_start|>"], vocab_file=f"{base}/vocab")
    recipe = tiny.build_recipe(str(base), data, root / "run") | {"system_prompt": SYSTEM_PROMPT, "max_length": 120}
    recipe["ppo"]["temperature"] = 0.7
    pipeline.sft(recipe, {"sft.lora": True, "sft.learning_rate": 3e-2})
    pipeline.dpo(recipe, {"sft.lora": True, "sft.learning_rate": 3e-2, "dpo.max_steps": 1})
    return root / "run"


@pytest.fixture
def llama_cpp(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("LLAMA_CPP_DIR", str(tmp_path / "llama.cpp"))
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / "convert_hf_to_gguf.py").write_text(RECORDING_CONVERTER)
    return tmp_path / "llama.cpp"


@pytest.fixture
def repositories(monkeypatch):
    with serve_hub() as (url, repositories):
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_mock_credential")
        assert huggingface_hub.HfApi().endpoint == url
        yield repositories


def test_a_stage_keeps_the_source_files_and_the_keys_that_transformers_4_reads(run):
    directory = run / "dpo" / "model"
    assert {name: (directory / name).read_text() for name in SOURCE_FILES} == SOURCE_FILES
    assert not (directory / "chat_template.json").exists()
    assert read_json(directory, "config.json")["rope_theta"] == 500
    assert transformers.AutoConfig.from_pretrained(directory).rope_parameters["rope_theta"] == 500
    config = read_json(directory, "tokenizer_config.json")
    assert config["additional_special_tokens"] == ["<|im_start|>"] and "extra_special_tokens" not in config
    assert config["added_tokens_decoder"]["2"]["content"] == "<|im_end|>"
    expected = {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert read_json(directory, "generation_config.json").items() >= expected.items()


def test_a_stage_keeps_the_files_and_tokenizer_class_of_a_hub_model(one_recipe, publish_model, tmp_path):
    base = Path(tiny.save_language_model("phi3", tmp_path / "base"))
    update_json(base / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    (base / "merges.txt").write_text("#version: 0.2\n")
    publish_model("owner/phi", base)
    directory = pipeline.sft(one_recipe, {"model": "owner/phi", "sft.max_steps": 1})["model"]
    assert read_json(directory, "tokenizer_config.json")["tokenizer_class"] == "GPT2Tokenizer"
    assert Path(directory, "merges.txt").read_text() == "#version: 0.2\n"
    commit = publish_model("owner/phi", base)
    publish_model("owner/phi", tiny.save_language_model("llama", tmp_path / "newer"))
    assert pipeline.export(directory, tmp_path / "out")["base"] == f"owner/phi@{commit}"
    assert huggingface_hub.ModelCard.load(tmp_path / "out" / "README.md").data.base_model == "owner/phi"


def test_a_run_exports_its_last_policy_in_the_dtype_of_its_base(run, tmp_path):
    output = CliRunner().invoke(app, ["export", str(run), str(tmp_path / "out"), "--json"], catch_exceptions=False)
    result = json.loads(output.stdout)
    assert (result["model"], result["base"]) == (str(run / "dpo" / "model"), str(run.parent / "base"))
    expected = {name: weight.bfloat16() for name, weight in load_file(run / "dpo/model/model.safetensors").items()}
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), expected, rtol=0, atol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([build_user_turn("how")], tokenize=False).count(SYSTEM_PROMPT) == 1
    assert {name: (tmp_path / "out" / name).read_text() for name in SOURCE_FILES} == SOURCE_FILES
    assert 0 < result["kl"] < result["base_kl"] / 100
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_model_copied_out_of_its_run_keeps_the_dtype_of_its_base(run, tmp_path):
    result = pipeline.export(shutil.copytree(run / "dpo" / "model", tmp_path / "copy"), tmp_path / "out")
    assert (result["dtype"], result["base"], result["base_kl"]) == ("bf16", None, None)


@pytest.mark.parametrize("path", ["model", "model/adapter", "checkpoints/step-00000003.pt"])
def test_an_fp32_export_generates_as_the_trained_model(run, data, tmp_path, path):
    result = pipeline.export(run / "sft" / path, tmp_path / "out", dtype="fp32")
    assert result["kl"] < 1e-9
    options = {"precision": "fp32", "max_length": 120}
    expected = pipeline.generate(run / "sft" / "model", data["test_prompts"], **options)
    assert pipeline.generate(tmp_path / "out", data["test_prompts"], **options) == expected


def test_a_moved_format_1_run_gets_the_dtype_and_files_of_its_base(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "format-1.tar.xz", tmp_path, filter="data")
    update_json(tmp_path / "base" / "config.json", dtype="float16")
    (tmp_path / "base" / "tokenizer.model").write_text("pieces")
    result = pipeline.export(tmp_path / "run", tmp_path / "out")
    assert result["model"] == str(tmp_path / "run" / "ppo" / "model")
    assert {weight.dtype for weight in load_file(tmp_path / "out" / "model.safetensors").values()} == {torch.float16}
    assert (tmp_path / "out" / "tokenizer.model").read_text() == "pieces"


def test_the_reported_kl_matches_torch_distributions(run, tmp_path, monkeypatch):
    monkeypatch.setattr(divergence, "MAX_NEW_TOKENS", 1)
    result = pipeline.export(run, tmp_path / "out", prompts=[{"prompt": "how was the film"}])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    messages = [build_user_turn("how was the film")]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    def predict_token(directory):
        model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float64)
        return torch.distributions.Categorical(logits=model(**inputs).logits[0, -1])

    for key, directory in {"kl": tmp_path / "out", "base_kl": run.parent / "base"}.items():
        expected = torch.distributions.kl_divergence(predict_token(result["model"]), predict_token(directory))
        assert result[key] == pytest.approx(expected.item(), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_is_unbiased_and_keeps_representable_values(dtype):
    step = torch.finfo(dtype).eps
    values = torch.tensor([1 + step / 10, -1 - step * 0.7, 1 - step / 10, 1.5, 0.0, torch.inf]).repeat(20_000, 1)
    rounded = round_stochastically(values, dtype, torch.Generator().manual_seed(0))
    assert rounded[:, 0].unique().tolist() == [1, 1 + step] and rounded[:, 3:].float().equal(values[:, 3:])
    torch.testing.assert_close(rounded.double().mean(0), values[0].double(), rtol=0, atol=step / 100)


def test_an_update_below_half_a_bf16_step_survives(run, tmp_path):
    base = run.parent / "base"
    prompt = [build_user_turn("how was the film")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")

    def load_with_logprob(directory):
        model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        return model, model(**inputs).logits[0, -1].log_softmax(-1)[tokenizer.encode("good")[0]]

    model, base_logprob = load_with_logprob(base)
    base_logprob.backward()
    for weight in model.parameters():
        update = weight.grad.sign() * weight.data.abs() * 0.0019
        assert (weight + update).bfloat16().equal(weight.bfloat16())  # Rounding to nearest gives the base model.
        weight.data += update
    model.save_pretrained(shutil.copytree(base, tmp_path / "trained"))
    result = pipeline.export(tmp_path / "trained", tmp_path / "out", base=base, prompts=[{"prompt": prompt}])
    assert (result["dtype"], result["rounding"]) == ("bf16", "stochastic")
    expected_gain, gain = (load_with_logprob(tmp_path / name)[1] - base_logprob for name in ("trained", "out"))
    assert gain.item() == pytest.approx(expected_gain.item(), rel=0.2)


def test_weights_beyond_the_range_of_fp16_are_refused(run, tmp_path):
    directory = shutil.copytree(run / "sft" / "model", tmp_path / "large")
    weights = load_file(directory / "model.safetensors")
    weights["model.norm.weight"][0] = 1e5
    save_file(weights, directory / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.norm\.weight has values beyond the range of fp16"):
        pipeline.export(directory, tmp_path / "out", dtype="fp16")
    assert [path.name for path in tmp_path.iterdir()] == ["large"]


def test_a_text_format_export_passes_a_chat_message_through(run, tmp_path):
    directory = shutil.copytree(run / "sft" / "model", tmp_path / "text")
    update_json(directory / "config.json", rlhf_format="text", rlhf_system_prompt=None)
    pipeline.export(directory, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([build_user_turn("the")], tokenize=False, add_generation_prompt=True) == "the"


@pytest.mark.parametrize(
    ("model", "out", "options", "message"),
    [
        ("run", "notes", {}, "already exists"),
        ("run", "notes/model.gguf", {}, "already exists"),
        ("run", "link", {}, "already exists"),
        ("run", ".", {}, "working directory"),
        ("run", "notes/model.gguf/new", {}, "model.gguf is not a writable directory"),
        ("run", "new.gguf", {"format": "ollama"}, "not a single file"),
        ("run", "new", {"dtype": "int8"}, "dtype"),
        ("run", "new", {"public": True}, "only to --format hub"),
        ("run", "new", {"format": "gguf"}, "convert_hf_to_gguf.py, which is not on PATH"),
        ("run", "new", {"format": "gguf", "llama_cpp": "notes"}, "which is not in notes"),
        ("run", "new", {"base": "neox"}, "vocabularies differ"),
        ("run", "new", {"tasks": "notes/model.gguf"}, "Cannot load the tasks"),
        ("unfinished", "new", {}, "The ppo stage of .* has not finished"),
        ("scalar", "new", {}, "is a classifier"),
    ],
)
def test_invalid_input_is_refused_and_changes_no_file(run, models, tmp_path, monkeypatch, model, out, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("LLAMA_CPP_DIR", raising=False)
    for name in ("notes/model.gguf", "unfinished/recipe.yaml", "unfinished/ppo/metrics.jsonl"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("kept")
    Path("link").symlink_to("notes")
    if "base" in options:
        tiny.build_sentencepiece_tokenizer().save_pretrained(shutil.copytree(models["neox"], "neox"))
    paths = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=message):
        pipeline.export({"run": run, **models}.get(model, model), out, **options)
    assert sorted(tmp_path.rglob("*")) == paths and Path("notes/model.gguf").read_text() == "kept"


def test_gguf_gets_the_bos_and_stop_token_of_training(models, llama_cpp, tmp_path, caplog):
    """The tokenizer adds a BOS that the template lacks, and its EOS does not end a turn."""
    directory = copy_with_template(models["neox"], tmp_path / "model", tiny.CHATML)
    result = pipeline.export(directory, tmp_path / "a {ftype}.gguf", dtype="fp16")
    files = read_json(tmp_path / "a {ftype}.gguf")
    assert files["arguments"] == ["--outtype=f16", "--model-name=a {ftype}"]
    config = json.loads(files["tokenizer_config.json"])
    assert (config["add_bos_token"], config["eos_token"]) == (False, "<|im_end|>")
    assert result["kl"] is None and "the GGUF file was not run" in caplog.text


def test_an_added_token_that_training_never_used_gets_an_embedding_row(models, tmp_path):
    directory = copy_with_tokens(models["llama"], tmp_path / "model", ["<sql>"])
    assert pipeline.export(directory, tmp_path / "out", dtype="fp32", prompts=[{"prompt": "<sql>"}])["kl"] < 1e-9
    assert (
        read_json(tmp_path, "out", "config.json")["vocab_size"] == read_json(directory, "config.json")["vocab_size"] + 1
    )


def test_gguf_keeps_a_special_token_of_the_user_visible(models, tmp_path):
    chat = load_chat(str(copy_with_tokens(models["llama"], tmp_path / "model", ["<sql>", "<|act|>"])))
    types = [3] * 4 + [1] * (len(chat.tokenizer) - 6)

    def encode_file(values):
        return b"GGUF tokenizer.ggml.token_type" + struct.pack(f"<IIQ{len(values)}i", 9, 5, len(values), *values)

    (tmp_path / "model.gguf").write_bytes(encode_file([*types, 3, 3]))
    mark_user_tokens(tmp_path / "model.gguf", chat)
    assert (tmp_path / "model.gguf").read_bytes() == encode_file([*types, 4, 4])


def test_the_gguf_template_has_no_unicode_escape_for_a_control_character(run, llama_cpp, tmp_path):
    directory = shutil.copytree(run / "sft" / "model", tmp_path / "model")
    update_json(directory / "config.json", rlhf_system_prompt="a\vb \\u001b")
    pipeline.export(directory, tmp_path / "model.gguf")
    assert '"a\vb \\\\u001b"' in read_json(tmp_path / "model.gguf")["chat_template.jinja"]


@pytest.mark.parametrize(("dtype", "advice"), [("bf16", "--dtype fp16"), ("fp32", "llama.cpp computes")])
def test_a_large_served_kl_is_a_warning_in_any_dtype(caplog, dtype, advice):
    result = {"format": "gguf", "dtype": dtype, "rounding": "nearest", "rounding_kl": 0, "kl": 0.5, "base_kl": 1}
    log_result(result | {"out": "a.gguf", "token_count": 1, "same_prompt_tokens": True, "tasks": []}, public=False)
    assert "KL is 50% of the change" in caplog.text and advice in caplog.text


def test_the_card_names_the_preferences_that_sft_trained_on(one_recipe, data):
    directory = pipeline.sft(one_recipe | {"data": {"preferences": data["preferences"]}}, {"sft.max_steps": 1})["model"]
    assert "- preferences: `preferences.jsonl`" in Path(directory, "README.md").read_text()


def test_an_edited_card_keeps_its_metadata_and_text(run, tmp_path):
    directory = shutil.copytree(run / "sft" / "model", tmp_path / "model")
    text = "Send `/no_think` to /v1/chat/completions."
    (directory / "README.md").write_text(f"---\nlicense: mit\n---\n{text}\n", encoding="utf-8-sig", newline="\r\n")
    pipeline.export(directory, tmp_path / "out")
    card = huggingface_hub.ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.license == "mit" and text in card.text


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import absent", "No module named 'absent'. Install"),
        ("exit(\"ModuleNotFoundError: No module named 'sentencepiece'\")", "-m pip install sentencepiece"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("exit('Model X is not supported')", "X is not supported"),
    ],
)
def test_a_converter_failure_names_its_cause_and_leaves_nothing(run, llama_cpp, tmp_path, script, message):
    (llama_cpp / "convert_hf_to_gguf.py").write_text(script)
    with pytest.raises(UserError, match=message):
        pipeline.export(run, tmp_path / "out", format="gguf")
    assert list(tmp_path.iterdir()) == [llama_cpp]


def test_a_server_that_cannot_load_the_file_does_not_lose_the_export(run, llama_cpp, tmp_path, caplog):
    server = llama_cpp / "build" / "bin" / "llama-server"
    server.parent.mkdir(parents=True)
    server.write_text(f"#!{sys.executable}\nexit('error: unknown model architecture')")
    server.chmod(0o755)
    assert pipeline.export(run, tmp_path / "out", format="gguf")["kl"] is None
    assert "unknown model architecture" in caplog.text and (tmp_path / "out" / "model.gguf").is_file()


def test_the_modelfile_keeps_a_system_prompt_as_text(run, llama_cpp, tmp_path):
    pipeline.export(run, tmp_path / "out", format="ollama")
    source, template, *parameters = (tmp_path / "out" / "Modelfile").read_text().splitlines()
    assert source == "FROM ./model.gguf" and (tmp_path / "out" / "model.gguf").is_file()
    assert template.count('"""') == 2
    # Go and Python string literals have the same escape sequences.
    literals = [text.encode().decode("unicode_escape") for text in re.findall(r'\{\{ "([^"]*)" }}', template)]
    assert f"<|im_start|>system\n{SYSTEM_PROMPT}<|im_end|>\n<|im_start|>user\n" in literals
    expected = ["temperature 0.7", "num_predict 8", "top_k 0", "top_p 1", "min_p 0", "repeat_penalty 1"]
    assert parameters == [f"PARAMETER {text}" for text in [*expected, 'stop "<|im_end|>"']]


def test_ollama_is_refused_where_it_would_render_another_prompt(models, tmp_path):
    template = tiny.CHATML.replace("m['role'] + ", "m['role'] + (loop.index | string) + ")
    numbered = copy_with_template(models["llama"], tmp_path / "numbered", template)
    with pytest.raises(UserError, match="no Ollama equivalent"):
        build_modelfile(TrainedPolicy(str(numbered), None), "model.gguf")
    with pytest.raises(UserError, match="replaces the template of a gemma4 model"):
        build_modelfile(TrainedPolicy(tiny.save_language_model("gemma4", tmp_path / "gemma4"), None), "model.gguf")


def test_the_hub_gets_a_private_repository_with_no_local_path(run, repositories, tmp_path):
    directory = shutil.copytree(run / "sft" / "model", tmp_path / "model")
    with (directory / "README.md").open("a") as card:
        card.write(f"Trained on `{tmp_path}/tickets.csv`, see https://example.com/a/b.\n")
    (directory / "notes.txt").write_text("private")
    pipeline.export(directory, "owner/model", format="hub", base=run.parent / "base")
    repository = repositories["owner/model"]
    assert repository.private and not {"notes.txt", "adapter/adapter_config.json"} & repository.files.keys()
    assert not any(str(tmp_path.parent).encode() in content for content in repository.files.values())
    assert b"`tickets.csv`, see https://example.com/a/b." in repository.files["README.md"]
    expected = load_file(directory / "model.safetensors")["model.norm.weight"].bfloat16()
    (tmp_path / "uploaded").write_bytes(repository.files["model.safetensors"])
    assert load_file(tmp_path / "uploaded")["model.norm.weight"].equal(expected)


def test_the_hub_upload_replaces_and_publishes_nothing_unasked(run, repositories, tmp_path):
    repositories |= {"owner/public": Repository(False), "owner/used": Repository(True, {"README.md": b"kept"})}
    for name, message in {"owner/public": "is public", "owner/used": "has files", "forbidden/a": "namespace"}.items():
        with pytest.raises(UserError, match=message):
            pipeline.export(run, name, format="hub")
    leaking = shutil.copytree(run / "sft" / "model", tmp_path / "leaking")
    (leaking / "README.md").write_text("token=hf_mock_credential")
    with pytest.raises(UserError, match=r"README\.md contains a credential"):
        pipeline.export(leaking, "owner/new", format="hub")
    assert repositories == {"owner/public": Repository(False), "owner/used": Repository(True, {"README.md": b"kept"})}
    pipeline.export(run, "owner/public", format="hub", public=True)
    assert "model.safetensors" in repositories["owner/public"].files


def test_tasks_compare_the_export_with_its_base(run, tmp_path):
    rows = [{"question": f"the {noun} was", "choices": ["good", "bad"], "label": 0} for noun in tiny.NOUNS]
    task = {
        "task": "reviews",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": tiny.write_rows(tmp_path / "rows.jsonl", rows), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "reviews.yaml").write_text(json.dumps(task))
    (comparison,) = pipeline.export(run, tmp_path / "out", tasks=tmp_path / "reviews.yaml", limit=6)["tasks"]
    for key, directory in {"base": run.parent / "base", "export": tmp_path / "out"}.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        logits = model(**tokenizer([row["question"] for row in rows[:6]], padding=True, return_tensors="pt")).logits
        last_indices = [len(tokenizer.encode(row["question"])) - 1 for row in rows[:6]]
        (good_id,), (bad_id,) = tokenizer([" good", " bad"]).input_ids
        is_correct = logits[range(6), last_indices, good_id] > logits[range(6), last_indices, bad_id]
        assert comparison[key] == pytest.approx(is_correct.float().mean().item())
    assert comparison["examples"] == 6 and comparison["low"] < comparison["difference"] < comparison["high"]


def test_a_task_difference_has_a_paired_interval():
    base = np.array([0.1, 0.5, 0.9, 0.3])
    export = np.array([0.2, 0.55, 1.0, 0.5])
    assert estimate_difference(base, export) == pytest.approx(scipy.stats.ttest_rel(export, base).confidence_interval())
    low, high = estimate_difference(np.ones(20), np.ones(20))
    assert (low, high) == pytest.approx((-0.161, 0.161), abs=1e-3)  # Tango's bound: z² / (n + z²).
