"""CUDA graphs, which replace the hundreds of kernel launches of a small model's decoding step with one."""

import warnings
from collections.abc import Callable
from functools import cache

import torch

from pipeline.models.base import BaseNetwork


def can_capture(network: BaseNetwork) -> bool:
    """False under FSDP, whose hooks wait on other streams."""
    return network.device.type == "cuda" and not any(hasattr(module, "unshard") for module in network.modules())


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """One stream per process, because cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream()


def _run_without_sync(step: Callable[[], None]) -> None:
    """Run `step`, raising RuntimeError if it synchronizes with the host."""
    mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def capture_graph(step: Callable[[], None]) -> Callable[[], None] | None:
    """Run `step` once as a warm-up, and return a function that replays it on the same tensors.

    Returns None if `step` synchronizes with the host, as MoE routing can, because a graph cannot replay that.
    """
    stream = _get_capture_stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    # Autocast's cache would keep tensors from the graph's memory pool.
    uncached = torch.autocast("cuda", torch.bfloat16, torch.is_autocast_enabled("cuda"), cache_enabled=False)
    try:
        with torch.cuda.stream(stream), uncached:
            _run_without_sync(step)
            # The error mode is thread-local because other threads may be using the device.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                step()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # An error that is unrelated to capture is raised again by the eager step.
        return None
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    return graph.replay
