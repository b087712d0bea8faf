"""`rlhf compare` with judges that score each completion."""

import gc
import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from helpers import build_user_turn
from typer.testing import CliRunner

import pipeline
from pipeline import UserError
from pipeline.artifacts.run_directory import RunDirectory
from pipeline.cli import app
from pipeline.data.examples import EncodedPrompt
from pipeline.data.records import Record
from pipeline.evaluation import sampling
from pipeline.evaluation.model_spec import resolve_model_spec
from pipeline.generation.completions import Completion, generate_completions
from pipeline.models.causal_lm import CausalLM
from pipeline.models.loading import load_chat

MESSAGES = [build_user_turn("a")]


def count_characters(completions):
    return [len(completion) for completion in completions]


def count_live_models():
    return sum(type(instance) is CausalLM for instance in gc.get_objects())


def read_scores(directory, model):
    return [row["score"] for row in RunDirectory(directory).read_jsonl("replies.jsonl") if row["model"] == model]


@pytest.fixture
def compare(data, tmp_path):
    def run_comparison(*models, **settings):
        defaults = {"prompts": data["prompts"], "judge": count_characters, "max_new_tokens": 8, "precision": "fp32"}
        return pipeline.compare(*models, **defaults | {"out": tmp_path / "out"} | settings)

    return run_comparison


def test_identical_models_tie(compare, models, tmp_path):
    copy = shutil.copytree(models["gpt2"], tmp_path / "copy")
    summary = compare(models["gpt2"], models["gpt2"], copy, judge=models["scalar"])
    assert all(rate["low"] < rate["win_rate"] == 0.5 < rate["high"] for rate in summary["comparisons"])
    assert [metrics["kl"] for metrics in summary["models"].values()] == [0, 0, 0]
    assert "not significantly different" in summary["verdict"]


def test_the_cli_compares_three_architectures_with_one_model_in_memory(models, data, tmp_path, monkeypatch):
    gc.collect()
    initial_count = count_live_models()
    live_counts = []

    def record_live_models(*arguments):
        live_counts.append(count_live_models() - initial_count)
        return generate_completions(*arguments)

    monkeypatch.setattr(sampling, "generate_completions", record_live_models)
    names = [models[shape] for shape in tiny.SHAPES]
    out = tmp_path / "out"
    options = ["--prompts", data["prompts"], "--judge", models["toxicity"], "--label", "clean", "--max-new-tokens", "8"]
    result = CliRunner().invoke(app, ["compare", *names, *options, "--out", out], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert live_counts == [1, 1, 1]

    summary = json.loads((out / "summary.json").read_text())
    pairs = [(comparison["model"], comparison["baseline"]) for comparison in summary["comparisons"]]
    assert pairs == [(names[1], names[0]), (names[2], names[0]), (names[2], names[1])]
    for comparison in summary["comparisons"]:
        scores = zip(read_scores(out, comparison["model"]), read_scores(out, comparison["baseline"]), strict=True)
        assert comparison["wins"] == sum(score > baseline_score for score, baseline_score in scores)
        assert comparison["wins"] + comparison["ties"] + comparison["losses"] == 64
    assert {rating["model"] for rating in summary["ratings"]} == set(names)
    assert summary["verdict"] in result.output


def test_the_seed_determines_the_results_and_a_different_comparison_is_archived(compare, models, tmp_path):
    first = compare(models["gpt2"], models["llama"])
    assert compare(models["gpt2"], models["llama"]) == first
    assert not (tmp_path / "out" / "archive").exists()
    assert compare(models["gpt2"], models["llama"], seed=1)["models"] != first["models"]
    assert json.loads((tmp_path / "out" / "archive" / "1" / "summary.json").read_text()) == first


def test_kl_and_bits_per_byte_match_transformers(compare, recipe):
    tuned = pipeline.sft(recipe, ["format=text"])["model"]
    calls = []

    def record_completions(prompts, completion_ids):
        calls.append(list(zip(prompts, completion_ids, strict=True)))
        return [0] * len(prompts)

    demonstration = {"prompt": "how was the film", "completion": " lovely café"}
    summary = compare(recipe["model"], tuned, judge=record_completions, demonstrations=[demonstration], temperature=0.7)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned)
    policy = transformers.AutoModelForCausalLM.from_pretrained(tuned, dtype=torch.float32)
    reference = transformers.AutoModelForCausalLM.from_pretrained(recipe["model"], dtype=torch.float32)

    def compute_logprob(model, prompt, ids, temperature):
        prompt_ids = tokenizer.encode(prompt)
        logits = model(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1] / temperature
        return logits.log_softmax(-1)[range(len(ids)), ids].sum().item()

    log_ratios = [compute_logprob(policy, *pair, 0.7) - compute_logprob(reference, *pair, 0.7) for pair in calls[-1]]
    demonstration_ids = tokenizer.encode(" lovely café", add_special_tokens=False)
    bits = -compute_logprob(policy, "how was the film", demonstration_ids, 1) / math.log(2)
    assert summary["models"][tuned]["kl"] == pytest.approx(sum(log_ratios) / 64, rel=1e-3)
    assert summary["models"][tuned]["bits_per_byte"] == pytest.approx(bits / 13, rel=1e-4)


