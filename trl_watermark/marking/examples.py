"""The texts that a mark is fitted on, and what it should do to each of their states."""

import math
import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import batched
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.openings import openings
from trl_watermark.detectors.scoring import FIT_TOKENS, VARIED_SHARE, TokenScorer
from trl_watermark.generation.lower_blocks import LowerBlocks
from trl_watermark.generation.sampler import Samples, sample_in_batches
from trl_watermark.models import context_length, last_hidden_states, logprobs_of, pad, vocabulary_chunks

TEXTS_PER_BATCH = 4
PASSAGES_PER_SAMPLE = 0.25
CERTAIN_WEIGHT = 0.15  # Where the next token is certain, no shift changes it, and an error hardly matters.

Text = tuple[Sequence[int], int]  # Its tokens, and how many of them are a prompt.


@dataclass(frozen=True)
class Examples:
    """A few texts, padded on the right. Tensors of `positions` have a row for each position that `is_fitted`."""

    ids: Tensor  # (texts, length)
    mask: Tensor  # (texts, length)
    is_fitted: Tensor  # (texts · length,)
    contexts: Tensor  # (positions, context): the shift that is wanted, along each of the mark's directions
    lower: tuple[LowerBlocks, Tensor] | None  # The blocks below the mark, and their output, which spares running them.

    def run(self, model: PreTrainedModel) -> Tensor:
        with self.lower[0].skipped(model, self.lower[1]) if self.lower else nullcontext():
            return last_hidden_states(model, self.ids, self.mask)

    def rows(self, values: Tensor) -> Tensor:
        """From a layer's values at every position to those that are fitted."""
        return _rows(values, self.is_fitted)


@dataclass(frozen=True)
class Batch(Examples):
    """Examples that the model and the detector's backbone have read."""

    hidden: Tensor  # (positions, hidden): the model's last states
    backbone_hidden: Tensor  # (positions, the backbone's hidden)
    weights: Tensor  # (positions, 1): how much the position counts

    @classmethod
    @torch.no_grad()
    def of(
        cls, texts: Sequence[Text], model: PreTrainedModel, detector: TokenScorer, lower: LowerBlocks | None
    ) -> Self:
        ids, mask = pad([tokens for tokens, _ in texts], model.device)
        # The first position is an attention sink, whose state is unlike any other.
        firsts = torch.tensor([max(prompt - 1, 1) for _, prompt in texts], device=model.device)
        is_fitted = (mask & (torch.arange(ids.shape[1], device=model.device) >= firsts[:, None])).flatten()
        backbone = detector.backbone
        kept: list[Tensor] = []
        with lower.last_in(model).register_forward_hook(lambda *call: kept.append(call[2])) if lower else nullcontext():
            hidden = read = _rows(last_hidden_states(model, ids, mask), is_fitted)
        if backbone is not model:
            read = _rows(last_hidden_states(backbone, ids.to(backbone.device), mask.to(backbone.device)), is_fitted)
        contexts, weights = [], []
        for rows in vocabulary_chunks(len(read), read.device):
            logprobs = logprobs_of(backbone, read[rows])
            contexts.append(detector.marking_contexts(read[rows], logprobs))
            weights.append(1 + CERTAIN_WEIGHT - (2 * logprobs).exp().sum(-1, keepdim=True))
        wanted, counted = (torch.cat(column).to(hidden.device) for column in (contexts, weights))
        wanted = wanted * _rows(detector.marking_signs(ids, mask), is_fitted)
        return cls(ids, mask, is_fitted, wanted, (lower, kept[0]) if lower else None, hidden, read, counted)


@torch.no_grad()
def fitting_texts(
    model: PreTrainedModel, detector: TokenScorer, prompts: Sequence[Sequence[int]], samples: Sequence[Samples] = ()
) -> list[Text]:
    """The model's own answers and stories, and people's prose, so that the mark is right outside a conversation too.

    `model` answers `prompts`, unless `samples` already holds its answers.
    """
    tokenizer, count = detector.tokenizer, detector.num_fit_texts
    if not samples:
        drawn = random.choices(prompts, k=count) + tokenizer(openings(math.ceil(VARIED_SHARE * count))).input_ids
        room = min(FIT_TOKENS, context_length(model) - max(map(len, drawn)))
        samples = list(sample_in_batches(model, tokenizer, drawn, room))
    texts: list[Text] = [
        ([*prompt[is_prompt].tolist(), *response], int(is_prompt.sum()))
        for batch in samples
        for prompt, is_prompt, response in zip(batch.prompt_ids, batch.prompt_mask, batch.responses(), strict=True)
    ]
    passages = corpus_passages("train", max(round(PASSAGES_PER_SAMPLE * count), 2 * TEXTS_PER_BATCH), FIT_TOKENS)
    return texts + [(ids[: min(FIT_TOKENS, context_length(model))], 1) for ids in tokenizer(passages).input_ids]


def by_length(texts: Sequence[Text]) -> list[Sequence[Text]]:
    """Batches with little padding."""
    return list(batched(sorted(texts, key=lambda text: len(text[0])), TEXTS_PER_BATCH))


def _rows(values: Tensor, is_fitted: Tensor) -> Tensor:
    return values.reshape(len(is_fitted), -1)[is_fitted.to(values.device)]
