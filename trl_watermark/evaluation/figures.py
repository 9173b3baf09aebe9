"""Measured values, each with its sample size and 95% interval."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, Field
from scipy.stats import binomtest, ttest_1samp

from trl_watermark.errors import printable

Metric = Literal["detection", "false_positives", "robustness", "separation", "accuracy", "quality"]
Topic = Literal["tasks", "judge", "other_models", "paraphrase", "quantize", "finetune", "merge", "restore"]
Bounds = tuple[float, float]

ANY, NOT_NEGATIVE, SHARE = (-math.inf, math.inf), (0.0, math.inf), (0.0, 1.0)
PREFIXES = {
    "detection": "detected, ",
    "false_positives": "false positives, ",
    "robustness": "detected, ",
    "accuracy": "accuracy, ",
}


class Sample(BaseModel):
    """The texts that some figures share. Figures from two samples never stand in one table."""

    description: str
    temperature: float | None = Field(default=None, description="0 is greedy decoding. Null if nothing was sampled.")
    top_p: float | None = None
    max_tokens: int | None = None


class Figure(BaseModel):
    """One measurement."""

    metric: Metric
    name: str = Field(description="What was measured: the kind of text, the attack, the task or the quantity.")
    value: float | None = Field(description="With `before`, the paired change. Null if no text could be measured.")
    low: float | None = Field(description="Lower end of the 95% interval. Null if the sample doesn't give one.")
    high: float | None
    n: int = Field(description="Number of texts, or of a task's items.")
    fpr: float | None = Field(default=None, description="For a rate: the p-value at or below which a text was flagged.")
    num_tokens: int | None = Field(default=None, description="For a rate by length: the length of every text.")
    num_words: int | None = Field(default=None, description="For a rate by length: the texts' mean length in words.")
    too_short: int = Field(
        default=0,
        description="Texts too short to judge. Marked ones are among `n`, as missed. Unmarked ones are beside `n`.",
    )
    before: float | None = Field(
        default=None, description="For a change: the starting model's mean, or this model's before an attack."
    )
    topic: Topic | None = Field(default=None, description="Which of the studies that a card looks for this belongs to.")
    sample: str | None = Field(default=None, description="The key in `samples` of the texts that it was measured on.")

    @property
    def after(self) -> float | None:
        return None if self.before is None or self.value is None else self.before + self.value

    def but(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


def rate(metric: Metric, name: str, p_values: Sequence[float], fpr: float, num_tokens: int | None = None) -> Figure:
    """The share of texts flagged."""
    return share(name, [p_value <= fpr for p_value in p_values]).but(metric=metric, fpr=fpr, num_tokens=num_tokens)


def share(name: str, outcomes: Sequence[bool]) -> Figure:
    """A proportion, with its Clopper–Pearson interval."""
    if not outcomes:
        return mean(name, [])
    test = binomtest(int(sum(outcomes)), len(outcomes))
    low, high = test.proportion_ci()
    return Figure(metric="quality", name=name, value=test.statistic, low=low, high=high, n=test.n)


def mean(name: str, values: Sequence[float], bounds: Bounds = ANY) -> Figure:
    """A mean over texts, with Student's interval cut to the `bounds` of a single value."""
    low, high = _interval(values, bounds)
    value = min(max(fmean(values), bounds[0]), bounds[1]) if values else None  # Rounding can take a KL below zero.
    return Figure(metric="quality", name=name, value=value, low=low, high=high, n=len(values))


def change(name: str, before: Sequence[float | None], after: Sequence[float | None], bounds: Bounds = ANY) -> Figure:
    """The mean difference over pairs, such as two models' answers to one prompt. A pair with a None is left out."""
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if old is not None and new is not None]
    span = bounds[1] - bounds[0]
    figure = mean(name, [new - old for old, new in pairs], (-span, span))
    return figure.but(before=fmean(old for old, _ in pairs)) if pairs else figure


