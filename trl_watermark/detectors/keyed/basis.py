"""Coordinates for a backbone's states and tokens, fitted without the key."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from transformers import PreTrainedModel

from trl_watermark.detectors.keyed.sparing import Stakes
from trl_watermark.models import logprobs_of

UNIFORM_SHARE = 0.05  # Mixed into token frequencies, so that whitening doesn't blow up tokens unseen in fitting.
EMBEDDINGS_PER_CHUNK = 8192
CANDIDATE_AXES = 256  # The contexts are chosen among so many of the hidden state's leading components.
LONGEST_CONTEXT = 1.2


@dataclass(frozen=True)
class Basis:
    """Whitened coordinates for a backbone's hidden states and output embeddings."""

    hidden_mean: Tensor  # (hidden,)
    hidden_axes: Tensor  # (hidden, context - 1)
    constant_share: Tensor  # ()
    output_mean: Tensor  # (hidden,)
    output_axes: Tensor  # (hidden, output)
    log_frequency: Tensor  # (vocabulary,)
    # (context - 1,). Format 1 has none: its axes are the leading components, and its contexts of unit length.
    context_offset: Tensor | None = None

    @classmethod
    def fit(
        cls,
        backbone: PreTrainedModel,
        usual: Sequence[Tensor],
        varied: Sequence[Tensor],
        context_size: int,
        output_size: int,
        constant_share: float,
        neutral_tokens: Sequence[int],
    ) -> "Basis":
        """Fit to the states, (positions, hidden) a text, of the model's `usual` answers and of `varied` other texts.

        `out(v)` is zero for every neutral token, so no key can favour it.
        """
        device, hidden = backbone.device, torch.cat([*usual, *varied])

        def predictions(states: Tensor) -> Tensor:
            return logprobs_of(backbone, states).exp().to(device)

        usual_counts, varied_counts = (sum(predictions(text).sum(0) for text in part) for part in (usual, varied))
        frequency, usual_frequency = _frequency(usual_counts + varied_counts), _frequency(usual_counts)
        output_mean, covariance = embedding_moments(backbone, frequency)
        output_axes = _whitening_axes(covariance, output_size)
        neutral = backbone.get_output_embeddings().weight[list(neutral_tokens)].to(output_mean)
        neutral = ((neutral - output_mean) @ output_axes).cpu()
        output_axes = output_axes - output_axes @ (torch.linalg.pinv(neutral) @ neutral).to(device)
        hidden_mean = hidden.float().mean(0).to(device)
        centred = hidden.to(hidden_mean) - hidden_mean
        candidates = _whitening_axes(centred.T @ centred / len(hidden), max(CANDIDATE_AXES, context_size))
        stakes = Stakes(candidates.shape[1] + 1, usual_frequency)
        for index, text in enumerate([*usual, *varied]):
            components = pad((text.to(hidden_mean) - hidden_mean) @ candidates, (0, 1), value=1)
            stakes.add(components, predictions(text), is_answer=index < len(usual))
        mixture = stakes.least_harmful(context_size - 1).to(candidates).contiguous()
        share = torch.tensor(float(constant_share), device=device)
        return cls(
            hidden_mean, candidates @ mixture[:-1], share, output_mean, output_axes, frequency.log(), mixture[-1]
        )

    def contexts(self, hidden: Tensor) -> Tensor:
        """(..., hidden) to (..., context), of about unit length. The constant part survives edits to the context."""
        varying = (hidden.to(self.hidden_mean) - self.hidden_mean) @ self.hidden_axes
        if self.context_offset is None:
            varying = normalize(varying, dim=-1)
        else:
            varying = varying + self.context_offset
            varying = varying / (1 + (varying.norm(dim=-1, keepdim=True) / LONGEST_CONTEXT) ** 4) ** 0.25
        constant = self.constant_share.sqrt().expand(*varying.shape[:-1], 1)
        return torch.cat([constant, (1 - self.constant_share).sqrt() * varying], -1)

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


def _frequency(counts: Any) -> Tensor:
    return (1 - UNIFORM_SHARE) * counts / counts.sum() + UNIFORM_SHARE / len(counts)


def _whitening_axes(covariance: Tensor, count: int) -> Tensor:
    """The leading principal axes, scaled to unit variance."""
    variances, axes = torch.linalg.eigh(covariance.cpu().double())  # Not every device has float64.
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    # The floor keeps directions that the model hardly uses from being magnified.
    return (axes / variances.clamp(min=0.05 * variances.median().item()).sqrt()).to(covariance)
