"""A watermark as an evaluation sees it: something that writes texts and something that scores them, through a cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.base import Asked, Evidence
from trl_watermark.evaluation.cache import CHUNK_TEXTS, Cache
from trl_watermark.evaluation.detection import Scorer
from trl_watermark.evaluation.quality import kl_by_text
from trl_watermark.evaluation.rare_words import rare_word_hits
from trl_watermark.evaluation.tasks import Task, task_outcomes
from trl_watermark.evaluation.writer import PLAIN, Ids, Sampling, Writer
from trl_watermark.models import token_logprobs

STORED_EVIDENCE = ("score", "p_value", "num_scored_tokens", "least_p_value")  # A row may lack the last.


@dataclass(frozen=True)
class Author:
    """A writer that is built only if something is missing from the cache, where `key` names it."""

    key: str
    writer: Callable[[], Writer]


@dataclass(frozen=True)
class Method:
    name: str
    author: Author
    scorer: Scorer
    settings: str = ""
    keeps_the_model: bool = False  # Its accuracy is the starting model's, by construction.


@dataclass(frozen=True)
class Written:
    """Texts. The first chunk's may have their log-perplexity under the starting model, and their KL from it."""

    texts: list[str]
    kl: list[float]
    log_perplexity: list[float]


@dataclass
class CachedScorer:
    cache: Cache
    key: str
    scorer: Callable[[], Scorer]
    smallest_p_value: float = 0.0
    reads_prompts: bool = False

    def evidence(self, texts: Sequence[str]) -> list[Evidence]:
        return self._cached(f"Judging: {self.key}", texts, lambda chunk: self.scorer().evidence(chunk))

    def evidence_given(self, texts: Sequence[str], prompts: Sequence[Asked]) -> list[Evidence]:
        def compute(pairs: Sequence[Any]) -> list[Evidence]:
            return self.scorer().evidence_given([text for text, _ in pairs], [prompt for _, prompt in pairs])

        return self._cached(f"Judging with prompts: {self.key}", list(zip(texts, prompts, strict=True)), compute)

    def _cached(self, description: str, items: Sequence[Any], compute: Callable[..., list[Evidence]]) -> list[Evidence]:
        def rows(chunk: Sequence[Any]) -> list[Any]:
            return [[getattr(found, name) for name in STORED_EVIDENCE] for found in compute(chunk)]

        stored = self.cache.for_each(description, None, items, rows)
        return [Evidence(**dict(zip(STORED_EVIDENCE, row, strict=False))) for row in stored]


@dataclass
class Bench:
    """Puts writers to work, and keeps what they give."""

    cache: Cache
    starting_model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    num_tokens: int
    full_length: bool = False

    def scorer(self, key: str, scorer: Scorer) -> CachedScorer:
        return CachedScorer(self.cache, key, lambda: scorer, scorer.smallest_p_value, scorer.reads_prompts)

    def write(self, author: Author, prompts: Sequence[Prompt], sampling: Sampling) -> Written:
        """Texts, with what the first of them cost."""
        key, first = _key(author, sampling), [prompt.ids for prompt in prompts[:CHUNK_TEXTS]]
        stored = self.cache.get(
            f"Writing: {key}", [first, self.num_tokens], lambda: vars(self._costed(author.writer(), first, sampling))
        )
        written = Written(**stored)
        return replace(
            written, texts=written.texts + self.texts(author, prompts[CHUNK_TEXTS:], sampling, "Writing more")
        )

    def texts(
        self, author: Author, prompts: Sequence[Prompt], sampling: Sampling, purpose: str = "Writing"
    ) -> list[str]:
        """Another `purpose` gives other answers to the same prompts."""
        return self.cache.for_each(
            f"{purpose}: {_key(author, sampling)}",
            self.num_tokens,
            [prompt.ids for prompt in prompts],
            lambda chunk: author.writer().texts(chunk, self.num_tokens, sampling, may_stop=not self.full_length),
        )

    def rare_word_hits(self, author: Author) -> list[bool]:
        return self.cache.get(f"Guessing rare words: {author.key}", [], lambda: rare_word_hits(author.writer()))

    def task_outcomes(self, author: Author, tasks: Mapping[str, Task], limit: int | None) -> dict[str, list[float]]:
        def outcomes(name: str) -> list[float]:
            return self.cache.get(
                f"Answering {name!r}: {author.key}",
                [tasks[name].file_hash, limit],
                lambda: task_outcomes(author.writer(), {name: tasks[name]}, slice(limit))[name],
            )

        return {name: outcomes(name) for name in tasks}

    def _costed(self, writer: Writer, ids: Sequence[Ids], sampling: Sampling) -> Written:
        start, written = self.starting_model, Written([], [], [])
        for samples in writer.samples(ids, self.num_tokens, sampling, may_stop=not self.full_length):
            written.texts.extend(samples.texts(self.tokenizer))
            states = samples.hidden if writer.model is start else samples.states_in(start)
            if writer.model is not start or writer.offsets:
                written.kl.extend(kl_by_text(writer, samples, start, states))
            for theirs, tokens, mask in zip(states, samples.response_ids, samples.response_mask, strict=True):
                written.log_perplexity.append(-token_logprobs(start, theirs[mask], tokens[mask]).mean().item())
        return written


def _key(author: Author, sampling: Sampling) -> str:
    return author.key if sampling == PLAIN else f"{author.key}, {sampling}"
