"""What format 2 reads: prompts, disguised text and templates."""

import html
import random
import unicodedata
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import texts_of
from transformers import AutoTokenizer

from trl_watermark import Detector, Panel, WatermarkError
from trl_watermark.detectors.keyed.tally import MIN_MARGIN
from trl_watermark.detectors.text.cleaning import Cleaner

SENTENCES = [
    "The harbour was quiet when the first boats came in.",
    "Nobody had expected the weather to turn so quickly, and it's still cold.",
    "They tied up & went to look for breakfast in the town.",
]
PROSE = " ".join(SENTENCES)


@pytest.fixture(scope="module")
def cased_tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")


def piled(text):
    rng = random.Random(0)
    return "".join(c + "".join(rng.choices("\u0300\u0301\u0323\u0336\u034e", k=2 * c.isalpha())) for c in text)


@pytest.mark.parametrize(
    ("disguised", "plain"),
    [
        ("\n".join(SENTENCES).upper(), "\n".join(SENTENCES)),
        (f"{PROSE} {PROSE}\n\n{PROSE.upper()}", f"{PROSE} {PROSE}\n\n{PROSE}"),
        (html.escape(PROSE).replace(" ", "&nbsp;").replace("ea", "&#101;&#x61;"), PROSE),
        (piled(PROSE), PROSE),
    ],
)
def test_cleaning_undoes_a_disguise(cased_tokenizer, disguised, plain):
    assert Cleaner(2).clean(disguised, cased_tokenizer) == plain != Cleaner(1).clean(disguised, cased_tokenizer)


@pytest.mark.parametrize("text", ["Tiếng Việt có nhiều dấu, déjà vu.", "The UN and NATO met. See a?b=1&copy=2 now."])
def test_cleaning_leaves_real_accents_acronyms_and_queries(cased_tokenizer, text):
    assert Cleaner(2).clean(unicodedata.normalize("NFD", text), cased_tokenizer) == text


@given(st.lists(st.sampled_from(["a", "B", " ", "\n", "&nbsp;", "&#10;", "&amp;", "\u0336", "\u0301", "\u00a8"])))
def test_a_cleaned_text_leads_back_to_all_of_its_original(tokenizer, pieces):
    text, cleaner = "".join(pieces), Cleaner(2)
    if cleaned := cleaner.clean(text, tokenizer):
        ((start, end),) = cleaner.spans_in_original(text, cleaned, [(0, len(cleaned))])
        assert not cleaner.clean(text[:start], tokenizer) and not cleaner.clean(text[end:], tokenizer)


def test_a_prompt_is_read_and_never_scored(detector, run, words):
    marked, plain = max(texts_of(run / "model", 8), key=len), " ".join(words[:60])
    turn = [{"role": "user", "content": marked}]
    alone, asked, in_turn = detector.detect([plain] * 3, prompts=[None, marked, turn])
    assert alone.num_scored_tokens == asked.num_scored_tokens == 60
    assert asked.score == pytest.approx(in_turn.score, abs=1e-4) != alone.score
    assert Panel([detector]).detect(plain, prompts=marked)[0].score == pytest.approx(asked.score, abs=1e-4)


def test_what_a_text_quotes_from_its_prompt_is_no_evidence(detector, words):
    quoted = " ".join(words[:60])
    assert detector.detect(quoted, prompts=quoted)[0].verdict == "too_short"


def test_a_chat_models_text_is_read_as_an_answer_and_a_base_models_as_a_continuation(detector, tokenizer):
    (reading,) = detector.reader.read(["of the people"])
    assert tokenizer.decode(reading.ids[: reading.start]).endswith("we") and sum(reading.scored) == 3
    (reading,) = replace(detector.reader, opening=()).read(["of the people"], ["the " * 500 + "government"])
    assert tokenizer.decode(reading.ids[reading.start - 2 :]) == "the government of the people"
    assert reading.start == 128


def test_a_prompt_that_the_template_refuses_is_named(detector, monkeypatch):
    monkeypatch.setattr(detector.tokenizer, "chat_template", "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(WatermarkError, match="Roles must alternate"):
        detector.detect("of the people", prompts="why")


def test_format_1_ignores_prompts(request):
    detector = Detector.from_pretrained(request.config.rootpath / "tests/fixtures/keyed-1")
    assert not detector.reads_prompts
    assert detector.detect(PROSE, prompts="of the people") == detector.detect(PROSE)


def test_a_template_gets_a_wider_margin_and_a_text_pasted_twice_does_not(detector, words):
    rng, prose = random.Random(0), " ".join(words[:100])
    template = " ".join(f"{' '.join(words[:6])} {' '.join(rng.choices(words, k=2))}" for _ in range(20))
    once, twice, templated = (tally.least_margin for tally in detector.tallies([prose, f"{prose} {prose}", template]))
    assert once == twice == MIN_MARGIN < 1.5 < templated


def test_loading_a_state_replaces_all_that_was_derived_from_the_old_one(run):
    detector, hidden = Detector.from_pretrained(run), torch.randn(4, 64)
    before = detector.token_rewards(hidden)
    detector.load_state_dict(detector.state_dict() | {"matrix": -detector.state["matrix"]})
    assert torch.allclose(detector.token_rewards(hidden), -before)


def test_a_new_setting_leaves_a_stored_detectors_id(run, detector, monkeypatch, tmp_path):
    stored_id = detector.id
    monkeypatch.setitem(type(detector).default_settings, "added_later", 1)
    Detector.from_pretrained(run).save_pretrained(tmp_path / "again")
    assert Detector.from_pretrained(tmp_path / "again").id == stored_id


def test_a_short_flagged_text_is_not_highlighted_whole(detector, run, words):
    mixed = f"{' '.join(words[:40])} {max(texts_of(run / 'model', 8), key=len)}"
    (result,) = detector.detect(mixed, fpr=0.1)
    assert result.is_watermarked and not result.passages
