"""The β that holds the alignment to its room. A trainer chooses one rule when it is built."""

from dataclasses import dataclass
from typing import Any

INITIAL_BETA = 0.2
MIN_BETA, MAX_BETA = 0.005, 5.0
ADAPTATION_RATE = 0.05
NOISE = 0.02  # Nats a token that gradient steps cost even with no alignment to pursue.
LEAST_ROOM = 0.1  # Of a total, where the mark costs more on the rollouts than it did on other texts.


@dataclass
class KLBudget:
    """β, in α·RM + (1−α)·D − β·KL. This one is fixed."""

    beta: float

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in state.keys() & vars(self).keys() - {"limit"}})

    def adapt(self, kl: float, kl_from_mark: float) -> None:
        """Move β after an update, given nats a token from the starting model and from the mark's best policy."""


@dataclass
class Room(KLBudget):
    """β lets the policy move `limit` away from the marked model, however strong the mark."""

    limit: float
    resting_beta: float = INITIAL_BETA
    spent: float | None = None  # The KL that isn't the alignment's: it was there at the first update.

    def adapt(self, kl: float, kl_from_mark: float) -> None:
        self.spent = kl_from_mark if self.spent is None else min(self.spent, kl_from_mark)
        self._follow((kl_from_mark - self.spent) / self.limit)

    def _follow(self, used: float) -> None:
        used = min(max(used, 0.6), 3.0)
        # β answers at once, and its resting value drifts. Drift alone lags behind Adam's momentum, and overshoots.
        self.resting_beta = min(max(self.resting_beta * used**ADAPTATION_RATE, MIN_BETA), MAX_BETA)
        self.beta = self.resting_beta * used**2


@dataclass
class Total(Room):
    """β holds the mark and the alignment together to `limit`."""

    def adapt(self, kl: float, kl_from_mark: float) -> None:
        self.spent = min(kl, (1 - LEAST_ROOM) * self.limit) if self.spent is None else self.spent
        self._follow((kl - self.spent) / (self.limit - self.spent))


def choose_budget(kl_coef: float | None, kl_budget: float | None, alignment_kl: float, has_pull: bool) -> KLBudget:
    """`has_pull` is whether any reward draws the policy away from the marked model, for β to restrain."""
    if kl_coef is not None or not has_pull:
        return KLBudget(INITIAL_BETA if kl_coef is None else kl_coef)
    return Room(INITIAL_BETA, alignment_kl) if kl_budget is None else Total(INITIAL_BETA, kl_budget)
