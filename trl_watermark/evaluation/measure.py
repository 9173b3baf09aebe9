"""Measuring a model and its detector on held-out prompts, from decoded text without the prompt."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import torch
from scipy.stats import binom
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.attacks.text import Editor, TextAttack
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.prompts import Prompt, built_in_prompts
from trl_watermark.detectors.base import MIN_SCORED_TOKENS, Detector, Evidence
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.figures import Figure, Metric, mean, rate, repetition
from trl_watermark.generation.sampler import sample_in_batches, sample_texts
from trl_watermark.models import context_length, load_causal_lm, mean_kl

Reward = Callable[[Sequence[Prompt], Sequence[str]], Tensor]

FPRS = (0.01, 0.001)
WHOLE_RESPONSES = "whole responses"
USABLE_DETECTION_RATE = 0.5
MIN_TEXTS = 16
KL_NAME = "KL from the starting model, nats a token"
SUSPECT_TOKENS = 128


@dataclass(frozen=True)
class Comparison:
    """What the trained and the starting model wrote for the same prompts."""

    prompts: list[Prompt]
    texts: list[str]
    starting_texts: list[str]
    kl: list[float]  # For each text, nats a token.
    num_tokens: int


@torch.no_grad()
def compare(
    model: PreTrainedModel,
    starting_model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt],
    num_texts: int,
    num_tokens: int,
) -> Comparison:
    """Sample both models at temperature 1. Prompts are reused if there are too few."""
    if num_texts < MIN_TEXTS or num_tokens < 1:
        raise WatermarkError(f"A check needs at least {MIN_TEXTS} texts of at least one token.")
    prompts = list(islice(cycle(prompts), num_texts))
    ids = [prompt.ids for prompt in prompts]
    num_tokens = min(num_tokens, context_length(model) - max(map(len, ids)))
    texts, kl = [], []
    for samples in sample_in_batches(model, tokenizer, ids, num_tokens):
        texts += samples.texts(tokenizer)
        for start in range(0, len(samples), 8):
            part = samples[start : start + 8]
            for ours, theirs, mask in zip(part.hidden, part.read_by(starting_model), part.response_mask, strict=True):
                kl.append(mean_kl(model, ours[mask], starting_model, theirs[mask]))
    return Comparison(prompts, texts, sample_texts(starting_model, tokenizer, ids, num_tokens), kl, num_tokens)


def sample_suspect(name: str, count: int) -> list[str]:
    """Texts by a model of unknown descent, on the built-in prompts."""
    model, tokenizer = load_causal_lm(name)
    prompts = built_in_prompts("held_out", tokenizer, count, is_chat=tokenizer.chat_template is not None)
    ids = [prompt.ids for prompt in islice(cycle(prompts), count)]
    return sample_texts(model, tokenizer, ids, min(SUSPECT_TOKENS, context_length(model) - max(map(len, ids))))


def basic_figures(
    comparison: Comparison, detector: Detector, tokenizer: PreTrainedTokenizerBase, reward: Reward | None = None
) -> list[Figure]:
    """Detection, false positives on the starting model's and on human text, and the cost in quality."""
    negatives = {"starting model": comparison.starting_texts, "human speeches": _human_texts(comparison)}
    figures = _rates("detection", WHOLE_RESPONSES, comparison.texts, detector)
    figures += false_positives(negatives, detector)
    figures.append(mean(KL_NAME, comparison.kl))
    for name, texts in (("starting model", comparison.starting_texts), ("this model", comparison.texts)):
        figures += quality(name, comparison.prompts, texts, tokenizer, reward)
    return figures


def quality(
    name: str,
    prompts: Sequence[Prompt],
    texts: Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    reward: Reward | None,
) -> list[Figure]:
    figures = [] if reward is None else [mean(f"alignment reward, {name}", reward(prompts, texts).tolist())]
    return [
        *figures,
        mean(f"share of repeated trigrams, {name}", [repetition(text) for text in texts]),
        mean(f"share of distinct words, {name}", [len(set(t.split())) / max(len(t.split()), 1) for t in texts]),
        mean(f"tokens a response, {name}", [len(ids) for ids in _encode(texts, tokenizer)]),
    ]


