"""Run each benchmark job in its own process, so that timings and peak memory are independent."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import cache
from typing import Any

_install_directory = tempfile.TemporaryDirectory()


@cache
def install_trl_with_ppo() -> str:
    """Return a directory with TRL 1.12, the last release with PPO. If `OLD_TRL` names one, nothing is installed."""
    if "OLD_TRL" in os.environ:
        return os.environ["OLD_TRL"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", _install_directory.name]
    subprocess.run([*command, "trl==1.12.0"], check=True, capture_output=True)
    return _install_directory.name


def run_job(module: str, job: Mapping[str, object], old_trl: bool = False) -> dict[str, Any]:
    """Run `python -m MODULE --job JOB`, and return the metrics that it passes to `finish_job`."""
    # Every job gets the transparent huge pages that `rlhf` enables, including the peer's.
    environment = {"HF_HUB_DISABLE_TELEMETRY": "1", "THP_MEM_ALLOC_ENABLE": "1"}
    if old_trl:
        paths = [install_trl_with_ppo(), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", module, "--job", json.dumps(job, default=str)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return json.loads(process.stdout.splitlines()[-1])


def finish_job(**metrics: object) -> None:
    """Print `metrics` as JSON, with the peak memory of the GPU, or of the process if there is no GPU."""
    import torch

    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak_rss
    print("\n" + json.dumps({**metrics, "gigabytes": peak_bytes / 1e9}))
