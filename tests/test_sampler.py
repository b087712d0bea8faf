"""The sampler, with transformers' `generate` and the stock forward pass as oracles."""

import shutil
from collections import Counter

import pytest
import torch
from helpers import FP32, build_user_turn
from scipy.stats import chisquare
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoModelForCausalLM, GenerationConfig, MambaConfig

from pipeline import UserError
from pipeline.data.encoding import TokenSequence
from pipeline.generation import cuda_graph
from pipeline.generation.continuous_batching import ContinuousBatcher, GenerationRequest, sample_tokens
from pipeline.generation.sampler import sample_requests
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.loading import load_causal_lm, load_chat

PROMPTS = ["how", "how was the film and the book", "the play", "good and great and lovely and dull and bad"]


def load_policy_and_requests(directory, format="text"):
    policy = CausalLM(directory, load_chat(directory, format), FP32, frozen=True)
    prompts = [policy.chat.encode_prompt([build_user_turn(text)]) for text in PROMPTS]
    return policy, [GenerationRequest(prompt_ids, (0, index)) for index, prompt_ids in enumerate(prompts)]


def load_policy_and_ragged_requests(directory):
    """Prompts of 1 to 20 tokens, some with a shared prefix, and stop tokens that end completions at many lengths."""
    policy, _ = load_policy_and_requests(directory)
    policy.chat.stop_ids += range(4, 300, 9)
    prompts = [list(range(5 + index % 3, 6 + index % 3 + index * 7 % 20)) for index in range(14)]
    return policy, [GenerationRequest(prompt_ids, (0, index)) for index, prompt_ids in enumerate(prompts)]


def test_greedy_sampling_equals_generate(any_model):
    policy, requests = load_policy_and_requests(any_model)
    # The stop tokens are taken from the completions, so that rows finish at different steps.
    unstopped = sample_requests(policy, requests, 12, 0, 1024)
    policy.chat.stop_ids = [unstopped[0].ids[2], unstopped[2].ids[6]]
    outputs = sample_requests(policy, requests, 12, 0, 1024)
    assert len({len(output.ids) for output in outputs}) > 1

    stock = AutoModelForCausalLM.from_pretrained(any_model, dtype=torch.float32)
    options = {"do_sample": False, "max_new_tokens": 12, "eos_token_id": policy.chat.stop_ids}
    for request, output in zip(requests, outputs, strict=True):
        ids = torch.tensor([request.prompt_ids])
        expected = stock.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert output.ids == expected[0, ids.shape[1] :].tolist()


def test_a_saved_generation_config_is_ignored(model, tmp_path):
    directory = str(shutil.copytree(model, tmp_path / "model"))
    settings = GenerationConfig.from_pretrained(directory)
    settings.update(do_sample=True, top_k=1, repetition_penalty=5.0, temperature=0.1)
    settings.save_pretrained(directory)
    expected = sample_requests(*load_policy_and_requests(model), 12, 1.0, 1024)
    assert sample_requests(*load_policy_and_requests(directory), 12, 1.0, 1024) == expected


def test_token_frequencies_follow_the_scored_distribution(model):
    policy, (request, *_) = load_policy_and_requests(model)
    sample_count = 4000
    temperature = 0.7
    requests = [GenerationRequest(request.prompt_ids, (1, index)) for index in range(sample_count)]
    counts = Counter(output.ids[0] for output in sample_requests(policy, requests, 1, temperature, 4096))
    logits = policy.model(torch.tensor([request.prompt_ids])).logits[0, -1].double()
    expected, order = (sample_count * (logits / temperature).softmax(-1)).sort()
    observed = torch.tensor([counts[token] for token in order.tolist()])
    bins = [[part.sum().item() for part in frequencies.tensor_split(5)] for frequencies in (observed, expected)]
    assert chisquare(*bins).pvalue > 0.01


def test_a_completion_is_independent_of_its_batch(model):
    policy, requests = load_policy_and_requests(model)
    expected = [sample_requests(policy, [request], 12, 1.0, 1)[0] for request in requests]
    assert sample_requests(policy, requests, 12, 1.0, 1024) == expected


def test_sampled_logprobs_match_the_training_pass(any_model):
    policy, requests = load_policy_and_ragged_requests(any_model)
    for request, output in zip(requests, sample_requests(policy, requests, 20, 0.7, 24), strict=True):
        sequence = TokenSequence.from_prompt_completion(request.prompt_ids, output.ids)
        expected, _ = policy(CompletionBatch.from_sequences([sequence], policy.device), 0.7)
        assert output.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def capture_fx_graph(step):
    """Simulate a CUDA graph: it replays the operations on the same tensors, and reading a tensor's value raises."""
    step()
    return make_fx(step)()


@pytest.mark.parametrize("uses_graph", [False, True])
def test_continuous_batching_matches_the_dynamic_kv_cache(model, monkeypatch, uses_graph):
    policy, requests = load_policy_and_ragged_requests(model)
    monkeypatch.setattr(cuda_graph, "can_capture", lambda _: uses_graph)
    monkeypatch.setattr(cuda_graph, "capture_graph", capture_fx_graph)
    with torch.no_grad():
        outputs = dict(ContinuousBatcher(policy, 3, 40, 20, 1.0).generate_outputs(requests, 16))
    policy.max_packed_length = 0
    assert outputs == dict(enumerate(sample_requests(policy, requests, 20, 1.0, 1024)))
    assert {output.finished for output in outputs.values()} == {True, False}


def test_finished_rows_are_evicted_from_the_batch(model):
    policy, requests = load_policy_and_requests(model, "chat")
    policy.chat.stop_ids += range(4, 300, 3)
    row_counts = []
    head = policy.model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: row_counts.append(logits.shape[:2].numel()))
    lengths = [len(output.ids) for output in sample_requests(policy, requests, 20, 1.0, 1024)]
    assert len(set(lengths)) > 1
    assert sum(row_counts) == sum(lengths)


def test_a_model_without_attention_is_rejected(tmp_path):
    MambaConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="no attention layers"):
        load_causal_lm(str(tmp_path))


def test_a_token_with_zero_probability_is_never_sampled():
    logits = torch.tensor([[-torch.inf, 0.0, 0.0, -torch.inf]] * 2)
    assert sample_tokens(logits, torch.tensor([[0.0], [1 - 2**-24]]), 1.0)[0].tolist() == [[1], [2]]
