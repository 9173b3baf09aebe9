"""Coordinates for a backbone's states and tokens, fitted without the key."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from transformers import PreTrainedModel

from trl_watermark.detectors.keyed.sparing import Stakes
from trl_watermark.detectors.outputs import OutputSpace, smoothed_frequency, whitening_axes
from trl_watermark.models import logprobs_of

CANDIDATE_AXES = 256  # The contexts are chosen among so many of the hidden state's leading components.
LONGEST_CONTEXT = 1.2


@dataclass(frozen=True)
class Basis(OutputSpace):
    """Whitened coordinates for a backbone's hidden states and output embeddings."""

    hidden_mean: Tensor  # (hidden,)
    hidden_axes: Tensor  # (hidden, context - 1)
    constant_share: Tensor  # ()
    # (context - 1,). Format 1 has none: its axes are the leading components, and its contexts of unit length.
    context_offset: Tensor | None = None

    @classmethod
    def fit(
        cls,
        backbone: PreTrainedModel,
        usual: Sequence[Tensor],
        varied: Sequence[Tensor],
        drifts: Sequence[Tensor],
        context_size: int,
        output_size: int,
        constant_share: float,
        neutral_tokens: Sequence[int],
    ) -> "Basis":
        """Fit to the states, (positions, hidden) a text, of the model's `usual` answers and of `varied` texts.

        `drifts`, of the same shape, are the changes that edits make to states.
        """
        device, hidden = backbone.device, torch.cat([*usual, *varied])

        def predictions(states: Tensor) -> Tensor:
            return logprobs_of(backbone, states).exp().to(device)

        usual_counts, varied_counts = (sum(predictions(text).sum(0) for text in part) for part in (usual, varied))
        space = OutputSpace.of(backbone, smoothed_frequency(usual_counts + varied_counts), output_size, neutral_tokens)
        hidden_mean = hidden.float().mean(0).to(device)
        centred = hidden.to(hidden_mean) - hidden_mean
        candidates = whitening_axes(centred.T @ centred / len(hidden), max(CANDIDATE_AXES, context_size))
        stakes = Stakes(candidates.shape[1] + 1, smoothed_frequency(usual_counts))
        for index, text in enumerate([*usual, *varied]):
            components = pad((text.to(hidden_mean) - hidden_mean) @ candidates, (0, 1), value=1)
            stakes.add(components, predictions(text), is_answer=index < len(usual))
        for drift in drifts:
            stakes.add_drift(pad(drift.to(hidden_mean) @ candidates, (0, 1)))
        mixture = stakes.least_harmful(context_size - 1).to(candidates).contiguous()
        share = torch.tensor(float(constant_share), device=device)
        contexts = {"hidden_axes": candidates @ mixture[:-1], "context_offset": mixture[-1], "constant_share": share}
        return cls(**vars(space), **contexts, hidden_mean=hidden_mean)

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
