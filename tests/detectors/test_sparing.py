import pytest
import torch
from torch.nn.functional import one_hot

from trl_watermark.detectors.keyed.sparing import OPENING_TOKENS, Stakes

TEXTS, LENGTH, WORDS = 100, 40, 80
FREQUENCY = torch.tensor([0.01] * 2 * WORDS + [1e-7] * 2 * WORDS)  # Common words, then rare ones.
PLACES = torch.arange(LENGTH).expand(TEXTS, -1)


def contexts(components, choices, are_answers=False, drift=None):
    """At each position, a model hesitates between one pair of words, which `choices` names."""
    stakes = Stakes(components.shape[-1], FREQUENCY)
    for text, pairs in zip(components, choices, strict=True):
        stakes.add(text, one_hot(pairs, 2 * WORDS).repeat_interleave(2, 1) / 2, are_answers)
    if drift is not None:
        stakes.add_drift(drift)
    return components @ stakes.least_harmful(4).float()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_contexts_are_small_where_a_rare_word_is_likely():
    """Those positions vary most in the leading components, which a basis blind to them would take."""
    is_rare = PLACES < 10
    spread = torch.where(is_rare[..., None], torch.tensor([2.0] * 8 + [0.4] * 8), 1)
    energies = contexts(torch.randn(TEXTS, LENGTH, 16) * spread, PLACES + WORDS * is_rare).square().sum(-1)
    assert (energies[is_rare].mean(), energies[~is_rare].mean()) == pytest.approx((0.16, 1), rel=0.15)


def test_a_mark_is_a_risk_only_where_a_rare_word_is_likely():
    def gain_and_risk(probabilities):
        stakes = Stakes(1, torch.tensor([0.5, 0.5, 1e-7]))
        stakes.add(torch.ones(1, 1), torch.tensor([probabilities]), is_answer=False)
        return stakes.totals[:2].tolist()

    common, rare, certain = map(gain_and_risk, ([0.5, 0.5, 0.0], [0.25, 0.25, 0.5], [1.0, 0.0, 0.0]))
    assert common == pytest.approx([0.5, 0], abs=1e-3) and certain == pytest.approx([0, 0], abs=1e-3)
    assert rare[1] > 0.5 > 0.06 > rare[0]


def test_contexts_differ_when_a_text_comes_back_to_a_choice():
    components = torch.randn(TEXTS, LENGTH, 16)
    components[:, 20:, :12] = components[:, :20, :12]

    def likeness(choices):
        first, second = contexts(components, choices).chunk(2, 1)
        return (first * second).sum(-1).mean()

    assert abs(likeness(PLACES % 20)) < 0.1 < 0.4 < likeness(PLACES)


def test_contexts_are_small_where_answers_open():
    components = torch.randn(TEXTS, LENGTH, 16)
    components[:, :OPENING_TOKENS] = torch.ones(16)
    spared, unspared = (contexts(components, PLACES, each)[0, 0].square().sum() for each in (True, False))
    assert spared < 0.02 < 0.1 < unspared


def test_contexts_avoid_the_components_that_edits_upset():
    components = torch.randn(TEXTS, LENGTH, 16)
    drift = torch.randn(TEXTS, LENGTH, 16) * torch.tensor([1.0] * 12 + [0.1] * 4)

    def share_of_steady_components(drift):
        found = contexts(components, PLACES, drift=drift).flatten(0, 1)
        mixtures = torch.linalg.lstsq(components.flatten(0, 1), found).solution
        return mixtures[12:].square().sum() / mixtures.square().sum()

    assert share_of_steady_components(None) < 0.5 < 0.9 < share_of_steady_components(drift.flatten(0, 1))
