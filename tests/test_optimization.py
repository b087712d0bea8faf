"""The optimizer update against plain Adam on the full batch: in one process, under DDP and under FSDP."""

import copy
import gc
import math
import multiprocessing
import os
import socket
import weakref
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from helpers import find_free_port, read_metrics, read_weights
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

import pipeline
from pipeline import UserError
from pipeline.config.schema import CommonSettings
from pipeline.data.batching import SequenceShape
from pipeline.distributed import accelerator as accelerator_module
from pipeline.distributed.context import DistributedContext
from pipeline.training.fsdp import create_optimizer
from pipeline.training.optimization import LossTerm

LEARNING_RATE = 0.05
MAX_GRAD_NORM = 0.5
TOKENS_PER_ITEM = 8
NAN_ITEM = 19
RANK_COUNT = 3
# The items of each term of each update, by the block that the term trains.
UPDATES = [
    {"critic": range(5)},  # The policy has no gradient, as during `ppo.critic_warmup`.
    {"critic": range(2), "policy": range(13)},  # One rank has no critic items, and two have fewer micro-batches.
    {"policy": [3, NAN_ITEM]},
    {"policy": [7]},
    {"critic": range(4, 15), "policy": range(9, 11)},
]
CHECKPOINT_INDEX = 3


class Block(GradientCheckpointingLayer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)  # Three ranks get shards of 2, 2 and 0 rows.

    def forward(self, hidden):
        return self.linear(hidden).tanh()


def build_network(seed=0, sparse=True):
    torch.manual_seed(seed)
    return nn.ModuleDict(
        {"embedding": nn.Embedding(20, 4, sparse=sparse), "policy": Block(), "critic": Block(), "head": nn.Linear(4, 1)}
    )


def raise_out_of_memory(_gradient):
    raise torch.OutOfMemoryError


def compute_sums(network, block_name, items, max_items=math.inf):
    """With more than `max_items`, the backward pass runs out of memory after the blocks have their gradients."""
    embeddings = network["embedding"](torch.tensor(items))
    if len(items) > max_items:
        embeddings.register_hook(raise_out_of_memory)
    outputs = network["head"](network[block_name](embeddings)).squeeze(-1)
    targets = torch.tensor([math.nan if item == NAN_ITEM else item % 3 for item in items])
    return {"loss": (outputs - targets).square().sum(), f"{block_name}_output": outputs.sum()}


