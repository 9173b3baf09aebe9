"""Coordinates for a backbone's tokens, fitted without the key."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

UNIFORM_SHARE = 0.05  # Mixed into token frequencies, so that whitening doesn't blow up tokens unseen in fitting.
EMBEDDINGS_PER_CHUNK = 8192


@dataclass(frozen=True)
class OutputSpace:
    """The output embeddings, whitened for tokens that are drawn by their frequency."""

    output_mean: Tensor  # (hidden,)
    output_axes: Tensor  # (hidden, output)
    log_frequency: Tensor  # (vocabulary,)

    @staticmethod
    def of(backbone: PreTrainedModel, frequency: Tensor, size: int, neutral_tokens: Sequence[int]) -> "OutputSpace":
        """`out(v)` is zero for every neutral token, so no key can favour it."""
        mean, covariance = embedding_moments(backbone, frequency)
        axes = whitening_axes(covariance, size)
        neutral = backbone.get_output_embeddings().weight[list(neutral_tokens)].to(mean)
        neutral = ((neutral - mean) @ axes).cpu()
        return OutputSpace(mean, axes - axes @ (torch.linalg.pinv(neutral) @ neutral).to(axes), frequency.log())

    def outputs(self, backbone: PreTrainedModel) -> Tensor:
        """`out(v)` for every token, (vocabulary, output)."""
        chunks = embedding_chunks(backbone, len(self.log_frequency), self.output_mean.device)
        return torch.cat([(embeddings - self.output_mean) @ self.output_axes for _, embeddings in chunks])


def smoothed_frequency(counts: Any) -> Tensor:
    return (1 - UNIFORM_SHARE) * counts / counts.sum() + UNIFORM_SHARE / len(counts)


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


def whitening_axes(covariance: Tensor, count: int) -> Tensor:
    """The leading principal axes, scaled to unit variance."""
    variances, axes = torch.linalg.eigh(covariance.cpu().double())  # Not every device has float64.
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    # The floor keeps directions that the model hardly uses from being magnified.
    return (axes / variances.clamp(min=0.05 * variances.median().item()).sqrt()).to(covariance)
