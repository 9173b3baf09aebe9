"""Choosing the contexts under which a mark does a model the least harm, and outlasts edits."""

import math

import scipy.linalg
import torch
from torch import Tensor

RARE_FREQUENCY, LIKELY_PROBABILITY = 2e-5, 0.15
OPENING_TOKENS = 2
# Against 1 for the harm to names and facts.
ECHO_WEIGHT, OPENING_WEIGHT, DRIFT_WEIGHT = 3.0, 0.3, 1.0


class Stakes:
    """A mark's gain, three kinds of harm, and its loss to edits, as quadratic forms in a state's components."""

    def __init__(self, size: int, frequency: Tensor) -> None:
        """`frequency` is that of each token in the model's usual answers."""
        self.rareness = 1 / (1 + (frequency / RARE_FREQUENCY).square())
        self.forms = torch.zeros(5, size, size, dtype=torch.float64)
        self.totals = torch.full((5,), 1e-9, dtype=torch.float64)
        self.squared_risk = 0.0

    def add(self, components: Tensor, probabilities: Tensor, is_answer: bool) -> None:
        """One text: (positions, size) and (positions, vocabulary)."""
        squares = probabilities.square()
        choice = (1 - squares.sum(1)).clamp(min=0)
        # A likely rare word is usually a name or a fact, and the only right one.
        freedom = 1 / (1 + squares @ self.rareness.square() / LIKELY_PROBABILITY**2)
        gain, risk = choice * freedom, choice * (1 - freedom) ** 2
        # Where two positions have the same candidates and the same context, the mark picks one word twice.
        undecided = probabilities - squares
        echo = (undecided @ undecided.T).fill_diagonal_(0)
        # All answers begin in nearly one state, so a mark there would give them all one opening.
        opening = (torch.arange(len(choice), device=choice.device) < OPENING_TOKENS * is_answer).float()
        weights = torch.stack([gain.diag(), risk.diag(), echo, opening.diag()]).cpu().double()
        rows = components.cpu().double()
        self.forms[:-1] += rows.T @ weights @ rows
        self.totals[:-1] += weights.sum((1, 2))
        self.squared_risk += risk.square().sum().item()

    def add_drift(self, changes: Tensor) -> None:
        """(positions, size): how edits to the words before them moved the components."""
        rows = changes.cpu().double()
        self.forms[-1] += rows.T @ rows
        self.totals[-1] += len(rows)

    def least_harmful(self, count: int) -> Tensor:
        """(size, count): the mixtures of components that do the least harm for what they gain.

        Low-rank updates can follow these, since they are linear. They can't follow a switch.
        """
        gained, risked, echoed, opened, drifted = self.forms / self.totals[:, None, None]
        size = len(gained)
        # A few positions at risk say little about most directions, so leading components get the benefit of the doubt.
        doubt = torch.linspace(0, size * self.squared_risk / self.totals[1].item() ** 2, size).diag()
        harm = risked + doubt + ECHO_WEIGHT * echoed + OPENING_WEIGHT * opened + DRIFT_WEIGHT * drifted
        mixtures = torch.from_numpy(scipy.linalg.eigh(harm, gained + 1e-4 * torch.eye(size))[1][:, :count])
        return mixtures / math.sqrt(max(mixtures.shape[1], 1))