def train_with_plain_adam():
    """Return the metrics of each update, and the final state in the stored layout."""
    network = build_network(sparse=False)
    adam = torch.optim.Adam(network.parameters(), LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    history = []
    for update in UPDATES:
        means = {}
        for block_name, items in update.items():
            for name, total in compute_sums(network, block_name, list(items)).items():
                means[name] = means.get(name, 0) + total / len(items)
        for parameter in network.parameters():
            parameter.grad = torch.zeros_like(parameter)
        means["loss"].backward()
        means["grad_norm"] = nn.utils.clip_grad_norm_(network.parameters(), MAX_GRAD_NORM)
        if means["loss"].isfinite():
            adam.step()
        history.append({name: value.item() for name, value in means.items()})
    state = {"weights": dict(network.state_dict()), "optimizer": adam.state_dict()}
    return history, state | {"updates": len(UPDATES) - 1, "skipped_in_a_row": 0}


def build_optimizer(network):
    distributed = DistributedContext(CommonSettings(micro_batch_tokens=4 * TOKENS_PER_ITEM))
    optimizer = create_optimizer(distributed, network, MAX_GRAD_NORM)
    optimizer.set_learning_rate(LEARNING_RATE)
    return optimizer


def run_updates(optimizer, updates, max_items=math.inf):
    history = []
    for update in updates:
        terms = []
        for block_name, items in update.items():
            function = partial(compute_sums, optimizer.network, block_name, max_items=max_items)
            terms.append(LossTerm(items, function, lambda _: SequenceShape(1, TOKENS_PER_ITEM), len(items)))
        history.append(optimizer.run_update(*terms))
    return history


def resume_training(checkpoint):
    optimizer = build_optimizer(build_network(seed=1))
    optimizer.load_state_dict(copy.deepcopy(checkpoint))
    assert optimizer.skipped_in_a_row == 1
    run_updates(optimizer, UPDATES[CHECKPOINT_INDEX:])
    return copy.deepcopy(optimizer.state_dict())


def assert_same_state(actual, expected, **tolerances):
    actual, expected = copy.deepcopy((actual, expected))
    assert actual["optimizer"].pop("param_groups") == expected["optimizer"].pop("param_groups")
    assert list(actual["weights"]) == list(expected["weights"])
    torch.testing.assert_close(actual, expected, **tolerances)


def assert_matches_plain_adam(history, state):
    expected_history, expected_state = train_with_plain_adam()
    assert history == [pytest.approx(metrics, rel=1e-4, nan_ok=True) for metrics in expected_history]
    assert_same_state(state, expected_state)


def run_rank(rank, environment, directory):
    """The body of a forked rank. Rank 0 saves what it has computed."""
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    PartialState._reset_state()
    Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)  # The caller's settings must have no effect.
    optimizer = build_optimizer(build_network(seed=rank))  # All ranks must start from the weights of rank 0.
    max_items = 1 if rank == 1 and not optimizer.distributed.launch.is_sharded else 4  # FSDP does not retry.
    history = run_updates(optimizer, UPDATES[:CHECKPOINT_INDEX], max_items)
    assert optimizer.distributed.token_budget == max_items * TOKENS_PER_ITEM
    checkpoint = optimizer.distributed.gather_objects(copy.deepcopy(optimizer.state_dict()))[0]
    optimizer.distributed.token_budget = 4 * TOKENS_PER_ITEM
    history += run_updates(optimizer, UPDATES[CHECKPOINT_INDEX:])
    results = {
        "history": history,
        "checkpoint": checkpoint,
        "final": copy.deepcopy(optimizer.state_dict()),
        "resumed": resume_training(checkpoint),
        "resumed_from_one_process": resume_training(torch.load(directory / "checkpoint.pt")),
    }
    rank_weights = optimizer.distributed.gather_objects(results["final"]["weights"])
    torch.testing.assert_close(rank_weights[rank], rank_weights[0], rtol=0, atol=0)
    if rank == 0:
        torch.save(results, directory / "results.pt")

    references = [weakref.ref(optimizer.optimizer), weakref.ref(optimizer.network["head"].weight)]
    del optimizer
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    torch.distributed.barrier()


