"""Importing and fingerprinting reward functions and the user modules that they import."""

import importlib
import json
import os
import sys

import pytest
from helpers import invoke_cli

import pipeline
from pipeline.artifacts.stage_cache import fingerprint_scorer
from pipeline.config.scorers import ScorerSettings
from pipeline.utils.command_cache import open_command_scope
from pipeline.utils.hashing import hash_file, hash_value
from pipeline.utils.user_code.function_loader import import_function

# `helpers` is also the name of a module that the tests have imported.
REWARD = "import helpers\ndef f(completions):\n    return [helpers.VALUE] * len(completions)\n"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def test_legacy_stage_is_reused_until_an_imported_module_is_edited(one_recipe, tmp_path):
    write_files(tmp_path, {"rewards.py": REWARD, "helpers.py": "VALUE = 1", "unused.py": ""})
    one_recipe["ppo"] |= {"reward": f"{tmp_path}/rewards.py:f", "guard": False}
    assert pipeline.ppo(one_recipe)["score"] == 1
    file = tmp_path / "run" / "ppo" / "stage.json"
    record = json.loads(file.read_text())
    del record["format_version"]
    options = {"label": None, "reply_only": False, "weight": 1.0}
    record["inputs"]["reward"] = hash_value([([hash_file(tmp_path / "rewards.py")], "f", options)])
    file.write_text(json.dumps(record))
    write_files(tmp_path, {"unused.py": "VALUE = 3"})
    assert "Finished before" in invoke_cli("ppo", one_recipe).output
    write_files(tmp_path, {"helpers.py": "VALUE = 2"})
    assert pipeline.ppo(one_recipe)["score"] == 2


@pytest.mark.parametrize(
    "source",
    [
        "from tools.nested import leaf",
        "import tools.relay",
        "def g():\n    from tools.nested.leaf import VALUE",
        "import importlib\nimportlib.import_module('tools.nested.leaf')",
        "import sys, os\nsys.path.insert(0, os.path.dirname(__file__) + '/tools/nested')\nimport leaf",
    ],
)
@pytest.mark.parametrize("reference", ["scoring.py:f", "scoring:f"])
def test_fingerprint_covers_every_import_form(tmp_path, monkeypatch, source, reference):
    monkeypatch.chdir(tmp_path)
    files = {
        "scoring.py": f"{source}\ndef f(): pass",
        "tools/__init__.py": "",
        "tools/relay.py": "from .nested import leaf",
    }
    fingerprints = []
    for value in (1, 1, 2):
        write_files(tmp_path, files | {"tools/nested/leaf.py": f"VALUE = {value}"})
        fingerprints.append(fingerprint_scorer(ScorerSettings(function=reference)))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_lazy_imports_are_isolated_by_project(tmp_path):
    lazy_source = "def f(completions):\n    import helpers, colorsys\n    return [helpers.VALUE, colorsys.ONE_THIRD]"
    original_state = (sys.modules["helpers"], list(sys.path))
    with open_command_scope():
        functions = []
        for value in (1, 2):
            files = {"rewards.py": lazy_source, "helpers.py": f"VALUE = {value}", "colorsys.py": "raise ValueError"}
            functions.append(import_function(f"{write_files(tmp_path / str(value), files)}/rewards.py:f"))
        assert [function([]) for function in functions * 2] == [[1, 1 / 3], [2, 1 / 3]] * 2
    assert (sys.modules["helpers"], sys.path) == original_state


def test_module_imported_by_the_caller_is_reused_until_edited(tmp_path, monkeypatch):
    write_files(tmp_path, {"rewards.py": REWARD.replace("helpers", "shared_state"), "shared_state.py": "VALUE = 1"})
    os.utime(tmp_path / "shared_state.py", (0, 0))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("shared_state").VALUE = 5
    assert import_function(f"{tmp_path}/rewards.py:f")([""]) == [5]
    write_files(tmp_path, {"shared_state.py": "VALUE = 2"})
    assert import_function(f"{tmp_path}/rewards.py:f")([""]) == [2]
    del sys.modules["shared_state"]


LAZY_REWARD = """
import pathlib, pickle
with pathlib.Path(__file__).with_name("imports.log").open("a") as log:
    log.write("imported\\n")

def score(completion):
    import sibling
    return sibling.VALUE

def f(completions):
    return map(pickle.loads(pickle.dumps(score)), completions)  # As in a process pool.
"""


def test_reward_file_is_executed_once_and_supports_pickling_and_lazy_imports(one_recipe, tmp_path):
    write_files(tmp_path, {"rewards.py": LAZY_REWARD, "sibling.py": "VALUE = 3"})
    assert pipeline.ppo(one_recipe, {"ppo.reward": f"{tmp_path}/rewards.py:f"})["score"] == 3
    assert (tmp_path / "imports.log").read_text() == "imported\n"
