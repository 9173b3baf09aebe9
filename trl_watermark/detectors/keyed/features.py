"""The key-blind half of the keyed detector: what a backbone's reading of a text looks like."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from trl_watermark.detectors.text.reading import Window
from trl_watermark.detectors.text.tokens import fresh_tokens
from trl_watermark.models import logprobs_of, vocabulary_chunks

UNIFORM_SHARE = 0.05  # Mixed into token frequencies, so that whitening doesn't blow up tokens unseen in fitting.


class TokenFeatures(NamedTuple):
    """One row for each scored token."""

    tokens: Tensor  # (tokens,)
    contexts: Tensor  # (tokens, context): unit vectors
    residuals: Tensor  # (tokens, output): out(token) less the backbone's expectation of it
    state_facts: Tensor  # (tokens, 1): what is known before the token is drawn
    token_facts: Tensor  # (tokens, 6)
    damage: Tensor  # (tokens, 1): 0 where the passage is as surprising as expected, up to 1 where it looks edited


@dataclass(frozen=True)
class Basis:
    """Whitened coordinates for a backbone's hidden states and output embeddings."""

    hidden_mean: Tensor  # (hidden,)
    hidden_axes: Tensor  # (hidden, context - 1)
    constant_share: Tensor  # ()
    output_mean: Tensor  # (hidden,)
    output_axes: Tensor  # (hidden, output)
    log_frequency: Tensor  # (vocabulary,)

    @classmethod
    def fit(
        cls,
        backbone: PreTrainedModel,
        hidden: Tensor,
        context_size: int,
        output_size: int,
        constant_share: float,
        neutral_tokens: Sequence[int],
    ) -> "Basis":
        """Fit to `hidden`, (positions, hidden). `out(v)` is zero for every neutral token, so no key can favour it."""
        chunks = vocabulary_chunks(len(hidden), hidden.device)
        predicted = torch.stack([logprobs_of(backbone, hidden[rows]).exp().sum(0) for rows in chunks]).sum(0)
        frequency = (1 - UNIFORM_SHARE) * predicted / len(hidden) + UNIFORM_SHARE / len(predicted)
        embeddings = backbone.get_output_embeddings().weight.float()
        output_mean = frequency @ embeddings
        output_axes = _whitening_axes((embeddings - output_mean) * frequency.sqrt()[:, None], output_size)
        neutral = (embeddings[list(neutral_tokens)] - output_mean) @ output_axes
        output_axes = output_axes - output_axes @ torch.linalg.pinv(neutral) @ neutral
        hidden_mean = hidden.float().mean(0)
        hidden_axes = _whitening_axes((hidden.float() - hidden_mean) / math.sqrt(len(hidden)), context_size - 1)
        share = torch.tensor(constant_share, device=hidden.device)
        return cls(hidden_mean, hidden_axes, share, output_mean, output_axes, frequency.log())

    def contexts(self, hidden: Tensor) -> Tensor:
        """(..., hidden) to unit vectors (..., context). The constant part survives edits to the context."""
        varying = normalize((hidden.float() - self.hidden_mean) @ self.hidden_axes, dim=-1)
        constant = self.constant_share.sqrt().expand(*varying.shape[:-1], 1)
        return torch.cat([constant, (1 - self.constant_share).sqrt() * varying], -1)

    def outputs(self, backbone: PreTrainedModel) -> Tensor:
        """`out(v)` for every token, (vocabulary, output)."""
        return (backbone.get_output_embeddings().weight.float() - self.output_mean) @ self.output_axes


@torch.no_grad()
def read_features(
    backbone: PreTrainedModel,
    basis: Basis,
    outputs: Tensor,
    texts: Sequence[Sequence[int]],
    windows: Iterable[tuple[Window, Tensor]],
    scored_tokens: Sequence[Sequence[bool]] | None = None,
) -> Iterator[tuple[int, TokenFeatures]]:
    """For each of `texts`' windows, the text's index and the features. `outputs` is in the backbone's dtype."""
    device = backbone.device
    fresh = [torch.tensor(flags, device=device) for flags in scored_tokens or map(fresh_tokens, texts)]
    repeats = [torch.tensor(_earlier_uses(ids), device=device) for ids in texts]
    for window, hidden in windows:
        first = max(window.start, 1)
        tokens = torch.tensor(texts[window.text][first : window.end], dtype=torch.long, device=device)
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
        features = (tokens, basis.contexts(hidden), residuals, entropy, torch.stack(token_facts, -1), damage)
        scored = fresh[window.text][first : window.end]
        yield window.text, TokenFeatures(*(column[scored] for column in features))


def _predict(backbone: PreTrainedModel, outputs: Tensor, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    logprobs = logprobs_of(backbone, hidden)
    probabilities = logprobs.exp()
    expected = (probabilities.to(outputs.dtype) @ outputs).float()
    entropy = -(probabilities * logprobs).sum(-1, keepdim=True) / 3 - 1  # On a scale of about −1 to 1.
    return expected, entropy, -logprobs.gather(1, tokens[:, None])[:, 0]


def _earlier_uses(ids: Sequence[int]) -> list[int]:
    counts: Counter[int] = Counter()
    uses = []
    for token in ids:
        uses.append(counts[token])
        counts[token] += 1
    return uses


def _whitening_axes(rows: Tensor, count: int) -> Tensor:
    """The leading principal axes of centred, weighted `rows`, scaled to unit variance."""
    variances, axes = torch.linalg.eigh((rows.T @ rows).double())
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    # The floor keeps directions that the model hardly uses from being magnified.
    return (axes / variances.clamp(min=0.05 * variances.median().item()).sqrt()).float()
