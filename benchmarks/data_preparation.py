"""Time from a JSON Lines file of preference pairs to a reward model's token ids, in this library and in TRL.

    .venv/bin/python benchmarks/data_preparation.py --pairs 100000 --pairs 1000000

Each library runs in its own process, on every core, with a cold and then a warm cache. Times exclude imports and
loading the tokenizer. Memory is the peak anonymous memory of the process and its workers, with shared pages counted
once. Memory-mapped Arrow files are excluded, since the kernel can evict their pages. The benchmark requires Linux.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import psutil
import typer

MAX_LENGTH = 1024
_DATA_DIRECTORY = Path(__file__).parent.parent / "data"


def generate_pairs(pair_count: int) -> Iterator[dict[str, list[dict[str, str]]]]:
    """Yield conversations of 1 to 3 user turns, with words sampled at their frequencies in the bundled data."""
    words = [
        word
        for path in sorted(_DATA_DIRECTORY.glob("*/demonstrations.jsonl"))
        for line in path.read_text(encoding="utf-8").splitlines()
        for word in str(json.loads(line).get("completion", "")).split()
    ]
    rng = random.Random(0)

    def sample_turn(role: str) -> dict[str, str]:
        mean_word_count = 10 if role == "user" else 25
        word_count = 1 + int(rng.expovariate(1 / mean_word_count))
        return {"role": role, "content": " ".join(rng.choices(words, k=word_count))}

    for _ in range(pair_count):
        history = [sample_turn(role) for _ in range(rng.randrange(3)) for role in ("user", "assistant")]
        responses = {side: [sample_turn("assistant")] for side in ("chosen", "rejected")}
        yield {"prompt": [*history, sample_turn("user")], **responses}


def build_pipeline_workload(file: str, model: str) -> Callable[[], Sized]:
    """The data preparation of `rlhf reward`: reading, excluding test prompts, tokenizing and splitting."""
    from pipeline.config.loader import load_recipe
    from pipeline.data.corpus import Corpus
    from pipeline.data.examples import encode_rankings
    from pipeline.data.splits import split_table
    from pipeline.models.classifier import build_training_encoder

    sources = {"preferences": file, "test_prompts": [{"prompt": "In no pair, so that both sides tokenize them all."}]}
    data = load_recipe({"model": model, "data": sources}).data
    encoder = build_training_encoder(model, "chat", None)

    def prepare_data() -> Sized:
        rankings = encode_rankings(Corpus(data).preferences, encoder, MAX_LENGTH, file)
        split_table(rankings, data.held_out, data.max_held_out)
        return rankings

    return prepare_data


def build_trl_workload(file: str, model: str) -> Callable[[], Sized]:
    """The data preparation of `RewardTrainer`, without the model that its constructor loads."""
    import accelerate
    import datasets
    import transformers
    from trl import RewardConfig, RewardTrainer

    accelerate.PartialState()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    settings = RewardConfig(max_length=MAX_LENGTH, dataset_num_proc=os.cpu_count(), use_cpu=True, bf16=False)
    trainer = object.__new__(RewardTrainer)

    def prepare_data() -> Sized:
        dataset = datasets.load_dataset("json", data_files=file, split="train")
        return trainer._prepare_dataset(dataset, tokenizer, settings, "train")

    return prepare_data


WORKLOADS = {"pipeline": build_pipeline_workload, "trl": build_trl_workload}


def read_anonymous_bytes(process: psutil.Process) -> int:
    """Return the proportional set size of the anonymous pages of `process`, or 0 if it has exited."""
    match = re.search(r"Pss_Anon: +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
    return int(match[1]) * 1024 if match else 0


def measure_library(library: str, file: Path, model: str, cache_directory: Path) -> dict[str, float]:
    result_path = cache_directory / "result.json"
    log_path = cache_directory / "log"
    environment = os.environ | {
        "RLHF_CACHE": str(cache_directory / "pipeline"),
        "HF_DATASETS_CACHE": str(cache_directory / "trl"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    options = ["--model", model, "--file", str(file), "--library", library, "--result-path", str(result_path)]
    peak_bytes = 0
    with log_path.open("w") as log:
        process = psutil.Popen(
            [sys.executable, __file__, *options], env=environment, stdout=log, stderr=subprocess.STDOUT
        )
        while process.poll() is None:
            with suppress(psutil.Error, OSError):  # A worker exited while it was being measured.
                processes = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(map(read_anonymous_bytes, processes)))
            time.sleep(0.5)
    if process.returncode:
        sys.exit(log_path.read_text())
    return {**json.loads(result_path.read_text()), "gigabytes": peak_bytes / 1e9}


def compare_libraries(file: Path, model: str) -> None:
    seconds = {}
    for library in WORKLOADS:
        with tempfile.TemporaryDirectory() as cache_directory:
            for cache_state in ("cold", "warm"):
                metrics = measure_library(library, file, model, Path(cache_directory))
                seconds[library, cache_state] = metrics["seconds"]
                line = "{seconds:8.1f} s {gigabytes:5.2f} GB anonymous {kept:9,} pairs kept".format(**metrics)
                print(f"  {library:8} {cache_state} {line}", flush=True)
    print(f"  TRL takes {seconds['trl', 'cold'] / seconds['pipeline', 'cold']:.2f} times as long", flush=True)


def main(
    pairs: Annotated[list[int] | None, typer.Option(help="Number of synthetic pairs. Repeatable.")] = None,
    file: Annotated[Path | None, typer.Option(help="JSON Lines of pairs in TRL's conversational format.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    library: Annotated[str | None, typer.Option(hidden=True)] = None,
    result_path: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    if library and result_path:
        prepare_data = WORKLOADS[library](str(file), model)
        start_time = time.perf_counter()
        kept_count = len(prepare_data())
        result_path.write_text(json.dumps({"seconds": time.perf_counter() - start_time, "kept": kept_count}))
    elif file:
        compare_libraries(file.resolve(), model)
    else:
        for pair_count in pairs or [100_000]:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory) / "pairs.jsonl"
                with path.open("w") as output:
                    output.writelines(json.dumps(row) + "\n" for row in generate_pairs(pair_count))
                print(f"{pair_count:,} pairs, {path.stat().st_size / 1e6:.0f} MB", flush=True)
                compare_libraries(path, model)


if __name__ == "__main__":
    typer.run(main)
