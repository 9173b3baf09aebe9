"""A model as its users meet it: what it writes under their sampling settings, and which continuation it prefers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.evaluation.figures import Sample
from trl_watermark.generation.drawing import nucleus
from trl_watermark.generation.sampler import Processor, Samples, sample_in_batches
from trl_watermark.models import context_length, logits_of, vocabulary_chunks
from trl_watermark.models.reading import shared_states_of

TEXTS_PER_PREDICTION = 32

type Ids = Sequence[int]


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float = 1.0

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    def __str__(self) -> str:
        if self.is_greedy:
            return "greedy decoding"
        return f"temperature {self.temperature:g}" + (f" and top-p {self.top_p:g}" if self.top_p < 1 else "")

    def described(self, prompts: str, num_tokens: int, full_length: bool = False) -> Sample:
        """For a report, on responses to the `prompts` that this describes."""
        length = f"{num_tokens} tokens, with the stop tokens barred," if full_length else f"up to {num_tokens} tokens"
        description = f"Responses of {length} to {prompts}, written with {self}."
        return Sample(description=description, temperature=self.temperature, top_p=self.top_p, max_tokens=num_tokens)


PLAIN, CHAT, GREEDY = Sampling(1.0), Sampling(0.7, 0.9), Sampling(0.0)
SAMPLINGS = {"plain": PLAIN, "chat": CHAT, "greedy": GREEDY}


@dataclass(frozen=True)
class Writer:
    """A plain model is `Writer(model, tokenizer)`. The other fields are for rivals, and act in every measurement."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    sharpening: float = 1.0  # A factor on the logits, after `offsets`.
    # From the previous tokens, (rows,), to what is added to the logits, before temperature and top-p as weights would.
    offsets: Callable[[Tensor], Tensor] | None = None
    # Stands in for one batch's random draws, of which greedy decoding makes none.
    new_draw: Callable[[], Processor] | None = None

    def samples(
        self, prompts: Sequence[Ids], num_tokens: int, sampling: Sampling = PLAIN, may_stop: bool = True
    ) -> Iterator[Samples]:
        temperature, top_p = sampling.temperature / self.sharpening, sampling.top_p
        new_processor = None if sampling.is_greedy else self.new_draw
        if offsets := self.offsets:

            def shifted(ids: Tensor, logprobs: Tensor) -> Tensor:
                logprobs = (logprobs + offsets(ids[:, -1]) / (temperature or 1)).log_softmax(-1)
                return nucleus(logprobs, sampling.top_p) if sampling.top_p < 1 else logprobs

            new_processor, top_p = lambda: shifted, 1.0
        return sample_in_batches(
            *(self.model, self.tokenizer, prompts, num_tokens, new_processor),
            may_stop=may_stop,
            temperature=temperature,
            top_p=top_p,
        )

    def texts(
        self, prompts: Sequence[Ids], num_tokens: int, sampling: Sampling = PLAIN, may_stop: bool = True
    ) -> list[str]:
        batches = self.samples(prompts, num_tokens, sampling, may_stop)
        return [text for samples in batches for text in samples.texts(self.tokenizer)]

    def logits(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """From states, (positions, hidden), and the tokens that they were read at, (positions,)."""
        logits = logits_of(self.model, hidden)
        logits = logits + self.offsets(previous) if self.offsets else logits
        return logits if self.sharpening == 1 else logits * self.sharpening

    @torch.no_grad()
    def predictions(self, texts: Sequence[Ids], places: Sequence[Sequence[int]]) -> list[tuple[Tensor, Tensor]]:
        """For the tokens at each text's `places`, from 1 on: their log-probabilities, and whether each is likeliest.

        Texts that differ only in their last token are read once, and only `places` meet the vocabulary.
        """
        rows = [row for row in range(len(texts)) if places[row]]
        results = [(torch.zeros(0), torch.zeros(0, dtype=torch.bool))] * len(texts)
        read = shared_states_of(self.model, [texts[row][:-1] for row in rows])
        for batch in batched(((rows[index], hidden) for index, hidden in read), TEXTS_PER_PREDICTION):
            states = torch.cat([hidden[[place - 1 for place in places[row]]] for row, hidden in batch])
            pairs = [texts[row][place - 1 : place + 1] for row, _ in batch for place in places[row]]
            logprobs, hits = self._predicted(states, *torch.tensor(pairs, device=states.device).T)
            sizes = [len(places[row]) for row, _ in batch]
            for (row, _), *result in zip(batch, logprobs.split(sizes), hits.split(sizes), strict=True):
                results[row] = (result[0], result[1])
        return results

    def continuations(self, contexts: Sequence[Ids], endings: Sequence[Ids]) -> list[tuple[Tensor, Tensor]]:
        """`predictions` of each ending's tokens. What doesn't fit in the model's context is cut from the start."""
        room = context_length(self.model) + 1
        texts = [[*context, *ending][-room:] for context, ending in zip(contexts, endings, strict=True)]
        places = [range(max(1, len(ids) - len(ending)), len(ids)) for ids, ending in zip(texts, endings, strict=True)]
        return self.predictions(texts, places)

    def _predicted(self, hidden: Tensor, previous: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, hits = [], []
        for chunk in vocabulary_chunks(len(hidden), hidden.device):
            logits = self.logits(hidden[chunk], previous[chunk])
            logprobs.append(logits.log_softmax(-1).gather(1, tokens[chunk, None])[:, 0])
            hits.append(logits.argmax(-1) == tokens[chunk])
        return torch.cat(logprobs).cpu(), torch.cat(hits).cpu()