def run_ranks(directory, use_fsdp):
    environment = {
        "WORLD_SIZE": str(RANK_COUNT),
        "LOCAL_WORLD_SIZE": str(RANK_COUNT),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "OMP_NUM_THREADS": "1",
        "ACCELERATE_USE_CPU": "true",
        "ACCELERATE_USE_FSDP": str(use_fsdp),
    }
    context = multiprocessing.get_context("fork")  # A forked rank does not repeat the imports.
    processes = [context.Process(target=run_rank, args=(rank, environment, directory)) for rank in range(RANK_COUNT)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(timeout=120)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
    return torch.load(directory / "results.pt")


@pytest.mark.parametrize("max_items", [math.inf, 1])
def test_single_process_matches_plain_adam_with_and_without_oom(max_items):
    optimizer = build_optimizer(build_network())
    history = run_updates(optimizer, UPDATES, max_items)
    assert_matches_plain_adam(history, optimizer.state_dict())


@pytest.mark.parametrize("use_fsdp", [False, True], ids=["ddp_with_oom_on_one_rank", "fsdp"])
def test_three_ranks_match_plain_adam_and_resume_at_any_process_count(tmp_path, use_fsdp):
    optimizer = build_optimizer(build_network())
    run_updates(optimizer, UPDATES[:CHECKPOINT_INDEX])
    torch.save(optimizer.state_dict(), tmp_path / "checkpoint.pt")
    results = run_ranks(tmp_path, use_fsdp)
    assert_matches_plain_adam(results["history"], results["final"])
    assert_same_state(results["resumed"], results["final"], rtol=0, atol=0)
    assert_same_state(results["resumed_from_one_process"], results["final"])
    assert_same_state(resume_training(results["checkpoint"]), results["final"])


def test_resume_is_exact_when_the_parameter_order_changes():
    original = build_optimizer(build_network())
    run_updates(original, UPDATES[:2])
    reordered = build_optimizer(nn.ModuleDict(reversed(list(build_network(seed=1).items()))))
    reordered.load_state_dict(copy.deepcopy(original.state_dict()))
    for optimizer in (original, reordered):
        optimizer.max_grad_norm = math.inf  # The rounding of the gradient norm depends on the order.
        run_updates(optimizer, UPDATES[2:])
    torch.testing.assert_close(reordered.state_dict()["weights"], original.state_dict()["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"first": 1, "renamed": 1}, r"`renamed` is absent in the checkpoint and has shape \[1\] in the model"),
        ({"first": 1}, r"`second` has shape \[1\] in the checkpoint and is absent in the model"),
        ({"first": 1, "second": 3}, r"`second` has shape \[1\] in the checkpoint and has shape \[3\] in the model"),
    ],
)
def test_checkpoint_mismatch_error_names_the_parameter(sizes, message):
    saved = build_optimizer(nn.ParameterDict({"first": torch.zeros(1), "second": torch.zeros(1)}))
    optimizer = build_optimizer(nn.ParameterDict({name: torch.zeros(size) for name, size in sizes.items()}))
    with pytest.raises(UserError, match=message):
        optimizer.load_state_dict(saved.state_dict())


def test_prepared_objects_are_released_after_a_stage(one_recipe):
    pipeline.sft(one_recipe)
    assert not [value for value in gc.get_objects() if type(value) is torch.optim.Adam]


@pytest.fixture
def reset_accelerate():
    """Remove the settings of the test's own `Accelerator` from the process."""
    yield
    AcceleratorState._reset_state()
    GradientState._reset_state()


def assert_accelerator_keeps_its_settings(accelerator):
    """It must still autocast to bf16, divide the loss by 4, and step on every fourth micro-batch."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.5))
    assert model(torch.tensor([1.001], device=accelerator.device)).item() == 1
    weights = []
    for _ in range(4):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(1, device=accelerator.device)).sum())
            optimizer.step()
        weights.append(layer.weight.item())
    assert weights == [1, 1, 1, 0.5]


def test_training_is_independent_of_the_callers_accelerator(one_recipe, tmp_path, reset_accelerate):
    one_recipe["precision"] = "fp32"
    pipeline.sft(one_recipe, {"output_dir": tmp_path / "expected"})
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)
    assert_accelerator_keeps_its_settings(accelerator)

    accelerator.sync_gradients = False  # As in the middle of an accumulation, when a prepared optimizer does not step.
    pipeline.sft(one_recipe)
    assert read_metrics(tmp_path / "run", "sft") == read_metrics(tmp_path / "expected", "sft")
    expected_weights = read_weights(tmp_path / "expected", "sft")
    torch.testing.assert_close(read_weights(tmp_path / "run", "sft"), expected_weights, rtol=0, atol=0)
    assert not accelerator.sync_gradients
    assert_accelerator_keeps_its_settings(accelerator)


def test_training_falls_back_to_shared_accelerate_state(monkeypatch, reset_accelerate):
    monkeypatch.setattr(accelerator_module, "_SHARED_STATE_ATTRIBUTE", "_removed_attribute")
    optimizer = build_optimizer(build_network())
    history = run_updates(optimizer, UPDATES)
    assert_matches_plain_adam(history, optimizer.state_dict())
