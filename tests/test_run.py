"""Whole commands, as a user runs them."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from filelock import FileLock
from helpers import FP32, build_user_turn, invoke_cli, read_metrics, read_weights
from typer.testing import CliRunner

import pipeline
from pipeline import UserError
from pipeline.cli import app
from pipeline.config.loader import load_recipe
from pipeline.distributed.context import DistributedContext
from pipeline.generation.continuous_batching import GenerationRequest
from pipeline.generation.sampler import sample_requests
from pipeline.models.causal_lm import CausalLM
from pipeline.models.loading import load_chat
from pipeline.utils.logging import logger
from pipeline.workflow.planning import build_plan

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("lora", [None, True])
def test_a_full_run(recipe, models, tmp_path, lora):
    result = invoke_cli(
        "run",
        recipe,
        f"evaluate.judge={models['scalar']}",
        *(f"{s}.lora=true" for s in ("sft", "reward", "ppo") if lora),
    )
    assert result.exit_code == 0, result.output
    run = tmp_path / "run"
    comparisons = json.loads((run / "summary.json").read_text())["comparisons"]
    assert [(comparison["model"], comparison["baseline"]) for comparison in comparisons] == [
        ("ppo", "sft"),
        ("ppo", "base"),
        ("sft", "base"),
    ]

    completions = [json.loads(line) for line in (run / "replies.jsonl").read_bytes().splitlines()]
    for comparison in comparisons:
        scores, baseline_scores = (
            [r["score"] for r in completions if r["model"] == comparison[side]] for side in ("model", "baseline")
        )
        assert (
            comparison["win_rate"]
            == sum((a > b) + (a == b) / 2 for a, b in zip(scores, baseline_scores, strict=True)) / 8
        )
        assert comparison["low"] <= comparison["win_rate"] <= comparison["high"] and comparison["independent"]

    page = (ROOT / "docs" / "metrics.md").read_text()
    assert [key for s in ("sft", "reward", "ppo") for key in read_metrics(run, s)[-1] if f"`{key}`" not in page] == []


def test_a_saved_model_generates_the_same_in_plain_transformers(recipe):
    directory = pipeline.sft(recipe, {"system_prompt": "be great", "sft.lora": True})["model"]
    policy = CausalLM(directory, load_chat(recipe["model"], "chat", "be great"), FP32)
    (output,) = sample_requests(
        policy, [GenerationRequest(policy.chat.encode_prompt([build_user_turn("how")]), (0,))], 8, 0, 1024
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer.apply_chat_template([build_user_turn("how")], add_generation_prompt=True, return_tensors="pt")
    plain = transformers.AutoModelForCausalLM.from_pretrained(directory)
    assert plain.generate(**inputs, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist() == output.ids
    assert (plain.generation_config.do_sample, plain.generation_config.top_k) == (True, 0)


def test_sft_lowers_the_validation_loss(trained):
    assert trained["sft"]["held_out_loss"] < trained["sft"]["held_out_loss_before"] - 0.5


def test_the_format_is_saved_with_the_model(one_recipe):
    assert load_chat(pipeline.sft(one_recipe, ["format=text"])["model"]).format == "text"


def test_stages_run_one_by_one_equal_the_full_run(one_recipe, tmp_path):
    for name in ("sft", "reward", "ppo"):
        assert invoke_cli(name, one_recipe).exit_code == 0
    assert invoke_cli("run", one_recipe).output.count("Finished before") == 3
    pipeline.run(one_recipe, {"output_dir": tmp_path / "whole"})
    torch.testing.assert_close(
        read_weights(tmp_path / "run", "ppo"), read_weights(tmp_path / "whole", "ppo"), rtol=0, atol=0
    )


def test_a_change_reruns_what_depends_on_it_and_keeps_what_it_replaces(one_recipe, tmp_path):
    def list_archived_stages(number):
        return {path.name for path in (tmp_path / "run" / "archive" / str(number)).iterdir() if path.is_dir()}

    pipeline.run(one_recipe)
    first = read_weights(tmp_path / "run", "ppo")
    pipeline.run(tmp_path / "run" / "recipe.yaml", ["ppo.kl_coef=1"])
    assert list_archived_stages(1) == {"ppo"}
    torch.testing.assert_close(read_weights(tmp_path / "run" / "archive" / "1", "ppo"), first, rtol=0, atol=0)

    edited = tmp_path / "edited.jsonl"
    edited.write_text(Path(one_recipe["data"]["preferences"]).read_text().replace("dull", "bad"))
    pipeline.run(tmp_path / "run", [f"data.preferences={edited}"])
    assert list_archived_stages(2) == {"reward", "ppo"}


@pytest.mark.parametrize("reference", ["edited_reward.py:f", "edited_reward:f"])
def test_editing_a_reward_function_reruns_ppo(one_recipe, tmp_path, monkeypatch, reference):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for value in (1, 22):
        code = f"import functools\nf = functools.partial(lambda prompts, k: [k] * len(prompts), k={value})\n"
        (tmp_path / "edited_reward.py").write_text(code)
        assert pipeline.ppo(one_recipe, [f"ppo.reward={reference}"])["score"] == value


def test_a_stage_run_alone_follows_the_sft_model_of_a_moved_base_and_says_what_is_stale(one_recipe, tmp_path):
    sft = pipeline.sft(one_recipe)["model"]
    moved = shutil.copytree(one_recipe["model"], tmp_path / "moved")
    output = invoke_cli("reward", one_recipe, f"model={moved}", "sft.max_steps=9", "--dry-run").output
    assert f"from {sft}" in output and "another sft.max_steps" in output
    (Path(sft) / "model.safetensors").unlink()
    assert "unfinished" in invoke_cli("reward", one_recipe).stderr


def test_a_copy_of_the_reward_model_is_no_independent_judge(one_recipe, tmp_path):
    pipeline.sft(one_recipe)
    copy = shutil.copytree(pipeline.reward(one_recipe)["model"], tmp_path / "copy")
    assert not pipeline.run(one_recipe, {"evaluate.judge": copy})["comparisons"][0]["independent"]


def test_a_function_gets_the_other_columns_and_needs_no_other_stage(one_recipe, tmp_path, capsys):
    def score_answer(prompts, completions, answer, **_):
        assert [f"q{number}" for number in answer] == prompts and all(isinstance(text, str) for text in completions)
        return answer

    rows = [{"prompt": f"q{number}", "answer": number} for number in range(60)]
    one_recipe["data"] = {"prompts": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    (comparison,) = pipeline.run(one_recipe, {"ppo.reward": score_answer})["comparisons"]
    assert (comparison["baseline"], comparison["win_rate"], comparison["independent"]) == ("base", 0.5, False)
    assert "The judge supplied the training reward" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1], "returned 1 scores for 16 completions. The first completion was"),
        (lambda completions: [float("nan")] * len(completions), "returned nan for"),
        (lambda completions: 1 / 0, "ZeroDivisionError.*test_run.py, line"),
        (lambda completions: None, "returned None, not a number"),
        (lambda completions, solution: [], "missing a required argument: 'solution'"),
    ],
)
def test_a_faulty_reward_function_is_named(one_recipe, function, message):
    with pytest.raises(UserError, match=f"<lambda>.*{message}"):
        pipeline.ppo(one_recipe, {"ppo.reward": function})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=nobody/nothing", "Cannot load the model nobody/nothing"),
        ("model={encoder}", "must be a causal language model"),
        ("reward.model=./absent", "Cannot load the model ./absent"),
        ("data.test_prompts=absent.jsonl", "absent.jsonl: No such file"),
        ("data.preferences=null", "needs `data.preferences`"),
        ("ppo.max_new_tokens=128", "leaves no room for a prompt in 128 tokens"),
        ("ppo.reward=absent.py:f", "Cannot load the function"),
        ("evaluate.judge={toxicity}", "has several labels"),
        ("evaluate.judge=builtins:dict", "evaluate.judge, tried on the test prompts"),
        ("evaluate.judge={gpt2}", "no trained scoring head"),
    ],
)
def test_a_fault_in_any_stage_is_one_line_before_anything_is_written(one_recipe, models, tmp_path, override, message):
    result = invoke_cli("run", one_recipe, override.format(**models))
    assert result.exit_code == 1
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_planning_loads_no_weights(one_recipe, monkeypatch):
    devices = set()
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__

    def record_devices(cls, *arguments, **options):
        model, report = from_pretrained(cls, *arguments, **options)
        devices.update(parameter.device.type for parameter in model.parameters())
        return model, report

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(record_devices))
    recipe = load_recipe(one_recipe)
    assert list(build_plan(recipe, DistributedContext(recipe), None).stages) == ["sft", "reward", "ppo"]
    assert devices == {"meta"}


def test_a_grpo_run_is_called_grpo_in_its_output(one_recipe):
    one_recipe["ppo"] |= {"algorithm": "grpo", "reward": "tiny:count_good"}
    output = invoke_cli("run", one_recipe).output
    assert "GRPO steps" in output and "grpo 2/2" in output
    assert re.findall(r"(?i)(?<![/`'])\bppo\b", output) == []


def test_ppo_alone_says_that_it_has_no_reward_model(one_recipe):
    assert "rlhf reward" in invoke_cli("ppo", one_recipe).stderr


def test_a_reward_model_below_the_minimum_stops_the_run_until_overridden(one_recipe, tmp_path):
    result = invoke_cli("run", one_recipe, "reward.min_accuracy=0.99", "reward.learning_rate=1e-9", "data.held_out=0.8")
    assert "reward.min_accuracy=0" in result.stderr and not (tmp_path / "run" / "ppo").exists()
    assert "reward.min_accuracy=0" in invoke_cli("ppo", one_recipe, "reward.min_accuracy=0.99").stderr
    assert (
        invoke_cli("run", one_recipe, "reward.learning_rate=1e-9", "data.held_out=0.8").output.count("Finished before")
        == 2
    )


def test_a_run_touches_nothing_that_is_not_its_own(one_recipe, tmp_path):
    assert "was not written by a run" in invoke_cli("run", one_recipe, f"output_dir={tmp_path}").stderr
    sft = pipeline.sft(one_recipe)["model"]
    assert "would replace" in invoke_cli("sft", one_recipe, f"model={sft}").stderr
    with FileLock(tmp_path / "run" / ".lock"):
        assert "Another run" in invoke_cli("sft", one_recipe).stderr


def test_init_writes_a_recipe_that_passes_the_checks_and_overwrites_nothing(models, tmp_path):
    assert CliRunner().invoke(app, ["init", str(tmp_path)]).exit_code == 0
    result = CliRunner().invoke(app, ["run", str(tmp_path / "recipe.yaml"), f"model={models['llama']}", "--dry-run"])
    assert "All checks passed" in result.output and not (tmp_path / "run").exists()
    (tmp_path / "recipe.yaml").write_text("mine")
    assert CliRunner().invoke(app, ["init", str(tmp_path)]).exit_code == 1
    assert (tmp_path / "recipe.yaml").read_text() == "mine"


def test_the_quickstart_data_is_whole_and_keeps_its_test_prompts_apart(models, tmp_path, capsys):
    overrides = {"model": models["gpt2"], "evaluate.judge": models["scalar"], "output_dir": tmp_path}
    assert pipeline.run("quickstart", overrides, dry_run=True)["plan"]["compare"].startswith("256 test prompts")
    output = capsys.readouterr().out
    assert "Warning" not in output and "Left out" not in output and "Skipped" not in output


def test_control_characters_in_model_text_are_escaped(capsys):
    logger.info("[red]a\x1b[2J:smile:")
    assert capsys.readouterr().out == "[red]a\\x1b[2J:smile:\n"


def test_help_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pipeline", "--help"], capture_output=True, text=True
    )
    assert "Commands" in done.stdout
    assert not any(name in done.stderr for name in ("torch", "transformers", "pydantic"))


def test_the_wheel_carries_the_quickstart(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = "from pipeline.config.loader import load_recipe; print(load_recipe('quickstart').data.preferences[0].path)"
    found = subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "site", capture_output=True, text=True).stdout
    assert Path(found.strip()).is_relative_to(tmp_path / "site") and Path(found.strip()).is_file()
