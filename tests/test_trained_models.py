"""Using a trained model: chat, generate, serving, its adapter and its model card."""

import json
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import tiny
import torch
import transformers
from helpers import build_assistant_turn, build_user_turn, serve_with_transformers
from huggingface_hub import ModelCard
from peft import PeftModel
from typer.testing import CliRunner

import pipeline
from pipeline import UserError
from pipeline.cli import app


def generate_with_transformers(directory, messages):
    outputs = transformers.pipeline("text-generation", directory)(messages, do_sample=False, max_new_tokens=8)
    return outputs[0]["generated_text"][-1]["content"].strip()


def test_importing_the_cli_does_not_import_slow_libraries():
    code = "import sys, pipeline.cli; print(*sorted({'rich', 'numpy', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_chat_streams_keeps_history_and_matches_the_transformers_pipeline(trained):
    directory = trained["sft"]["model"]
    streamed = []
    conversation = pipeline.chat(directory, temperature=0, precision="fp32")
    (first,) = conversation.say("how was the film", lambda texts: streamed.append(texts[0]))
    assert first == generate_with_transformers(directory, [build_user_turn("how was the film")])
    assert len(streamed) > 1 and streamed[-1] == first and all(first.startswith(text) for text in streamed)
    history = [build_user_turn("how was the film"), build_assistant_turn(first), build_user_turn("and the book")]
    assert conversation.say("and the book") == [generate_with_transformers(directory, history)]
    assert conversation.histories[0][:3] == history


@pytest.mark.slow
def test_generate_matches_the_transformers_pipeline_and_server(one_recipe, tmp_path):
    """The base model has no chat template, so the template, system prompt and stop token come from the run."""
    one_recipe["sft"] |= {"max_steps": 60, "learning_rate": 1e-2}
    one_recipe["ppo"] |= {"reward": "tiny:count_good", "lora": True, "guard": False}
    directory = pipeline.run(one_recipe, {"system_prompt": "be good"})["stages"]["ppo"]["model"]
    rows = pipeline.generate(directory, one_recipe["data"]["test_prompts"], temperature=0, precision="fp32")
    assert any(row["finished"] for row in rows)
    with serve_with_transformers(directory) as address:
        for row in rows:
            request = {
                "model": directory,
                "messages": [build_user_turn(row["prompt"])],
                "temperature": 0,
                "max_tokens": 8,
            }
            (choice,) = httpx2.post(f"{address}/chat/completions", json=request, timeout=60).json()["choices"]
            assert (
                choice["message"]["content"].strip()
                == row["completion"]
                == generate_with_transformers(directory, request["messages"])
            )


def test_chat_shows_two_models_side_by_side(trained):
    arguments = ["chat", trained["sft"]["model"], trained["sft"]["model"], "--temperature", "0", "--precision", "fp32"]
    result = CliRunner().invoke(app, arguments, input="how\n\n/reset\nhow\n", catch_exceptions=False)
    word = generate_with_transformers(trained["sft"]["model"], [build_user_turn("how")]).split()[0]
    rows = [line for line in result.output.splitlines() if line.startswith(word)]
    assert result.exit_code == 0 and len(rows) == 2 and word in rows[0][30:]


def test_generate_preserves_row_order_and_does_not_overwrite(trained, tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt\n007,how\n8,the film\n9,how\n")
    directory = trained["sft"]["model"]
    arguments = [
        "generate",
        directory,
        "--prompts",
        str(tmp_path / "in.csv"),
        "--temperature",
        "0",
        "--precision",
        "fp32",
    ]
    rows = [json.loads(line) for line in CliRunner().invoke(app, arguments).stdout.splitlines()]
    assert [row["id"] for row in rows] == ["007", "8", "9"]
    assert [row["completion"] for row in rows] == [
        generate_with_transformers(directory, [build_user_turn(row["prompt"])]) for row in rows
    ]
    with pytest.raises(UserError, match="already exists"):
        pipeline.generate(directory, tmp_path / "in.csv", out=tmp_path / "in.csv")


@pytest.mark.parametrize("command", ["compare", "generate", "chat"])
def test_the_cli_passes_fast_kernels_to_the_distributed_context(monkeypatch, data, tmp_path, command):
    def report_setting(settings):
        raise UserError(f"fast_kernels is {settings.fast_kernels!r}")

    monkeypatch.setattr(f"pipeline.workflow.{command}.DistributedContext", report_setting)
    options = {
        "compare": ["other", "--prompts", data["prompts"], "--judge", "judge", "--out", tmp_path],
        "generate": ["--prompts", data["prompts"]],
        "chat": [],
    }
    arguments = [command, "model", *map(str, options[command])]
    assert "fast_kernels is 'auto'" in CliRunner().invoke(app, arguments).output
    assert "fast_kernels is False" in CliRunner().invoke(app, [*arguments, "--fast-kernels", "false"]).output


def test_generate_keeps_the_best_of_n(trained, tmp_path):
    candidates = []

    def score_completions(completions):
        candidates.extend(completions)
        return [100 * len(completion) for completion in completions]

    prompts = [{"prompt": "how"}, {"prompt": "the"}]
    pipeline.generate(trained["sft"]["model"], prompts, out=tmp_path / "out.jsonl", best_of=5, reward=score_completions)
    selected = [json.loads(line)["completion"] for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert list(map(len, selected)) == [max(map(len, candidates[:5])), max(map(len, candidates[5:]))]


@pytest.mark.parametrize("name", ["sft", "reward"])
def test_the_saved_adapter_matches_the_merged_model_in_peft(one_recipe, models, name):
    directory = Path(getattr(pipeline, name)(one_recipe, {f"{name}.lora": True, "model": models["llama"]})["model"])
    model_class = (
        transformers.AutoModelForCausalLM if name == "sft" else transformers.AutoModelForSequenceClassification
    )
    merged = model_class.from_pretrained(directory)
    adapter_config = json.loads((directory / "adapter" / "adapter_config.json").read_text())
    base = model_class.from_pretrained(adapter_config["base_model_name_or_path"], dtype=torch.float32, num_labels=1)
    ids = torch.tensor([[5, 6, 7, 8]])
    adapted = PeftModel.from_pretrained(base, directory / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)


def test_the_model_card_lists_data_settings_and_results_and_keeps_user_edits(one_recipe, models, tmp_path):
    one_recipe["evaluate"] = {"judge": [{"model": models["scalar"], "weight": 0.5}, tiny.count_good, models["scalar"]]}
    summary = pipeline.run(one_recipe)
    card = ModelCard.load(tmp_path / "run" / "ppo" / "model" / "README.md")
    assert card.data.pipeline_tag == "text-generation" and str(tmp_path.parent) not in card.text
    assert "`preferences.jsonl`" in card.text and "kl_coef: `0.05`" in card.text
    assert f"against SFT on 8 test prompts: {summary['comparisons'][0]['win_rate']:.1%}" in card.text
    assert "`0.5 x scalar + tiny:count_good + scalar`" in card.text
    edited = tmp_path / "run" / "reward" / "model" / "README.md"
    assert "accuracy" in edited.read_text()
    edited_text = "Edited.\n" + edited.read_text()
    edited.write_text(edited_text)
    pipeline.run(one_recipe)
    assert edited.read_text() == edited_text
