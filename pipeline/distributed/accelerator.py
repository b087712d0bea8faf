"""An `Accelerator` that is independent of any other in the process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import patch_environment

_SHARED_STATE_ATTRIBUTE = "_shared_state"


@contextmanager
def open_accelerator() -> Iterator[Accelerator]:
    """Yield an `Accelerator` on the device and process group of `PartialState`. Call `prepare` inside the block.

    Accelerate keeps its settings in class-level dicts, so a second `Accelerator` would reject the caller's
    `mixed_precision` and overwrite the caller's `gradient_accumulation_steps`. The dicts are replaced inside the
    block, and objects created there keep the replacements afterwards. The attribute that holds them is private: in a
    version of Accelerate without it, the settings stay shared.
    """
    state = PartialState()
    # `fully_shard` is applied directly, so Accelerate must choose DDP on any device, and no wrapper in one process.
    local_rank = state.local_process_index if state.use_distributed else -1
    with patch_environment(ACCELERATE_USE_FSDP="false", LOCAL_RANK=local_rank), ExitStack() as stack:
        for state_class in (PartialState, AcceleratorState, GradientState):
            if hasattr(state_class, _SHARED_STATE_ATTRIBUTE):
                shared_state = getattr(state_class, _SHARED_STATE_ATTRIBUTE)
                stack.callback(setattr, state_class, _SHARED_STATE_ATTRIBUTE, shared_state)
                setattr(state_class, _SHARED_STATE_ATTRIBUTE, {})
        # The synchronizing backward pass uses no model parameter, and bucket views avoid a copy of the gradients.
        ddp_kwargs = DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)
        # Each network has its own autocast, so mixed precision is disabled here.
        yield Accelerator(cpu=state.device.type == "cpu", mixed_precision="no", kwargs_handlers=[ddp_kwargs])
