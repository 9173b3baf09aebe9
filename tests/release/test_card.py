"""What a card claims, as people read it."""

from pathlib import Path

import pytest

from trl_watermark.release.card import MARK_ONLY, DetectorCard, Training
from trl_watermark.release.render import write_cards

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def card():
    return DetectorCard.load(FIXTURES / "card-1.json")


def pages(card, folder):
    write_cards(card, {}, folder)
    return (folder / "README.md").read_text(), (folder / "DETECTOR_CARD.md").read_text()


def training(method, **fields):
    return Training(**{"base_model": None, "alpha": 0.5, "reward_model": None, "dataset": None} | fields, method=method)


@pytest.mark.parametrize("method", [None, MARK_ONLY])
def test_a_card_claims_no_trainer_that_it_doesnt_know_of(method, card, tmp_path):
    card.training = training(method)
    model_card, _ = pages(card, tmp_path)
    assert "PPO" not in model_card and "trained with" not in model_card


def test_a_card_names_each_stage_from_the_unmarked_model(card, tmp_path):
    first = training("SFT", base_model="owner/unmarked", sharpening=1.2)
    card.training = training(MARK_ONLY, sharpening=1.1).after(training("DPO", base_model="owner/marked").after(first))
    model_card, _ = pages(card, tmp_path)
    assert "This is owner/unmarked, trained with SFT, then DPO and" in model_card
    assert "| 3 | marked without training | 0.5 | none |" in model_card
    assert DetectorCard.load(tmp_path / "detector_card.json").training.total_sharpening == pytest.approx(1.32)
