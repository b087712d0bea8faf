"""The device and the processes of a run, and the collectives between them."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cached_property, partial
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env
from torch.distributed.device_mesh import DeviceMesh

from pipeline.config.schema import CommonSettings
from pipeline.data.batching import Item, SequenceShape, map_batches
from pipeline.distributed.heartbeat import RANK_LOST_MESSAGE, run_heartbeat
from pipeline.distributed.launcher import read_launch_settings
from pipeline.models.precision import ComputeSettings
from pipeline.utils.errors import UserError, get_first_line
from pipeline.utils.memory import MEMORY_ADVICE, is_out_of_memory, retry_on_oom

Result = TypeVar("Result")
BatchFunction = Callable[[list[Item]], Sequence[Result]]

COLLECTIVE_TIMEOUT = timedelta(days=7)  # Effectively disabled: the heartbeat detects a dead rank.


def get_default_token_budget(device: torch.device) -> int:
    return 4096 if device.type == "cuda" else 1024


def _destroy_process_group() -> None:
    """A communication thread that outlives the interpreter would abort the process after a successful run."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


class DistributedContext:
    """Every rank holds the same data and makes the same decisions. Only forward and backward passes are sharded."""

    def __init__(self, settings: CommonSettings | None = None, checkpointing: bool = False) -> None:
        settings = settings or CommonSettings()
        self.launch = read_launch_settings()
        state = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU"), timeout=COLLECTIVE_TIMEOUT)
        self.device: torch.device = state.device
        self.process_count: int = state.num_processes
        self.rank: int = state.process_index
        self.is_main = self.rank == 0
        if int(os.environ.get("WORLD_SIZE", self.process_count)) != self.process_count:
            # Without a process group, every process would train its own model.
            raise UserError("WORLD_SIZE is above 1, but no GPU was found. To use CPUs, set ACCELERATE_USE_CPU=true.")
        if self.process_count > 1:
            atexit.register(_destroy_process_group)
        elif self.launch.is_sharded:
            raise UserError("The launcher enables FSDP, which is not supported on one process.")
        precision = self.launch.precision if settings.precision == "auto" else settings.precision
        checkpointing = checkpointing or self.launch.activation_checkpointing
        self.compute = ComputeSettings(self.device, precision, checkpointing, bool(settings.fast_kernels))
        self.token_budget = settings.micro_batch_tokens or get_default_token_budget(self.device)

    @cached_property
    def mesh(self) -> DeviceMesh:
        """The FSDP mesh, on its own process group.

        torch caches a mesh until exit, which keeps the threads of its group alive. So it must not use the default
        group, which runs the last collective.
        """
        return DeviceMesh.from_group(torch.distributed.new_group(timeout=COLLECTIVE_TIMEOUT), self.device.type)

    @contextmanager
    def handle_failures(self) -> Iterator[None]:
        """Run the heartbeat, and convert a lost rank or an unrecoverable out-of-memory error to a `UserError`."""
        try:
            with run_heartbeat() if self.process_count > 1 else nullcontext():
                yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise UserError(f"Out of memory. {MEMORY_ADVICE}") from error
            if isinstance(error, torch.distributed.DistError) or "/gloo/" in str(error):
                raise UserError(f"{RANK_LOST_MESSAGE} ({get_first_line(error)})") from error
            raise

    def shard_items(self, items: Sequence[Item]) -> list[Item]:
        """Return this rank's round-robin shard of `items`, which may be empty."""
        return list(items[self.rank :: self.process_count])

    def gather_objects(self, value: Result) -> list[Result]:
        """Return every rank's `value`, in rank order."""
        return list(gather_object([value]))

    def run_on_all(self, function: Callable[[], Result]) -> list[Result]:
        """Return every rank's result. A `UserError` or `OSError` on one rank is raised on all."""
        outcome: Result | Exception
        try:
            outcome = function()
        except (UserError, OSError) as error:
            outcome = error
        results = []
        for rank_outcome in self.gather_objects(outcome):
            if isinstance(rank_outcome, Exception):
                raise rank_outcome
            results.append(rank_outcome)
        return results

    def run_on_main(self, function: Callable[[], Result]) -> Result:
        """Run `function` on rank 0, and return its result or raise its error on every rank."""
        return self.run_on_all(lambda: [function()] if self.is_main else [])[0][0]

    def retry_on_oom(self, function: Callable[[int], Result]) -> Result:
        """Return `function(token_budget)`. An out-of-memory error lowers this rank's `token_budget` permanently."""
        result, self.token_budget = retry_on_oom(function, self.token_budget)
        return result

    def map_sharded(self, function: BatchFunction[Item, Result], items: Sequence[Item]) -> list[Result]:
        """Apply `function` to each rank's shard, and return all results in item order. They must be on the CPU."""
        shard = self.shard_items(items)
        results = self.run_on_all(lambda: function(shard) if shard else [])
        return [results[index % self.process_count][index // self.process_count] for index in range(len(items))]

    def map_batches(
        self, function: BatchFunction[Item, Result], items: Sequence[Item], shape: Callable[[Item], SequenceShape]
    ) -> list[Result]:
        """Like `map_sharded`, in micro-batches of at most `token_budget` tokens."""
        return self.map_sharded(lambda shard: self.retry_on_oom(partial(map_batches, function, shard, shape)), items)
