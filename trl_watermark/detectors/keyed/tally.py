"""From a text's summed features to its score and p-value."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

MIN_MARGIN, MAX_MARGIN = 1.06, 2.0
SLOTS_IN_PROSE, MARGIN_PER_SLOT = 0.04, 5.0


def z_scores(total: Tensor, matrices: Tensor) -> Tensor:
    """⟨K, Φ⟩ / ‖Φ‖, under one key matrix or under each of (keys, context, output)."""
    return (matrices * total).sum((-2, -1)) / total.norm().clamp(min=1e-12)


def margins(output_sums: Tensor, energies: Tensor | float, num_tokens: Tensor, least: float) -> Tensor:
    """What a score is divided by before it is read as a normal deviate.

    A score is N(0, 1) over keys, but an owner has one key, and texts of one kind lean the same way under it. The lean
    grows with a text's length and with how much its tokens resemble each other, as they do in code, templates and
    languages that the backbone hardly knows.
    """
    between_tokens = output_sums.cpu().double().square().sum(-1) - torch.as_tensor(energies).cpu()
    sameness = between_tokens / (output_sums.shape[-1] * (num_tokens.cpu() - 1).clamp(min=1))
    return (0.98 + 0.08 * sameness).clamp(least, MAX_MARGIN)


def template_margin(scored: Sequence[bool]) -> float:
    """The least margin for a text that keeps leaving a phrase that it repeats, as a template does at each slot.

    Texts from one template share most of their evidence, so a key that favours one favours them all.
    """
    slots = sum(is_scored and not was_scored for was_scored, is_scored in pairwise(scored)) - 1
    excess = max(slots / max(sum(scored), 1) - SLOTS_IN_PROSE, 0)
    return min(MIN_MARGIN + MARGIN_PER_SLOT * excess, MAX_MARGIN)


def tail_probability(scores: Tensor, margin: Tensor | float) -> Tensor:
    return torch.special.log_ndtr(-scores.cpu().double() / margin).exp()


@dataclass
class Tally:
    """All that a text contributes to a verdict. None of it depends on the key, beyond the few weights of `Trust`."""

    total: Tensor  # (context, output): Φ
    output_sum: Tensor  # (output,): of out(token) over the scored tokens
    output_energy: float = 0.0
    num_tokens: int = 0
    least_margin: float = MIN_MARGIN

    def add(self, total: Tensor, outputs: Tensor) -> None:
        self.total = self.total + total
        self.output_sum = self.output_sum + outputs.sum(0)
        self.output_energy += outputs.square().sum().item()
        self.num_tokens += len(outputs)

    @property
    def margin(self) -> float:
        count = self.output_sum.new_tensor(self.num_tokens)
        return margins(self.output_sum, self.output_energy, count, self.least_margin).item()

    def scores(self, matrices: Tensor) -> Tensor:
        return z_scores(self.total, matrices)

    def p_values(self, scores: Tensor) -> Tensor:
        return tail_probability(scores, self.margin)