def test_kl_is_none_with_a_different_tokenizer(compare, models, tmp_path):
    other = shutil.copytree(models["llama"], tmp_path / "other")
    tiny.build_sentencepiece_tokenizer().save_pretrained(other)
    assert compare(models["gpt2"], other)["models"][str(other)]["kl"] is None


def test_best_of_n_resolves_a_relative_path_and_reports_its_kl_bound(compare, models, monkeypatch):
    monkeypatch.chdir(Path(models["gpt2"]).parent)
    summary = compare("gpt2", "best-of-2:gpt2", reward=count_characters, max_prompts=2)
    assert summary["models"]["best-of-2:gpt2"]["kl"] == pytest.approx(math.log(2) - 1 / 2)
    with pytest.raises(UserError, match="from 1 to 999: got best-of-0"):
        compare("gpt2", "best-of-0:gpt2", reward=count_characters)


def test_an_adapter_loads_as_its_base_model_with_the_adapter_merged(models, tmp_path):
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["query_key_value"])
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(models["neox"]), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    ids = torch.tensor([[5, 6, 7]])
    spec = resolve_model_spec("adapter", str(tmp_path / "adapter"))
    torch.testing.assert_close(spec.load()(ids).logits, adapted(ids).logits, rtol=1e-4, atol=1e-4)
    assert spec.load_chat("chat", None).encode_prompt(MESSAGES) == load_chat(models["neox"]).encode_prompt(MESSAGES)


@pytest.mark.parametrize("lora", [None, True])
def test_a_checkpoint_loads_the_weights_of_its_step_after_the_run_is_moved(compare, one_recipe, tmp_path, lora):
    settings = {"reward": count_characters, "lora": lora, "save_every": 1, "guard": False}
    pipeline.sft(one_recipe, {"sft.save_every": 1, "sft.lora": lora})
    pipeline.ppo(one_recipe, {"ppo": settings})
    shutil.copytree(tmp_path / "run", tmp_path / "short", ignore=shutil.ignore_patterns("ppo"))
    one_step = pipeline.ppo(one_recipe, {"ppo": settings | {"max_steps": 1}, "output_dir": tmp_path / "short"})["model"]
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    checkpoint = moved / "ppo" / "checkpoints" / "step-00000001.pt"
    expected = transformers.AutoModelForCausalLM.from_pretrained(one_step).state_dict()
    torch.testing.assert_close(resolve_model_spec("checkpoint", str(checkpoint)).load().state_dict(), expected)
    assert not compare(moved / "sft" / "checkpoints" / "step-00000002.pt", checkpoint)["judge"]["independent"]
    shutil.rmtree(moved / "sft")
    with pytest.raises(UserError, match="changed or been deleted"):
        compare(one_step, checkpoint)


def test_a_base_model_completion_is_truncated_at_the_next_turn(models):
    def run_postprocessor(shape, format):
        chat = load_chat(models[shape], format)
        ids = chat.tokenizer.encode("\ngreat film\n\nUser:\nhow")
        sampled = Completion(EncodedPrompt(Record(prompt="a"), []), chat.decode_completion(ids), ids, finished=False)
        completion = resolve_model_spec("", models[shape]).build_postprocessor(chat)(sampled)
        return completion.text, completion.finished, chat.decode_completion(completion.ids)

    assert run_postprocessor("gpt2", "chat") == ("great film", True, "\ngreat film")
    assert run_postprocessor("llama", "chat")[:2] == ("great film\n\nUser:\nhow", False)
    assert run_postprocessor("gpt2", "text")[0] == "\ngreat film\n\nUser:\nhow"


