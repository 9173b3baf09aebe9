"""What a card leads with, in sentences: what the mark buys, and what the model paid."""

from trl_watermark.detectors.base import DEFAULT_FPR
from trl_watermark.evaluation.detection import WHOLE_RESPONSES, WITH_PROMPT
from trl_watermark.evaluation.figures import Figure, Sample, by_sample, show
from trl_watermark.evaluation.measure import MIN_TEXTS
from trl_watermark.evaluation.rare_words import RARE_WORDS
from trl_watermark.evaluation.writer import CHAT, Sampling
from trl_watermark.release.card import MARK_ONLY, DetectorCard

NINE_IN_TEN = 0.9
MOST_TASKS_SHOWN = 6


def bought(card: DetectorCard) -> list[str]:
    """At the threshold that `detect` uses, on the sample that is most like people's use: never the best-looking one."""
    groups = by_sample(figure for figure in card.figures if figure.metric == "detection")
    samples = {name: card.samples.get(name or "", Sample(description="")) for name in groups}
    if not samples:
        return []
    name = max(samples, key=lambda name: (_sampling(samples[name]) == CHAT, samples[name].max_tokens or 0))
    sampling, default = _sampling(samples[name]), card.thresholds.default_fpr
    fpr = min((figure.fpr for figure in groups[name] if figure.fpr and figure.fpr >= default), default=default)
    figures = [figure for figure in groups[name] if figure.fpr == fpr and figure.value is not None]

    threshold = (
        f"the default threshold, p ≤ {fpr}" if fpr == default else f"p ≤ {fpr}, as this detector can't reach {default}"
    )
    limit = f" of up to {samples[name].max_tokens} tokens" if samples[name].max_tokens else ""
    sentences = []
    for figure in figures:
        if figure.name == WHOLE_RESPONSES:
            written = f", written with {sampling}," if sampling else ""
            sentences.append(f"At {threshold}, {show(figure)} of {figure.n} responses{limit}{written} were caught.")
        elif figure.name == WITH_PROMPT:
            sentences.append(f"With their prompts, {show(figure)} were.")
    return [length_needed(figures, fpr), *sentences]


def paid(card: DetectorCard) -> list[str]:
    accuracies = [figure for figure in card.figures if figure.metric == "accuracy" and figure.value is not None]
    tasks = [figure for figure in accuracies if figure.topic == "tasks"]
    if len(tasks) > MOST_TASKS_SHOWN:  # The average comes first.
        tasks = [tasks[0], min(tasks[1:], key=lambda figure: figure.value or 0)]
    rare_words = [figure for figure in accuracies if figure.name == RARE_WORDS and figure.topic is None]
    shown = tasks + sorted(rare_words, key=lambda figure: -figure.n)[:1]
    sentences = [f"Accuracy, {figure.name}: {show(figure)}, over {figure.n} items." for figure in shown]
    if shown and any(stage.method != MARK_ONLY for stage in card.training.all_stages):
        sentences.append("These changes count from the unmarked starting model, so they include all training since.")
    if not tasks:
        sentences.append("Accuracy on tasks was not measured.")
    factor = card.training.total_sharpening
    sharpened = (
        f"The logits are scaled by {factor:.3g}, so temperature 1 acts like {1 / factor:.2g} did before. "
        "That changes how varied the answers are, and leaves greedy ones alone."
    )
    return [*sentences, "The logits are not scaled, so temperatures act as before." if factor == 1 else sharpened]


def length_needed(figures: list[Figure], fpr: float = DEFAULT_FPR) -> str:
    """The shortest length from which every longer one that enough texts reached was caught nine times in ten."""
    rows = [f for f in figures if f.num_tokens and f.fpr == fpr and f.n >= MIN_TEXTS and WITH_PROMPT not in f.name]
    rows.sort(key=lambda figure: figure.num_tokens or 0)
    if not rows:
        return "Too few responses were long enough to say how long a text must be."
    first = len(rows)
    while first and (rows[first - 1].value or 0) >= NINE_IN_TEN:
        first -= 1
    figure = rows[min(first, len(rows) - 1)]
    length = f"{figure.num_tokens} tokens" + (f", about {figure.num_words} words," if figure.num_words else "")
    measured = f"At that length, {show(figure)} of {figure.n} were."
    if first == len(rows):
        return f"A text needs more than {length} for nine in ten to be caught at p ≤ {fpr}. {measured}"
    return f"A text of {length} is long enough for nine in ten to be caught at p ≤ {fpr}. {measured}"


def _sampling(sample: Sample) -> Sampling | None:
    return None if sample.temperature is None else Sampling(sample.temperature, sample.top_p or 1.0)
