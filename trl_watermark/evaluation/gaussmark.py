"""GaussMark, a rival that also marks weights: keyed Gaussian noise in one matrix.

The test projects the gradient of a text's log-probability, at the unmarked weights, onto the noise. For a text that
doesn't depend on the key, that is exactly standard normal.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.stats import norm
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import Asked, Evidence
from trl_watermark.detectors.text.reader import empty_turn
from trl_watermark.evaluation.baselines import TunableBaseline
from trl_watermark.evaluation.writer import Writer
from trl_watermark.models import context_length, frozen_copy, last_hidden_states, logits_of
from trl_watermark.models.layers import block_of, linear_layers


class GaussMark(TunableBaseline):
    """`strength` is the noise's spread over that of the weights of `layer`, which is a module's name."""

    reads_prompts = True
    strength = 0.25

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seed: int, layer: str) -> None:
        super().__init__(model, tokenizer, seed)
        self.layer = layer
        # It reads prompts, and their absence, as our detector does.
        self.reader = replace(self.reader, opening=tuple(empty_turn(tokenizer)), prompt_room=context_length(model) // 2)
        self._weight: Tensor = model.get_submodule(layer).weight.detach()
        self._differentiable = self._twin(self._weight, requires_grad=True)
        noise = torch.randn(self._weight.shape, generator=torch.Generator().manual_seed(seed))
        self._noise = noise.to(self._weight.device)

    @staticmethod
    def candidates(model: PreTrainedModel) -> list[str]:
        """Layers worth trying: the largest of the last block, and of the one two thirds of the way up."""
        last = model.config.get_text_config().num_hidden_layers - 1
        layers = {
            name: layer.weight.numel()
            for name, layer in linear_layers(model).items()
            if block_of(name) in (last * 2 // 3, last)
        }
        return [name for name, size in layers.items() if size == max(layers.values())]

    def writer(self) -> Writer:
        marked = self._weight + self.strength * self._weight.float().std() * self._noise
        return Writer(self._twin(marked.to(self._weight.dtype)), self.tokenizer, self.sharpening)

    def evidence_given(self, texts: Sequence[str], prompts: Sequence[Asked]) -> list[Evidence]:
        return [self.test(reading.ids, reading.start) for reading in self.reader.read(texts, prompts)]

    @torch.enable_grad()
    def test(self, ids: list[int], start: int = 0) -> Evidence:
        """`ids[:start]` is context. Of a text longer than the model's context, the end is read."""
        tokens = ids[-context_length(self.model) :]
        count = min(len(ids) - start, len(tokens) - 1)
        if count < 1:
            return Evidence(0.0, 1.0, 0)
        row = torch.tensor([tokens], device=self.model.device)
        hidden = last_hidden_states(self._differentiable, row[:, :-1], torch.ones_like(row[:, :-1]))[0, -count:]
        logprob = -cross_entropy(logits_of(self._differentiable, hidden), row[0, -count:], reduction="sum")
        gradient = torch.autograd.grad(logprob, self._differentiable.get_submodule(self.layer).weight)[0].float()
        score = ((gradient * self._noise).sum() / gradient.norm().clamp(min=1e-30)).item()
        return Evidence(score, float(norm.sf(score)), count)

    def _twin(self, weight: Tensor, requires_grad: bool = False) -> PreTrainedModel:
        twin = frozen_copy(self.model, share_weights=True)
        twin.get_submodule(self.layer).weight = nn.Parameter(weight, requires_grad)
        return twin
