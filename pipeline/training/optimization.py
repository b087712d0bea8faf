"""The optimizer update. Its result does not depend on the micro-batch size or the number of processes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypedDict

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import StateDict

from pipeline.data.batching import Item, SequenceShape, group_by_token_budget
from pipeline.distributed.accelerator import open_accelerator
from pipeline.distributed.context import DistributedContext
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger

Metrics = dict[str, float]
LossSums = dict[str, Tensor]
"""Scalars summed over a micro-batch. The one named `loss` is minimized, and the others are logged."""
AdamStates = dict[str, dict[str, Tensor]]
"""Adam's `step`, `exp_avg` and `exp_avg_sq`, by parameter name."""

_MAX_CONSECUTIVE_SKIPS = 3


@dataclass(frozen=True)
class LossTerm(Generic[Item]):
    """One term of an update's loss: the sum of `compute_sums` over `items`, divided by `count`.

    Every rank passes the same `items` and `count`, so the term does not depend on how the items are sharded.
    """

    items: Sequence[Item]
    compute_sums: Callable[[list[Item]], LossSums]
    shape: Callable[[Item], SequenceShape]
    count: int


class OptimizerCheckpoint(TypedDict):
    """The stored layout, at any process count. Index `i` in `optimizer` refers to the `i`-th name in `weights`."""

    weights: dict[str, Tensor]
    optimizer: StateDict
    updates: int
    skipped_in_a_row: int


class _LossModule(nn.Module):
    """The module that DDP wraps: the parameters to synchronize, with a `forward` that runs any loss function."""

    def __init__(self, parameters: list[nn.Parameter], device: torch.device) -> None:
        super().__init__()
        self.replicated_parameters = nn.ParameterList(parameters)
        self.sync_trigger = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, compute_sums: Callable[[], LossSums] | None = None) -> LossSums:
        """Without `compute_sums`, return a loss whose backward pass only triggers DDP's all-reduce."""
        return compute_sums() if compute_sums else {"loss": self.sync_trigger.sum()}


