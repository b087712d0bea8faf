"""Packed batches against each sequence alone in stock transformers, including gradients."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from helpers import CPU, FP32
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.encoding import TokenSequence
from pipeline.models import attention
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.classifier import SequenceClassifier, build_training_encoder, load_with_scalar_head
from pipeline.models.kernels import linear
from pipeline.models.loading import load_chat
from pipeline.models.packing import PackedBatch, enable_packing

MAX_PACKED_LENGTHS = dict.fromkeys([*tiny.SHAPES, "qwen3", "phi3"], math.inf) | {
    "mistral": 6,
    "gemma2": 0,
    "lfm2": 0,
    "bloom": 0,
}
SHORT = [([5, 6, 7], [8, 9]), ([5, 6, 7], [8, 10, 11]), ([5, 12], [13]), ([14], [15, 16]), ([5, 6, 7], [8, 9])]
LONG = [*SHORT, ([5, 6, 7], list(range(20, 40)))]


@pytest.fixture
def optimized_model(any_model, monkeypatch):
    """Force the code paths of full-size models: chunked weights, oneDNN and unfused attention."""
    monkeypatch.setattr(linear, "_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(linear, "_MIN_ONEDNN_ELEMENTS", 1)
    monkeypatch.setattr(attention, "should_unfuse", lambda query: query.shape[2] < 10)
    return any_model


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=8))
def test_every_distinct_prefix_is_packed_as_one_token(rows):
    packed = PackedBatch.from_rows(rows, CPU)
    assert packed.ids.shape[1] == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    for row, indices in zip(rows, packed.unpack_indices, strict=True):
        assert packed.ids[0, indices[: len(row)]].tolist() == row
        assert packed.positions[0, indices[: len(row)]].tolist() == list(range(len(row)))
    assert packed.unpack_indices.flatten()[packed.pack_indices].tolist() == list(range(len(packed.pack_indices)))


def assert_outputs_and_gradients_close(actual, model, expected, stock):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    for outputs in (actual, expected):
        (outputs * torch.arange(1, len(outputs) + 1)).mean().backward()
    gradients = {name: parameter.grad.to_dense() for name, parameter in model.named_parameters()}
    expected_gradients = {name: parameter.grad for name, parameter in stock.named_parameters()}
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("rows", [SHORT, LONG])
def test_packed_logprobs_match_the_stock_model(optimized_model, rows):
    policy = CausalLM(optimized_model, load_chat(optimized_model), FP32)
    assert policy.max_packed_length == MAX_PACKED_LENGTHS[Path(optimized_model).name]
    actual, _ = policy(
        CompletionBatch.from_sequences([TokenSequence.from_prompt_completion(*row) for row in rows], CPU)
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(optimized_model, dtype=torch.float32)
    expected = [
        stock(torch.tensor([prompt + completion]))
        .logits[0, len(prompt) - 1 : -1]
        .log_softmax(-1)[range(len(completion)), completion]
        for prompt, completion in rows
    ]
    assert_outputs_and_gradients_close(actual, policy.model, torch.cat(expected), stock)


@pytest.mark.parametrize("rows", [SHORT, LONG])
def test_packed_scores_match_the_stock_classifier(optimized_model, rows):
    if optimized_model.endswith("lfm2"):
        pytest.skip("transformers has no sequence classifier for this architecture")
    encoder = build_training_encoder(optimized_model, "chat", None)
    model, stock = (load_with_scalar_head(optimized_model, encoder.tokenizer)[0] for _ in range(2))
    stock.score.weight.data = model.score.weight.data.normal_().clone()
    inputs = [{"input_ids": prompt + completion} for prompt, completion in rows]
    inputs.append({"input_ids": [5, 6, model.config.pad_token_id]})
    actual = SequenceClassifier(lambda: (model, ()), encoder, FP32)(inputs)[:, 0]
    expected = torch.cat([stock(torch.tensor([encoded["input_ids"]])).logits[0] for encoded in inputs])
    assert_outputs_and_gradients_close(actual, model, expected, stock)


def test_packing_is_disabled_unless_the_attention_implementation_is_known_to_be_sdpa(models):
    eager = transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"], attn_implementation="eager")
    assert enable_packing(eager) == 0
    assert eager(torch.tensor([[5, 6]]), output_attentions=True).attentions[0].shape == (1, 2, 2, 2)
    assert enable_packing(SimpleNamespace(config=SimpleNamespace())) == 0
