"""Which run directory a command uses, and when its stages are stale."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import invoke_cli, read_weights

import pipeline
from pipeline import UserError
from pipeline.config.loader import load_recipe

LABELS = [{"prompt": "how was it", "chosen": "great", "rejected": "dull"}]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A format-1 project that is no longer at the path where it was trained."""
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "format-1.tar.xz", tmp_path / "project", filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "project"


def test_commands_on_a_copied_run_do_not_modify_the_original(one_recipe, tmp_path):
    pipeline.sft(one_recipe)
    original = read_files(tmp_path / "run")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "elsewhere" / "copy")
    assert pipeline.sft(copy, ["seed=1"])["model"] == str(copy / "sft" / "model")
    pipeline.import_labels(copy / "recipe.yaml", LABELS)
    assert pipeline.label_stats(copy, ["seed=2"])["labels"] == 1
    assert read_files(tmp_path / "run") == original

    (tmp_path / "recipes").mkdir()
    assert load_recipe(shutil.copy(copy / "recipe.yaml", tmp_path / "recipes")).output_dir == copy


def test_moved_project_reuses_its_stages_and_labels(project, capsys):
    summary = pipeline.run(project / "run")
    assert capsys.readouterr().out.count("Finished before") == 3
    assert summary["stages"]["ppo"]["labels"]["stored"] == 4
    adapter = json.loads((project / "run/ppo/model/adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(project / "run/sft/model")

    copy = shutil.copytree(project, project.with_name("copy"))
    recipe = load_recipe(copy / "run")
    assert (recipe.model, recipe.data.prompts[0].path) == (str(copy / "base"), str(copy / "prompts.jsonl"))


def test_recipes_with_the_same_file_name_have_separate_default_directories(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / "root" / name).mkdir(parents=True)
        (tmp_path / "root" / name / "recipe.yaml").write_text("model: m\n")
    monkeypatch.chdir(tmp_path / "root")
    with pytest.raises(UserError):
        pipeline.import_labels("b/recipe.yaml", "absent.jsonl")
    assert not Path("runs").exists()
    assert [pipeline.import_labels(f"{name}/recipe.yaml", LABELS)["added"] for name in "aba"] == [1, 1, 0]

    monkeypatch.chdir((tmp_path / "root").rename(tmp_path / "moved"))
    Path("b").rename("c")
    directories = [load_recipe(source).output_dir for source in ("a", "c", "quickstart")]
    assert directories == [Path.cwd() / "runs" / name for name in ("recipe", "recipe-2", "quickstart")]


def test_legacy_default_directory_belongs_to_the_project_that_wrote_it(project, tmp_path):
    recipe = project / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("output_dir: run\n", ""))
    (tmp_path / "runs").mkdir()
    saved = (project / "run").rename(tmp_path / "runs" / "recipe") / "recipe.yaml"
    text = saved.read_text().replace("/tmp/format-1/run", str(saved.parent))
    saved.write_text(text.replace("/tmp/format-1", str(project)))
    other = shutil.copytree(project, tmp_path / "other")
    assert pipeline.import_labels(other, LABELS)["added"] == 1
    assert [pipeline.label_stats(source)["labels"] for source in (project, other)] == [4, 1]


def test_ppo_command_rejects_a_stale_legacy_reward_model(project):
    assert pipeline.ppo(project, ["data.held_out=0.1", "ppo.max_steps=3"])
    preferences = project / "preferences.jsonl"
    preferences.write_text(preferences.read_text().replace("dull", "bad"))
    with pytest.raises(UserError, match="have changed since the reward stage"):
        pipeline.ppo(project)


def test_stage_command_rejects_a_stale_upstream_stage(one_recipe, tmp_path):
    demonstrations = Path(shutil.copy(one_recipe["data"]["demonstrations"], tmp_path))
    one_recipe["data"]["demonstrations"] = str(demonstrations)
    one_recipe["ppo"]["guard"] = False
    sft_model = pipeline.sft(one_recipe)["model"]
    reward_model = pipeline.reward(one_recipe, ["data.held_out=0.3"])["model"]
    pipeline.import_labels(one_recipe, LABELS)
    assert "the labels have changed since the reward stage" in invoke_cli("ppo", one_recipe).stderr
    assert not (tmp_path / "run" / "ppo").exists()
    assert invoke_cli("ppo", one_recipe, f"ppo.reward={reward_model}").exit_code == 0
    pipeline.reward(one_recipe)
    assert invoke_cli("ppo", one_recipe).exit_code == 0

    demonstrations.write_text(demonstrations.read_text().replace("good", "bad"))
    assert "have changed since the sft stage" in invoke_cli("dpo", one_recipe).stderr
    assert invoke_cli("reward", one_recipe, f"model={sft_model}").exit_code == 0
    assert invoke_cli("reward", one_recipe, "data.demonstrations=null").exit_code == 0


def test_restart_archives_and_retrains_the_stages_of_the_command(one_recipe, tmp_path):
    run = tmp_path / "run"
    one_recipe["ppo"]["guard"] = False
    pipeline.run(one_recipe)
    files = read_files(run)
    assert "sft: --restart is set" in invoke_cli("sft", one_recipe, "--restart", "--dry-run").output
    assert read_files(run) == files
    output = invoke_cli("ppo", one_recipe, "--restart").output
    assert "Training" in output and "Resuming" not in output
    torch.testing.assert_close(read_weights(run / "archive" / "1", "ppo"), read_weights(run, "ppo"))
    pipeline.run(one_recipe, restart=True)
    archived = [{path.name for path in (run / "archive" / number).glob("*/")} for number in "12"]
    assert archived == [{"ppo"}, {"sft", "reward", "ppo"}]


def test_renamed_default_directory_is_not_modified(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trial.yaml").write_text("model: unused")
    pipeline.import_labels("trial.yaml", LABELS)
    backup = (tmp_path / "runs" / "trial").rename(tmp_path / "runs" / "trial-1")
    files = read_files(backup)
    assert pipeline.import_labels("trial.yaml", LABELS)["added"] == 1
    assert read_files(backup) == files and (tmp_path / "runs" / "trial" / "labels.db").exists()

    # A recipe that is renamed to match the directory becomes its owner.
    (tmp_path / "trial.yaml").rename("trial-1.yaml")
    assert load_recipe("trial-1.yaml").output_dir == backup
