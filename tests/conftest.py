import gc
import hashlib
import os
import shutil

# Set before the libraries load: no test may reach the network, and unless asked, they run on the CPU.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("ACCELERATE_USE_CPU", "true")

import datasets
import huggingface_hub.constants
import hypothesis
import pytest
import tiny
import torch
import transformers.dynamic_module_utils
import word_task
from accelerate.state import AcceleratorState, GradientState

import pipeline

torch.set_num_threads(1)  # tiny models lose more to threads than they gain
hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path_factory.mktemp("modules"))
    os.environ["RLHF_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Each stage ends with a full garbage collection, which would scan every library's objects again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def fresh_accelerate_state():
    """A TRL trainer leaves its settings in the process, and they would conflict with a test's own `Accelerator`."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="module", autouse=True)
def chart_rendering(request):
    """Charts are always built, but rendered to SVG, which takes a third of a tiny run, only where a test reads them."""
    with pytest.MonkeyPatch.context() as patch:
        if request.module.__name__ not in ("test_report", "test_methods", "test_verdict"):
            patch.setattr("matplotlib.backend_bases.FigureCanvasBase.print_figure", lambda *_, **__: None)
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {
        **{shape: tiny.save_language_model(shape, root / shape) for shape in [*tiny.SHAPES, "gemma2"]},
        "encoder": tiny.save_encoder(root / "encoder"),
        "scalar": tiny.save_encoder(root / "scalar", ["score"]),
        "toxicity": tiny.save_encoder(root / "toxicity", ["clean", "rude", "toxic"]),
    }


@pytest.fixture(scope="session", params=tiny.SHAPES)
def model(request, models):
    """Each of the GPT-2, GPT-NeoX and Llama shapes in turn."""
    return models[request.param]


@pytest.fixture(scope="session", params=[*tiny.SHAPES, *tiny.RARER_SHAPES])
def any_model(request, tmp_path_factory):
    """In a directory that is named after its shape."""
    return tiny.save_language_model(request.param, tmp_path_factory.mktemp("any") / request.param)


@pytest.fixture(scope="session")
def word_model(models, tmp_path_factory):
    return word_task.train_word_model(models["gpt2"], tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny.save_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A directory whose subdirectories stand in for the Hub's data sets of the same names."""
    directory = tmp_path / "hub"
    load_builder = datasets.load_dataset_builder
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "c")
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda name, *a, **k: load_builder(str(directory / name), *a, **k)
    )
    return directory


@pytest.fixture
def publish_model(tmp_path, monkeypatch):
    """`publish_model(repository, directory)` adds a commit to a private Hub cache, and returns its hash."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))

    def publish_commit(repository, directory, revision="main"):
        commit = hashlib.sha1(str(directory).encode()).hexdigest()
        root = tmp_path / "hub_cache" / f"models--{repository.replace('/', '--')}"
        shutil.copytree(directory, root / "snapshots" / commit, dirs_exist_ok=True)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / revision).write_text(commit)
        return commit

    return publish_commit


@pytest.fixture
def recipe(model, data, tmp_path):
    return tiny.build_recipe(model, data, tmp_path / "run")


@pytest.fixture
def one_recipe(models, data, tmp_path):
    """For behaviour that does not depend on the model's shape."""
    return tiny.build_recipe(models["gpt2"], data, tmp_path / "run")


@pytest.fixture(scope="session")
def trained(model, data, tmp_path_factory):
    """The results of SFT under LoRA and of a reward model on it, both trained until they have learnt. Read only."""
    recipe = tiny.build_recipe(model, data, tmp_path_factory.mktemp("trained"))
    sft = pipeline.sft(recipe, {"sft.lora": True, "sft.max_steps": 30, "sft.learning_rate": 1e-2})
    return {"sft": sft, "reward": pipeline.reward(recipe, {"reward.max_steps": 40, "data.held_out": 0.25})}


@pytest.fixture
def ppo_recipe(trained, data, tmp_path):
    recipe = tiny.build_recipe(trained["sft"]["model"], data, tmp_path / "run")
    recipe["ppo"]["reward"] = trained["reward"]["model"]
    return recipe


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # here, so that the device tests run without it

    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not found and not os.environ.get("CI"):
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=["--disable-quic"])
