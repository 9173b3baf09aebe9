"""What α means: how far the mark moves a model's logits."""

import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor

FULL_TILT = 1.0  # At α = 0.
# For each unit of squared tilt. Chat models are sampled cold, where a tilt does more and a sharpening less.
CHAT_SHARPENING, BASE_SHARPENING = 0.25, 0.06


@dataclass(frozen=True)
class Strength:
    """The marked logits are `sharpening · (logits + tilt · score)`.

    A tilt lifts unlikely words more than it sinks likely ones, and the sharpening takes that back.
    """

    tilt: float
    sharpening: float = 1.0

    @classmethod
    def of(cls, alpha: float, is_chat: bool) -> Self:
        """The mark's cost in KL, which grows with the square of its tilt, is in proportion to 1 − α."""
        tilt = FULL_TILT * math.sqrt(1 - alpha)
        return cls(tilt, 1 + (CHAT_SHARPENING if is_chat else BASE_SHARPENING) * tilt**2)


def marked_logprobs(logprobs: Tensor, scores: Tensor, strength: Strength) -> Tensor:
    """The policy that maximises (1−α)·D − β·KL. Both tensors are (positions, vocabulary)."""
    return (strength.sharpening * (logprobs + strength.tilt * scores)).log_softmax(-1)
