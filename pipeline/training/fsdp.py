"""FSDP2: the weights, gradients and optimizer state of each transformer block are sharded across ranks.

Parameters outside the blocks are replicated, and DDP synchronizes them. Between updates the blocks are unsharded, so
that each rank can generate and score its shard of a batch without collectives.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import fully_shard, share_comm_ctx
from torch.optim.optimizer import StateDict

from pipeline.data.batching import Item
from pipeline.distributed.context import DistributedContext
from pipeline.models.base import get_trainable_parameters
from pipeline.models.blocks import list_blocks
from pipeline.training.optimization import AdamStates, LossTerm, Metrics, ModelOptimizer
from pipeline.utils.errors import UserError


def create_optimizer(distributed: DistributedContext, network: nn.Module, max_grad_norm: float) -> ModelOptimizer:
    return (FSDPOptimizer if distributed.launch.is_sharded else ModelOptimizer)(distributed, network, max_grad_norm)


class FSDPOptimizer(ModelOptimizer):
    """Applies `fully_shard` directly, because Accelerate's FSDP takes one root model and is ignored on a CPU."""

    def __init__(self, distributed: DistributedContext, network: nn.Module, max_grad_norm: float) -> None:
        if any(not parameter.is_floating_point() for parameter in network.parameters()):
            raise UserError("QLoRA (`lora.four_bit`) is not supported under FSDP.")
        for weight in get_trainable_parameters(network).values():
            torch.distributed.broadcast(weight, src=0)  # Unlike DDP, FSDP does not synchronize the initial weights.
        self._blocks = list_blocks(network)
        for block in self._blocks:
            fully_shard(block, mesh=distributed.mesh, reshard_after_forward=False)
            block.set_force_sum_reduction_for_comms(True)  # Gloo has no averaging reduction.
            # Disable prefetching: it follows the order of earlier forward passes, which generation varies by rank.
            block.set_modules_to_backward_prefetch([block])
        share_comm_ctx(self._blocks)  # Otherwise each block keeps its unsharded gradient until the backward pass ends.
        super().__init__(distributed, network, max_grad_norm)
        self._unshard_blocks()

    def _unshard_blocks(self) -> None:
        for block in self._blocks:
            block.reshard()  # Drop any unsharded weights from before the update.
            block.set_reshard_after_forward(False)
            block.unshard()

    @contextmanager
    def _reshard_blocks(self) -> Iterator[None]:
        """Register the sharded parameters on the modules, and all-gather them again on exit."""
        for block in self._blocks:
            block.reshard()
            block.set_reshard_after_forward(self.distributed.launch.reshard_after_forward)
        yield
        self._unshard_blocks()

    def run_update(self, *terms: LossTerm[Any]) -> Metrics:
        with self._reshard_blocks():
            return super().run_update(*terms)

    def _zero_gradients(self) -> None:
        """`zero_grad` would pass DTensors and plain tensors to one foreach call, which is an error."""
        for parameter in self._parameters.values():
            assert parameter.grad is not None
            parameter.grad.zero_()

    def _iterate_micro_batches(self, term: LossTerm[Item], token_budget: int) -> Iterator[tuple[list[Item], float]]:
        """Every pass runs collectives, so a rank with fewer micro-batches repeats an item with weight 0."""
        batches = list(super()._iterate_micro_batches(term, token_budget))
        for index in range(max(self.distributed.gather_objects(len(batches)))):
            yield batches[index] if index < len(batches) else ([term.items[0]], 0.0)

    def _get_adam_states(self) -> AdamStates:
        options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
        with self._reshard_blocks():
            state: StateDict = dcp.get_optimizer_state_dict(self.network, self.optimizer, options=options)
        return state.get("state", {})

    def _load_adam_states(self, adam_states: AdamStates) -> None:
        if not adam_states:
            return
        options = dcp.StateDictOptions(full_state_dict=True, strict=False)
        with self._reshard_blocks():
            self.optimizer.step()  # Allocates the sharded state that is loaded into.
            state: StateDict = {"state": adam_states, "param_groups": [{"params": list(self._parameters)}]}
            dcp.set_optimizer_state_dict(self.network, self.optimizer, state, options=options)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        options = dcp.StateDictOptions(full_state_dict=True, strict=False)
        with self._reshard_blocks():
            dcp.set_model_state_dict(self.network, dict(weights), options=options)
