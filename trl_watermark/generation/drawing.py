"""From logits, (batch, vocabulary), to tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_watermark.errors import WatermarkError

FIRST_CANDIDATES = 64
CPU_PIECE = 400_000  # Logits.


@dataclass(frozen=True)
class Choice:
    """How a token is chosen. Temperature 0 takes the likeliest."""

    temperature: float
    top_p: float
    banned: Tensor | None  # Token ids.

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < torch.inf and 0 < self.top_p <= 1):
            given = f"{self.temperature} and {self.top_p}"
            raise WatermarkError(f"Need a temperature of 0 or more and a top_p in (0, 1], not {given}.")

    def logprobs(self, logits: Tensor) -> Tensor:
        if self.banned is not None:
            logits = logits.index_fill(1, self.banned, -torch.inf)
        logprobs = (logits if self.temperature in (0, 1) else logits / self.temperature).log_softmax(-1)
        return nucleus(logprobs, self.top_p) if self.top_p < 1 and self.temperature else logprobs

    def pick(self, logprobs: Tensor) -> tuple[Tensor, Tensor]:
        """A token for each row and its log-probability, both (batch, 1)."""
        tokens = draw(logprobs) if self.temperature else logprobs.argmax(-1, keepdim=True)
        return tokens, logprobs.gather(1, tokens)


def in_cache_sized_pieces(logits: Tensor) -> tuple[Tensor, ...]:
    """On a CPU, a whole batch's temporaries cost as much in fresh pages as in arithmetic."""
    return logits.split(max(1, CPU_PIECE // logits.shape[1]) if logits.is_cpu else len(logits))


def draw(logprobs: Tensor) -> Tensor:
    """One token a row, by inverting the cumulative distribution: 40 times faster than `multinomial` on a CPU."""
    cumulative = logprobs.exp().cumsum_(-1)
    thresholds = (1 - torch.rand(len(logprobs), 1, device=logprobs.device)) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds).clamp(max=logprobs.shape[-1] - 1)


def nucleus(logprobs: Tensor, top_p: float) -> Tensor:
    """Keep the fewest likeliest tokens whose probability reaches `top_p`, and normalise again.

    Only a few candidates are sorted, and more for each row in which they fall short.
    """
    vocabulary = logprobs.shape[-1]
    result = torch.full_like(logprobs, -torch.inf)
    rows, count = torch.arange(len(logprobs), device=logprobs.device), FIRST_CANDIDATES
    while len(rows):
        likeliest, tokens = logprobs.topk(min(count, vocabulary))
        mass = likeliest.exp().cumsum(-1)
        likeliest[:, 1:].masked_fill_(mass[:, :-1] >= top_p, -torch.inf)
        result[rows[:, None], tokens] = likeliest.log_softmax(-1)
        falls_short = (mass[:, -1] < top_p) & (count < vocabulary)
        rows, logprobs, count = rows[falls_short], logprobs[falls_short], count * 12
    return result
