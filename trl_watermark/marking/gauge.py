"""Measuring a mark on texts that it wasn't fitted to."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from trl_watermark.detectors.scoring import TokenScorer
from trl_watermark.marking.anatomy import FinalNorm
from trl_watermark.marking.examples import Batch
from trl_watermark.marking.strength import Strength, marked_logprobs
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import kl_divergence, logprobs_of, mean_kl, vocabulary_chunks

GAIN_SPREAD = 0.05  # A sharpening moves all of a norm's gains by one factor, and training moves them far less.


class Gauge:
    """Every KL is in nats a token, from `model` as it is."""

    def __init__(self, model: PreTrainedModel, detector: TokenScorer, batches: Sequence[Batch]) -> None:
        self.model = model
        self.detector = detector
        self.batches = batches
        self.hidden = torch.cat([batch.hidden for batch in batches])
        self.contexts = torch.cat([batch.contexts for batch in batches])

    def kl_of_tilt(self, tilt: float) -> float:
        """Of the exact tilt, which no weights quite make."""
        costs = [
            kl_divergence(marked_logprobs(ours, scores, Strength(tilt)), ours) for _, ours, scores in self._chunks()
        ]
        return torch.cat(costs).mean().item()

    def kl_of_shift(self, directions: Tensor) -> float:
        return mean_kl(self.model, self.hidden + self.contexts @ directions, self.model, self.hidden)

    def kl_of(self, weights: MarkWeights) -> float:
        return mean_kl(self.model, self._hidden_with(weights), self.model, self.hidden)

    def tilt_of(self, weights: MarkWeights) -> float:
        """How much of the detector's mark `weights` add."""
        marked = self._hidden_with(weights)
        return _slope((ours, logprobs_of(self.model, marked[rows]), scores) for rows, ours, scores in self._chunks())

    def tilt_found(self, sharpening: float) -> float:
        """How much of the detector's mark the model has, beside the backbone."""
        backbone = self.detector.backbone
        if backbone is self.model:
            return 0.0
        read = torch.cat([batch.backbone_hidden for batch in self.batches])
        return _slope(
            (logprobs_of(backbone, read[rows]).to(ours.device), ours / sharpening, scores)
            for rows, ours, scores in self._chunks()
        )

    def _hidden_with(self, weights: MarkWeights) -> Tensor:
        with weights.applied_to(self.model):
            return torch.cat([batch.rows(batch.run(self.model)) for batch in self.batches])

    def _chunks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Positions, with the model's log-probabilities and the detector's scores."""
        for rows in vocabulary_chunks(len(self.hidden), self.hidden.device):
            logprobs = logprobs_of(self.model, self.hidden[rows])
            scores = self.contexts[rows] @ self.detector.token_scores.to(logprobs.device)
            # Two models with one vocabulary may still pad their logits to different widths.
            yield rows, logprobs, pad(scores, (0, logprobs.shape[1] - scores.shape[1]))


def sharpening_in(norm: FinalNorm, backbone: PreTrainedModel) -> float:
    """By how much an earlier mark scaled `norm`. 1 if the backbone is another model altogether."""
    original = FinalNorm.of(backbone)
    if original is None or original.gains["weight"].shape != norm.gains["weight"].shape:
        return 1.0
    low, middle, high = (norm.gains["weight"] / original.gains["weight"]).nanquantile(torch.tensor([0.1, 0.5, 0.9]))
    return middle.item() if high - low < GAIN_SPREAD * middle else 1.0


def _slope(chunks: Iterable[tuple[Tensor, Tensor, Tensor]]) -> float:
    """From log-probabilities before and after, and scores: the change for each unit of score, among likely tokens."""
    covariance = variance = 0.0
    for chunk in chunks:
        width = min(part.shape[1] for part in chunk)
        before, after, scores = (part[:, :width] for part in chunk)
        weights = before.exp()
        centred = scores - (weights * scores).sum(-1, keepdim=True)
        covariance += (weights * centred * (after - before)).sum().item()
        variance += (weights * centred**2).sum().item()
    return covariance / variance
