"""Attacks on a text."""

import random

import pytest
from transformers import AutoTokenizer

from trl_watermark import WatermarkError
from trl_watermark.attacks.paraphrase import Paraphraser, meaning_kept, wording_kept
from trl_watermark.attacks.text import Editor, TextAttack
from trl_watermark.detectors.text.cleaning import normalize, with_case_restored

PROSE = (
    "The group met in London on Monday. It's likely that I will go, and so will Peter. They said that the plan for "
    "the new bridge was too costly."
)


def edited(name, texts, human=("one two three four",)):
    return Editor(human, random.Random(0))(TextAttack.parse(name), texts)


@pytest.mark.parametrize(
    ("name", "kept", "total"),
    [
        ("substitute:0.2", 0.8, 1),
        ("delete:0.2", 0.8, 0.8),
        ("insert:0.2", 1, 1.2),
        ("truncate:0.3", 0.7, 0.7),
        ("dilute:0.75", 1, 4),
    ],
)
def test_word_edits_touch_their_share(name, kept, total):
    (words,) = map(str.split, edited(name, ["word " * 2000]))
    assert (words.count("word") / 2000, len(words) / 2000) == pytest.approx((kept, total), abs=0.03)


@pytest.mark.parametrize(
    "name", ["spacing:0.5", "lookalike:0.5", "lookalike:1", "invisible:0.5", "lowercase:1", "uppercase:1"]
)
def test_cleaning_undoes_character_tricks(name):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    (attacked,) = edited(name, [PROSE])
    assert attacked != PROSE == with_case_restored(normalize(attacked), tokenizer)


def test_cleaning_leaves_real_cyrillic_alone():
    assert normalize(text := "Ещё раз: сор и оса") == text  # noqa: RUF001


@pytest.mark.parametrize("name", ["substitute", "swap:0.1", "delete:2", "dilute:1", "substitute:nan"])
def test_a_bad_attack_is_named(name):
    with pytest.raises(WatermarkError, match=name):
        TextAttack.parse(name)


def test_a_paraphrase_is_told_from_a_copy_and_a_ruin():
    original, paraphrase = "The film was too long and quite dull.", "It was a boring, overlong movie."
    same, similar, ruined = meaning_kept(
        [(original, text) for text in (original, paraphrase, "Bake the bread for an hour.")]
    )
    assert same > 0.99 > similar > 0.6 > 0.3 > ruined
    assert (wording_kept(original, original), wording_kept(original, paraphrase)) == (1, 0)


def test_dropping_finished_rows_changes_no_paraphrase():
    rewriter = Paraphraser("google/flan-t5-small")
    pieces = ["Translate to German: " + " ".join(PROSE.split()[:count]) for count in (2, 26, 4, 12, 7, 18)]
    inputs = rewriter.tokenizer(pieces, padding=True, return_tensors="pt")
    plain = rewriter.model.generate(**inputs, max_length=24)
    ours = rewriter._generate(inputs.input_ids, inputs.attention_mask, 24, top_k=1)
    assert min(map(len, ours)) < 20
    assert [ids + [0] * (24 - len(ids)) for ids in ours] == plain.tolist()
