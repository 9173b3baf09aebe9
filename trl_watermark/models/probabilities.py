"""Log-probabilities and KL from hidden states, a few positions at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trl_watermark.models.batches import vocabulary_chunks
from trl_watermark.models.head import logits_of


def logprobs_of(model: PreTrainedModel, hidden: Tensor, temperature: float = 1.0) -> Tensor:
    logits = logits_of(model, hidden)
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


@torch.no_grad()
def token_logprobs(model: PreTrainedModel, hidden: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
    """The log-probability of each of `tokens`, (positions,), given the states that predict them."""
    chunks = vocabulary_chunks(len(hidden), hidden.device)
    return torch.cat([logprobs_of(model, hidden[r], temperature).gather(1, tokens[r, None])[:, 0] for r in chunks])


def kl_divergence(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """KL(first ‖ second) in nats over the whole vocabulary: (..., vocabulary) to (...)."""
    return (logprobs.exp() * (logprobs - other_logprobs)).sum(-1)


@torch.no_grad()
def mean_kl(model: PreTrainedModel, hidden: Tensor, reference: PreTrainedModel, reference_hidden: Tensor) -> float:
    """KL(model ‖ reference) in nats a position, from both models' (positions, hidden) states."""
    total = sum(
        kl_divergence(logprobs_of(model, hidden[rows]), logprobs_of(reference, reference_hidden[rows])).sum().item()
        for rows in vocabulary_chunks(len(hidden), hidden.device)
    )
    return total / len(hidden)


def solve_strength(cost: Callable[[float], float], target: float, start: float, tolerance: float = 0.1) -> float:
    """The strength at which `cost`, a KL that grows with its square or faster, meets `target`."""
    strength, power, last = start, 2.0, None
    for _ in range(16):  # A family that scales its logits down may need hundreds of times the start.
        found = max(cost(strength), 1e-9)
        if last is not None:  # Updates that feed each other multiply, and steps made for a square would never settle.
            power = min(max(math.log(found / last[1]) / math.log(strength / last[0]), 2), 8)
        last, correction = (strength, found), (target / found) ** (1 / power)
        strength *= min(correction, 2.0)
        if abs(correction - 1) < tolerance:
            break
    return strength
