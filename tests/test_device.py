"""The optimized paths on the selected device against stock fp32 on the CPU. `make gpu-check` runs them on CUDA."""

import os

import pytest
import torch
from helpers import CPU, read_metrics
from transformers import AutoModelForCausalLM

import pipeline
from pipeline.config.schema import CommonSettings
from pipeline.data.encoding import TokenSequence
from pipeline.distributed.context import DistributedContext
from pipeline.generation import cuda_graph
from pipeline.generation.continuous_batching import GenerationRequest
from pipeline.generation.sampler import sample_requests
from pipeline.models.causal_lm import CausalLM, CompletionBatch
from pipeline.models.loading import load_chat


def flatten_gradients(model):
    return torch.cat([parameter.grad.to_dense().cpu().flatten() for _, parameter in sorted(model.named_parameters())])


def test_the_requested_device_is_selected():
    assert DistributedContext().device.type == ("cpu" if os.environ["ACCELERATE_USE_CPU"] == "true" else "cuda")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.08)])
def test_sampling_scoring_and_gradients_match_the_stock_model(any_model, monkeypatch, precision, tolerance):
    policy = CausalLM(any_model, load_chat(any_model), DistributedContext(CommonSettings(precision=precision)).compute)
    policy.chat.stop_ids += range(4, 300, 9)
    capture_graph = cuda_graph.capture_graph
    graphs = []

    def record_graph(step):
        graphs.append(capture_graph(step))
        return graphs[-1]

    monkeypatch.setattr(cuda_graph, "capture_graph", record_graph)
    requests = [GenerationRequest(list(range(5, 6 + index * 7 % 20)), (0, index)) for index in range(12)]
    outputs = sample_requests(policy, requests, 20, 0.8, 32)
    assert any(graphs) == (policy.device.type == "cuda" and policy.max_packed_length >= 40)

    sequences = [
        TokenSequence.from_prompt_completion(request.prompt_ids, output.ids)
        for request, output in zip(requests, outputs, strict=True)
    ]
    stock = AutoModelForCausalLM.from_pretrained(any_model, dtype=torch.float32)
    batch = CompletionBatch.from_sequences(sequences, CPU)
    logits = stock(batch.inputs).logits[batch.loss_mask] / 0.8
    expected = logits.log_softmax(-1)[range(len(logits)), batch.targets]
    scored = policy(CompletionBatch.from_sequences(sequences, policy.device), 0.8)[0].cpu()
    sampled = torch.tensor([logprob for output in outputs for logprob in output.logprobs])
    torch.testing.assert_close(scored, expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(sampled, expected, atol=tolerance, rtol=0)
    (expected.sum() + scored.sum()).backward()
    expected_gradients = flatten_gradients(stock)
    assert (flatten_gradients(policy.model) - expected_gradients).norm() < tolerance * expected_gradients.norm()


@pytest.mark.parametrize("lora", [None, True, {"four_bit": True}])
@pytest.mark.slow
def test_a_bf16_run_trains_and_resumes(one_recipe, models, tmp_path, lora):
    one_recipe |= {"model": models["llama"], "precision": "bf16", "activation_checkpointing": True}
    for name in ("sft", "reward", "ppo"):
        one_recipe[name] |= {"lora": lora, "learning_rate": 1e-2 if name == "sft" else 1e-3}
    stages = pipeline.run(one_recipe)["stages"]
    assert stages["sft"]["held_out_loss"] < stages["sft"]["held_out_loss_before"]
    pipeline.ppo(one_recipe, ["ppo.max_steps=3"])
    first, _, third = read_metrics(tmp_path / "run", "ppo")
    assert abs(first["kl"]) < 1e-3 and third["optimizer_steps"] == 6
