"""Following a code through a text, and the p-value that comes of it."""

import random

import pytest
import torch
from scipy.stats import binom
from tiny import TEST_KEY, texts_of

from trl_watermark import WatermarkError
from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.base import detector_class_for
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.learned import phases
from trl_watermark.detectors.learned.sequential import SequentialDetector
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.models import load_causal_lm


@pytest.fixture(scope="module")
def code(coded_model):
    model, tokenizer = load_causal_lm(coded_model)
    detector = SequentialDetector(model, tokenizer, TEST_KEY, code="1100", num_negatives=16)
    torch.manual_seed(0)
    random.seed(0)
    detector.prepare(TrainingNegatives(model, tokenizer, [Prompt([5, 6], "")], [], ["none"]))
    return detector


def spelled(detector, bits):
    """A sentence for each bit, of words that the detector scores high or low."""
    order = [token for token in detector.token_scores[0].argsort().tolist() if token not in {0, *detector.end_tokens}]
    pools, rng = {"0": order[:150], "1": order[-150:]}, random.Random(0)
    return " ".join(detector.tokenizer.decode(rng.choices(pools[bit], k=10)) + " ." for bit in bits)


def test_a_short_fragment_joins_the_next_sentence():
    ends = phases.sentence_ends([1, 2, 3, 0, 1, 0, 2, 0, 5], {0})
    assert [place for place, is_end in enumerate(ends) if is_end] == [3, 7]


def test_the_teacher_reads_the_phase_and_turns_at_a_sentences_end():
    evidence, ends = torch.tensor([[3.0, 3.0, 0.0, -3.0]]), torch.tensor([[True, True, False, True]])
    signs = phases.expected_signs(evidence, ends, phases.signs_of("1100"))[0]
    # One 1 may be the first or the second of two. After two, two 0s are due.
    assert signs[0].abs() < 0.01 and (signs[1:] < -0.6).all()


def test_the_code_is_read_from_any_phase_and_past_a_lost_sentence(code):
    whole, late, slipped, other, level = code.detect(
        [spelled(code, bits) for bits in ("1100" * 3, "0011" * 3, "110010011001", "10" * 6, "1" * 12)], fpr=0.01
    )
    assert whole.is_watermarked and late.is_watermarked and slipped.is_watermarked
    assert not other.is_watermarked and not level.is_watermarked
    assert [score > 0 for score in code.sentence_scores([spelled(code, "110010")])[0]] == [1, 1, 0, 0, 1, 0]


def test_one_sentence_or_a_threshold_out_of_reach_gets_no_verdict(code):
    long_sentence = spelled(code, "111").replace(" .", "")
    assert [result.verdict for result in code.detect([long_sentence, ""])] == ["too_short"] * 2
    assert code.detect([spelled(code, "1100" * 8)])[0].p_value < 0.001
    with pytest.raises(WatermarkError, match="lowest that it supports"):
        code.detect(["we"], fpr=1e-6)


def test_a_text_whose_sentences_take_turns_is_flagged_by_few_keys(code, coded_model):
    """As a dialogue's do. A count of matching signs would flag it under almost any key."""
    texts, flagged = [spelled(code, "1100" * 2), texts_of(coded_model, 1, 100)[0]], torch.zeros(2)
    other = SequentialDetector(code.backbone, code.tokenizer, TEST_KEY, code="1100")
    for number in range(50):
        other.load_state_dict(code.state_dict() | {"network.head": Key(bytes([number + 1] * 32)).gaussian(1, 64)[0]})
        flagged += torch.tensor([found.p_value <= 0.1 for found in other.evidence(texts)])
    assert flagged.min() > 0 and flagged.max() <= binom.isf(0.001, 50, 0.1)


@pytest.mark.parametrize("form", ["seeded", "published"])
@pytest.mark.parametrize("bits", ["110", "12", 10, ""])
def test_a_code_must_be_balanced_bits(code, bits, form):
    with pytest.raises(WatermarkError, match="as many 0s as 1s"):
        detector_class_for("sequential", form)(code.backbone, code.tokenizer, TEST_KEY, code=bits)


def test_a_model_without_full_stops_is_refused(base_model):
    with pytest.raises(WatermarkError, match="needs sentences"):
        SequentialDetector(*load_causal_lm(base_model), TEST_KEY)
