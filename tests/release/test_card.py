"""What a card claims, as people read it."""

from pathlib import Path

import pytest

from trl_watermark.evaluation.figures import accuracy_change, rate
from trl_watermark.evaluation.report import Report
from trl_watermark.evaluation.writer import CHAT, PLAIN
from trl_watermark.release.card import MARK_ONLY, DetectorCard, Training
from trl_watermark.release.claims import claims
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


def caught(name, count, of, fpr=0.001, metric="detection", **fields):
    return rate(metric, name, [0.0] * count + [1.0] * (of - count), fpr).but(**fields)


def report(*figures, **samples):
    return Report(weights={}, detector_id="", figures=figures, samples=samples)


def claimed(card, *evaluated, **samples):
    """After a release check that caught all of 100 texts at temperature 1."""
    checked = (caught("whole responses", 100, 100, fpr, sample="check") for fpr in (0.001, 0.01))
    check = report(*checked, check=PLAIN.described("prompts", 128))
    return card.model_copy(update=claims(check, report(*evaluated, **samples)))


def test_only_a_study_that_was_made_leaves_the_list_of_those_not_measured(card):
    files = ["merged, quantised, fine-tuned and paraphrased.csv", "not by another model.txt"]
    misleading = [caught(name, 0, 50, metric="false_positives") for name in files]
    empty = caught("paraphrased by bart at 1", 0, 0, metric="robustness")
    of_version_1 = caught("weights quantised to 4 bits", 9, 10, metric="robustness")
    lacking = set(claimed(card).not_measured)
    assert lacking - set(claimed(card, *misleading, empty, of_version_1).not_measured) == {
        "Detection after the weights are quantised"
    }


def test_two_samples_never_share_a_table(card, tmp_path):
    evaluated = [caught("whole responses", 30, 60), caught("first 64 tokens", 20, 50, num_tokens=64)]
    _, page = pages(claimed(card, *evaluated), tmp_path)
    check, evaluation = (block for block in page.split("\n\n") if "| whole responses |" in block)
    assert "| 100 |" in check and "first 64" not in check
    assert "| whole responses | 60 |" in evaluation and "| first 64 tokens | 50 |" in evaluation


def test_texts_that_couldnt_be_judged_are_on_the_card(card, tmp_path):
    unreached = caught("first 192 tokens", 0, 0, num_tokens=192)
    essays = caught("essays", 0, 40, metric="false_positives", too_short=7)
    _, page = pages(claimed(card, unreached, essays), tmp_path)
    assert "| first 192 tokens | 0 | no text this long |" in page
    assert "| essays | 40 (7 more too short to judge) |" in page


@pytest.mark.parametrize(
    ("counts", "sentence"),
    [
        ((50, 90, 95), "A text of 100 tokens, about 80 words, is long enough"),
        ((92, 85, 95), "A text of 150 tokens, about 120 words, is long enough"),
        ((50, 70, 89), "A text needs more than 150 tokens, about 120 words, for nine in ten"),
    ],
)
def test_the_cards_lead_with_what_was_bought_at_the_default_threshold_and_chat_sampling(
    counts, sentence, card, tmp_path
):
    figures = [caught("whole responses", 99, 100, 0.01), caught("whole responses", 75, 100)]
    for length, count in zip((50, 100, 150), counts, strict=True):
        size = {"num_tokens": length, "num_words": length * 4 // 5}
        figures += [caught("opening", 100, 100, 0.01, **size), caught("opening", count, 100, **size)]
    figures.append(caught("opening", 3, 3, num_tokens=200))
    card = claimed(card, *(figure.but(sample="chat") for figure in figures), chat=CHAT.described("prompts", 200))
    for page in pages(card, tmp_path):
        lead = page.split("## What the mark buys")[1].split("##")[0]
        assert sentence in lead and "p ≤ 0.001, 75.0%" in lead and "top-p 0.9" in lead


def test_the_cards_lead_with_what_was_paid(card, tmp_path):
    card = claimed(card, accuracy_change("piqa", [1] * 80 + [0] * 20, [1] * 77 + [0] * 23).but(topic="tasks"))
    card.training = training(MARK_ONLY, sharpening=1.25)
    for page in pages(card, tmp_path):
        lead = page.split("## What it costs")[1].split("##")[0]
        assert "80.0% → 77.0%, a change of -3.0 points" in lead and "scaled by 1.25" in lead
