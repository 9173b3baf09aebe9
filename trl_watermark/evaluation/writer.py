"""A model as its users meet it: what it writes under their sampling settings, and which continuation it prefers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.evaluation.figures import Sample
from trl_watermark.generation.drawing import nucleus
from trl_watermark.generation.sampler import Processor, Samples, sample_in_batches
from trl_watermark.models import context_length, last_hidden_states, logits_of, pad, rows_per_pass, vocabulary_chunks

MOST_TOKENS_A_PASS = 16_384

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
        readers: dict[tuple[int, ...], list[int]] = {}
        for row, text in enumerate(texts):
            if places[row]:
                readers.setdefault(tuple(text[:-1]), []).append(row)
        results = [(torch.zeros(0), torch.zeros(0, dtype=torch.bool))] * len(texts)
        for batch in self._batches(list(readers)):
            ids, mask = pad(batch, self.model.device)
            # The padding comes last, where no token of a causal model sees it, and a full mask is faster.
            hidden = last_hidden_states(self.model, ids, torch.ones_like(mask))
            rows = [(line, row) for line, read in enumerate(batch) for row in readers[read]]
            wanted = [(line, place - 1, texts[row][place]) for line, row in rows for place in places[row]]
            lines, columns, tokens = torch.tensor(wanted, device=ids.device).T
            logprobs, hits = self._predicted(hidden[lines, columns], ids[lines, columns], tokens)
            sizes = [len(places[row]) for _, row in rows]
            for (_, row), *result in zip(rows, logprobs.split(sizes), hits.split(sizes), strict=True):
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

    def _batches(self, texts: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
        """Of like lengths, the longest first, so that too little memory shows at once."""
        texts, start = sorted(texts, key=len, reverse=True), 0
        while start < len(texts):
            length = len(texts[start])
            size = rows_per_pass(length, self.model.device, MOST_TOKENS_A_PASS // length)
            yield texts[start : start + size]
            start += size
