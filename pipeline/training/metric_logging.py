"""A stage's metrics.jsonl, and the experiment trackers that mirror it."""

import math
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from pipeline.artifacts.run_directory import METRICS_FILE
from pipeline.utils.atomic_io import dump_jsonl
from pipeline.utils.errors import UserError


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise UserError(f"`trackers` includes {name}, which is not installed: pip install {name}")


class MetricsLogger:
    """For rank 0 only. The file is truncated to `keep_bytes`, which drops the steps that a resumed run repeats."""

    def __init__(self, directory: Path, trackers: Sequence[str], keep_bytes: int) -> None:
        self._file = (directory / METRICS_FILE).open("ab")
        self._file.truncate(min(keep_bytes, self._file.tell()))
        self._file.seek(0, os.SEEK_END)
        options = {
            "tensorboard": {"run_name": "tensorboard", "logging_dir": directory},
            "wandb": {"run_name": "rlhf-pipeline", "name": "/".join(directory.parts[-2:]), "dir": directory},
        }
        self._trackers = [LOGGER_TYPE_TO_CLASS[name](**options[name]) for name in trackers]
        for tracker in self._trackers:
            tracker.start()

    @property
    def size(self) -> int:
        """The file size in bytes, after an fsync so that a checkpoint can record it."""
        os.fsync(self._file.fileno())
        return self._file.tell()

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        """Non-finite values are written as null, because JSON cannot represent them."""
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        dump_jsonl(self._file, [{"step": step, **values}])
        self._file.flush()
        for tracker in self._trackers:
            tracker.log(metrics, step=step)

    def close(self) -> None:
        self._file.close()
        for tracker in self._trackers:
            tracker.finish()
