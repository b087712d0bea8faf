"""Kills, signals, damaged checkpoints, and runs that are made longer."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import tiny
import torch
from forked import ForkedProcess
from helpers import invoke_cli, read_metrics, read_weights

import pipeline
from pipeline.training import loop

STAGES = ["sft", "reward", "ppo"]


@pytest.mark.slow
def test_runs_killed_at_random_moments_end_as_an_unbroken_one():
    output, _ = ForkedProcess(Path(__file__).with_name("kills.py"), 2, TOKENIZERS_PARALLELISM="false").communicate()
    assert "All 2 runs ended" in output


def send_signals_at_step_4(monkeypatch, *numbers):
    rate_factor = loop.compute_rate_factor

    def send_signals(step, steps):
        for number in numbers if step == 3 else ():
            os.kill(os.getpid(), number)
        return rate_factor(step, steps)

    monkeypatch.setattr(loop, "compute_rate_factor", send_signals)


@pytest.mark.parametrize(("number", "steps"), [(signal.SIGTERM, 6), (signal.SIGINT, 4)])
def test_a_signal_saves_first_even_with_checkpoints_off(one_recipe, tmp_path, monkeypatch, number, steps):
    one_recipe["ppo"] |= {"max_steps": steps, "save_every": None, "reward": "tiny:count_good", "kl_target": 1}
    pipeline.ppo(one_recipe, {"output_dir": tmp_path / "unbroken"})
    send_signals_at_step_4(monkeypatch, number)
    assert invoke_cli("ppo", one_recipe).exit_code == 128 + number
    assert "Resuming from step 4" in invoke_cli("ppo", one_recipe).output
    assert read_metrics(tmp_path / "run", "ppo") == read_metrics(tmp_path / "unbroken", "ppo")
    torch.testing.assert_close(
        read_weights(tmp_path / "run", "ppo"), read_weights(tmp_path / "unbroken", "ppo"), rtol=0, atol=0
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_does_not_wait(one_recipe, tmp_path, monkeypatch):
    send_signals_at_step_4(monkeypatch, signal.SIGINT, signal.SIGINT)
    assert invoke_cli("sft", one_recipe, "sft.max_steps=6").exit_code == 130
    assert len(read_metrics(tmp_path / "run", "sft")) == 3


def truncate_bytes(data):
    return data[:5000]


def corrupt_one_bit(data):
    return data[:40_000] + bytes([data[40_000] ^ 1]) + data[40_001:]


@pytest.mark.parametrize("damage", [truncate_bytes, corrupt_one_bit])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(one_recipe, tmp_path, capsys, damage):
    one_recipe["sft"] |= {"max_steps": 4, "save_every": 1}
    directory = Path(pipeline.sft(one_recipe)["model"])
    expected = read_weights(tmp_path / "run", "sft")
    directory.rename(tmp_path / "moved")
    _, newest = sorted((directory.parent / "checkpoints").iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    pipeline.sft(one_recipe)
    assert f"Skipping corrupt checkpoint {newest}.\nResuming from step 3" in capsys.readouterr().out
    torch.testing.assert_close(read_weights(tmp_path / "run", "sft"), expected, rtol=0, atol=0)


def test_a_checkpoint_that_has_an_io_error_is_not_treated_as_damaged(one_recipe, tmp_path, monkeypatch):
    def raise_io_error(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    pipeline.sft(one_recipe)
    monkeypatch.setattr(torch, "load", raise_io_error)
    assert "Input/output error" in invoke_cli("sft", one_recipe, "sft.max_steps=5").stderr
    assert len(read_metrics(tmp_path / "run", "sft")) == 3


class ExecutablePickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_checkpoint_runs_no_code_and_other_files_are_not_pruned(one_recipe, tmp_path):
    one_recipe["sft"] |= {"max_steps": 2, "save_every": 1}
    pipeline.sft(one_recipe)
    directory = tmp_path / "run" / "sft" / "checkpoints"
    torch.save({"step": ExecutablePickle(str(tmp_path / "sprung"))}, directory / "step-00000002.pt")
    (directory / "step-0-mine.pt").write_text("mine")
    pipeline.sft(one_recipe, ["sft.max_steps=6", "keep_checkpoints=3"])
    assert not (tmp_path / "sprung").exists()
    assert sorted(path.stem[-4:] for path in directory.iterdir()) == ["0004", "0005", "0006", "mine"]


def test_a_lora_checkpoint_is_small(one_recipe, tmp_path):
    for name, lora in (("whole", None), ("lora", {"rank": 1})):
        pipeline.sft(one_recipe, {"output_dir": tmp_path / name, "sft.lora": lora})
    whole, lora = (next((tmp_path / name).rglob("*.pt")).stat().st_size for name in ("whole", "lora"))
    assert lora < whole / 8


@pytest.mark.parametrize("name", STAGES)
def test_more_steps_continue_and_the_shorter_run_is_kept(one_recipe, tmp_path, monkeypatch, name):
    monkeypatch.setattr(
        loop, "compute_rate_factor", lambda *_: 1.0
    )  # the schedule is the one thing that the length changes
    one_recipe["ppo"] |= {"reward": "tiny:count_good", "guard": {"every": 1}}
    train = getattr(pipeline, name)
    train(one_recipe, {f"{name}.max_steps": 2})
    shorter = read_weights(tmp_path / "run", name)
    output = invoke_cli(name, one_recipe, f"{name}.max_steps=5").output
    assert "the step count, from 2 to 5" in output and "Resuming from step 2" in output
    train(one_recipe, {f"{name}.max_steps": 5, "output_dir": tmp_path / "direct"})
    torch.testing.assert_close(
        read_weights(tmp_path / "run", name), read_weights(tmp_path / "direct", name), rtol=0, atol=0
    )
    torch.testing.assert_close(read_weights(tmp_path / "run" / "archive" / "1", name), shorter, rtol=0, atol=0)
    assert [len(read_metrics(tmp_path / "run" / subdirectory, name)) for subdirectory in ("", "archive/1")] == [5, 2]
    assert "Retraining" in invoke_cli(name, one_recipe, f"{name}.max_steps=3").output


def test_a_run_and_a_dry_run_say_what_is_reused_and_why(one_recipe, tmp_path):
    pipeline.run(one_recipe)
    before = sorted((tmp_path / "run").rglob("*"))
    output = invoke_cli("run", one_recipe, "reward.lora.rank=2", "--dry-run").output
    assert "sft: Finished before" in output and "reward: Changed since the last run: reward.lora." in output
    assert "ppo: It depends on reward" in output and "sft: about" not in output and "ppo: about" in output
    assert sorted((tmp_path / "run").rglob("*")) == before
    assert "Changed since the last run: ppo.kl_coef, ppo.guard.every. Retraining." in (
        invoke_cli("run", one_recipe, "ppo.kl_coef=1", "ppo.guard.every=1").output
    )


def test_a_dry_run_scales_real_steps_to_the_planned_number(one_recipe, tmp_path, monkeypatch):
    clock = iter(range(0, 10**6, 2))
    monkeypatch.setattr(loop, "time", type("Time", (), {"perf_counter": lambda: next(clock)}))
    estimates = pipeline.run(one_recipe, {"ppo.max_steps": 1000}, dry_run=True)["estimates"]
    assert {name: cost["seconds"] for name, cost in estimates.items()} == {"sft": 6, "reward": 6, "ppo": 2000}
    assert all(0.1 < cost["gigabytes"] < 10 for cost in estimates.values())
    assert not any(tmp_path.iterdir())


@pytest.fixture
def version_1(tmp_path, monkeypatch):
    """Written by the first release, and never to be made again: every later one must open it as it is."""
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "format-1.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_run_directory_of_format_1_is_reused_and_continued(version_1, capsys):
    stored = json.loads((version_1 / "run" / "summary.json").read_text())
    summary = pipeline.run("recipe.yaml")
    assert capsys.readouterr().out.count("Finished before") == 3
    assert summary["stages"]["ppo"]["score"] == stored["stages"]["ppo"]["score"]
    assert pipeline.score("run/reward/model", "preferences.jsonl")["accuracy"] > 0.5
    checkpoint = next((version_1 / "run" / "ppo" / "checkpoints").iterdir())
    models = "run/sft/model", "run/ppo/model", checkpoint
    assert pipeline.compare(*models, prompts="test_prompts.jsonl", judge=tiny.count_good, out="out")["ratings"]
    pipeline.ppo("recipe.yaml", ["ppo.max_steps=3"])
    output = capsys.readouterr().out
    assert "Resuming from step 2" in output and "trained on raw scores" in output


def test_a_directory_of_a_later_format_is_refused(version_1):
    recipe = version_1 / "run" / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("format_version: 1", "format_version: 99"))
    with pytest.raises(pipeline.UserError, match="later release"):
        pipeline.run("recipe.yaml")


def test_a_label_store_of_format_1_opens_whole(version_1):
    pipeline.export_labels("run", "again.jsonl")
    expected, exported = (
        [json.loads(line) for line in Path(name).read_text().splitlines()] for name in ("labels.jsonl", "again.jsonl")
    )
    assert exported == expected and len(exported) == 4
