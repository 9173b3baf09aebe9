"""How α divides the KL budget, and the β that keeps a run inside it."""

from dataclasses import dataclass

import numpy as np

INITIAL_BETA = 0.2
MIN_BETA, MAX_BETA = 0.005, 5.0
ADAPTATION_RATE = 0.05
# The mark's share of the budget, by α. It falls slowly at first, because alignment gains much from little KL. It never
# gets all: gradient noise takes some, and the mark costs more on text unlike the training prompts.
SHARES = {0: 0.82, 0.25: 0.725, 0.5: 0.7, 0.75: 0.426, 1: 0}


@dataclass
class KLBudget:
    """The coefficients of α·RM + (1−α)·D − β·KL.

    The best policy for the keyed detector adds `tilt` times each token's score to its logit.
    """

    alpha: float
    total: float
    fixed_beta: float | None
    beta: float = INITIAL_BETA
    resting_beta: float = INITIAL_BETA
    tilt: float = 0.0

    def __post_init__(self) -> None:
        if self.fixed_beta is not None:
            self.beta = self.fixed_beta

    @property
    def watermark_share(self) -> float:
        """Nats a token for the mark."""
        return self.total * float(np.interp(self.alpha, list(SHARES), list(SHARES.values())))

    def adapt(self, kl: float) -> None:
        """Move β after an update that measured `kl` nats a token."""
        if self.fixed_beta is not None or (self.alpha == 0 and self.tilt > 0):
            return
        reserved = self.watermark_share if self.tilt > 0 else 0
        used = min(max((kl - reserved) / (self.total - reserved), 0.6), 3.0)
        # β answers at once, and its resting value drifts. Drift alone lags behind Adam's momentum, and overshoots.
        self.resting_beta = min(max(self.resting_beta * used**ADAPTATION_RATE, MIN_BETA), MAX_BETA)
        self.beta = self.resting_beta * used**2
