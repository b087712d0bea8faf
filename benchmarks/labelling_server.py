"""Durability and latency of the annotation server, with 20 clients on loopback.

    .venv/bin/python benchmarks/labelling_server.py

The server is `rlhf annotate` on a file of responses. Like the page, a client retries a label until it is acknowledged.
Durability is whether a SIGKILL loses or duplicates a label. Latency is from sending a request to reading the next task.
"""

import http.client
import json
import random
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import quantiles

import typer

from pipeline.annotation.queue import PageView
from pipeline.data.label_store import LabelStore
from pipeline.data.labels import AnnotationTask, Label
from pipeline.utils.atomic_io import write_jsonl

CLIENT_COUNT = 20


def build_task(index: int) -> AnnotationTask:
    sources = {f"Reply {side} to {index}. " * 20: "file" for side in "ab"}
    return AnnotationTask.from_responses(f"Question {index}. " * 10, sources)


def prepare_recipe(directory: Path, labeled_count: int, unlabeled_count: int) -> Path:
    with LabelStore(directory / "run" / "labels.db", create=True) as store, store.open_transaction():
        for index, task in enumerate(store.add_tasks(map(build_task, range(labeled_count)))):
            name = f"client {index % CLIENT_COUNT}"
            label = Label(id=str(index), task=task.id, via="page", annotator=name, ranks=[1, 2], display_order=[0, 1])
            store.add_label(label)
    tasks = map(build_task, range(labeled_count, labeled_count + unlabeled_count))
    write_jsonl(directory / "responses.jsonl", ({"prompt": task.prompt, "responses": task.responses} for task in tasks))
    (directory / "recipe.yaml").write_text("{model: unused, output_dir: run, data: {replies: responses.jsonl}}")
    return directory / "recipe.yaml"


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def run_server(recipe_path: Path, port: int) -> Iterator[None]:
    """Start the server, wait until it listens, and send it SIGKILL on exit."""
    command = [sys.executable, "-u", "-m", "pipeline", "annotate", str(recipe_path), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout or () if "http://" in line)
            yield
        finally:
            process.kill()


class Client:
    def __init__(self, index: int, port: int) -> None:
        self.name = f"client {index}"
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        self.acknowledged_ids: list[str] = []
        self.latencies: dict[str, list[float]] = {"next": [], "label": []}  # In seconds, by endpoint.
        self.retry_count = 0

    def post_request(self, endpoint: str, **fields: object) -> PageView:
        body = json.dumps({"annotator": self.name, **fields}).encode()
        while True:
            start_time = time.perf_counter()
            try:
                self.connection.request("POST", f"/api/{endpoint}", body, {"Content-Type": "application/json"})
                view = json.load(self.connection.getresponse())
            except (OSError, http.client.HTTPException):
                self.retry_count += 1
                self.connection.close()
                time.sleep(0.5)
            else:
                self.latencies[endpoint].append(time.perf_counter() - start_time)
                return view

    def label_tasks(self, task_count: int, mean_delay_seconds: float) -> None:
        for _ in range(task_count):
            task = self.post_request("next")["task"]
            label_id = uuid.uuid4().hex
            time.sleep(random.uniform(0, 2 * mean_delay_seconds))
            assert self.post_request("label", id=label_id, task=task["id"], ranks=[1, 2])["last_label_id"] == label_id
            self.acknowledged_ids.append(label_id)


def measure_durability(directory: Path, label_count: int) -> None:
    recipe_path = prepare_recipe(directory, 0, 2 * label_count)
    port = find_free_port()
    clients = [Client(index, port) for index in range(CLIENT_COUNT)]
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        with run_server(recipe_path, port):
            futures = [pool.submit(client.label_tasks, label_count // CLIENT_COUNT, 0) for client in clients]
            while sum(len(client.acknowledged_ids) for client in clients) < label_count // 2:
                if any(future.done() for future in futures):
                    break
                time.sleep(0.01)
        with run_server(recipe_path, port):
            for future in futures:
                future.result()
    with closing(sqlite3.connect(directory / "run" / "labels.db")) as database:
        rows = database.execute("SELECT id, task, labeller FROM labels WHERE withdrawn IS NULL").fetchall()
    acknowledged_ids = {label_id for client in clients for label_id in client.acknowledged_ids}
    lost_count = len(acknowledged_ids - {label_id for label_id, _, _ in rows})
    duplicate_count = len(rows) - len({(task_id, labeler) for _, task_id, labeler in rows})
    interrupted_count = sum(bool(client.retry_count) for client in clients)
    print(
        f"SIGKILL interrupted {interrupted_count} clients: {len(acknowledged_ids):,} labels acknowledged, "
        f"{len(rows):,} stored, {lost_count} lost, {duplicate_count} duplicated"
    )


def measure_latency(directory: Path, stored_count: int) -> None:
    recipe_path = prepare_recipe(directory, stored_count, 10_000)
    port = find_free_port()
    with run_server(recipe_path, port), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        for load, task_count, delay_seconds in (("1 label/s per client", 30, 1.0), ("no delay", 150, 0.0)):
            clients = [Client(index, port) for index in range(CLIENT_COUNT)]
            for future in [pool.submit(client.label_tasks, task_count, delay_seconds) for client in clients]:
                future.result()
            for endpoint in ("next", "label"):
                milliseconds = (1000 * latency for client in clients for latency in client.latencies[endpoint])
                percentiles = quantiles(milliseconds, n=100)
                print(
                    f"{stored_count:,} labels stored, {load}, /api/{endpoint}: "
                    f"median {percentiles[49]:.1f} ms, 95th percentile {percentiles[94]:.1f} ms"
                )


def main(labels: int = 10_000, stored: int = 100_000) -> None:
    for measure, label_count in ((measure_durability, labels), (measure_latency, stored)):
        with tempfile.TemporaryDirectory() as directory:
            measure(Path(directory), label_count)


if __name__ == "__main__":
    typer.run(main)
