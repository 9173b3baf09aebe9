"""What a mark does to answers: repetition, variety, length, reward, KL and a judge's surprise."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.text.reader import turn_ids
from trl_watermark.evaluation.figures import SHARE, Figure, change
from trl_watermark.evaluation.writer import Writer
from trl_watermark.generation.sampler import Samples
from trl_watermark.models import kl_divergence, logprobs_of, vocabulary_chunks

type Content = str | Sequence[Mapping[str, Any]]  # A prompt as text or as a conversation.
Reward = Callable[[Sequence[Prompt], Sequence[str]], Tensor]

KL = "KL from the starting model, nats a token"
REWARD = "alignment reward"
REPETITION = "share of repeated trigrams"
VARIETY = "variety, the share of trigrams that a second answer lacks"
LENGTH = "tokens a response"
JUDGED = "the judge's log-perplexity"


def encode(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    return tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids if texts else []


def repetition(text: str) -> float:
    """The share of word trigrams that repeat an earlier one."""
    trigrams = _trigrams(text.split())
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def variety(
    texts: Sequence[str], second_texts: Sequence[str], tokenizer: PreTrainedTokenizerBase
) -> list[float | None]:
    """The share of each answer's token trigrams that a second answer to its prompt lacks. None if it has none."""
    shares = []
    for first, second in zip(encode(texts, tokenizer), encode(second_texts, tokenizer), strict=True):
        trigrams, known = _trigrams(first), set(_trigrams(second))
        shares.append(sum(trigram not in known for trigram in trigrams) / len(trigrams) if trigrams else None)
    return shares


def log_perplexities(judge: Writer, prompts: Sequence[Content], texts: Sequence[str]) -> list[float | None]:
    """Each answer's nats a token under a judge, which reads the prompt in its own way. None for an empty answer."""
    contexts = [_context_ids(prompt, judge.tokenizer) for prompt in prompts]
    predictions = judge.continuations(contexts, encode(texts, judge.tokenizer))
    return [-logprobs.mean().item() if len(logprobs) else None for logprobs, _ in predictions]


def by_token(
    means: Sequence[float | None], texts: Sequence[str], tokenizer: PreTrainedTokenizerBase
) -> list[float | None]:
    """From each text's mean over its tokens to values whose mean, and its error, are those over all tokens.

    Otherwise an answer of one word, at several nats, would outweigh what a mark does to fifty long ones.
    """
    lengths = [max(len(ids), 1) for ids in encode(texts, tokenizer)]
    weights = [0 if value is None else length for value, length in zip(means, lengths, strict=True)]
    if not any(weights):
        return list(means)
    overall, usual = fmean([value or 0 for value in means], weights), fmean(filter(None, weights))
    pairs = zip(means, weights, strict=True)
    return [None if value is None else overall + (value - overall) * weight / usual for value, weight in pairs]


def _context_ids(prompt: Content, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What a model with this tokenizer would read before it answered."""
    if tokenizer.chat_template and not isinstance(prompt, str):
        return turn_ids(prompt, tokenizer)
    return tokenizer.encode(as_opening(prompt), verbose=False)


def as_opening(prompt: Content) -> str:
    """A prompt as plain text that its answer can follow."""
    return prompt if isinstance(prompt, str) else Prompt([], [dict(turn) for turn in prompt]).text + "\n\n"


@torch.no_grad()
def kl_by_text(writer: Writer, samples: Samples, reference: PreTrainedModel, states: Tensor) -> list[float]:
    """KL(writer ‖ reference) at temperature 1, in nats a token. `states` are the reference's for the same samples."""
    mask = samples.response_mask
    previous = torch.cat([samples.prompt_ids[:, -1:], samples.response_ids[:, :-1]], 1)[mask]
    ours, theirs = samples.hidden[mask], states[mask]
    divergences = [
        kl_divergence(writer.logits(ours[rows], previous[rows]).log_softmax(-1), logprobs_of(reference, theirs[rows]))
        for rows in vocabulary_chunks(len(ours), ours.device)
    ]
    return [text.mean().item() for text in torch.cat(divergences).split(mask.sum(1).tolist())]


def reward_change(reward: Reward, prompts: Sequence[Prompt], before: Sequence[str], after: Sequence[str]) -> Figure:
    return change(REWARD, reward(prompts, before).tolist(), reward(prompts, after).tolist())


def text_changes(before: Sequence[str], after: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> list[Figure]:
    """Repetition, distinct words and length, from two models' answers to the same prompts."""
    lengths = [list(map(len, encode(texts, tokenizer))) for texts in (before, after)]
    return [
        change(REPETITION, list(map(repetition, before)), list(map(repetition, after)), SHARE),
        change("share of distinct words", list(map(_distinct, before)), list(map(_distinct, after)), SHARE),
        change(LENGTH, lengths[0], lengths[1]),
    ]


def _distinct(text: str) -> float | None:
    words = text.split()
    return len(set(words)) / len(words) if words else None


def _trigrams(items: Sequence[Any]) -> list[tuple[Any, ...]]:
    return list(zip(items, items[1:], items[2:], strict=False))
