"""Checking texts against several releases at once."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch

from trl_watermark.detectors.base import (
    DEFAULT_FPR,
    Detection,
    Detector,
    Evidence,
    checked_prompts,
    checked_texts,
    judge,
)
from trl_watermark.detectors.keyed.detector import KeyedDetector, joint_evidence
from trl_watermark.detectors.storage import Backbones
from trl_watermark.detectors.text.reader import Asked, Reader
from trl_watermark.errors import WatermarkError


class Panel:
    """Several detectors as one. A result is that of the best match, with its p-value multiplied by their number."""

    def __init__(self, detectors: Sequence[Detector]) -> None:
        self.detectors = {detector.id: detector for detector in detectors}
        if not self.detectors:
            raise WatermarkError("A panel needs at least one detector.")
        self.smallest_p_value = len(self.detectors) * max(detector.smallest_p_value for detector in detectors)

    @classmethod
    def from_pretrained(
        cls, sources: Sequence[str | Path], dtype: torch.dtype | None = torch.float32, device: str | None = None
    ) -> Self:
        """Detectors with the same backbone hold one copy of it, and share its pass over a text."""
        backbones: Backbones = {}
        return cls([Detector.from_pretrained(source, dtype, backbones, device) for source in sources])

    def detect(
        self,
        texts: str | Sequence[str],
        fpr: float = DEFAULT_FPR,
        ids: Sequence[str | int] | None = None,
        prompts: str | Sequence[Asked] | None = None,
    ) -> list[Detection]:
        """As `Detector.detect`. `fpr` bounds the chance that any of the detectors flags an unmarked text."""
        texts = checked_texts(texts, fpr, self.smallest_p_value)
        evidence = self._evidence(texts, checked_prompts(prompts, len(texts)))
        results = []
        for index, text_id in zip(range(len(texts)), range(len(texts)) if ids is None else ids, strict=True):
            verdicts = [judge(text_id, self._corrected(found[index]), fpr, name) for name, found in evidence]
            results.append(min(verdicts, key=lambda result: (result.p_value, -result.score)))
        return results

    def detect_pooled(self, texts: Sequence[str], fpr: float = DEFAULT_FPR) -> Detection:
        """As `Detector.detect_pooled`."""
        texts = checked_texts(texts, fpr, self.smallest_p_value)
        found = {name: self._corrected(detector.pooled_evidence(texts)) for name, detector in self.detectors.items()}
        best = min(found, key=lambda name: (found[name].p_value, -found[name].score))
        return judge("pooled", found[best], fpr, best)

    def _evidence(self, texts: Sequence[str], prompts: Sequence[Asked]) -> list[tuple[str, list[Evidence]]]:
        found = []
        groups: dict[tuple[int, Reader], dict[str, KeyedDetector]] = {}
        for name, detector in self.detectors.items():
            if type(detector) is KeyedDetector:
                groups.setdefault((id(detector.backbone), detector.reader), {})[name] = detector
            else:
                found.append((name, detector.evidence_given(texts, prompts)))
        for group in groups.values():
            found += zip(group, joint_evidence(list(group.values()), texts, prompts), strict=True)
        return found

    def _corrected(self, found: Evidence) -> Evidence:
        count = len(self.detectors)
        passages = tuple(replace(passage, p_value=min(count * passage.p_value, 1.0)) for passage in found.passages)
        p_value, least = min(count * found.p_value, 1.0), count * found.least_p_value
        return replace(found, p_value=p_value, passages=passages, least_p_value=least)
