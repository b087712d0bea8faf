"""Training and sampling throughput of this package and of its peer, on the same models, rows and lengths.

    .venv/bin/python -m benchmarks.training [WORKLOAD ...] [--demonstrations FILE] [--preferences FILE]

Each implementation runs in its own process, one at a time, and the peer runs once per setting. Only the steps are
timed. TRL 1.12, the last with PPO, is installed into a temporary directory.
"""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.processes import finish_job, run_job
from benchmarks.training.workloads import WORKLOADS, prepare_inputs


def measure_workload(name: str, directory: Path, library: str, settings: dict[str, object]) -> float:
    workload = WORKLOADS[name]
    job = {"name": name, "directory": directory, "library": library, "settings": settings}
    metrics = run_job("benchmarks.training", job, old_trl=library == "peer" and workload.kind == "ppo")
    label = " ".join([library, *(f"{key}={value}" for key, value in settings.items())])
    print(f"  {label:44} {metrics['rate']:8.2f} {workload.unit} per second {metrics['gigabytes']:6.1f} GB", flush=True)
    return float(metrics["rate"])


def execute_job(name: str, directory: str, library: str, settings: dict[str, object]) -> None:
    from benchmarks.training import peer, rlhf_pipeline

    workload = WORKLOADS[name]
    measure_rate = getattr(peer if library == "peer" else rlhf_pipeline, f"measure_{workload.kind}")
    finish_job(rate=measure_rate(workload, Path(directory), **settings))


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help=", ".join(WORKLOADS))] = None,
    demonstrations: Annotated[str | None, typer.Option(help="For SFT and prompts. Default: synthetic rows.")] = None,
    preferences: Annotated[str | None, typer.Option(help="For the reward model. Default: synthetic rows.")] = None,
    peer: Annotated[bool, typer.Option(help="Also run the peer.")] = True,
    job: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    if job:
        execute_job(**json.loads(job))
        return
    for name in workloads or [name for name, workload in WORKLOADS.items() if not workload.shape]:
        with tempfile.TemporaryDirectory() as directory_name:
            workload = WORKLOADS[name]
            directory = Path(directory_name)
            prepare_inputs(workload, directory, demonstrations, preferences)
            print(name, flush=True)
            rate = measure_workload(name, directory, "rlhf-pipeline", {})
            if peer and workload.peer_settings:
                peer_rate = max(
                    measure_workload(name, directory, "peer", settings) for settings in workload.peer_settings
                )
                print(f"  {rate / peer_rate:.2f} times the peer's fastest", flush=True)


typer.run(main)
