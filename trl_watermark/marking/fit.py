"""Fitting a mark to a frozen model.

The best policy for a `TokenScorer` adds a multiple of each token's score to its logit. Scores are linear in the
output embedding, so that is a shift of the last hidden state, which low-rank updates to the upper blocks can make.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trl_watermark.detectors.outputs import embedding_chunks, embedding_moments
from trl_watermark.detectors.scoring import TokenScorer
from trl_watermark.generation.lower_blocks import LowerBlocks
from trl_watermark.marking.anatomy import Anatomy, FinalNorm
from trl_watermark.marking.examples import Batch, Text, by_length
from trl_watermark.marking.gauge import Gauge, sharpening_in
from trl_watermark.marking.least_squares import overlooking_updates, writing_updates
from trl_watermark.marking.output_layer import completed_by_output_layer, has_own_output_layer, shares_output_layer
from trl_watermark.marking.refining import refined
from trl_watermark.marking.strength import Strength
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import solve_strength

HELD_OUT_EVERY = 8  # Strength set on the fitted texts would be too high in a wide model.
OVERLOOKING_EVERY = 3
EPOCHS, FURTHER_EPOCHS = 3, 6
SAFE_GROWTH = 1.5
LEAST_FIDELITY = 0.75  # The score that blocks must reach alone, as a share of an exact mark's at the same KL.
NEGLIGIBLE_TILT = 0.12  # As a share of the whole.


@dataclass(frozen=True)
class Fitted:
    weights: MarkWeights
    kl: float  # Nats a token from the model as it was given, on texts that weren't fitted.
    sharpening: float  # In all, with what the model already had.
    found_tilt: float = 0.0  # Of this mark, in the model as it was given.


@torch.no_grad()
def fit_mark(
    model: PreTrainedModel,
    detector: TokenScorer,
    texts: Sequence[Text],
    strength: Strength,
    on_step: Callable[[int, int], None] | None = None,
    anatomy: Anatomy | None = None,
) -> Fitted:
    """The change that brings `detector`'s mark in `model` to `strength`. It tops up a mark that is already there.

    `model` is only run. The change is to the layers of `anatomy`, by default those of the upper blocks.
    """
    anatomy, norm = anatomy or Anatomy.of(model), FinalNorm.of(model)
    groups = by_length(texts)
    num_fitted = len(groups) - len(groups[1::HELD_OUT_EVERY])
    total, done = len(groups) + (1 + EPOCHS) * num_fitted + len(range(0, num_fitted, OVERLOOKING_EVERY)), count(1)

    def reported[Item](items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            yield item
            if on_step is not None:
                on_step(next(done), total)

    lower = LowerBlocks.below(model, anatomy.layers[0])
    batches = [Batch.of(batch, model, detector, lower) for batch in reported(groups)]
    gauge = Gauge(model, detector, batches[1::HELD_OUT_EVERY])
    del batches[1::HELD_OUT_EVERY]

    had = 1.0 if norm is None else sharpening_in(norm, detector.backbone)
    found = gauge.tilt_found(had)
    found = found if found > NEGLIGIBLE_TILT * strength.tilt else 0.0
    weights = MarkWeights({})
    if found < (1 - NEGLIGIBLE_TILT) * strength.tilt:
        cost = gauge.kl_of_tilt(had * strength.tilt)
        directions, metric = _directions(model, detector)
        directions *= solve_strength(lambda size: gauge.kl_of_shift(size * directions), cost, strength.tilt)
        updates = writing_updates(model, anatomy, reported(batches), directions)
        updates |= overlooking_updates(model, anatomy, reported(batches[::OVERLOOKING_EVERY]), updates)
        order = _shuffled(batches, EPOCHS)
        weights = MarkWeights(refined(model, anatomy, updates, reported(order), len(order), directions, metric))
        fidelity = gauge.tilt_of(weights) / (had * strength.tilt) * (cost / gauge.kl_of(weights)) ** 0.5
        # A mark that blocks made alone is topped up by them, or the better fit would raise it above what it was.
        may_complete = has_own_output_layer(model) and not (found and shares_output_layer(model, detector.backbone))
        if fidelity < LEAST_FIDELITY and norm is not None and may_complete:
            weights = completed_by_output_layer(model, norm, weights, batches, directions, metric)
        elif fidelity < LEAST_FIDELITY:
            order = _shuffled(batches, FURTHER_EPOCHS)
            weights = MarkWeights(refined(model, anatomy, weights.updates, order, len(order), directions, metric))
        weights = _at_cost(weights, cost, gauge)
        if found:  # No fit lies wholly along the scores, so what was found is set against a whole fit, not the tilt.
            missing = 1 - had * found / gauge.tilt_of(weights)
            weights = weights.scaled(missing) if missing > NEGLIGIBLE_TILT else MarkWeights({})

    if norm is not None and (more := strength.sharpening / had) > 1.01:
        changes = {part: (more - 1) * gain for part, gain in norm.gains.items()}
        weights = replace(weights, final_norm=norm.name, sharpening=more, norm_changes=changes)
    return Fitted(weights, gauge.kl_of(weights), had * weights.sharpening, found)


def _shuffled(batches: Sequence[Batch], epochs: int) -> list[Batch]:
    return [batch for _ in range(epochs) for batch in random.sample(batches, len(batches))]


def _at_cost(weights: MarkWeights, cost: float, gauge: Gauge) -> MarkWeights:
    factor = solve_strength(lambda size: gauge.kl_of(weights.scaled(size)), cost, 1, tolerance=0.04)
    if factor > SAFE_GROWTH:  # A model that can't make so large a shift would gain noise, and lose the mark.
        factor = max(SAFE_GROWTH, factor, key=lambda size: gauge.tilt_of(weights.scaled(size)))
    return weights.scaled(factor)


def _directions(model: PreTrainedModel, detector: TokenScorer) -> tuple[Tensor, Tensor]:
    """(context, hidden): the shifts that add the detector's scores to the logits, and the metric that they are best in.

    They are exact if `model` has the backbone's output embeddings, and otherwise as close as its own allow.
    """
    head = model.get_output_embeddings().weight
    frequency = detector.basis.log_frequency[: len(head)].softmax(0).to(head.device)
    scores = detector.token_scores[:, : len(frequency)].to(frequency) * frequency
    mean, covariance = embedding_moments(model, frequency)
    cross = sum(scores[:, rows] @ (part - mean) for rows, part in embedding_chunks(model, len(frequency), head.device))
    gram = covariance.cpu().double()
    gram.diagonal().add_(1e-6 * gram.diagonal().mean())
    return torch.linalg.solve(gram, torch.as_tensor(cross).cpu().double().T).T.to(covariance), covariance
