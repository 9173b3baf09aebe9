"""Setting a rival's strength so that it does as much harm as our mark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.baselines import TunableBaseline
from trl_watermark.evaluation.figures import accuracy_change
from trl_watermark.evaluation.gaussmark import GaussMark
from trl_watermark.evaluation.quality import kl_by_text
from trl_watermark.evaluation.rare_words import RARE_WORDS, rare_word_hits
from trl_watermark.evaluation.writer import Ids, Writer
from trl_watermark.models import solve_strength

TRIAL_KL, TRIAL_TOKENS = 0.1, 64


@dataclass(frozen=True)
class Harm:
    """How to measure a writer's harm, how much is wanted, and how nearly the strength must be found."""

    name: str
    of: Callable[[Writer], float]
    target: float
    tolerance: float = 0.1


def lost_accuracy(unmarked_hits: Sequence[bool], marked_hits: Sequence[bool]) -> Harm:
    """From `rare_word_hits`. A loss too small to measure counts as its margin of error, or no mark would be left."""
    ours = accuracy_change(RARE_WORDS, unmarked_hits, marked_hits)
    if ours.value is None or ours.low is None:
        raise WatermarkError("This tokenizer has no rare words to tune a rival on. Set `tune_to: kl` in a --recipe.")
    target = max(-ours.value, ours.value - ours.low)
    name = f"a loss of {100 * target:.2f} points on {RARE_WORDS}"
    return Harm(name, lambda writer: fmean(unmarked_hits) - fmean(rare_word_hits(writer)), target)


def divergence(unmarked: Writer, prompts: Sequence[Ids], num_tokens: int, kl: float) -> Harm:
    """Nats a token, on the unmarked model's answers to one batch of prompts."""
    answers = cache(lambda: next(unmarked.samples(prompts, num_tokens)))

    def of(writer: Writer) -> float:
        samples = answers()
        read = samples if writer.model is unmarked.model else replace(samples, hidden=samples.states_in(writer.model))
        return fmean(kl_by_text(writer, read, unmarked.model, samples.hidden))

    return Harm(f"a KL of {kl:.3f} nats a token", of, max(kl, 1e-6), tolerance=0.02)


def tune(rival: TunableBaseline, harm: Harm) -> float:
    """Set `rival.strength` to where it does that harm, and return it."""

    def harm_at(strength: float) -> float:
        rival.strength = strength
        return harm.of(rival.writer())

    rival.strength = solve_strength(harm_at, harm.target, rival.strength, harm.tolerance)
    return rival.strength


def best_gaussmark_layer(unmarked: Writer, prompts: Sequence[Ids], num_tokens: int, seed: int) -> str:
    """The candidate whose own answers score highest at one KL."""
    num_tokens = min(num_tokens, TRIAL_TOKENS)
    harm = replace(divergence(unmarked, prompts, num_tokens, TRIAL_KL), tolerance=0.1)

    def score(layer: str) -> float:
        rival = GaussMark(unmarked.model, unmarked.tokenizer, seed, layer)
        tune(rival, harm)
        return fmean(found.score for found in rival.evidence(rival.writer().texts(prompts, num_tokens)))

    return max(GaussMark.candidates(unmarked.model), key=score)
