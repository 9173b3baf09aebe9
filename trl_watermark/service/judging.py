"""One lane's use of the panel, and what is left of a result when scores are withheld."""

import copy
from dataclasses import asdict, replace
from typing import Any

from trl_watermark.detectors.base import Detection
from trl_watermark.detectors.panel import Panel
from trl_watermark.detectors.text.tokens import fresh_tokens, tokenize


class LanePanel:
    """Shares the panel's weights. Its tokenizers are its own, since a call changes a tokenizer's settings."""

    def __init__(self, panel: Panel, fpr: float, shows_scores: bool) -> None:
        self.fpr, self.shows_scores = fpr, shows_scores
        detectors = [copy.copy(detector) for detector in panel.detectors.values()]
        for detector, own in zip(detectors, copy.deepcopy([each.tokenizer for each in detectors]), strict=True):
            detector.tokenizer = own
        self.panel = Panel(detectors)

    def __call__(self, texts: list[str], prompts: list[Any]) -> list[Detection]:
        results = self.panel.detect(texts, self.fpr, prompts=prompts)
        if self.shows_scores or len(self.panel.detectors) == 1:
            return results
        # Which detector came closest says something about the scores, and its count of tokens would name it.
        first_id, first = next(iter(self.panel.detectors.items()))
        return [
            result
            if result.is_watermarked
            else replace(result, detector_id=first_id, num_scored_tokens=sum(fresh_tokens(ids)))
            for result, ids in zip(results, tokenize(texts, first.tokenizer), strict=True)
        ]


def disclosed(result: Detection, shows_scores: bool) -> dict[str, Any]:
    """Fields are withheld unless named here, so that a new one can't give scores away."""
    public = ("verdict", "is_watermarked", "num_scored_tokens", "detector_id")
    return {name: value for name, value in asdict(result).items() if shows_scores or name in public}
