import json
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
import torch
from forked import ForkedProcess
from safetensors.torch import load_file
from typer.testing import CliRunner

from pipeline.cli import app
from pipeline.config.loader import load_recipe, load_sources
from pipeline.data.corpus import Corpus
from pipeline.data.loading import detect_kind, load_records
from pipeline.data.records import Preference
from pipeline.distributed.context import DistributedContext
from pipeline.models.precision import ComputeSettings
from pipeline.workflow.setup import build_setup, build_stage

CPU = torch.device("cpu")
FP32, BF16 = ComputeSettings(CPU, "fp32"), ComputeSettings(CPU, "bf16")


def build_user_turn(text):
    return {"role": "user", "content": text}


def build_assistant_turn(text):
    return {"role": "assistant", "content": text}


def build_pair(prompt, chosen, rejected, ranks=(1, 2), **more):
    return Preference(prompt=prompt, responses=[chosen, rejected], ranks=list(ranks), **more)


def load_table(data, kind=None, **options):
    sources = load_sources(data, options)
    return load_records(sources, kind or detect_kind(sources))


def list_records(data, kind=None, **options):
    return list(load_table(data, kind, **options))


def build_run_setup(name, recipe, overrides=()):
    """Return the components that `rlhf NAME` would build."""
    recipe = load_recipe(recipe, overrides)
    return build_setup(recipe, DistributedContext(recipe), Corpus(recipe.data), [name], alone=True)


def plan_stage(name, recipe, overrides=()):
    """Return the stage that `rlhf NAME` would build, validated but not trained."""
    return build_stage(name, build_run_setup(name, recipe, overrides))


def build_trainer(recipe, overrides=()):
    """Return the `PPOTrainer` of `rlhf ppo`, and its training prompts."""
    setup = build_run_setup("ppo", recipe, overrides)
    stage = build_stage("ppo", setup)
    return stage.build_trainer(setup.distributed, setup.recipe.seed), stage.prompts


def read_metrics(run, name):
    """A stage's metrics.jsonl, without the timings."""
    lines = (Path(run) / name / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "seconds"} for line in lines]


def read_weights(run, name):
    return load_file(Path(run) / name / "model" / "model.safetensors")


def assert_same_weights(actual, expected):
    """Adam amplifies rounding where a gradient is near 0, as a key bias's is. So a few weights may differ, but each
    by under half of one step at the tests' lowest learning rate. NaN matches nothing.
    """
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-4)
    differences = torch.cat([(actual[name] - expected[name]).flatten() for name in expected])
    assert (differences.abs() > 2e-5).float().mean() < 0.005


def assert_same_training(one, other, stages=("sft", "reward", "ppo")):
    for name in stages:
        for line, other_line in zip(read_metrics(one, name), read_metrics(other, name), strict=True):
            # A loss on differences is blind to a common shift, so only rounding steers it, and Adam amplifies that.
            line.pop("score_shift", None), other_line.pop("score_shift", None)
            assert line == pytest.approx(other_line, rel=2e-3, abs=2e-4), name
        assert_same_weights(read_weights(one, name), read_weights(other, name))


def invoke_cli(command, recipe, *arguments):
    path = Path(recipe["output_dir"]).parent / "recipe.yaml"
    path.write_text(json.dumps(recipe))
    return CliRunner().invoke(app, [command, str(path), *arguments], catch_exceptions=False)


def find_free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@contextmanager
def serve_with_transformers(model):
    """Yields the address of its OpenAI-compatible API."""
    port = find_free_port()
    script = Path(sys.executable).with_name("transformers")
    server = ForkedProcess(script, "serve", model, "--host=127.0.0.1", f"--port={port}", "--device=cpu")
    try:
        for _ in range(600):
            assert server.poll() is None, server.read_output()
            try:
                httpx2.get(f"http://127.0.0.1:{port}/health")
                break
            except httpx2.HTTPError:
                time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
