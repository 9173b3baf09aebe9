"""From a text's summed features to its score and p-value."""

from dataclasses import dataclass

import torch
from torch import Tensor

MIN_MARGIN, MAX_MARGIN = 1.06, 2.0


def z_scores(total: Tensor, matrices: Tensor) -> Tensor:
    """⟨K, Φ⟩ / ‖Φ‖, under one key matrix or under each of (keys, context, output)."""
    return (matrices * total).sum((-2, -1)) / total.norm().clamp(min=1e-12)


def margins(output_sums: Tensor, energies: Tensor | float, num_tokens: Tensor) -> Tensor:
    """What a score is divided by before it is read as a normal deviate.

    A score is N(0, 1) over keys, but an owner has one key, and texts of one kind lean the same way under it. The lean
    grows with a text's length and with how much its tokens resemble each other, as they do in code, templates and
    languages that the backbone hardly knows.
    """
    between_tokens = output_sums.double().square().sum(-1) - energies
    sameness = between_tokens / (output_sums.shape[-1] * (num_tokens - 1).clamp(min=1))
    return (0.98 + 0.08 * sameness).clamp(MIN_MARGIN, MAX_MARGIN)


def tail_probability(scores: Tensor, margin: Tensor | float) -> Tensor:
    return torch.special.log_ndtr(-scores.double() / margin).exp()


@dataclass
class Tally:
    """All that a text contributes to a verdict. None of it depends on the key, beyond the gate's few weights."""

    total: Tensor  # (context, output): Φ
    output_sum: Tensor  # (output,): of out(token) over the scored tokens
    output_energy: float = 0.0
    num_tokens: int = 0

    def add(self, total: Tensor, outputs: Tensor) -> None:
        self.total = self.total + total
        self.output_sum = self.output_sum + outputs.sum(0)
        self.output_energy += outputs.square().sum().item()
        self.num_tokens += len(outputs)

    @property
    def margin(self) -> float:
        return margins(self.output_sum, self.output_energy, self.output_sum.new_tensor(self.num_tokens)).item()

    def scores(self, matrices: Tensor) -> Tensor:
        return z_scores(self.total, matrices)

    def p_values(self, scores: Tensor) -> Tensor:
        return tail_probability(scores, self.margin)
