"""EXP and ITS (Kuditipudi et al., 2023): a key sequence stands in for the sampler's randomness.

A text is aligned with every rotation of the key, both straight and with insertions and deletions. Its p-value comes
from a Gumbel fit to simulated unmarked texts, so it is approximate.
"""

from abc import abstractmethod
from itertools import count

import numpy as np
import torch
from scipy.stats import gumbel_r
from torch import Tensor
from torch.nn.functional import one_hot
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import Evidence
from trl_watermark.evaluation.baselines import SamplingBaseline
from trl_watermark.generation.sampler import Processor

KEY_LENGTH = 256
SIMULATIONS = 64


class KeyedSampler(SamplingBaseline):
    gap_cost: float

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        super().__init__(model, tokenizer, seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.draw_key()
        self._null = torch.zeros(SIMULATIONS, 2, 0)

    @abstractmethod
    def draw_key(self) -> None: ...

    @abstractmethod
    def choose(self, probabilities: Tensor, places: Tensor) -> Tensor:
        """The token for each row, (batch,), given its place in the key."""

    @abstractmethod
    def costs(self, tokens: Tensor) -> Tensor:
        """(tokens, KEY_LENGTH): low where that place in the key would favour the token."""

    def new_processor(self) -> Processor:
        steps = count()
        offsets: list[Tensor] = []

        def process(_: Tensor, logprobs: Tensor) -> Tensor:
            if not offsets:  # Or every response to one prompt would be the same.
                offsets.append(torch.randint(KEY_LENGTH, (len(logprobs),)))
            tokens = self.choose(logprobs.exp().cpu(), (offsets[0] + next(steps)) % KEY_LENGTH)
            return one_hot(tokens, self.width).to(logprobs).log()

        return process

    def test(self, ids: list[int]) -> Evidence:
        if not ids:
            return Evidence(0.0, 1.0, 0)
        pieces = torch.tensor(ids).split(KEY_LENGTH)
        if self._null.shape[-1] < len(pieces[0]):
            length = min(KEY_LENGTH, len(pieces[0]) + 32)
            drawn = torch.randint(self.width, (SIMULATIONS, length), generator=torch.Generator().manual_seed(0))
            self._null = torch.stack([self._matches(tokens) for tokens in drawn])
        scores = []
        for piece in pieces:
            spread, mean = torch.std_mean(self._null[..., len(piece) - 1], 0)
            scores += ((self._matches(piece)[:, -1] - mean) / spread.clamp(min=1e-6)).tolist()
        p_value = len(scores) * gumbel_r.sf(max(scores) * gumbel_r.std() + np.euler_gamma)
        return Evidence(max(scores), min(float(p_value), 1.0), len(ids))

    def _matches(self, tokens: Tensor) -> Tensor:
        """(2, tokens): how well each prefix matches its best rotation of the key, straight and with edits."""
        costs, length = self.costs(tokens), len(tokens)
        places = (torch.arange(KEY_LENGTH)[:, None] + torch.arange(length)) % KEY_LENGTH
        straight = costs[torch.arange(length), places].cumsum(1).amin(0)
        gaps = self.gap_cost * torch.arange(length + 1)
        row, edited = gaps.expand(KEY_LENGTH, -1), []
        for index in range(length):  # Levenshtein's table, a row at a time and for all rotations at once.
            matched = torch.minimum(row[:, :-1] + costs[index, places], row[:, 1:] + self.gap_cost)
            row = (torch.cat([row[:, :1] + self.gap_cost, matched], 1) - gaps).cummin(1).values + gaps
            edited.append(row[:, index + 1].min())
        return -torch.stack([straight, torch.stack(edited)])


class ExponentialMinimum(KeyedSampler):
    gap_cost = 0.0

    def draw_key(self) -> None:
        self.uniforms = torch.rand(KEY_LENGTH, self.width, generator=self.generator).clamp(1e-7, 1 - 1e-7)

    def choose(self, probabilities: Tensor, places: Tensor) -> Tensor:
        return (self.uniforms[places].log() / probabilities).argmax(1)

    def costs(self, tokens: Tensor) -> Tensor:
        return (1 - self.uniforms[:, tokens].T).log()


class InverseTransform(KeyedSampler):
    gap_cost = 0.4

    def draw_key(self) -> None:
        self.uniforms = 1 - torch.rand(KEY_LENGTH, generator=self.generator)
        self.order = torch.randperm(self.width, generator=self.generator)
        self.ranks = self.order.argsort() / (self.width - 1)

    def choose(self, probabilities: Tensor, places: Tensor) -> Tensor:
        cumulative = probabilities[:, self.order].cumsum(1)
        return self.order[torch.searchsorted(cumulative, self.uniforms[places, None] * cumulative[:, -1:])[:, 0]]

    def costs(self, tokens: Tensor) -> Tensor:
        distances = (self.ranks[tokens, None] - self.uniforms).abs()
        # Each token's mean is moved to that of a random one, or texts that favour middling ranks would match any key.
        return distances - distances.mean(1, keepdim=True) + 1 / 3