def accuracy_change(name: str, before: Sequence[float], after: Sequence[float]) -> Figure:
    """The same items, right or wrong under each model.

    Few items may change, so the interval counts one more each way, which keeps its coverage (Bonett and Price).
    """
    figure = change(name, before, after, SHARE).but(metric="accuracy")
    if figure.value is None:
        return figure
    low, high = _interval([-1, 1, *(new - old for old, new in zip(before, after, strict=True))], (-1, 1))
    return figure.but(low=low, high=high)


def average(name: str, changes: Sequence[Figure]) -> Figure:
    """The unweighted mean of changes that were measured on separate items. Their margins add in squares."""
    values, befores, lows, highs = (
        [getattr(figure, field) for figure in changes] for field in ("value", "before", "low", "high")
    )
    value, count = fmean(values), len(changes)
    low, high = value - math.dist(values, lows) / count, value + math.dist(values, highs) / count
    return changes[0].but(
        name=name, value=value, before=fmean(befores), low=low, high=high, n=sum(f.n for f in changes)
    )


def tagged(figures: Iterable[Figure], **fields: Any) -> list[Figure]:
    return [figure.but(**fields) for figure in figures]


def _interval(values: Sequence[float], bounds: Bounds) -> Bounds | tuple[None, None]:
    if len(values) > 1 and not math.isclose(min(values), max(values), abs_tol=1e-12):
        low, high = ttest_1samp(values, 0).confidence_interval()
        return max(float(low), bounds[0]), min(float(high), bounds[1])
    if not values or math.isinf(bounds[1] - bounds[0]):
        return None, None
    # All alike: as many values as the sample could have missed may lie anywhere within the bounds.
    unseen = float(binomtest(0, len(values)).proportion_ci().high)
    return values[0] + unseen * (bounds[0] - values[0]), values[0] + unseen * (bounds[1] - values[0])


def show(figure: Figure) -> str:
    """The value and its interval, as people read them."""
    if figure.value is None:
        return "too short to judge" if figure.too_short else "no text this long" if figure.num_tokens else "no text"
    is_percent, sign = figure.fpr is not None or figure.metric == "accuracy", "" if figure.before is None else "+"
    for digits in range(1, 8):  # Rounded ends must not meet.
        style = f".{digits}%" if is_percent else f".{digits + 2}g"
        if figure.low is None or format(figure.low, style) != format(figure.high, style):
            break
    shown = format(figure.value, sign + style)
    if figure.low is not None:
        shown += f" ({figure.low:{sign}{style}} to {figure.high:{sign}{style}})"
    if figure.before is None:
        return shown
    shown = shown.replace("%", " points", 1).replace("%", "")
    return f"{figure.before:{style}} → {figure.after:{style}}, a change of {shown}"


def remark(figure: Figure) -> str:
    """What became of the texts that were too short. Empty if there were none."""
    if not figure.too_short or figure.value is None:
        return ""
    fate = "more too short to judge" if figure.metric == "false_positives" else "too short, counted as missed"
    return f"{figure.too_short} {fate}"


def label(figure: Figure) -> str:
    return PREFIXES.get(figure.metric, "") + figure.name + (f", p ≤ {figure.fpr}" if figure.fpr else "")


def by_sample(figures: Iterable[Figure]) -> dict[str | None, list[Figure]]:
    groups: dict[str | None, list[Figure]] = {}
    for figure in figures:
        groups.setdefault(figure.sample, []).append(figure)
    return groups


def table(figures: Sequence[Figure]) -> str:
    """For a terminal: one table for each sample."""
    width = max(len(printable(label(figure))) for figure in figures)

    def row(figure: Figure) -> str:
        shown = "; ".join(filter(None, (show(figure), remark(figure))))
        return f"{printable(label(figure)):{width}}  {figure.n:5}  {shown}"

    return "\n\n".join(
        "\n".join([f"{printable(sample or ''):{width}}  {'n':>5}  value (95% interval)", *map(row, group)])
        for sample, group in by_sample(figures).items()
    )
