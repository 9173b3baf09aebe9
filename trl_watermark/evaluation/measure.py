"""The check that closes every run: a model against its starting model, on held-out prompts, from decoded text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from scipy.stats import binomtest
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.prompts import Prompt, built_in_prompts
from trl_watermark.detectors.base import Detector
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.detection import (
    WHOLE_RESPONSES,
    detection,
    detection_of_openings,
    false_positives,
    prompt_settings,
)
from trl_watermark.evaluation.figures import NOT_NEGATIVE, Figure, mean
from trl_watermark.evaluation.names import HUMAN, STARTING_MODEL
from trl_watermark.evaluation.quality import KL, Reward, kl_by_text, reward_change, text_changes
from trl_watermark.evaluation.rare_words import NUM_PASSAGES, rare_word_change
from trl_watermark.evaluation.writer import PLAIN, Ids, Sampling, Writer
from trl_watermark.models import context_length, load_causal_lm

USABLE_DETECTION_RATE, USABLE_FPR = 0.5, 0.01
FALSE_ALARM_RATE = 0.0005  # How often one figure of a detector that keeps its promise counts as a problem.
MIN_TEXTS = 16
SUSPECT_TOKENS = 128
OTHER_PROMPT_TOKENS = 64
LENGTHS = (32, 64, 96, 128, 192, 256, 384, 512)


@dataclass(frozen=True)
class Comparison:
    """What the trained and the starting model wrote for the same prompts."""

    prompts: list[Prompt]
    texts: list[str]
    starting_texts: list[str]
    kl: list[float]  # For each text, nats a token.
    num_tokens: int
    rare_words: Figure


@torch.no_grad()
def compare(
    model: PreTrainedModel,
    starting_model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt],
    num_texts: int,
    num_tokens: int,
    sampling: Sampling = PLAIN,
) -> Comparison:
    """Sample both models. Prompts are reused if there are too few."""
    if num_texts < MIN_TEXTS or num_tokens < 1:
        raise WatermarkError(f"A check needs at least {MIN_TEXTS} texts of at least one token.")
    prompts = list(islice(cycle(prompts), num_texts))
    ids = [prompt.ids for prompt in prompts]
    num_tokens = _room(model, ids, num_tokens)
    ours, theirs = Writer(model, tokenizer), Writer(starting_model, tokenizer)
    texts, kl = [], []
    for samples in ours.samples(ids, num_tokens, sampling):
        texts += samples.texts(tokenizer)
        kl += kl_by_text(ours, samples, starting_model, samples.states_in(starting_model))
    rare_words = rare_word_change(theirs, ours, min(num_texts, NUM_PASSAGES))
    return Comparison(prompts, texts, theirs.texts(ids, num_tokens, sampling), kl, num_tokens, rare_words)


def basic_figures(
    comparison: Comparison, detector: Detector, tokenizer: PreTrainedTokenizerBase, reward: Reward | None = None
) -> list[Figure]:
    """Detection at the default threshold first, then false positives, and what the model paid."""
    before, after = comparison.starting_texts, comparison.texts
    figures = verdicts(comparison, detector)
    figures += false_positives(detector, {HUMAN: human_texts(len(after), comparison.num_tokens)})
    figures += [comparison.rare_words, mean(KL, comparison.kl, NOT_NEGATIVE)]
    if reward is not None:
        figures.append(reward_change(reward, comparison.prompts, before, after))
    return figures + text_changes(before, after, tokenizer)


def verdicts(comparison: Comparison, detector: Detector) -> list[Figure]:
    """On both models' whole responses: without their prompts, and then with them if the detector reads prompts."""
    figures = []
    for asked in prompt_settings(detector, comparison.prompts):
        figures += detection(detector, comparison.texts, asked)
        figures += false_positives(detector, {STARTING_MODEL: comparison.starting_texts}, asked)
    return sorted(figures, key=lambda figure: figure.metric != "detection")


def detection_by_length(comparison: Comparison, detector: Detector, tokenizer: PreTrainedTokenizerBase) -> list[Figure]:
    lengths = [length for length in LENGTHS if length <= comparison.num_tokens]
    return detection_of_openings(detector, comparison.texts, tokenizer, lengths)


def problems(figures: Sequence[Figure]) -> list[str]:
    """Why the watermark is unfit for use. Empty if it is fit."""
    found = []
    wanted = ("detection", WHOLE_RESPONSES, USABLE_FPR)
    detected = next((f.value for f in figures if (f.metric, f.name, f.fpr) == wanted), None) or 0.0
    if detected < USABLE_DETECTION_RATE:
        found.append(
            f"The watermark doesn't show: {detected:.0%} of the model's texts were detected even at p ≤ {USABLE_FPR}, "
            f"and {USABLE_DETECTION_RATE:.0%} is the least that counts. Lower alpha, or in training raise kl_budget or "
            "train for longer."
        )
    return found + [
        f"The detector flags unmarked text: {f.value:.1%} of {f.n} texts ({f.name}) at p ≤ {f.fpr}."
        for f in figures
        if f.metric == "false_positives"
        and f.value
        and binomtest(round(f.value * f.n), f.n, f.fpr, alternative="greater").pvalue < FALSE_ALARM_RATE
    ]


def human_texts(count: int, num_tokens: int) -> list[str]:
    return corpus_passages("held_out", count, max(1, num_tokens * 5 // 6))


def sample_suspect(name: str, count: int) -> list[str]:
    """Texts by a model of unknown descent, on the built-in prompts."""
    model, tokenizer = load_causal_lm(name)
    prompts = built_in_prompts("held_out", tokenizer, count, is_chat=tokenizer.chat_template is not None)
    ids = [prompt.ids for prompt in islice(cycle(prompts), count)]
    return Writer(model, tokenizer).texts(ids, _room(model, ids, SUSPECT_TOKENS))


def other_model_texts(name: str, prompts: Sequence[Prompt], num_tokens: int) -> list[str]:
    model, tokenizer = load_causal_lm(name)
    encoded = tokenizer([prompt.text for prompt in prompts], verbose=False).input_ids
    ids = [tokens[-OTHER_PROMPT_TOKENS:] or [tokenizer.eos_token_id] for tokens in encoded]
    return Writer(model, tokenizer).texts(ids, _room(model, ids, num_tokens))


def _room(model: PreTrainedModel, prompts: Sequence[Ids], num_tokens: int) -> int:
    return min(num_tokens, context_length(model) - max(map(len, prompts)))
