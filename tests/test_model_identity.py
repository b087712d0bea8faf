"""Hub commits, model identity, and the base models of adapters and checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from helpers import invoke_cli, read_weights
from peft import PeftModel
from safetensors.torch import load_file, save_file

import pipeline
from pipeline import UserError
from pipeline.evaluation.model_spec import resolve_model_spec
from pipeline.training import loop
from pipeline.utils.hashing import hash_value


def perturb_model(source, target):
    shutil.copytree(source, target)
    file = target / "model.safetensors"
    torch.manual_seed(1)
    tensors = {name: value + 0.3 * torch.randn_like(value) for name, value in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
    return target


def load_weights(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory).state_dict()


def assert_loads_as(artifact, expected_directory):
    actual = resolve_model_spec("model", str(artifact)).load().state_dict()
    torch.testing.assert_close(actual, load_weights(expected_directory))


@pytest.fixture
def other_model(models, tmp_path):
    return perturb_model(models["gpt2"], tmp_path / "other")


@pytest.fixture
def compare(data, tmp_path):
    def compare_models(*names, judge=tiny.count_good):
        prompts = data["test_prompts"]
        return pipeline.compare(*names, prompts=prompts, judge=judge, out=tmp_path / "out", max_new_tokens=4)

    return compare_models


def test_repositories_differ_by_owner_and_revision_but_not_by_alias(models, other_model, publish_model, tmp_path):
    publish_model("vendor/chat", models["gpt2"])
    publish_model("chat", models["gpt2"])
    publish_model("me/chat", other_model)
    publish_model("vendor/chat", other_model, "v2")
    names = ["vendor/chat", "chat", "me/chat", "vendor/chat@v2"]
    prompts = [{"prompt": "how was the film"}]
    pipeline.compare(*names, prompts=prompts, judge=tiny.count_good, out=tmp_path / "out", max_new_tokens=8)
    rows = [json.loads(line) for line in (tmp_path / "out" / "replies.jsonl").read_bytes().splitlines()]
    texts = {row["model"]: row["completion"] for row in rows}
    assert texts["vendor/chat"] == texts["chat"] != texts["me/chat"] == texts["vendor/chat@v2"]
    with pytest.raises(UserError, match="no such model or revision"):
        pipeline.generate("vendor/chat@absent", prompts)


def test_judge_independence_follows_the_repository(compare, one_recipe, models, publish_model, tmp_path):
    publish_model("vendor/scorer", models["scalar"])
    publish_model("renamed/grader", models["scalar"])
    publish_model("vendor/scorer", perturb_model(models["scalar"], tmp_path / "second"), "v2")
    publish_model("me/scorer", perturb_model(models["scalar"], tmp_path / "unrelated"))
    tuned = Path(pipeline.ppo(one_recipe, {"ppo.reward": "vendor/scorer", "ppo.guard": False})["model"])

    def is_independent(judge):
        return compare(models["gpt2"], tuned, judge=judge)["judge"]["independent"]

    assert is_independent("me/scorer") is True
    assert is_independent("vendor/scorer@v2") is False
    assert is_independent("renamed/grader") is False
    config = json.loads((tuned / "config.json").read_text())
    format_1_provenance = {hash_value(("scorer", "")): "supplied PPO's reward"}
    (tuned / "config.json").write_text(json.dumps(config | {"rlhf_influences": format_1_provenance}))
    assert not is_independent("vendor/scorer")


def test_commit_published_during_training_applies_to_the_next_command(
    one_recipe, models, other_model, publish_model, tmp_path, monkeypatch
):
    one_recipe["sft"] |= {"lora": True}
    expected = pipeline.sft(one_recipe, {"output_dir": tmp_path / "local"})["model"]
    first_commit = publish_model("me/base", models["gpt2"])
    one_recipe["model"] = "me/base"
    rate_factor = loop.compute_rate_factor
    monkeypatch.setattr(
        loop, "compute_rate_factor", lambda *a: publish_model("me/base", other_model) and rate_factor(*a)
    )
    saved = Path(pipeline.sft(one_recipe)["model"])

    torch.testing.assert_close(load_weights(saved), load_weights(expected))
    assert json.loads((saved.parent / "stage.json").read_text())["commits"] == {"me/base": first_commit}
    assert json.loads((saved / "adapter" / "adapter_config.json").read_text())["revision"] == first_commit
    assert_loads_as(saved / "adapter", expected)
    assert_loads_as(next(saved.parent.glob("checkpoints/*.pt")), expected)
    assert f"me/base has changed from commit {first_commit}" in invoke_cli("reward", one_recipe).stderr
    assert "Finished before" in invoke_cli("sft", one_recipe, f"model=me/base@{first_commit}").output
    assert "Retraining." in invoke_cli("sft", one_recipe).output
    assert not torch.allclose(*(next(iter(read_weights(tmp_path / run, "sft").values())) for run in ("run", "local")))


def test_legacy_stage_is_reused_until_a_new_hub_commit(one_recipe, models, publish_model, tmp_path):
    publish_model("me/base", models["gpt2"])
    publish_model("me/scorer", models["scalar"])
    one_recipe["model"] = "me/base"
    one_recipe["ppo"] |= {"reward": "me/scorer", "guard": False}
    pipeline.ppo(one_recipe)
    file = tmp_path / "run" / "ppo" / "stage.json"
    record = json.loads(file.read_text())
    for key in ("format_version", "commits", "sources"):
        del record[key]
    options = {"label": None, "reply_only": False, "weight": 1.0}
    record["inputs"] |= {"model": hash_value("me/base"), "reward": hash_value([("me/scorer", options)])}
    file.write_text(json.dumps(record))

    assert "Finished before" in invoke_cli("ppo", one_recipe, "--dry-run").output
    assert json.loads(file.read_text()) == record
    assert "Finished before" in invoke_cli("ppo", one_recipe).output
    publish_model("me/scorer", perturb_model(models["scalar"], tmp_path / "second"))
    assert "Changed since the last run: the reward." in invoke_cli("ppo", one_recipe).output


def test_archived_artifacts_load_on_their_original_base_model(one_recipe, tmp_path):
    one_recipe["ppo"] |= {"reward": "tiny:count_good", "lora": True, "guard": False}
    pipeline.sft(one_recipe)
    trained = Path(pipeline.ppo(one_recipe)["model"])
    copied_adapter = shutil.copytree(trained / "adapter", tmp_path / "adapter")
    pipeline.sft(one_recipe, ["seed=1"])
    pipeline.ppo(one_recipe, ["seed=1"])
    archived = tmp_path / "run" / "archive" / "2" / "ppo"
    assert_loads_as(copied_adapter, archived / "model")

    adapter = archived / "model" / "adapter"
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    merged = PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
    torch.testing.assert_close(merged.merge_and_unload().state_dict(), load_weights(archived / "model"))

    moved = (tmp_path / "run").rename(tmp_path / "moved") / "archive"
    (moved / "2/ppo/model/adapter/base_fingerprint.txt").unlink()  # Format 1 has no such file.
    for artifact in ("model/adapter", "checkpoints/step-00000002.pt"):
        assert_loads_as(moved / "2/ppo" / artifact, moved / "2/ppo/model")
    shutil.rmtree(moved / "1")
    with pytest.raises(UserError, match="changed or been deleted"):
        resolve_model_spec("model", str(moved / "2/ppo/model/adapter"))
