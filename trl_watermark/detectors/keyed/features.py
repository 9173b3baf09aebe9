"""The key-blind half of the keyed detector: what a backbone's reading of a text looks like."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trl_watermark.detectors.keyed.basis import Basis
from trl_watermark.detectors.text.reader import Reading
from trl_watermark.detectors.text.reading import Window
from trl_watermark.models import logprobs_of, vocabulary_chunks

DOUBTFUL_NATS = 7.0  # A token that is this much more surprising than its position's entropy counts half.
SETTLING_TOKENS = 6  # Without its prompt, a text's token of this number counts half.


class TokenFeatures(NamedTuple):
    """One row for each scored token."""

    tokens: Tensor  # (tokens,)
    contexts: Tensor  # (tokens, context)
    residuals: Tensor  # (tokens, output): out(token) less the backbone's expectation of it
    state_facts: Tensor  # (tokens, 1): what is known before the token is drawn
    token_facts: Tensor  # (tokens, 6)
    damage: Tensor  # (tokens, 1): 0 where the passage is as surprising as expected, up to 1 where it looks edited


@torch.no_grad()
def read_features(
    backbone: PreTrainedModel,
    basis: Basis,
    outputs: Tensor,
    readings: Sequence[Reading],
    windows: Iterable[tuple[Window, Tensor]],
) -> Iterator[tuple[int, TokenFeatures]]:
    """For each window, the text's index and the features. `outputs` is in the backbone's dtype."""
    device = backbone.device
    fresh = [torch.tensor(reading.scored, device=device) for reading in readings]
    repeats = [torch.tensor(_earlier_uses(reading.ids), device=device) for reading in readings]
    for window, hidden in windows:
        reading = readings[window.text]
        first = max(window.start, reading.start, 1)
        tokens = torch.tensor(reading.ids[first : window.end], dtype=torch.long, device=device)
        if not len(tokens):
            continue
        hidden = hidden[first - 1 - window.begin : -1]
        parts = [_predict(backbone, outputs, hidden[r], tokens[r]) for r in vocabulary_chunks(len(tokens), device)]
        expected, entropy, surprisal = (torch.cat(column) for column in zip(*parts, strict=True))
        residuals = outputs[tokens].float() - expected
        surprise = (surprisal.clamp(max=20) / 3 - 1 - entropy[:, 0]) / 2  # Zero for a typical token of its state.
        uses = repeats[window.text][first : window.end]
        token_facts = [
            entropy[:, 0],
            surprise,
            torch.cat([surprise.new_zeros(1), surprise[:-1]]),
            residuals.norm(dim=-1) / math.sqrt(outputs.shape[1]) - 1,
            uses.clamp(max=2).log1p(),
            basis.log_frequency[tokens] / 3 + 2.5,
        ]
        excess_nats = 6 * surprise.mean()
        damage = (excess_nats - 0.25).clamp(0, 1).expand_as(entropy)
        contexts = basis.contexts(hidden)
        if basis.context_offset is not None:
            place = torch.arange(first, window.end, device=device) - reading.start + 1
            contexts = contexts * _reliability(6 * surprise, place, reading.is_prompted)
        features = (tokens, contexts, residuals, entropy, torch.stack(token_facts, -1), damage)
        scored = fresh[window.text][first : window.end]
        yield window.text, TokenFeatures(*(column[scored] for column in features))


def state_facts(probabilities: Tensor, logprobs: Tensor) -> Tensor:
    """(positions, 1): the entropy, on a scale of about −1 to 1."""
    return -(probabilities * logprobs).sum(-1, keepdim=True) / 3 - 1


def _reliability(excess_nats: Tensor, place: Tensor, is_prompted: bool) -> Tensor:
    """(tokens, 1). A great surprise, most of all early in a text, was more likely dictated by a prompt than chosen."""
    settled = 1 if is_prompted else place / (place + SETTLING_TOKENS)
    return (settled / (1 + (excess_nats.clamp(min=0) / DOUBTFUL_NATS) ** 4))[:, None]


def _predict(backbone: PreTrainedModel, outputs: Tensor, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    logprobs = logprobs_of(backbone, hidden).to(outputs.device)
    probabilities = logprobs.exp()
    expected = (probabilities.to(outputs.dtype) @ outputs).float()
    entropy = state_facts(probabilities, logprobs)
    return expected, entropy, -logprobs.gather(1, tokens[:, None])[:, 0]


def _earlier_uses(ids: Sequence[int]) -> list[int]:
    counts: Counter[int] = Counter()
    uses = []
    for token in ids:
        uses.append(counts[token])
        counts[token] += 1
    return uses
