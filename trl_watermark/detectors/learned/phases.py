"""Following a repeating code through a text. Its *phase* is the bit that a sentence is at."""

import re
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from trl_watermark.errors import WatermarkError

MAX_CODE_BITS = 64
LEAST_SENTENCE_TOKENS = 4
SENTENCE_END = re.compile(r"""[.!?。！？]["'”’)\]]*\s*$""")  # noqa: RUF001
SLIP = 0.15  # The chance that the phase is drawn afresh after a sentence, as when one was cut or the model lost count.
FURTHEST_PAIR = 32


def require_balanced(code: Any) -> None:
    """A writer's sentences lean to one sign, so an unbalanced code would match them too often."""
    is_bits = isinstance(code, str) and re.fullmatch(f"[01]{{2,{MAX_CODE_BITS}}}", code)
    if not is_bits or code.count("1") * 2 != len(code):
        raise WatermarkError(
            f"The code must be a quoted string of up to {MAX_CODE_BITS} bits, with as many 0s as 1s, not {code!r}."
        )


def signs_of(code: str) -> Tensor:
    return torch.tensor([2.0 * int(bit) - 1 for bit in code])


def sentence_ends(ids: Sequence[int], end_tokens: Container[int]) -> list[bool]:
    """The rule looks at no later token, since a model that is writing has none. A short fragment joins what follows."""
    ends, length = [], 0
    for token in ids:
        length += 1
        ends.append(token in end_tokens and length >= LEAST_SENTENCE_TOKENS)
        length *= not ends[-1]
    return ends


def expected_signs(evidence: Tensor, ends: Tensor, signs: Tensor) -> Tensor:
    """The next token's sign, as far as the tokens so far show it. `evidence` favours +1. All are (texts, length)."""
    belief, expected = evidence.new_full((len(evidence), len(signs)), 1 / len(signs)), []
    for seen, is_end in zip(evidence.T, ends.T, strict=True):
        belief = (belief.log() + seen[:, None] * signs).softmax(1)
        belief = torch.where(is_end[:, None], (1 - SLIP) * belief.roll(1, 1) + SLIP / len(signs), belief)
        expected.append(belief @ signs)
    return torch.stack(expected, 1)


def agreement(scores: Tensor, signs: Tensor) -> Tensor:
    """(cases,): how well sentences' scores, (cases, sentences), follow the code from any phase.

    Each pair of sentences counts by whether the code gives them one sign. Distant ones count less, for a slip between.
    """
    total = scores.square().sum(1)
    for lag in range(1, min(scores.shape[1], FURTHEST_PAIR)):
        alike = (signs * signs.roll(lag)).mean() * (1 - SLIP) ** lag
        total += 2 * alike * (scores[:, lag:] * scores[:, :-lag]).sum(1)
    return total.clamp(min=0).sqrt()
