"""Shares of texts flagged: marked ones, whole and by length, and unmarked ones by source."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Protocol

from transformers import PreTrainedTokenizerBase

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.base import DEFAULT_FPR, Asked, Evidence
from trl_watermark.evaluation.figures import Figure, Metric, rate
from trl_watermark.evaluation.quality import encode

FPRS = (DEFAULT_FPR, 0.01)
WHOLE_RESPONSES = "whole responses"
WITH_PROMPT = "with the prompt"


class Scorer(Protocol):
    """What measuring needs of a `Detector`, and all that a rival has."""

    @property
    def smallest_p_value(self) -> float: ...

    @property
    def reads_prompts(self) -> bool: ...

    def evidence(self, texts: Sequence[str]) -> list[Evidence]: ...

    def evidence_given(self, texts: Sequence[str], prompts: Sequence[Asked]) -> list[Evidence]: ...


def prompt_settings(scorer: Scorer, prompts: Sequence[Prompt]) -> list[list[Asked] | None]:
    """What to pass as `prompts` below, for each way in which this scorer can be asked."""
    return [None, [prompt.content for prompt in prompts]] if scorer.reads_prompts else [None]


def rates(metric: Metric, name: str, evidence: Sequence[Evidence], smallest_p_value: float = 0.0) -> list[Figure]:
    """Marked texts that are too short count as missed. Unmarked ones can't be flagged, and are counted apart."""

    def at(fpr: float) -> Figure:
        p_values = [found.p_value for found in evidence if found.can_be_judged(fpr)]
        too_short = len(evidence) - len(p_values)
        missed = [] if metric == "false_positives" else [1.0] * too_short
        return rate(metric, name, p_values + missed, fpr).but(too_short=too_short)

    return [at(fpr) for fpr in FPRS if fpr >= smallest_p_value]


def detection(scorer: Scorer, texts: Sequence[str], prompts: Sequence[Asked] | None = None) -> list[Figure]:
    """Of whole responses: without their prompts, unless those are given."""
    name = WHOLE_RESPONSES if prompts is None else WITH_PROMPT
    return rates("detection", name, _evidence(scorer, texts, prompts), scorer.smallest_p_value)


def detection_of_openings(
    scorer: Scorer,
    texts: Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    lengths: Sequence[int],
    prompts: Sequence[Asked] | None = None,
) -> list[Figure]:
    """Among the responses that reach each length. One that none reaches, or too short to judge, gets no value."""
    figures, lengths = [], sorted(set(lengths))
    openings = {
        (row, length): tokenizer.decode(ids[:length])
        for row, ids in enumerate(encode(texts, tokenizer))
        for length in lengths
        if len(ids) >= length
    }
    # Asked together, so that a detector can read a text's openings in one pass.
    asked = None if prompts is None else [prompts[row] for row, _ in openings]
    evidence = dict(zip(openings, _evidence(scorer, list(openings.values()), asked), strict=True))
    for length in lengths:
        reaching = [opening for opening in openings if opening[1] == length]
        found = [evidence[opening] for opening in reaching]
        name = f"first {length} tokens" + ("" if prompts is None else f", {WITH_PROMPT}")
        num_words = round(fmean(len(openings[opening].split()) for opening in reaching)) if reaching else None
        for figure in rates("detection", name, found, scorer.smallest_p_value):
            judged = figure if figure.too_short < figure.n else figure.but(value=None, low=None, high=None)
            figures.append(judged.but(num_tokens=length, num_words=num_words))
    return figures


def false_positives(
    scorer: Scorer, negatives: Mapping[str, Sequence[str]], prompts: Sequence[Asked] | None = None
) -> list[Figure]:
    """For each named source of unmarked texts."""
    suffix = "" if prompts is None else f", {WITH_PROMPT}"
    return [
        figure
        for name, texts in negatives.items()
        for figure in rates(
            "false_positives", name + suffix, _evidence(scorer, texts, prompts), scorer.smallest_p_value
        )
    ]


def _evidence(scorer: Scorer, texts: Sequence[str], prompts: Sequence[Asked] | None) -> list[Evidence]:
    if not texts:
        return []
    return scorer.evidence(texts) if prompts is None else scorer.evidence_given(texts, prompts)
