"""Where the page gets a model's name and figures."""

import shutil
from pathlib import Path

import pytest

from trl_watermark import WatermarkError
from trl_watermark.evaluation.figures import Figure, Sample
from trl_watermark.evaluation.report import Report
from trl_watermark.release.card import DetectorCard
from trl_watermark.service.about import UNNAMED, describe

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE = FIXTURES / "stored-0.1/released"
CARD = RELEASE / "model/detector_card.json"


def test_a_card_names_its_own_detector_alone(tmp_path):
    apart, name = shutil.copytree(RELEASE / "detector", tmp_path / "detector"), DetectorCard.load(CARD).name
    assert [model.name for model in describe([RELEASE, RELEASE / "detector", apart], 0.001)] == [name, name, UNNAMED]
    assert describe([apart], 0.001, cards=[CARD])[0].name == name
    assert describe([RELEASE], 0.001, names=["Writer"])[0].name == "Writer"
    with pytest.raises(WatermarkError, match="another detector"):
        describe([FIXTURES / "keyed-1"], 0.001, cards=[CARD])


def test_a_strangers_report_beside_the_detector_is_named_and_left_out(tmp_path, caplog):
    (tmp_path / "report.json").write_text("[]")
    assert describe([shutil.copytree(RELEASE / "detector", tmp_path / "detector")], 0.001)[0].detection_by_length == []
    assert "report.json" in caplog.text


def test_figures_are_this_detectors_without_a_prompt_at_no_stricter_a_threshold(tmp_path):
    folder = shutil.copytree(RELEASE / "detector", tmp_path / "detector")
    figures = [
        Figure(metric="detection", name=f"first {n} tokens{how}", value=0.5, low=0, high=1, n=9, fpr=fpr, num_tokens=n)
        for n in (64, 32)
        for fpr in (0.01, 0.001)
        for how in ("", ", with the prompt")
    ]
    own_id = DetectorCard.load(CARD).detector.id

    def chosen(fpr, detector_id=own_id, others=()):
        Report(weights={}, detector_id=detector_id, figures=figures).save(tmp_path / "report.json")
        return [(f.num_tokens, f.fpr) for f in describe([folder, *others], fpr)[0].detection_by_length]

    assert chosen(0.001) == chosen(1e-6) == chosen(0.002, others=[FIXTURES / "keyed-1"]) == [(32, 0.001), (64, 0.001)]
    assert chosen(0.002) == [(32, 0.01), (64, 0.01)]
    assert chosen(0.05) == chosen(0.001, "another") == []


def test_figures_come_from_one_sample_the_coolest_and_have_a_value(tmp_path):
    folder = shutil.copytree(RELEASE / "detector", tmp_path / "detector")
    rate = Figure(metric="detection", name="first 32 tokens", value=0, low=0, high=1, n=9, fpr=0.001, num_tokens=32)
    figures = [rate.but(sample="a", value=0.6), rate.but(sample="chat", value=0.2)]
    figures.append(rate.but(sample="chat", value=None, name="first 64 tokens", num_tokens=64))
    samples = {"a": Sample(description="", temperature=1), "chat": Sample(description="", temperature=0.7)}
    report = Report(weights={}, detector_id=DetectorCard.load(CARD).detector.id, figures=figures, samples=samples)
    report.save(tmp_path / "report.json")
    assert [figure.value for figure in describe([folder], 0.001)[0].detection_by_length] == [0.2]
