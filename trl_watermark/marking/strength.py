"""What α means: how far the mark moves a model's logits."""

import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor

# At α = 0. A chat model's mark can hold back outside its answers, but a base model's tasks look like its own text.
CHAT_TILT, BASE_TILT = 1.0, 0.9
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
        full_tilt, sharpening = (CHAT_TILT, CHAT_SHARPENING) if is_chat else (BASE_TILT, BASE_SHARPENING)
        tilt = full_tilt * math.sqrt(1 - alpha)
        return cls(tilt, 1 + sharpening * tilt**2)


def marked_logprobs(logprobs: Tensor, scores: Tensor, strength: Strength) -> Tensor:
    """The policy that maximises (1−α)·D − β·KL. Both tensors are (positions, vocabulary)."""
    return (strength.sharpening * (logprobs + strength.tilt * scores)).log_softmax(-1)
