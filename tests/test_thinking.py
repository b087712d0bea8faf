"""Reasoning traces in SFT, preferences, rollouts and outputs."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import tiny
import trl
from helpers import FP32, build_run_setup, plan_stage
from transformers import AutoTokenizer, GenerationConfig
from trl.rewards import think_format_reward

import pipeline
from pipeline import UserError
from pipeline.config.commands import SamplingSettings
from pipeline.config.scorers import ScorerSettings
from pipeline.data.examples import EncodedPrompt
from pipeline.data.reasoning import split_reasoning
from pipeline.data.records import Record
from pipeline.evaluation.model_spec import resolve_model_spec
from pipeline.evaluation.sampling import resolve_sampling
from pipeline.generation.completions import Completion
from pipeline.rewards.scorers import Scorer

TRACED = "<think>\nbad\n</think>\n\ngood"
COMPLETION = Completion(EncodedPrompt(Record(prompt="how"), []), TRACED, [], finished=True, thinking=True)


@pytest.fixture(scope="module")
def thinking_model(models, tmp_path_factory):
    directory = shutil.copytree(models["llama"], tmp_path_factory.mktemp("thinking") / "model")
    shutil.copy(Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja", directory / "chat_template.jinja")
    return str(directory)


@pytest.fixture
def traced_recipe(thinking_model, tmp_path):
    rows = [{"prompt": noun, "completion": TRACED} for noun in tiny.NOUNS]
    pairs = [{"prompt": noun, "chosen": TRACED, "rejected": "<think>great</think>dull"} for noun in tiny.NOUNS]
    data = {
        "demonstrations": tiny.write_rows(tmp_path / "demonstrations.jsonl", rows),
        "preferences": tiny.write_rows(tmp_path / "pairs.jsonl", pairs),
        "test_prompts": tiny.write_rows(tmp_path / "test.jsonl", [{"prompt": "how"}, {"prompt": "was"}]),
        "held_out": 0,
    }
    return tiny.build_recipe(thinking_model, data, tmp_path / "run")


def score_completion(completion, **settings):
    return Scorer([ScorerSettings(**settings)], [], "chat", FP32, 1024)([completion])[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" <think>a</think> b", ("a", "b")),
        ("<think>\na", ("a", "")),
        ("a\n</think>\n\nb", ("a", "b")),
        ("Close it with </think>.", ("", "Close it with </think>.")),
        ("Like this:\n<think>\na\n</think>\nb", ("", "Like this:\n<think>\na\n</think>\nb")),
    ],
)
def test_only_a_leading_think_block_is_a_trace(text, expected):
    assert split_reasoning(text) == expected


@pytest.mark.parametrize(("thinking", "expected"), [(None, TRACED), (True, TRACED), (False, "good")])
def test_traces_are_trained_unless_thinking_is_false(traced_recipe, thinking, expected):
    for model in (traced_recipe["model"], traced_recipe["model"].replace("model", "plain")):
        if not Path(model).exists():
            shutil.copytree(traced_recipe["model"], model)
            (Path(model) / "chat_template.jinja").write_text(tiny.CHATML)
        stage = plan_stage("sft", traced_recipe | {"model": model, "thinking": thinking})
        sequence = stage.examples[0]
        labels = sequence.ids[-sequence.completion_length :]
        assert stage.policy.chat.tokenizer.decode(labels) == expected + "<|im_end|>"


def test_dpo_trains_on_traces_and_the_reward_model_reads_answers(traced_recipe):
    stage = plan_stage("dpo", traced_recipe)
    rejected = stage.examples[0].sequences[1]
    assert stage.policy.chat.tokenizer.decode(rejected.ids).endswith("<think>\ngreat\n</think>\n\ndull<|im_end|>")
    stage = plan_stage("reward", traced_recipe | {"thinking": True})
    texts = [stage.encoder.tokenizer.decode(encoded["input_ids"]) for encoded in stage.examples[0].inputs]
    assert [text.partition("assistant\n")[2] for text in texts] == [
        f"<think>\n\n</think>\n\n{answer}<|im_end|>\n" for answer in ("good", "dull")
    ]


def test_pairs_that_differ_only_in_their_traces_train_no_reward_model(traced_recipe, tmp_path):
    pairs = [{"prompt": noun, "chosen": TRACED, "rejected": "<think>dull</think>good"} for noun in tiny.NOUNS]
    traced_recipe["data"]["preferences"] = tiny.write_rows(tmp_path / "same.jsonl", pairs)
    with pytest.raises(UserError, match="differ only in their reasoning"):
        plan_stage("reward", traced_recipe)
    for segments in pipeline.check_data(pairs, model=traced_recipe["model"])["model"]["example"]:
        assert "".join(segment["text"] for segment in segments).count("<think>") == 1


def test_plain_data_leaves_thinking_off(thinking_model, one_recipe):
    chat = build_run_setup("sft", one_recipe | {"model": thinking_model}).policy.chat
    assert chat.tokenizer.decode(chat.encode_prompt([{"role": "user", "content": "a"}])).endswith("</think>\n\n")


def test_a_classifier_reads_the_answer(models):
    score = score_completion(COMPLETION, model=models["scalar"])
    assert score == score_completion(replace(COMPLETION, text="good"), model=models["scalar"])
    assert score != score_completion(replace(COMPLETION, text="bad good"), model=models["scalar"])


@pytest.mark.parametrize(("thinking", "expected"), [(True, "good"), (False, TRACED)])
def test_a_reward_function_gets_the_answer_and_the_trace(thinking, expected):
    def check_arguments(completions, completion_reasoning):
        return [completions == [expected] and completion_reasoning == ["bad"]]

    assert score_completion(replace(COMPLETION, thinking=thinking), function=check_arguments) == 1


def test_trls_format_reward_gets_the_think_tags():
    assert score_completion(COMPLETION, function=think_format_reward) == 1
    assert score_completion(COMPLETION, function=partial(think_format_reward)) == 1
    assert score_completion(COMPLETION, function=lambda raw_completions: [raw_completions == [TRACED]]) == 1


def test_sft_alone_has_the_thinking_mode_of_the_whole_run(traced_recipe, data):
    traced_recipe["data"]["demonstrations"] = data["demonstrations"]
    assert build_run_setup("sft", traced_recipe | {"alternatives": ["dpo"]}).policy.chat.thinking


def test_sampling_has_room_for_a_prompt_beside_the_default_budget(thinking_model):
    spec = resolve_model_spec("model", thinking_model)
    assert resolve_sampling(SamplingSettings(models=[], thinking=True), [spec]).max_new_tokens == 128 / 2
    spec.config.update({"rlhf_format": "chat", "rlhf_thinking": True, "rlhf_sampling": {"max_new_tokens": 1024}})
    assert resolve_sampling(SamplingSettings(models=[]), [spec]).max_length == 2048


def test_a_model_trained_on_traces_reasons_in_rollouts_and_when_served(traced_recipe):
    calls = []
    judged = []

    def judge_answers(completions):
        judged.extend(completions)
        return tiny.count_good(completions)

    def record_arguments(completions, completion_reasoning):
        calls.extend(zip(completion_reasoning, completions, strict=True))
        return tiny.count_good(completions)

    traced_recipe["sft"] |= {"max_steps": 70, "epochs": 70, "learning_rate": 1e-2}
    traced_recipe["ppo"] |= {"reward": record_arguments, "max_steps": 1, "max_new_tokens": 32, "temperature": 0.1}
    traced_recipe["evaluate"] = {"judge": judge_answers}
    pipeline.run(traced_recipe)
    assert "good" in judged and not any(text.startswith("<think>") for text in judged)
    assert calls.count(("bad", "good")) > len(calls) / 2

    run_directory = Path(traced_recipe["output_dir"])
    model = str(run_directory / "ppo" / "model")
    (row,) = pipeline.generate(model, [{"prompt": "film", "reasoning": "column"}], temperature=0)
    assert (row["reasoning"], row["completion"], row["input_reasoning"]) == ("bad", "good", "column")
    rows = map(json.loads, next(run_directory.rglob("replies.jsonl")).read_text().splitlines())
    assert ("bad", "good") in [(row["reasoning"], row["completion"]) for row in rows]
    served = AutoTokenizer.from_pretrained(model).apply_chat_template(
        [{"role": "user", "content": "a"}], add_generation_prompt=True, tokenize=False, enable_thinking=False
    )
    assert served.endswith("assistant\n")


def test_the_default_token_budget_has_room_for_a_trace_and_is_saved_with_the_run(traced_recipe):
    del traced_recipe["ppo"]["max_new_tokens"]
    model = pipeline.sft(traced_recipe, {"max_length": 100})["model"]
    assert GenerationConfig.from_pretrained(model).max_new_tokens == 50
    assert "max_new_tokens: 50" in (Path(traced_recipe["output_dir"]) / "recipe.yaml").read_text()
