"""PPO's arithmetic as pure functions. Tensors are (batch, response) unless noted, and masks are boolean."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values[mask].mean()


def whitened(values: Tensor, mask: Tensor) -> Tensor:
    real = values[mask]
    return (values - real.mean()) * (real.var(correction=int(len(real) > 1)) + 1e-8).rsqrt()


def terminal_rewards(scores: Tensor, mask: Tensor) -> Tensor:
    """Put each response's score, (batch,), on its last real token."""
    return torch.zeros_like(mask, dtype=scores.dtype).scatter(1, mask.sum(1, keepdim=True) - 1, scores[:, None])


def generalized_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE (Schulman et al., 2016). The value after a response's last token is zero."""
    values = values * mask
    next_values = torch.cat([values[:, 1:], torch.zeros_like(values[:, :1])], 1)
    errors = (rewards + gamma * next_values - values) * mask
    advantages = torch.zeros_like(errors)
    running = torch.zeros_like(errors[:, 0])
    for position in reversed(range(errors.shape[1])):
        running = errors[:, position] + gamma * lam * running
        advantages[:, position] = running
    return advantages


def clipped_policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cliprange: float) -> Tensor:
    """The negated clipped surrogate, for each token."""
    ratios = (logprobs - old_logprobs).exp()
    return torch.maximum(-advantages * ratios, -advantages * ratios.clamp(1 - cliprange, 1 + cliprange))


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """Half the squared error, for each token, with no credit for moving further than `cliprange`."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def expectation(probabilities: Tensor, values: Tensor) -> Tensor:
    """The mean over the next token, with no sampling noise: (..., vocabulary) to (...)."""
    return (probabilities * values).sum(-1)


def at_temperature(logprobs: Tensor, temperature: float) -> Tensor:
    """(..., vocabulary), from log-probabilities at a temperature of 1."""
    return logprobs if temperature == 1 else (logprobs / temperature).log_softmax(-1)


def sampled_kl(logprobs: Tensor, ref_logprobs: Tensor, estimator: str | None) -> Tensor:
    """KL(policy ‖ reference) from each sampled token, by Schulman's "k1" or "k3"."""
    difference = logprobs - ref_logprobs
    return difference if estimator == "k1" else (-difference).exp() - 1 + difference
