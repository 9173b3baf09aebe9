"""Fitting the sequential code to a frozen model, by imitation of a teacher that reads the phase from the text.

The lowest blocks learn to write the sign into a channel, the middle ones to overlook it, and the upper ones to turn
it into the mark.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle, islice, pairwise

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from trl_watermark.data.corpus import corpus_passages
from trl_watermark.detectors.learned.phases import sentence_ends
from trl_watermark.detectors.learned.sequential import SequentialDetector
from trl_watermark.detectors.scoring import FIT_TOKENS
from trl_watermark.errors import WatermarkError
from trl_watermark.marking.anatomy import Anatomy, layers_by_block, upper_blocks
from trl_watermark.marking.examples import TEXTS_PER_BATCH, Examples, Text
from trl_watermark.marking.fit import Fitted, fit_mark
from trl_watermark.marking.least_squares import overlooking_updates
from trl_watermark.marking.phase_reading import Channel, output_of, reading_updates
from trl_watermark.marking.strength import Strength
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import context_length
from trl_watermark.models.low_rank import LowRank

READING_BLOCKS = 4
CHANNEL_SIZE = 0.2  # As a share of the state's length where it is written. Higher up, the state is many times longer.
PASSAGES, PASSAGE_WORDS = 2000, 400
MOST_SENTENCE_TOKENS = 40
TELLING_SHARE = 0.2  # So many of the sentences serve as 1s, and as many as 0s.
LENGTHS = (FIT_TOKENS, 2 * FIT_TOKENS, FIT_TOKENS, 4 * FIT_TOKENS)
OWN_TEXTS_EVERY = 5  # Steps. Those on the model's own texts keep it from harm where it will be used.
OPENING_BATCHES, OVERLOOKING_BATCHES = 24, 12


class Lessons:
    """Endless fresh texts that spell the code, strung from people's sentences that happen to score high or low."""

    def __init__(self, model: PreTrainedModel, detector: SequentialDetector, own: Sequence[Text]) -> None:
        passages = corpus_passages("train", min(PASSAGES, 4 * detector.settings["imitation_steps"]), PASSAGE_WORDS)
        encoded = detector.tokenizer([f" {' '.join(text.split())}" for text in passages], verbose=False).input_ids
        scores = detector.token_scores[0].tolist()
        sentences = sorted(
            (sentence for ids in encoded for sentence in _whole_sentences(ids, detector.end_tokens)),
            key=lambda sentence: sum(scores[token] for token in sentence) / len(sentence) ** 0.5,
        )
        size = max(1, round(TELLING_SHARE * len(sentences)))
        self.sentences = {"0": sentences[:size], "1": sentences[-size:]}
        self.code, self.own = detector.settings["code"], own
        self.room, self.device = context_length(model), model.device

    def text(self, length: int) -> list[int]:
        ids: list[int] = []
        bits = islice(cycle(self.code), random.randrange(len(self.code)), None)
        while len(ids) < length:
            ids += random.choice(self.sentences[next(bits)])
        return ids[: min(length, self.room)]

    def batches(self) -> Iterator[Tensor]:
        """(texts, length), each of about as many tokens."""
        for step in count(1):
            length = LENGTHS[step % len(LENGTHS)]
            if step % OWN_TEXTS_EVERY:
                texts = [self.text(length) for _ in range(max(LENGTHS) // length)]
            else:
                own = random.choices(self.own, k=TEXTS_PER_BATCH)
                texts = [[*ids, *self.text(FIT_TOKENS)][: min(self.room, max(FIT_TOKENS, len(ids)))] for ids, _ in own]
            shortest = min(map(len, texts))
            yield torch.tensor([ids[:shortest] for ids in texts], device=self.device)


def reading_blocks(model: PreTrainedModel) -> Anatomy:
    """Refuses a model that can't take the code."""
    blocks = list(layers_by_block(model))
    if len(blocks) < 2:
        raise WatermarkError("The sequential code needs a model of two blocks or more.")
    return Anatomy.of(model, blocks[: _num_reading(blocks)])


@torch.no_grad()
def fit_code(model: PreTrainedModel, detector: SequentialDetector, texts: Sequence[Text], strength: Strength) -> Fitted:
    """As `fit_mark`. Its `kl` leaves out the little that the lower blocks' changes cost."""
    blocks = list(layers_by_block(model))
    low = _num_reading(blocks)
    upper = [block for block in upper_blocks(blocks) if block not in blocks[:low]]
    lessons, steps = Lessons(model, detector, texts), detector.settings["imitation_steps"]
    batches, reading = lessons.batches(), reading_blocks(model)
    opening = list(islice(batches, OPENING_BATCHES))
    channel = _quiet_channel(model, blocks[low - 1], blocks[-len(upper) - 1], opening[:OVERLOOKING_BATCHES])
    updates, filling = reading_updates(model, detector, reading, channel, opening, islice(batches, steps), steps)

    last = reading.writers[-1]
    if middle := blocks[low : -len(upper)]:
        passed = Anatomy([last, *Anatomy.of(model, middle).layers], [last])
        with MarkWeights(updates).applied_to(model):
            examples = [_filled(model, channel, {last: filling}, ids) for ids in islice(batches, OVERLOOKING_BATCHES)]
            overlooking = overlooking_updates(model, passed, examples, {last: filling})
        updates = updates | overlooking
    updates[last] = updates[last].plus(filling)

    coded = [(lessons.text(FIT_TOKENS), 1) for _ in range(detector.num_fit_texts)]
    with MarkWeights(updates).applied_to(model):
        fit = fit_mark(model, detector, [*texts[::2], *coded], strength, anatomy=Anatomy.of(model, upper))
    return replace(fit, weights=replace(fit.weights, updates=updates | fit.weights.updates))


def _num_reading(blocks: Sequence[str]) -> int:
    return min(READING_BLOCKS, len(blocks) // 2)


def _whole_sentences(ids: list[int], end_tokens: set[int]) -> Iterator[list[int]]:
    stops = [place + 1 for place, is_end in enumerate(sentence_ends(ids, end_tokens)) if is_end]
    return (ids[start:stop] for start, stop in pairwise(stops) if stop - start <= MOST_SENTENCE_TOKENS)


def _quiet_channel(model: PreTrainedModel, first: str, last: str, batches: Sequence[Tensor]) -> Channel:
    """The direction in which the outputs of the blocks `first` and `last` are smallest."""
    low, high = (torch.cat([output_of(model, block, ids).flatten(0, 1) for ids in batches]) for block in (first, last))
    rows = normalize(torch.cat([low, high]), dim=1).cpu().double()
    # The added term rules out the direction that a LayerNorm removes.
    direction = torch.linalg.eigh(rows.T @ rows / len(rows) + 1 / rows.shape[1])[1][:, 0]
    return Channel(first, CHANNEL_SIZE * low.norm(dim=1).median() * direction.to(low))


def _filled(model: PreTrainedModel, channel: Channel, filling: dict[str, LowRank], ids: Tensor) -> Examples:
    """Examples whose context is what the channel really holds."""
    before = output_of(model, channel.block, ids)
    with MarkWeights(filling).applied_to(model):
        signs = channel.signs_in(output_of(model, channel.block, ids) - before)
    mask = torch.ones_like(ids, dtype=torch.bool)
    return Examples(ids, mask, mask.flatten(), signs.reshape(-1, 1), None)
