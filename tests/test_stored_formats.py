"""What a release stored must open in every later one. Add fixtures for new versions, and never rewrite these."""

import json
from pathlib import Path

import pytest

from trl_watermark import Detector
from trl_watermark.release.card import DetectorCard

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("name", ["keyed-1", "classifier-1"])
def test_a_stored_detector_keeps_its_verdicts(name):
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    results = Detector.from_pretrained(FIXTURES / name).detect([row["text"] for row in expected], fpr=0.1)
    for result, row in zip(results, expected, strict=True):
        assert (result.verdict, result.num_scored_tokens) == (row["verdict"], row["num_scored_tokens"])
        assert result.score == pytest.approx(row["score"], abs=1e-3)
        assert result.p_value == pytest.approx(row["p_value"], rel=1e-2)


def test_a_stored_card_opens_whole():
    stored = json.loads((FIXTURES / "card-1.json").read_text())
    card = DetectorCard.load(FIXTURES / "card-1.json")
    assert {"format": "trl-watermark/detector-card", "version": 1, **card.model_dump(exclude_unset=True)} == stored
