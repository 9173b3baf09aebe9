"""The rivals must be right, or beating them means nothing. Keys are fixed, and thresholds follow from ERROR_RATE."""

import random

import pytest
import torch
from scipy.stats import binom, chisquare, kstest, norm
from transformers import WatermarkLogitsProcessor

from trl_watermark.attacks.text import Editor, TextAttack
from trl_watermark.evaluation import tuning
from trl_watermark.evaluation.baselines import RedGreen, SynthID
from trl_watermark.evaluation.distortion_free import ExponentialMinimum, InverseTransform
from trl_watermark.evaluation.gaussmark import GaussMark
from trl_watermark.evaluation.writer import GREEDY, Writer
from trl_watermark.generation.sampler import Samples
from trl_watermark.models import load_causal_lm

ERROR_RATE = 0.001  # The share of keys and seeds for which a test would fail on right code.
LAYER = "model.layers.1.mlp.down_proj"
PROMPTS = [[300 + i] for i in range(16)]
KINDS = [RedGreen, GaussMark, SynthID, ExponentialMinimum, InverseTransform]


@pytest.fixture(scope="module")
def unmarked(base_model):
    return Writer(*load_causal_lm(base_model))


@pytest.fixture
def rival_of(unmarked):
    torch.manual_seed(0)
    return lambda kind, seed=1: kind(unmarked.model, unmarked.tokenizer, seed, *[LAYER] * (kind is GaussMark))


@pytest.mark.parametrize("kind", [ExponentialMinimum, InverseTransform])
def test_exp_and_its_leave_the_distribution_unchanged(kind, rival_of):
    rival, probabilities = rival_of(kind), torch.tensor([0.5, 0, 0.3, 0.15, 0.05])
    rival.width = 5

    def fit(drawn_from):
        counts = torch.zeros(5)
        for _ in range(400):
            rival.draw_key()
            counts += rival.choose(drawn_from.expand(256, -1), torch.arange(256)).bincount(minlength=5)
        assert counts[1] == 0
        return chisquare(counts[[0, 2, 3, 4]], [51200, 30720, 15360, 5120]).pvalue

    assert fit(probabilities) > ERROR_RATE > fit((probabilities.log() / 0.95).softmax(0))


@pytest.mark.parametrize("kind", KINDS)
def test_each_rival_finds_its_text_even_after_deletions(kind, rival_of):
    rival = rival_of(kind)
    rival.strength = 1.0
    marked = rival.writer().texts(PROMPTS[:8], 192 if kind is GaussMark else 64, may_stop=False)
    for texts in (marked, Editor([], random.Random(0))(TextAttack("delete", 0.05), marked)):
        # A test that was blind to the mark would flag more than this once in a million keys.
        assert sum(found.p_value <= 0.01 for found in rival.evidence(texts)) > binom.isf(1e-6, 8, 0.01)


@pytest.mark.parametrize("kind", [RedGreen, SynthID, ExponentialMinimum, InverseTransform])
def test_each_rival_spares_text_that_doesnt_depend_on_its_key(kind, rival_of):
    rival, count = rival_of(kind), 300
    p_values = [rival.test(ids).p_value for ids in torch.randint(512, (count, 20)).tolist()]
    for level in (0.02, 0.2):
        assert sum(p_value <= level for p_value in p_values) <= binom.isf(ERROR_RATE / 2, count, level)


def test_gaussmarks_score_is_the_noises_effect_on_the_log_probability_and_is_normal_over_keys(rival_of, unmarked):
    context, ids = [5, 6, 7], torch.randint(512, (24,)).tolist()
    scores, effects = [], []
    for seed in range(200):
        rival = rival_of(GaussMark, seed)
        scores.append(rival.test(context + ids, start=3).score)
        if seed < 5:
            rival.strength = 0.001
            after, before = (w.continuations([context], [ids])[0][0].sum().item() for w in (rival.writer(), unmarked))
            effects.append(after - before)
    assert torch.cosine_similarity(torch.tensor(scores[:5]), torch.tensor(effects), dim=0) > 0.999
    assert kstest(scores, "norm").pvalue > ERROR_RATE > kstest([2 * score for score in scores], "norm").pvalue


def test_red_green_counts_a_repeated_pair_once_in_an_exact_test(rival_of):
    lists, ids = WatermarkLogitsProcessor(512, "cpu", 0.5, 1.0, hashing_key=1), [5]
    for is_green in [True] * 8 + [False] * 2:
        green = lists(torch.tensor([ids[-1:]]), torch.zeros(1, 512))[0]
        ids.append(next(token for token in range(512) if green[token] == is_green and token not in ids))
    found = rival_of(RedGreen).test(ids)
    assert (found.num_scored_tokens, found.p_value) == (10, pytest.approx((45 + 10 + 1) / 1024))
    assert rival_of(RedGreen).test(ids * 2) == rival_of(RedGreen).test(ids * 50)


@pytest.mark.parametrize("kind", [RedGreen, GaussMark])
def test_a_rival_that_is_tuned_to_a_kl_costs_it_on_its_own_texts(kind, rival_of, unmarked):
    rival = rival_of(kind)
    tuning.tune(rival, tuning.divergence(unmarked, PROMPTS, 32, 0.2))
    (marked,) = rival.writer().samples(PROMPTS * 4, 64)
    plain = Samples.replay(unmarked.model, PROMPTS * 4, marked.responses())
    log_ratios = (marked.logprobs - plain.logprobs)[marked.response_mask]
    sampling_error = norm.isf(ERROR_RATE / 2) * log_ratios.std().item() / len(log_ratios) ** 0.5
    assert log_ratios.mean().item() == pytest.approx(0.2, abs=sampling_error + 0.01)


def test_a_rival_is_never_tuned_to_no_harm_at_all():
    before = [True] * 500 + [False] * 500
    assert tuning.lost_accuracy(before, [True] * 450 + [False] * 550).target == pytest.approx(0.05)
    assert 0.001 < tuning.lost_accuracy(before, before).target < 0.005


@pytest.mark.parametrize("kind", [SynthID, ExponentialMinimum, InverseTransform])
def test_greedy_decoding_leaves_nothing_to_a_rival_that_replaces_the_draws(kind, rival_of, unmarked):
    assert rival_of(kind).writer().texts(PROMPTS[:2], 12, GREEDY) == unmarked.texts(PROMPTS[:2], 12, GREEDY)


@pytest.mark.parametrize("kind", KINDS)
def test_full_length_keeps_every_method_from_stopping(kind, rival_of, unmarked, monkeypatch):
    monkeypatch.setattr(unmarked.model.generation_config, "eos_token_id", list(range(0, 512, 2)))
    for may_stop in (True, False):
        (samples,) = rival_of(kind).writer().samples([[301]] * 8, 24, may_stop=may_stop)
        assert bool(samples.stopped.any()) == may_stop
    assert samples.response_mask.sum() == 8 * 24
