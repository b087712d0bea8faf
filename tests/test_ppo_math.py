"""The pure functions of PPO, against worked numbers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from pipeline.algorithms.advantages import (
    compute_explained_variance,
    compute_gae,
    compute_token_rewards,
    whiten_advantages,
)
from pipeline.algorithms.kl import estimate_kl_k3
from pipeline.algorithms.losses import compute_policy_loss, compute_value_loss
from pipeline.data.batching import build_length_mask
from pipeline.models.logprobs import compute_token_logprobs


@pytest.mark.parametrize("width", [3, 4, 9])
def test_the_score_lands_on_the_last_real_token_at_any_padding(width):
    mask = build_length_mask([3, width])
    padding = torch.where(mask, 0.0, 7.0)
    rewards = compute_token_rewards(tensor([1.0, 0.0]), padding, -padding, mask, kl_coef=0.1)
    advantages, _ = compute_gae(rewards, padding, mask, gamma=1.0, gae_lambda=0.95)
    assert advantages[0].tolist() == pytest.approx([0.9025, 0.95, 1] + [0] * (width - 3))


def test_a_reward_three_steps_ahead_is_discounted_three_times():
    _, returns = compute_gae(tensor([[0.0, 0, 0, 10]]), torch.zeros(1, 4), build_length_mask([4]), 0.9, 1.0)
    assert returns[0, 0].item() == pytest.approx(7.29)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.floats(0, 1), st.floats(0, 1))
def test_advantages_equal_the_papers_sum(lengths, gamma, gae_lambda):
    rewards, values = torch.randn(2, len(lengths), max(lengths), generator=torch.Generator().manual_seed(0))
    advantages, returns = compute_gae(rewards, values, build_length_mask(lengths), gamma, gae_lambda)
    for row, length in enumerate(lengths):
        value = [*values[row, :length].tolist(), 0]
        deltas = [rewards[row, t].item() + gamma * value[t + 1] - value[t] for t in range(length)]
        for t in range(length):
            expected = sum((gamma * gae_lambda) ** k * delta for k, delta in enumerate(deltas[t:]))
            assert (advantages[row, t], returns[row, t]) == pytest.approx((expected, expected + value[t]), abs=1e-4)


def test_the_penalty_as_a_reward_has_the_gradient_of_the_kl_divergence():
    logits = tensor([0.3, -1.0, 1.2], requires_grad=True)
    policy, reference = logits.log_softmax(0), tensor([0.5, 0.3, 0.2]).log()
    (true_gradient,) = torch.autograd.grad(-(policy.exp() * (policy - reference)).sum(), logits, retain_graph=True)

    def compute_policy_gradient(rewards):
        return torch.autograd.grad((policy.exp() * rewards.detach()).sum(), logits, retain_graph=True)[0]

    rewards = compute_token_rewards(
        torch.zeros(3), policy[:, None], reference[:, None], build_length_mask([1, 1, 1]), 1.0
    )[:, 0]
    torch.testing.assert_close(rewards, reference - policy)
    torch.testing.assert_close(compute_policy_gradient(rewards), true_gradient)
    assert not torch.allclose(compute_policy_gradient(-estimate_kl_k3(policy, reference)), true_gradient, atol=0.01)


def test_k3_averages_to_the_kl_divergence():
    p, q = tensor([0.7, 0.3]), tensor([0.4, 0.6])
    assert (p * estimate_kl_k3(p.log(), q.log())).sum().item() == pytest.approx(
        0.7 * math.log(1.75) + 0.3 * math.log(0.5)
    )


def test_the_policy_loss_clips_only_moves_that_already_gained():
    losses, clipped = compute_policy_loss(
        tensor([1.5, 1.5, 0.5, 0.5]).log(), torch.zeros(4), tensor([1.0, -1, 1, -1]), 0.2
    )
    assert losses.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])
    assert clipped.tolist() == [True, False, False, True]


def test_the_value_loss_takes_the_worse_of_clipped_and_plain():
    losses = compute_value_loss(tensor([1.0, -1.0, 0.1]), torch.zeros(3), torch.ones(3), 0.2)
    assert losses.tolist() == pytest.approx([0.32, 2.0, 0.405])


def test_whitening_ignores_padding_and_survives_equal_values():
    mask = build_length_mask([1, 2])
    expected = [-(1.5**0.5), 0, 0, 1.5**0.5]
    assert whiten_advantages(tensor([[1.0, 99], [2, 3]]), mask).flatten().tolist() == pytest.approx(expected)
    assert whiten_advantages(torch.ones(2, 2), mask).abs().max() == 0


def test_explained_variance():
    assert compute_explained_variance(tensor([0.5, 1.5]), tensor([0.0, 2.0])) == pytest.approx(0.75)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_chunked_logprobs_equal_log_softmax_gradients_included(temperature):
    torch.manual_seed(0)
    logits = torch.randn(50, 50_000, requires_grad=True)  # several chunks
    tokens, upstream = torch.randint(50_000, (50,)), torch.randn(50)
    plain = (logits / temperature).log_softmax(-1)[range(50), tokens]
    chunked = compute_token_logprobs(logits, tokens, temperature)
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(*(torch.autograd.grad(logprobs, logits, upstream)[0] for logprobs in (chunked, plain)))
