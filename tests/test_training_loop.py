"""The training loop: micro-batch invariance, exact resume, trackers, the learning-rate schedule and batching."""

import itertools

import pytest
import torch
from helpers import assert_same_training, read_metrics, read_weights
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeline
from pipeline.data.batching import SequenceShape, get_epoch_batch, get_stream_batch, group_by_token_budget
from pipeline.training import loop

STAGES = ["sft", "reward", "ppo"]


@pytest.mark.slow
def test_updates_and_metrics_are_invariant_to_micro_batch_size(recipe, tmp_path):
    for budget in (1, 4096):
        for name in STAGES:
            getattr(pipeline, name)(recipe, {"micro_batch_tokens": budget, "output_dir": tmp_path / str(budget)})
    assert_same_training(tmp_path / "1", tmp_path / "4096")


@pytest.mark.parametrize(("lora", "precision"), [(None, "bf16"), (True, "fp32")])
@pytest.mark.slow
def test_resume_in_every_stage_is_exact(one_recipe, tmp_path, monkeypatch, capsys, lora, precision):
    for name in STAGES:
        one_recipe[name] |= {"max_steps": 5, "save_every": 2, "lora": lora}
    one_recipe["ppo"]["kl_target"] = 1
    one_recipe["precision"] = precision
    pipeline.run(one_recipe, {"output_dir": tmp_path / "uninterrupted"})

    compute_rate_factor = loop.compute_rate_factor
    should_interrupt = itertools.cycle([True, False])

    def interrupt_every_stage_once(step, steps):
        if step == 3 and next(should_interrupt):
            raise KeyboardInterrupt
        return compute_rate_factor(step, steps)

    monkeypatch.setattr(loop, "compute_rate_factor", interrupt_every_stage_once)
    for _ in STAGES:
        with pytest.raises(KeyboardInterrupt):
            pipeline.run(one_recipe)
    pipeline.run(one_recipe)
    assert capsys.readouterr().out.count("Resuming from step 2") == 3
    for name in STAGES:
        assert read_metrics(tmp_path / "run", name) == read_metrics(tmp_path / "uninterrupted", name)
        torch.testing.assert_close(
            read_weights(tmp_path / "run", name), read_weights(tmp_path / "uninterrupted", name), rtol=0, atol=0
        )


def test_tensorboard_mirrors_the_metrics_file(one_recipe, tmp_path):
    pipeline.sft(one_recipe, ["trackers=tensorboard"])
    events = EventAccumulator(str(tmp_path / "run" / "sft" / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(
        [line["loss"] for line in read_metrics(tmp_path / "run", "sft")]
    )


def test_learning_rate_warms_up_and_decays():
    assert [loop.compute_rate_factor(step, 40) for step in (0, 1, 20, 39)] == pytest.approx([0.5, 1, 0.55, 0.1])
    assert loop.compute_rate_factor(0, 1) == 1


def test_every_epoch_is_a_new_permutation():
    items = list(range(10))
    first_epoch = [item for step in range(3) for item in get_epoch_batch(items, 4, 0, step)]
    second_epoch = [item for step in range(3, 6) for item in get_epoch_batch(items, 4, 0, step)]
    assert sorted(first_epoch) == sorted(second_epoch) == items
    assert first_epoch != second_epoch
    assert sorted(get_stream_batch(items[:3], 9, 0, 0)) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 60)), max_size=30), st.integers(1, 300))
def test_micro_batches_cover_every_item_within_the_token_budget(shapes, budget):
    batches = group_by_token_budget(shapes, lambda shape: SequenceShape(*shape), budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(shapes)))
    for batch in batches:
        row_count = sum(shapes[index][0] for index in batch)
        max_length = max(shapes[index][1] for index in batch)
        assert len(batch) == 1 or row_count * max_length <= budget


def test_shared_prefix_counts_once_toward_the_token_budget():
    prefixes = [(1,) * 60, (2,) * 60]
    shapes = [SequenceShape(1, 100 - index, prefix) for index, prefix in enumerate(prefixes * 3)]
    assert group_by_token_budget(shapes, lambda shape: shape, 100 + 2 * 40) == [[0, 2, 4], [1, 3, 5]]
    # A row counts for at least a quarter of its length, because attention still reads the whole prefix.
    batches = group_by_token_budget([SequenceShape(1, 61, prefixes[0])] * 10, lambda shape: shape, 2 * 61)
    assert [len(batch) for batch in batches] == [5, 5]
