"""Rival watermarks, which act on the starting model as it writes. They get the same cleaning of a text as ours."""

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

from trl_watermark.detectors.base import Evidence
from trl_watermark.detectors.text.tokens import tokenize
from trl_watermark.generation.sampler import Processor, Samples
from trl_watermark.models import logprobs_of, solve_strength, vocabulary_chunks

GREEN_LISTS_KEPT = 2**15  # Drawing one shuffles the whole vocabulary.


class Baseline(ABC):
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.seed = seed
        self.width = len(model.get_output_embeddings().weight)

    @abstractmethod
    def new_processor(self) -> Processor:
        """For one batch."""

    @abstractmethod
    def test(self, ids: list[int]) -> Evidence: ...

    def evidence(self, texts: Sequence[str]) -> list[Evidence]:
        return [self.test(ids) for ids in tokenize(texts, self.tokenizer)]


class RedGreen(Baseline):
    """KGW: the previous token picks half of the vocabulary, whose logits rise by `bias`."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        super().__init__(model, tokenizer, seed)
        self.bias = 1.0
        self._lists = WatermarkLogitsProcessor(self.width, "cpu", 0.5, 1.0, hashing_key=seed | 1)
        self._green_bits = lru_cache(GREEN_LISTS_KEPT)(self._draw_green_bits)

    def new_processor(self) -> Processor:
        return lambda ids, logprobs: (logprobs + self.bias * self._green(ids[:, -1])).log_softmax(-1)

    def test(self, ids: list[int]) -> Evidence:
        pairs = set(pairwise(ids))
        hits = sum(int(self._green_bits(previous)[token // 8]) >> (token % 8) & 1 for previous, token in pairs)
        return _coin_test(hits, len(pairs), len(pairs))

    def bias_for(self, samples: Samples, kl: float) -> float:
        """The bias that costs `kl` nats a token on the starting model's `samples`."""
        masses = torch.cat(self._green_masses(samples))
        return solve_strength(lambda bias: _kl(masses, bias).mean().item(), max(kl, 1e-6), 1.0, tolerance=0.001)

    def kl_by_text(self, samples: Samples) -> list[float]:
        return [_kl(masses, self.bias).mean().item() for masses in self._green_masses(samples)]

    def _green(self, previous: Tensor) -> Tensor:
        """(rows,) to ones and zeros, (rows, vocabulary)."""
        bits = np.stack([self._green_bits(token) for token in previous.tolist()])
        return torch.from_numpy(np.unpackbits(bits, 1, self.width, "little")).to(previous.device)

    def _draw_green_bits(self, previous: int) -> np.ndarray:
        green = self._lists(torch.tensor([[previous]]), torch.zeros(1, self.width))[0]
        return np.packbits(green.bool().numpy(), bitorder="little")

    @torch.no_grad()
    def _green_masses(self, samples: Samples) -> tuple[Tensor, ...]:
        mask = samples.response_mask
        hidden = samples.hidden[mask]
        previous = torch.cat([samples.prompt_ids[:, -1:], samples.response_ids[:, :-1]], 1)[mask]
        chunks = vocabulary_chunks(len(hidden), hidden.device)
        masses = [(logprobs_of(self.model, hidden[r]).exp() * self._green(previous[r])).sum(-1) for r in chunks]
        return torch.cat(masses).split(mask.sum(1).tolist())


class SynthID(Baseline):
    """SynthID-Text's tournament, judged by the mean of its g-values. Repeated contexts count once."""

    LAYERS = 9
    NGRAM = 5

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        super().__init__(model, tokenizer, seed)
        self._reader = self._tournament()

    def new_processor(self) -> Processor:
        tournament = self._tournament()
        return lambda ids, logprobs: tournament(ids, logprobs).log_softmax(-1)

    def test(self, ids: list[int]) -> Evidence:
        if len(ids) < self.NGRAM:
            return Evidence(0.0, 1.0, 0)
        tokens = torch.tensor([ids], device=self.model.device)
        values = self._reader.compute_g_values(tokens)[self._reader.compute_context_repetition_mask(tokens).bool()]
        # Its g-values come from a table of random bits, of which not quite half are ones.
        return _coin_test(
            int(values.sum()), values.numel(), len(values), self._reader.sampling_table.float().mean().item()
        )

    def _tournament(self) -> SynthIDTextWatermarkLogitsProcessor:
        keys = torch.randint(2**31, (self.LAYERS,), generator=torch.Generator().manual_seed(self.seed)).tolist()
        return SynthIDTextWatermarkLogitsProcessor(self.NGRAM, keys, 2**16, self.seed, 1024, self.model.device)


def _kl(green_mass: Tensor, bias: float) -> Tensor:
    raised = green_mass * torch.tensor(bias).exp()
    total = raised + 1 - green_mass
    return bias * raised / total - total.log()


def _coin_test(hits: int, trials: int, num_tokens: int, chance: float = 0.5) -> Evidence:
    score = (hits - chance * trials) / (chance * (1 - chance) * max(trials, 1)) ** 0.5
    return Evidence(score, float(binom.sf(hits - 1, trials, chance)), num_tokens)
