"""Checkpoints: one file per step, written atomically and loaded with `weights_only=True`."""

import errno
import pickle
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pipeline.utils.atomic_io import write_atomically
from pipeline.utils.logging import logger
from pipeline.utils.memory import is_out_of_memory

_FILE_PATTERN = f"step-{'[0-9]' * 8}.pt"


def save_checkpoint(directory: Path, step: int, state: Mapping[str, object], keep: int) -> None:
    """Write the checkpoint of `step`, and delete all but the newest `keep`."""
    target = directory / f"step-{step:08d}.pt"
    for staging_directory in directory.glob(f".{_FILE_PATTERN}.partial"):  # Left by a killed process.
        shutil.rmtree(staging_directory)
    # With a Python file object, a full disk raises an OSError that names the cause.
    with write_atomically(target) as path, path.open("wb") as file:
        torch.save({"step": step, **state}, file)
    # A checkpoint of a later step is corrupt, or training would have resumed from it.
    for path in sorted((path for path in directory.glob(_FILE_PATTERN) if path <= target), reverse=True)[keep:]:
        path.unlink()


def read_checkpoint(path: Path, mmap: bool = True) -> dict[str, Any] | None:
    """Return None if the file is corrupt. With `mmap`, tensors are loaded on first access."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums but does not verify them.
            checkpoint = archive.testzip() or torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (RuntimeError, EOFError, OSError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        # After a transient error the file may be intact, and retraining would overwrite it.
        if is_out_of_memory(error) or getattr(error, "errno", None) not in (None, errno.ENOENT, errno.EINVAL):
            raise
        return None
    return checkpoint if isinstance(checkpoint, dict) else None


def load_newest_checkpoint(directory: Path, mmap: bool) -> dict[str, Any] | None:
    """With `mmap`, ranks share one copy, and the file stays mapped while the optimizer holds its tensors."""
    for path in sorted(directory.glob(_FILE_PATTERN), reverse=True):
        if checkpoint := read_checkpoint(path, mmap):
            return checkpoint
        logger.warning(f"Skipping corrupt checkpoint {path}.")
    return None
