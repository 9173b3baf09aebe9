"""Passages, pooled verdicts, and several detectors at once."""

import csv
import io
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest, norm
from tiny import TEST_KEY, texts_of, trlwm

from trl_watermark import Panel
from trl_watermark.attacks.weights import WeightAttack
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.keyed.passages import Search
from trl_watermark.detectors.text.cleaning import Cleaner, normalize
from trl_watermark.models import load_causal_lm


def overlap(passage, start, end):
    return (min(passage.end, end) - max(passage.start, start)) / (max(passage.end, end) - min(passage.start, start))


def test_a_passage_gives_more_evidence_than_the_whole_text(detector, document):
    (result,) = detector.detect(document.text, fpr=0.01)
    (passage,) = result.passages
    assert result.p_value == passage.p_value < norm.sf(result.score) / 100
    assert overlap(passage, document.start, document.end) > 0.7


def test_offsets_refer_to_the_text_as_given(detector, document):
    def pasted(text):
        return text.replace(" ", " \u200b\u00a0").replace("\n", "\r\n").replace("fi", "\ufb01")

    (clean,), (dirty,) = (detector.detect(text, 0.01)[0].passages for text in (document.text, pasted(document.text)))
    assert pasted(document.text)[dirty.start : dirty.end].strip("\u200b") == pasted(
        document.text[clean.start : clean.end]
    )


@given(st.text("ab \n\r\t\u00a0\u200b\ufb01\u00a8\u0430,."))
def test_cleaning_keeps_every_word_traceable(text):
    cleaned = normalize(text)
    if cleaned:
        ((start, end),) = Cleaner(1).spans_in_original(text, cleaned, [(0, len(cleaned))])
        assert normalize(text[start:end]).split() == cleaned.split()


def search(matrix, means, chunk=500):
    """Tokens whose residuals lean towards the key by `means` standard deviations."""
    contexts = torch.nn.functional.normalize(torch.randn(len(means), len(matrix)), dim=1)
    residuals = torch.randn(len(means), matrix.shape[1]) + means[:, None] * contexts @ matrix / matrix.shape[1] ** 0.5
    found = Search(matrix)
    for rows in torch.arange(len(means)).split(chunk):
        found.add(contexts[rows], residuals[rows], residuals[rows])
    return found.passages()


def test_the_searchs_p_value_holds_and_two_passages_are_told_apart():
    torch.manual_seed(0)
    matrix = torch.randn(8, 64)
    assert sum(search(matrix, torch.zeros(1000))[0] <= 0.1 for _ in range(200)) <= 20
    means = torch.zeros(3003)
    means[500:700] = means[2800:] = 0.8
    first, second = search(matrix, means, chunk=77)[1]
    assert overlap(first, 500, 700) > 0.85 and overlap(second, 2800, 3003) > 0.85


def test_pooling_identifies_a_faded_model_and_counts_duplicates_once(
    run, detector, base_model, tokenizer, tmp_path, capsys
):
    faded = WeightAttack("merge", 0.8).apply(load_causal_lm(run / "model")[0], load_causal_lm(base_model)[0], [])
    faded.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = texts_of(tmp_path, 64)
    assert sum(result.is_watermarked for result in detector.detect(texts, fpr=0.01)) < 0.3 * len(texts)
    pooled = detector.detect_pooled(texts)
    assert pooled.p_value < 1e-6
    assert detector.detect_pooled(texts * 3).score == pytest.approx(pooled.score, abs=1e-3)
    for model, verdict in ((tmp_path, True), (base_model, False)):
        assert trlwm("detect", run, "--model", model, "--json") == 0
        assert json.loads(capsys.readouterr().out)["is_watermarked"] == verdict


def test_a_pooled_score_is_normal_over_keys_even_for_a_marked_model(run, detector):
    tally = detector.pooled_tally(texts_of(run / "model", 100))
    scores = tally.scores(torch.stack([Key(i.to_bytes(32)).gaussian(*tally.total.shape) for i in range(1000)]))
    assert kstest(norm.sf(scores), "uniform").pvalue > 1e-4


def test_a_panel_names_the_release_pays_for_its_size_and_reads_once(run, detector, tmp_path):
    other = type(detector)(detector.backbone, detector.tokenizer, TEST_KEY, **detector.settings)
    other.load_state_dict(detector.state_dict() | {"matrix": TEST_KEY.gaussian(*detector.state["matrix"].shape)})
    other.save_pretrained(tmp_path / "other")
    panel, text, passes = Panel.from_pretrained([tmp_path / "other", run]), max(texts_of(run / "model"), key=len), []
    (backbone,) = {member.backbone for member in panel.detectors.values()}
    backbone.base_model.register_forward_hook(lambda *_: passes.append(1))
    (result,) = panel.detect(text)
    assert (result.detector_id, len(passes)) == (detector.id, 1)
    assert result.p_value == pytest.approx(2 * detector.detect(text)[0].p_value, rel=1e-3)


def test_the_terminal_shows_passages_and_csv_holds_no_formula(run, document, tmp_path, capsys):
    (tmp_path / "t.jsonl").write_text(
        json.dumps({"id": "=1+1", "text": document.text.replace(" the ", " the \x1b", 400)})
    )
    assert trlwm("detect", run, tmp_path / "t.jsonl", "--fpr", 0.05) == 0
    output = capsys.readouterr().out
    assert "  characters " in output and "\x1b" not in output
    assert trlwm("detect", run, tmp_path / "t.jsonl", "--csv") == 0
    assert next(csv.DictReader(io.StringIO(capsys.readouterr().out)))["id"] == "'=1+1"
