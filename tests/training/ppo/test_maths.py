"""PPO's arithmetic, against values worked out by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_watermark.training.ppo import maths
from trl_watermark.training.ppo.budget import INITIAL_BETA, choose_budget
from trl_watermark.training.rewards.models import Standardizer

T = torch.tensor


def test_reward_lands_on_the_last_real_token():
    mask = T([[True, True, False], [True, True, True]])
    assert maths.terminal_rewards(T([2.0, -1.0]), mask).tolist() == [[0, 2, 0], [0, 0, -1]]


def test_advantages_by_hand():
    # The errors are 0.9·0.2 − 0.5 = −0.32, 0.9·0.1 − 0.2 = −0.11 and 1 − 0.1 = 0.9, and γλ is 0.45.
    rewards, values, mask = T([[0.0, 0, 1, 0]]), T([[0.5, 0.2, 0.1, 7]]), T([[True, True, True, False]])
    advantages = maths.generalized_advantages(rewards, values, mask, gamma=0.9, lam=0.5)
    assert advantages[0].tolist() == pytest.approx([-0.18725, 0.295, 0.9, 0], abs=1e-6)


@given(st.lists(st.tuples(st.floats(-3, 3), st.floats(-3, 3)), min_size=1, max_size=8), st.integers(0, 4))
def test_at_lambda_one_advantages_are_returns_less_values_whatever_the_padding(steps, padding):
    rewards, values = (T([[*column, *[99.0] * padding]]) for column in zip(*steps, strict=True))
    mask = torch.arange(rewards.shape[1])[None] < len(steps)
    expected = [sum(reward for reward, _ in steps[t:]) - steps[t][1] for t in range(len(steps))] + [0] * padding
    assert maths.generalized_advantages(rewards, values, mask, 1, 1)[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_clipped_surrogate_by_hand():
    logprobs = T([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss = maths.clipped_policy_loss(logprobs, torch.zeros(4), T([2.0, -2, 2, -2]), cliprange=0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-2.4, 3.0, -1.0, 1.6])
    assert logprobs.grad.tolist() == pytest.approx([0, 3.0, -1.0, 0])


def test_clipped_value_loss_by_hand():
    loss = maths.clipped_value_loss(T([1.0, -1.0]), torch.zeros(2), torch.ones(2), cliprange=0.2)
    assert loss.tolist() == pytest.approx([0.32, 2.0])


def test_sampled_kl_by_hand():
    logprobs, reference = T([0.5]).log(), T([0.25]).log()
    assert maths.sampled_kl(logprobs, reference, "k1").item() == pytest.approx(math.log(2))
    assert maths.sampled_kl(logprobs, reference, "k3").item() == pytest.approx(math.log(2) - 0.5)


def test_whitening_ignores_padding():
    assert maths.whitened(T([[1.0, 2, 3, 99]]), T([[True, True, True, False]]))[0, :3].tolist() == pytest.approx(
        [-1, 0, 1]
    )


def test_exact_reward_gradient_is_the_mean_of_the_sampled_one():
    torch.manual_seed(0)
    logits, rewards = torch.randn(12, requires_grad=True), torch.randn(12)
    (exact,) = torch.autograd.grad(maths.expectation(logits.softmax(-1), rewards), logits)
    tokens = torch.multinomial(logits.softmax(-1), 400_000, replacement=True)
    logprobs = logits.log_softmax(-1)[tokens]
    surrogate = -maths.clipped_policy_loss(logprobs, logprobs.detach(), rewards[tokens], 0.2).mean()
    (sampled,) = torch.autograd.grad(surrogate, logits)
    assert exact.abs().max() > 0.05
    assert torch.allclose(exact, sampled, atol=0.003)


@pytest.mark.parametrize("mark", [0.0, 0.1, 0.5])
@pytest.mark.parametrize(("moved", "direction"), [(0.2, 1), (0.05, -1)])
def test_the_alignment_has_the_same_room_whatever_the_mark_costs(mark, moved, direction):
    budget, misfit = choose_budget(None, None, 0.12, has_pull=True), mark / 5
    budget.adapt(mark, misfit)
    resting = budget.resting_beta
    budget.adapt(mark + moved, misfit + moved)
    assert budget.beta == pytest.approx(resting * max(moved / 0.12, 0.6) ** 2.05)
    assert (budget.beta - resting) * direction > 0


@pytest.mark.parametrize("first", [0.0, 0.1, 0.4])
@pytest.mark.parametrize(("kl", "direction"), [(0.21, 1), (0.19, -1)])
def test_a_kl_budget_bounds_the_total(first, kl, direction):
    budget = choose_budget(None, 0.2, 0.12, has_pull=True)
    budget.adapt(first, 0)
    resting = budget.resting_beta
    budget.adapt(kl, 0)
    assert (budget.beta - resting) * direction > 0


@pytest.mark.parametrize(("kl_coef", "has_pull", "beta"), [(0.05, True, 0.05), (None, False, INITIAL_BETA)])
def test_beta_stays_if_it_is_fixed_or_has_nothing_to_restrain(kl_coef, has_pull, beta):
    budget = choose_budget(kl_coef, 0.2, 0.12, has_pull)
    budget.adapt(5, 5)
    assert budget.beta == beta


def test_rewards_keep_the_scale_of_the_first_ones():
    standardize = Standardizer()
    standardize(T([8.0, 12.0] * 32))
    assert standardize(T([14.0, 14.0])).tolist() == [2, 2]
