"""The alternatives to PPO, and its two extra terms."""

import json
import math

import pytest
import tiny
import torch
from helpers import invoke_cli, read_metrics, read_weights

import pipeline
from pipeline import UserError
from pipeline.algorithms.advantages import (
    compute_grpo_advantages,
    compute_reinforce_advantages,
    compute_rloo_advantages,
)

TOTALS = torch.tensor([[1.0, 2.0, 6.0], [5.0, 5.0, 5.0]])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (compute_reinforce_advantages, [[-3, -2, 2], [1, 1, 1]]),
        (compute_rloo_advantages, [[1 - 4, 2 - 3.5, 6 - 1.5], [0, 0, 0]]),
        (compute_grpo_advantages, [[-2 / math.sqrt(7), -1 / math.sqrt(7), 3 / math.sqrt(7)], [0, 0, 0]]),
    ],
)
def test_advantages(function, expected):
    torch.testing.assert_close(function(TOTALS), torch.tensor(expected, dtype=torch.float32), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def sft_model(models, data, tmp_path_factory):
    recipe = tiny.build_recipe(models["llama"], data, tmp_path_factory.mktemp("sft"))
    return pipeline.sft(recipe, {"sft.max_steps": 60, "sft.learning_rate": 1e-2})["model"]


@pytest.fixture
def counting_recipe(one_recipe, sft_model):
    one_recipe["ppo"] |= {"reward": "tiny:count_good", "max_steps": 15, "batch_size": 32, "learning_rate": 5e-3}
    one_recipe["ppo"]["guard"] = False
    one_recipe["sft"]["epochs"] = 0
    return one_recipe | {"model": sft_model, "dpo": {"max_steps": 20, "learning_rate": 2e-3}}


@pytest.mark.slow
def test_every_method_learns_in_one_run_and_is_in_the_report(counting_recipe, tmp_path):
    alternatives = ["reinforce", "rloo", "grpo", "dpo", "best-of-8"]
    counting_recipe["data"]["test_prompts"] = [
        {"prompt": f"how was the {a} {b}"} for a in tiny.NOUNS for b in tiny.NOUNS
    ]
    summary = pipeline.run(counting_recipe, {"alternatives": alternatives})
    methods = {method["model"]: method for method in summary["methods"]}
    assert list(methods) == ["ppo", *alternatives]
    assert {name: method["low"] > 0.5 for name, method in methods.items()} == dict.fromkeys(methods, True)
    assert methods["best-of-8"]["kl"] == pytest.approx(math.log(8) - 7 / 8)
    assert [name for name, method in methods.items() if not method["seconds"]] == ["best-of-8"]
    assert "value_loss" not in read_metrics(tmp_path / "run", "rloo")[0]
    report = (tmp_path / "run" / "report.html").read_text()
    assert "Win rate against KL" in report and "Win rate against time" in report
    assert (
        invoke_cli("run", counting_recipe, "alternatives=[grpo, dpo]", "dpo.beta=0.5").output.count("Finished before")
        == 2
    )


def test_a_group_is_the_completions_of_one_prompt(counting_recipe, tmp_path):
    """A reward that the prompt alone decides then gives no advantage, though it does without groups."""
    for algorithm, has_gradient in (("rloo", False), ("grpo", False), ("reinforce", True)):
        overrides = {"ppo.algorithm": algorithm, "ppo.max_steps": 1, "ppo.unfinished_penalty": 0}
        pipeline.ppo(
            counting_recipe, {**overrides, "ppo.reward": lambda prompts: [prompt.count("o") for prompt in prompts]}
        )
        assert (read_metrics(tmp_path / "run", "ppo")[0]["grad_norm"] > 0) == has_gradient


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_a_critic_warm_up_trains_the_critic_alone(counting_recipe, sft_model, tmp_path, critic):
    pipeline.ppo(counting_recipe, {"ppo.critic": critic, "ppo.critic_warmup": 10, "ppo.max_steps": 12})
    lines = read_metrics(tmp_path / "run", "ppo")
    assert [abs(line["kl_k3"]) < 1e-5 for line in lines] == [True] * 11 + [False]
    assert sum(line["value_loss"] for line in lines[7:10]) < sum(line["value_loss"] for line in lines[:3])


def test_the_language_model_term_keeps_the_demonstrations_likely(counting_recipe, tmp_path):
    last = {}
    for weight in (1e-6, 2):
        pipeline.ppo(counting_recipe, {"ppo.lm_coef": weight, "ppo.kl_coef": 0})
        last[weight] = line = read_metrics(tmp_path / "run", "ppo")[-1]
        assert line["loss"] == pytest.approx(
            line["policy_loss"] + 0.1 * line["value_loss"] + weight * line["lm_loss"], abs=1e-5
        )
    assert last[2]["lm_loss"] < last[1e-6]["lm_loss"] - 0.3


def test_dpo_starts_at_log_2_and_its_batching_changes_nothing(counting_recipe, tmp_path):
    for budget in (1, 4096):
        overrides = {"micro_batch_tokens": budget, "output_dir": tmp_path / str(budget), "dpo.max_steps": 3}
        pipeline.dpo(counting_recipe, {**overrides, "dpo.lora": True})
    one, other = (read_metrics(tmp_path / name, "dpo") for name in ("1", "4096"))
    assert one[0]["loss"] == pytest.approx(math.log(2)) and one[-1] == pytest.approx(other[-1], rel=1e-3)
    assert read_weights(tmp_path / "1", "dpo").keys() == read_weights(tmp_path / "4096", "dpo").keys()


def test_best_of_n_is_compared_and_its_reward_is_no_independent_judge(sft_model, data, tmp_path):
    given = {"prompts": data["prompts"], "judge": "tiny:count_good", "out": tmp_path}
    pipeline.compare(sft_model, f"best-of-16:{sft_model}", reward="tiny:count_good", **given)
    (comparison,) = json.loads((tmp_path / "summary.json").read_text())["comparisons"]
    assert comparison["win_rate"] > 0.85 and not comparison["independent"]
    with pytest.raises(UserError, match="needs --reward"):
        pipeline.compare(sft_model, f"best-of-16:{sft_model}", **given)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["alternatives=kto"], "can be reinforce, rloo, grpo, dpo or best-of-N"),
        (["alternatives=rloo", "ppo.algorithm=rloo"], "named twice"),
        (["alternatives=grpo", "ppo.batch_size=6"], "multiple of `replies_per_prompt`"),
        (["ppo.algorithm=rloo", "ppo.replies_per_prompt=1"], "2 or more"),
        (["ppo.critic_warmup=15"], "would never be trained"),
    ],
)
def test_a_mistake_is_refused(counting_recipe, overrides, message):
    assert message in invoke_cli("run", counting_recipe, *overrides).stderr
