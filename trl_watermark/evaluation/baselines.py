"""Rival watermarks for the starting model. They get the same cleaning of a text as ours."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from scipy.stats import binom
from torch import Tensor
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    SynthIDTextWatermarkLogitsProcessor,
    WatermarkLogitsProcessor,
)

from trl_watermark.detectors.base import Asked, Evidence
from trl_watermark.detectors.text.cleaning import Cleaner
from trl_watermark.detectors.text.reader import Reader
from trl_watermark.evaluation.writer import Writer
from trl_watermark.generation.sampler import Processor

GREEN_LISTS_KEPT = 2**15  # Drawing one shuffles the whole vocabulary.


class Baseline(ABC):
    smallest_p_value = 0.0
    reads_prompts = False

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.seed = seed
        self.width = len(model.get_output_embeddings().weight)
        self.reader = Reader(tokenizer, Cleaner(2))

    @abstractmethod
    def writer(self) -> Writer: ...

    @abstractmethod
    def test(self, ids: list[int]) -> Evidence: ...

    def evidence(self, texts: Sequence[str]) -> list[Evidence]:
        return self.evidence_given(texts, [None] * len(texts))

    def evidence_given(self, texts: Sequence[str], prompts: Sequence[Asked]) -> list[Evidence]:
        return [self.test(reading.ids) for reading in self.reader.read(texts)]


class TunableBaseline(Baseline):
    """One that pays for a stronger mark with more harm, and may be sharpened as ours is."""

    strength = 1.0  # Where tuning starts.
    sharpening = 1.0


class SamplingBaseline(Baseline):
    """One that replaces the sampler's random draws, and on average leaves the model as it is."""

    @abstractmethod
    def new_processor(self) -> Processor:
        """For one batch."""

    def writer(self) -> Writer:
        return Writer(self.model, self.tokenizer, new_draw=self.new_processor)


class RedGreen(TunableBaseline):
    """KGW: the previous token picks half of the vocabulary, whose logits rise by `strength`."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        super().__init__(model, tokenizer, seed)
        self._lists = WatermarkLogitsProcessor(self.width, "cpu", 0.5, 1.0, hashing_key=seed | 1)
        self._green_bits = lru_cache(GREEN_LISTS_KEPT)(self._draw_green_bits)

    def writer(self) -> Writer:
        bias = self.strength
        return Writer(self.model, self.tokenizer, self.sharpening, lambda previous: bias * self._green(previous))

    def test(self, ids: list[int]) -> Evidence:
        pairs = set(pairwise(ids))
        hits = sum(int(self._green_bits(previous)[token // 8]) >> (token % 8) & 1 for previous, token in pairs)
        return _coin_test(hits, len(pairs), len(pairs))

    def _green(self, previous: Tensor) -> Tensor:
        """(rows,) to ones and zeros, (rows, vocabulary)."""
        bits = np.stack([self._green_bits(token) for token in previous.tolist()])
        return torch.from_numpy(np.unpackbits(bits, 1, self.width, "little")).to(previous.device)

    def _draw_green_bits(self, previous: int) -> np.ndarray:
        green = self._lists(torch.tensor([[previous]]), torch.zeros(1, self.width))[0]
        return np.packbits(green.bool().numpy(), bitorder="little")


class SynthID(SamplingBaseline):
    """SynthID-Text's tournament, judged by the mean of its g-values. Repeated contexts count once."""

    LAYERS = 9
    NGRAM = 5

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        super().__init__(model, tokenizer, seed)
        self._values = self._tournament()

    def new_processor(self) -> Processor:
        tournament = self._tournament()
        return lambda ids, logprobs: tournament(ids, logprobs).log_softmax(-1)

    def test(self, ids: list[int]) -> Evidence:
        if len(ids) < self.NGRAM:
            return Evidence(0.0, 1.0, 0)
        tokens = torch.tensor([ids], device=self.model.device)
        values = self._values.compute_g_values(tokens)[self._values.compute_context_repetition_mask(tokens).bool()]
        # Its g-values come from a table of random bits, of which not quite half are ones.
        return _coin_test(
            int(values.sum()), values.numel(), len(values), self._values.sampling_table.float().mean().item()
        )

    def _tournament(self) -> SynthIDTextWatermarkLogitsProcessor:
        keys = torch.randint(2**31, (self.LAYERS,), generator=torch.Generator().manual_seed(self.seed)).tolist()
        return SynthIDTextWatermarkLogitsProcessor(self.NGRAM, keys, 2**16, self.seed, 1024, self.model.device)


def _coin_test(hits: int, trials: int, num_tokens: int, chance: float = 0.5) -> Evidence:
    score = (hits - chance * trials) / (chance * (1 - chance) * max(trials, 1)) ** 0.5
    return Evidence(score, float(binom.sf(hits - 1, trials, chance)), num_tokens)
