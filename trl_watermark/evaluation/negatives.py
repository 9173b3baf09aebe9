"""The unmarked text that a detector learns from."""

import random
from collections.abc import Sequence
from functools import cached_property

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.attacks.text import Editor, TextAttack
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.openings import openings
from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.base import Negatives
from trl_watermark.generation.sampler import Samples, sample_in_batches
from trl_watermark.models import context_length


class TrainingNegatives(Negatives):
    """The starting model's answers to the training prompts, and the user's or the built-in corpus's human text."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Sequence[Prompt],
        human_texts: Sequence[str],
        attacks: Sequence[str],
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.prompts = prompts
        self.human_texts = list(dict.fromkeys(human_texts))
        self.attacks = [TextAttack.parse(name) for name in attacks]
        self.samples: list[Samples] = []  # What `sampled` last drew, and `varied` since.
        self._first_latest = 0

    def human(self, count: int, num_tokens: int, held_out: bool = False) -> list[str]:
        if len(self.human_texts) > 1:
            return self.human_texts[held_out::2][:count]
        return corpus_passages("held_out" if held_out else "train", count, num_tokens)

    def sampled(self, count: int, num_tokens: int, held_out: bool = False) -> list[str]:
        """Every call draws afresh, which keeps the splits apart."""
        prompts = [prompt.ids for prompt in random.choices(self.prompts, k=count)]
        num_tokens = min(num_tokens, context_length(self.model) - max(map(len, prompts)))
        self.samples = list(sample_in_batches(self.model, self.tokenizer, prompts, num_tokens))
        self._first_latest = 0
        return [text for samples in self.samples for text in samples.texts(self.tokenizer)]

    def varied(self, count: int, num_tokens: int) -> list[str]:
        prompts = self.tokenizer(openings(count)).input_ids
        num_tokens = min(num_tokens, context_length(self.model) - max(map(len, prompts)))
        batches = list(sample_in_batches(self.model, self.tokenizer, prompts, num_tokens))
        self._first_latest = len(self.samples)
        self.samples += batches
        written = (text for samples in batches for text in samples.texts(self.tokenizer))
        return [
            self.tokenizer.decode(ids, skip_special_tokens=True) + text
            for ids, text in zip(prompts, written, strict=True)
        ]

    def latest_states(self, model: PreTrainedModel) -> list[Tensor] | None:
        if model is not self.model:
            return None
        latest = self.samples[self._first_latest :]
        return [row[mask] for batch in latest for row, mask in zip(batch.hidden, batch.response_mask, strict=True)]

    def attacked(self, texts: Sequence[str]) -> list[str]:
        """Each text draws one of the attacks."""
        self._editor.rng.seed(random.getrandbits(64))
        drawn, results = self._editor.rng.choices(self.attacks, k=len(texts)), list(texts)
        for attack in dict.fromkeys(drawn):
            rows = [row for row, chosen in enumerate(drawn) if chosen == attack]
            for row, text in zip(rows, self._editor(attack, [texts[row] for row in rows]), strict=True):
                results[row] = text
        return results

    @cached_property
    def _editor(self) -> Editor:
        return Editor(self.human(2000, 64), random.Random())
