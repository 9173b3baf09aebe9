"""Figures and their intervals."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binom, norm

from trl_watermark.detectors.base import DEFAULT_FPR, Evidence
from trl_watermark.evaluation.detection import detection, detection_of_openings, false_positives, rates
from trl_watermark.evaluation.figures import (
    NOT_NEGATIVE,
    SHARE,
    accuracy_change,
    average,
    change,
    mean,
    rate,
    show,
    table,
)
from trl_watermark.evaluation.measure import problems
from trl_watermark.evaluation.names import source_names
from trl_watermark.evaluation.separation import (
    auc,
    auc_interval,
    false_positive_interval,
    false_positive_rate,
    separation,
)

TRIALS = 200
FEWEST_COVERED = binom.ppf(0.001, TRIALS, 0.95)  # A true 95% interval falls below this once in a thousand seeds.
FLAGS_ALL = SimpleNamespace(smallest_p_value=0, evidence=lambda texts: [Evidence(9, 0, len(t.split())) for t in texts])


def test_a_rate_has_a_clopper_pearson_interval():
    assert rate("detection", "", [1.0] * 100, 0.01).high == pytest.approx(1 - 0.025 ** (1 / 100))
    assert rate("detection", "", [0.01] * 100, 0.01).low == pytest.approx(0.025 ** (1 / 100))


def test_a_mean_has_students_interval_within_its_bounds():
    assert (mean("", [1, 2, 3]).low, mean("", [1, 2, 3]).high) == pytest.approx((-0.4841, 4.4841), abs=1e-4)
    assert mean("", [1, 2, 3], NOT_NEGATIVE).low == 0
    assert mean("", [1, 1, 0], SHARE).high == 1


def test_no_interval_has_zero_width():
    assert mean("", [0.0] * 100, SHARE).high == pytest.approx(1 - 0.025 ** (1 / 100))
    assert show(mean("", [128] * 100, NOT_NEGATIVE)) == "128"
    assert show(mean("", [128] * 999 + [127])) == "127.999 (127.997 to 128.001)"
    assert show(rate("false_positives", "", [1.0] * 10_000, 0.001)) == "0.00% (0.00% to 0.04%)"
    apart = separation("", [Evidence(9 + n, 0, 99) for n in range(50)], [Evidence(-n, 1, 99) for n in range(50)])
    assert [figure.value for figure in apart] == [1, 0, 0]
    assert all(f.low <= f.value <= f.high and f.high - f.low > 0.01 for f in apart)


def test_a_change_is_paired():
    figure = change("", [0, 100, 200, None], [1, 102, 203, 7])
    assert (figure.n, figure.before, figure.after) == (3, 100, 102)
    assert (figure.low, figure.high) == pytest.approx((-0.4841, 4.4841), abs=1e-4)


def test_an_average_weighs_tasks_alike():
    small, large = accuracy_change("", [1] * 10, [0] * 5 + [1] * 5), accuracy_change("", [0] * 1000, [0] * 1000)
    figure = average("", [small, large])
    assert (figure.before, figure.value, figure.n) == (0.5, -0.25, 1010)
    assert figure.low == pytest.approx(small.low / 2, abs=1e-3)
    assert show(small).startswith("100.0% → 50.0%, a change of -50.0 points (-")


def test_an_accuracys_interval_covers_the_truth_when_few_items_change():
    lost = np.random.default_rng(0).random((TRIALS, 100)) < 0.031
    figures = [accuracy_change("", [1] * 100, (1 - row).tolist()) for row in lost]
    assert sum(figure.low <= -0.031 <= figure.high for figure in figures) >= FEWEST_COVERED


def test_separation_by_hand():
    marked, unmarked = np.arange(1.0, 11), np.array([0, 1, 1.5, 2, 5.5])
    assert auc(marked, unmarked) == pytest.approx((10 + 9.5 + 9 + 8.5 + 5) / 50)
    assert (false_positive_rate(marked, unmarked, 0.9), false_positive_rate(marked, unmarked, 0.99)) == (0.4, 0.8)


def test_separations_intervals_cover_the_truth_without_being_idle():
    pairs = [(marked + 2, unmarked) for marked, unmarked in np.random.default_rng(0).normal(size=(TRIALS, 2, 100))]
    for intervals, truth, widest in (
        ([auc_interval(auc(*pair), 100, 100) for pair in pairs], norm.cdf(2**0.5), 0.1),
        ([false_positive_interval(*pair, 0.9) for pair in pairs], norm.sf(2 + norm.ppf(0.1)), 0.5),
    ):
        assert sum(low <= truth <= high for low, high in intervals) >= FEWEST_COVERED
        assert np.median(np.diff(intervals)) < widest


def test_a_length_that_no_text_reached_or_that_cant_be_judged_says_so(tokenizer):
    figures = detection_of_openings(FLAGS_ALL, ["the " * 40, "the " * 25], tokenizer, [16, 32, 64])
    assert [(f.num_tokens, f.n, show(f)) for f in figures if f.fpr == DEFAULT_FPR] == [
        (16, 2, "too short to judge"),
        (32, 1, "100.0% (2.5% to 100.0%)"),
        (64, 0, "no text this long"),
    ]


def test_a_text_that_could_not_reach_a_threshold_is_no_true_negative_there():
    strict, lenient = rates("false_positives", "", [Evidence(0.0, 0.5, 100, least_p_value=0.005)])
    assert [(figure.n, figure.too_short) for figure in (strict, lenient)] == [(0, 1), (1, 0)]


def test_texts_that_are_too_short_are_counted():
    texts = ["the " * 40, "the", "the"]
    marked, *_ = detection(FLAGS_ALL, texts)
    assert (marked.fpr, marked.n, marked.value, marked.too_short) == (DEFAULT_FPR, 3, 1 / 3, 2)
    some, _, none, _ = figures = false_positives(FLAGS_ALL, {"some": texts, "none": texts[1:]})
    assert (some.n, some.too_short, none.n, none.too_short, none.value) == (1, 2, 0, 2, None)
    assert "2 more too short to judge" in table(figures)


def test_false_positives_are_a_problem_only_beyond_chance():
    def found(flagged):
        detected = rate("detection", "whole responses", [0.0] * 16, 0.01)
        return problems([detected, rate("false_positives", "", [0.0] * flagged + [1.0] * (400 - flagged), 0.01)])

    most = int(binom.isf(0.0005, 400, 0.01))
    assert (len(found(most)), len(found(most + 1))) == (0, 1)


def test_sources_of_one_base_name_stay_apart():
    assert source_names(["a/x.csv", "b/x.csv", "a/x.csv", "c/starting model"]) == {
        "x.csv": "a/x.csv",
        "x.csv (2)": "b/x.csv",
        "starting model (2)": "c/starting model",
    }