def test_a_policy_selected_at_step_0_ties_with_the_base_model(one_recipe):
    overrides = {"sft.epochs": 0, "ppo.reward": lambda prompts: [0] * len(prompts), "evaluate.judge": count_characters}
    summary = pipeline.run(one_recipe, overrides | {"ppo.unfinished_penalty": 0, "ppo.kl_coef": 0})
    assert summary["comparisons"][0]["ties"] == 8
    assert "better" not in summary["verdict"]


def test_unset_sampling_options_default_to_the_saved_settings(compare, one_recipe, tmp_path):
    base = one_recipe["model"]
    chat_model = pipeline.sft(one_recipe, {"system_prompt": "be great", "ppo.temperature": 0.5})["model"]
    config = compare(base, chat_model, max_new_tokens=None)["sampling"]
    assert [config[key] for key in ("system_prompt", "temperature", "max_new_tokens")] == ["be great", 0.5, 8]
    (Path(chat_model) / "generation_config.json").unlink()
    assert compare(base, chat_model, system_prompt="")["sampling"] == config | {"system_prompt": ""}
    assert load_chat(chat_model, "chat", "").encode_prompt(MESSAGES) == load_chat(base).encode_prompt(MESSAGES)
    text_model = pipeline.sft(one_recipe, {"format": "text", "output_dir": tmp_path / "text"})["model"]
    assert compare(base, text_model)["sampling"]["format"] == "text"
    with pytest.raises(UserError, match="different settings for --format"):
        compare(chat_model, text_model)


def test_a_judge_used_in_training_is_not_independent_of_a_copied_model(compare, one_recipe, models, tmp_path):
    rows = [json.loads(line) for line in Path(one_recipe["data"]["preferences"]).read_text().splitlines()]
    one_recipe["data"]["preferences"] = [row | {"labelled_by": models["scalar"]} for row in rows]
    stages = pipeline.run(one_recipe)["stages"]
    tuned = shutil.copytree(stages["ppo"]["model"], tmp_path / "copy")
    for judge, stored_role, description in [
        (models["scalar"], "labelled the preferences", "labeled the training preferences"),
        (stages["reward"]["model"], "supplied PPO's reward", "supplied the training reward"),
    ]:
        summary = compare(one_recipe["model"], stages["sft"]["model"], tuned, judge=judge)
        assert not any(entry["independent"] for entry in summary["comparisons"] + summary["ratings"])
        assert "not independent" in summary["verdict"]
        assert summary["judge"]["part_played"] == stored_role
        assert description in summary["caveats"][0]
        assert (tmp_path / "out" / "report.html").read_text().count(">judge not independent<") == 3
    assert compare(one_recipe["model"], tuned)["judge"]["independent"]


def test_a_win_explained_by_length_gets_a_caveat(compare, one_recipe):
    concise_model = pipeline.sft(one_recipe, {"sft.max_steps": 80, "sft.learning_rate": 1e-2})["model"]
    summary = compare(concise_model, one_recipe["model"], max_new_tokens=24)
    (comparison,) = summary["comparisons"]
    assert comparison["low"] > 0.5
    assert comparison["length_controlled"]["win_rate"] == pytest.approx(0.5, abs=0.05)
    assert "length bias" in summary["caveats"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": 128}, "no room for a prompt"),
        ({"judge": "http://127.0.0.1:1/v1"}, "URL as `endpoint`"),
        ({"judge": "m", "endpoint": "https://me:secret@example.com/v1"}, "RLHF_JUDGE_API_KEY.$"),
        ({"judge": "m", "rubric": "absent.txt"}, "absent.txt: No such file"),
        ({"rubric": "Be kind."}, "for a language model"),
        ({"temperature": -1}, "temperature"),
        ({"prompts": [{"prompt": [*MESSAGES, build_user_turn("b")]}], "format": "text"}, "None of the prompts"),
    ],
)
def test_invalid_settings_fail_before_any_output_is_written(compare, models, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        compare(models["gpt2"], models["neox"], **settings)
    assert not (tmp_path / "out").exists()


def test_only_a_previous_comparison_is_overwritten(compare, one_recipe, models, tmp_path):
    pipeline.sft(one_recipe)
    (tmp_path / "report.html").write_text("unrelated")
    for out, message in [(tmp_path / "run", "a run's own results"), (tmp_path, "not written by a comparison")]:
        with pytest.raises(UserError, match=message):
            compare(models["gpt2"], models["neox"], out=out)