class ModelOptimizer:
    """Adam with gradient accumulation, DDP and gradient clipping, through Accelerate.

    All micro-batches run under `no_sync`, so a rank may run any number of them, or restart after an out-of-memory
    error, independently of the others. Each update then ends with one synchronizing backward pass, which allocates no
    activations. This object owns its `Accelerator`, so everything that was prepared is released with it.
    """

    def __init__(self, distributed: DistributedContext, network: nn.Module, max_grad_norm: float) -> None:
        self.distributed = distributed
        self.network = network
        self.max_grad_norm = max_grad_norm
        self.update_count = 0
        self.skipped_in_a_row = 0
        self._parameters = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        # Gradients are dense and never None: sparse embedding gradients are added into them, and Adam counts a step
        # for a parameter that an update does not use.
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        replicated = [parameter for parameter in self._parameters.values() if not isinstance(parameter, DTensor)]
        sharded = [parameter for parameter in self._parameters.values() if isinstance(parameter, DTensor)]
        # Fused Adam cannot mix FSDP's DTensors with plain tensors in one group.
        groups = [{"params": group} for group in (replicated, sharded) if group]
        adam = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        self._needs_all_reduce = distributed.process_count > 1 and bool(replicated)
        with open_accelerator() as accelerator:
            self._accelerator = accelerator
            self._loss_module, self.optimizer = accelerator.prepare(_LossModule(replicated, distributed.device), adam)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def set_momentum(self, beta1: float) -> None:
        for group in self.optimizer.param_groups:
            group["betas"] = (beta1, group["betas"][1])

    def get_learning_rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Replace some of the trainable parameters, by name."""
        for name, weight in weights.items():
            self._parameters[name].detach().copy_(weight)

    def reset_adam_states(self) -> None:
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def run_update(self, *terms: LossTerm[Any]) -> Metrics:
        """Take one step on the sum of `terms`, and return their metrics. A non-finite update is skipped."""
        with self._accelerator.no_sync(self._loss_module):
            if self.distributed.launch.is_sharded:  # No retry: the other ranks are inside the pass's collectives.
                local_metrics = self._accumulate_gradients(terms, self.distributed.token_budget)
            else:
                local_metrics = self.distributed.retry_on_oom(partial(self._accumulate_gradients, terms))
        if self._needs_all_reduce:
            self._accelerator.backward(self._loss_module()["loss"])
        grad_norm = self._accelerator.clip_grad_norm_(self._parameters.values(), self.max_grad_norm)
        metrics: Metrics = defaultdict(float)
        for rank_metrics in self.distributed.gather_objects(local_metrics):
            for name, value in rank_metrics:
                metrics[name] += value
        metrics["grad_norm"] = grad_norm.item()
        if all(map(math.isfinite, metrics.values())):
            self.optimizer.step()
            self.update_count += 1
            self.skipped_in_a_row = 0
        else:
            self._record_skipped_update(metrics)
        return dict(metrics)

    def _accumulate_gradients(self, terms: Sequence[LossTerm[Item]], token_budget: int) -> list[tuple[str, float]]:
        """Compute this rank's gradients from zero, and return each micro-batch's contribution to each metric."""
        self._zero_gradients()
        names = []
        values = []
        for term in terms:
            for batch, weight in self._iterate_micro_batches(term, token_budget):
                sums = self._loss_module(partial(term.compute_sums, batch))
                # DDP and FSDP average over the ranks, and `weight` already divides by the global count.
                self._accelerator.backward(sums["loss"] * (weight * self.distributed.process_count))
                names += list(sums)
                values += [value.detach() * weight for value in sums.values()]
        return list(zip(names, torch.stack(values).tolist(), strict=True)) if values else []

    def _zero_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)

    def _iterate_micro_batches(self, term: LossTerm[Item], token_budget: int) -> Iterator[tuple[list[Item], float]]:
        """Yield this rank's micro-batches, each with the weight of its sums."""
        shard = self.distributed.shard_items(term.items)
        for indices in group_by_token_budget(shard, term.shape, token_budget):
            yield [shard[index] for index in indices], 1 / term.count

    def _record_skipped_update(self, metrics: Metrics) -> None:
        self.skipped_in_a_row += 1
        values = f"loss {metrics['loss']:.3g}, gradient norm {metrics['grad_norm']:.3g}"
        if self.skipped_in_a_row >= _MAX_CONSECUTIVE_SKIPS:
            raise self.build_divergence_error(f"Skipped {self.skipped_in_a_row} consecutive updates (last: {values}).")
        logger.warning(f"Skipped a non-finite update ({values}).")

    def build_divergence_error(self, symptom: str) -> UserError:
        if self.update_count:
            cause = f"Training diverged after {self.update_count} updates: lower `learning_rate`"
        else:
            cause = "No update has been applied, so the cause is in the starting model or the data: check those"
        return UserError(f"{symptom} {cause}, or set precision=fp32.")

    def state_dict(self) -> OptimizerCheckpoint:
        """Every rank must call this. Under FSDP, only rank 0 receives the optimizer state."""
        adam_state = self._index_adam_states(self._get_adam_states())
        weights = {name: self.network.get_parameter(name).detach() for name in self._parameters}
        return OptimizerCheckpoint(
            weights=weights, optimizer=adam_state, updates=self.update_count, skipped_in_a_row=self.skipped_in_a_row
        )

    def load_state_dict(self, state: OptimizerCheckpoint) -> None:
        """Restore weights and optimizer state by parameter name, whatever their order in `state`."""
        _check_parameters_match(state["weights"], self._parameters)
        names = list(state["weights"])
        adam_states = {names[index]: adam_state for index, adam_state in state["optimizer"]["state"].items()}
        self._load_adam_states(adam_states)
        self.load_weights(state["weights"])
        for group in self.optimizer.param_groups:
            group.update(state["optimizer"]["param_groups"][0], params=group["params"])
        self.update_count = state["updates"]
        self.skipped_in_a_row = state["skipped_in_a_row"]

    def _index_adam_states(self, adam_states: AdamStates) -> StateDict:
        """Return the state dict of a `torch.optim.Adam` that has all parameters in one group."""
        state = {index: adam_states[name] for index, name in enumerate(self._parameters) if name in adam_states}
        group = self.optimizer.param_groups[0] | {"params": list(range(len(self._parameters)))}
        return {"state": state, "param_groups": [group]}

    def _get_adam_states(self) -> AdamStates:
        states = self.optimizer.state
        return {name: states[parameter] for name, parameter in self._parameters.items() if parameter in states}

    def _load_adam_states(self, adam_states: AdamStates) -> None:
        self.optimizer.load_state_dict(self._index_adam_states(adam_states))


def _check_parameters_match(saved: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    def describe_shape(tensors: Mapping[str, Tensor], name: str) -> str:
        return f"has shape {list(tensors[name].shape)}" if name in tensors else "is absent"

    names = [name for name in {**expected, **saved} if describe_shape(saved, name) != describe_shape(expected, name)]
    if names:
        raise UserError(
            f"The checkpoint does not match the model's trainable parameters ({len(names)} differ): `{names[0]}` "
            f"{describe_shape(saved, names[0])} in the checkpoint and {describe_shape(expected, names[0])} in the "
            "model. Resume with the model and library versions that wrote it, or train the stage again with --restart."
        )
