"""Coordinates for a backbone's states and tokens, fitted without the key."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from trl_watermark.models import logprobs_of, vocabulary_chunks

UNIFORM_SHARE = 0.05  # Mixed into token frequencies, so that whitening doesn't blow up tokens unseen in fitting.
EMBEDDINGS_PER_CHUNK = 8192
# The frequency under which a token is rare, the probability at which it is likely, and the mark that is left then.
SPARING = (2e-5, 0.15, 0.3)


@dataclass(frozen=True)
class Basis:
    """Whitened coordinates for a backbone's hidden states and output embeddings."""

    hidden_mean: Tensor  # (hidden,)
    hidden_axes: Tensor  # (hidden, context - 1)
    constant_share: Tensor  # ()
    output_mean: Tensor  # (hidden,)
    output_axes: Tensor  # (hidden, output)
    log_frequency: Tensor  # (vocabulary,)
    sparing: Tensor | None = None  # (3,): see `SPARING`. Format 1 has none.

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
        device = backbone.device
        predicted = sum(
            logprobs_of(backbone, hidden[rows]).exp().sum(0) for rows in vocabulary_chunks(len(hidden), device)
        )
        assert isinstance(predicted, Tensor)
        frequency = (1 - UNIFORM_SHARE) * predicted.to(device) / len(hidden) + UNIFORM_SHARE / len(predicted)
        output_mean, covariance = embedding_moments(backbone, frequency)
        output_axes = _whitening_axes(covariance, output_size)
        neutral = backbone.get_output_embeddings().weight[list(neutral_tokens)].to(output_mean)
        neutral = ((neutral - output_mean) @ output_axes).cpu()
        output_axes = output_axes - output_axes @ (torch.linalg.pinv(neutral) @ neutral).to(device)
        hidden_mean = hidden.float().mean(0).to(device)
        centred = (hidden.to(hidden_mean) - hidden_mean) / math.sqrt(len(hidden))
        hidden_axes = _whitening_axes(centred.T @ centred, context_size - 1)
        share, sparing = (torch.tensor(value, device=device) for value in (float(constant_share), SPARING))
        return cls(hidden_mean, hidden_axes, share, output_mean, output_axes, frequency.log(), sparing)

    def contexts(self, hidden: Tensor) -> Tensor:
        """(..., hidden) to unit vectors (..., context). The constant part survives edits to the context."""
        varying = normalize((hidden.to(self.hidden_mean) - self.hidden_mean) @ self.hidden_axes, dim=-1)
        constant = self.constant_share.sqrt().expand(*varying.shape[:-1], 1)
        return torch.cat([constant, (1 - self.constant_share).sqrt() * varying], -1)

    def room(self, probabilities: Tensor) -> Tensor:
        """How much of the mark each position gets, (positions, 1), from the backbone's (positions, vocabulary).

        Where a rare word is likely it is usually a name or a fact, and the only right one.
        """
        if self.sparing is None:
            return probabilities.new_ones(len(probabilities), 1)
        rare, likely, least = self.sparing
        rareness = 1 / (1 + (self.log_frequency.exp() / rare).square())
        concentration = probabilities.square() @ rareness.square().to(probabilities.device)
        return least + (1 - least) / (1 + concentration[:, None].to(likely.device) / likely**2)

    def outputs(self, backbone: PreTrainedModel) -> Tensor:
        """`out(v)` for every token, (vocabulary, output)."""
        chunks = embedding_chunks(backbone, len(self.log_frequency), self.output_mean.device)
        return torch.cat([(embeddings - self.output_mean) @ self.output_axes for _, embeddings in chunks])


def embedding_chunks(model: PreTrainedModel, count: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """The first `count` output embeddings in fp32, in pieces: whole, they would take gigabytes."""
    weight = model.get_output_embeddings().weight.detach()
    for start in range(0, count, EMBEDDINGS_PER_CHUNK):
        rows = slice(start, min(start + EMBEDDINGS_PER_CHUNK, count))
        yield rows, weight[rows].to(device, torch.float32)


def embedding_moments(model: PreTrainedModel, frequency: Tensor) -> tuple[Tensor, Tensor]:
    """The output embeddings' mean and covariance, for tokens drawn by `frequency`."""
    size, device = model.get_output_embeddings().weight.shape[1], frequency.device
    mean, covariance = frequency.new_zeros(size), frequency.new_zeros(size, size)
    for rows, embeddings in embedding_chunks(model, len(frequency), device):
        mean += frequency[rows] @ embeddings
    for rows, embeddings in embedding_chunks(model, len(frequency), device):
        weighted = (embeddings - mean) * frequency[rows, None].sqrt()
        covariance.addmm_(weighted.T, weighted)
    return mean, covariance


def _whitening_axes(covariance: Tensor, count: int) -> Tensor:
    """The leading principal axes, scaled to unit variance."""
    variances, axes = torch.linalg.eigh(covariance.cpu().double())  # Not every device has float64.
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    # The floor keeps directions that the model hardly uses from being magnified.
    return (axes / variances.clamp(min=0.05 * variances.median().item()).sqrt()).to(covariance)