def other_model_texts(name: str, prompts: Sequence[Prompt], num_tokens: int) -> dict[str, list[str]]:
    """Another model's answers, under a label that is fit for a card."""
    model, tokenizer = load_causal_lm(name)
    encoded = tokenizer([prompt.text for prompt in prompts], verbose=False).input_ids
    ids = [tokens[-64:] or [tokenizer.eos_token_id] for tokens in encoded]
    label = "another model" if Path(name).exists() else f"another model, {name}"
    return {label: sample_texts(model, tokenizer, ids, min(num_tokens, context_length(model) - max(map(len, ids))))}


def openings(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase, length: int) -> list[str]:
    """The first `length` tokens of the texts that have so many."""
    return [tokenizer.decode(ids[:length]) for ids in _encode(texts, tokenizer) if len(ids) >= length]


def false_positives(negatives: Mapping[str, Sequence[str]], detector: Detector) -> list[Figure]:
    return [figure for name, texts in negatives.items() for figure in _rates("false_positives", name, texts, detector)]


def detection_by_length(comparison: Comparison, detector: Detector, tokenizer: PreTrainedTokenizerBase) -> list[Figure]:
    """Detection of the responses' openings, among responses that are long enough."""
    figures = []
    for length in (32, 64, 96, 128, 192):
        if len(texts := openings(comparison.texts, tokenizer, length)) >= MIN_TEXTS:
            figures += _rates("detection", f"first {length} tokens", texts, detector, length)
    return figures


def robustness(comparison: Comparison, detector: Detector) -> list[Figure]:
    """Detection after word substitution, with false positives under the same edit."""
    edit, attack = Editor(_human_texts(comparison), random.Random(0)), TextAttack("substitute", 0.2)
    figures = _rates("robustness", attack.label, edit(attack, comparison.texts), detector)
    unmarked = {f"starting model, {attack.label}": edit(attack, comparison.starting_texts)}
    return figures + false_positives(unmarked, detector)


def rates(
    metric: Metric, name: str, evidence: Sequence[Evidence], smallest_p_value: float, num_tokens: int | None = None
) -> list[Figure]:
    """Marked texts that are too short count as missed. Unmarked ones are left out, since they can't be flagged."""
    p_values = [found.p_value for found in evidence if found.num_scored_tokens >= MIN_SCORED_TOKENS]
    if metric != "false_positives":
        p_values += [1.0] * (len(evidence) - len(p_values))
    return [rate(metric, name, p_values, fpr, num_tokens) for fpr in FPRS if p_values and fpr >= smallest_p_value]


def problems(figures: Sequence[Figure]) -> list[str]:
    """Why the watermark is unfit for use. Empty if it is fit."""
    found = []
    loosest = [figure for figure in figures if figure.fpr == FPRS[0]]
    detection = next((f.value for f in loosest if f.metric == "detection" and f.name == WHOLE_RESPONSES), 0.0)
    if detection < USABLE_DETECTION_RATE:
        found.append(
            f"The watermark doesn't show: {detection:.0%} of the model's texts were detected at p ≤ {FPRS[0]}, and "
            f"{USABLE_DETECTION_RATE:.0%} is the least that counts. Lower alpha, raise kl_budget or train for longer."
        )
    found += [
        f"The detector flags unmarked text: {f.value:.1%} of {f.n} texts ({f.name}) at p ≤ {f.fpr}."
        for f in figures
        # More than a detector that keeps its promise would flag once in 2,000 such samples.
        if f.metric == "false_positives" and binom.sf(round(f.value * f.n) - 1, f.n, f.fpr) < 0.0005
    ]
    return found


def _rates(
    metric: Metric, name: str, texts: Sequence[str], detector: Detector, num_tokens: int | None = None
) -> list[Figure]:
    return rates(metric, name, detector.evidence(texts), detector.smallest_p_value, num_tokens)


def _human_texts(comparison: Comparison) -> list[str]:
    return corpus_passages("held_out", len(comparison.texts), max(1, comparison.num_tokens * 5 // 6))


def _encode(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    return tokenizer(list(texts), add_special_tokens=False).input_ids
