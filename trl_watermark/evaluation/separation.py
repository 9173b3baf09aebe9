"""How far apart two sets of scores lie: the paper's AUC, FPR@90 and FPR@99."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq
from scipy.stats import binomtest, mannwhitneyu, norm, quantile_test

from trl_watermark.detectors.base import Evidence
from trl_watermark.evaluation.figures import Bounds, Figure


def strengths(evidence: Sequence[Evidence]) -> np.ndarray:
    """Orders texts as verdicts do, by p-value. The score breaks ties."""
    return np.array([-np.log10(max(found.p_value, 1e-300)) + 1e-6 * found.score for found in evidence])


def auc(marked: np.ndarray, unmarked: np.ndarray) -> float:
    return float(mannwhitneyu(marked, unmarked, method="asymptotic").statistic / (len(marked) * len(unmarked)))


def auc_interval(value: float, num_marked: int, num_unmarked: int) -> Bounds:
    """Newcombe's score interval. A bootstrap would give one of no width for sets that don't overlap."""
    mean_size = (num_marked + num_unmarked) / 2

    def excess(true: float) -> float:
        spread = 1 + (mean_size - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        return abs(value - true) - norm.ppf(0.975) * (true * (1 - true) * spread / (num_marked * num_unmarked)) ** 0.5

    inside = min(max(value, 1e-9), 1 - 1e-9)
    return brentq(excess, 0, inside) if value > 0 else 0.0, brentq(excess, inside, 1) if value < 1 else 1.0


def false_positive_rate(marked: np.ndarray, unmarked: np.ndarray, detected: float) -> float:
    """At the highest threshold that still detects that share of the marked texts."""
    threshold = np.sort(marked)[int(round(len(marked) * (1 - detected), 9))]
    return float((unmarked >= threshold).mean())


def false_positive_interval(marked: np.ndarray, unmarked: np.ndarray, detected: float) -> Bounds:
    """Half of the 5% goes to the threshold, and half to the count beyond it. Too few texts leave the threshold open."""
    lowest, highest = quantile_test(marked, p=1 - detected).confidence_interval(0.975)
    thresholds = np.nan_to_num(highest, nan=np.inf), np.nan_to_num(lowest, nan=-np.inf)
    fewest, most = (binomtest(int((unmarked >= t).sum()), len(unmarked)).proportion_ci(0.975) for t in thresholds)
    return fewest.low, most.high


def separation(name: str, marked: Sequence[Evidence], unmarked: Sequence[Evidence]) -> list[Figure]:
    """AUC comes first."""
    if not marked or not unmarked:
        return []
    sets = (strengths(marked), strengths(unmarked))
    rows = {"AUC": (auc(*sets), *auc_interval(auc(*sets), len(marked), len(unmarked)))}
    for share in (0.9, 0.99):
        rows[f"FPR@{share * 100:.0f}"] = (false_positive_rate(*sets, share), *false_positive_interval(*sets, share))
    return [
        Figure(metric="separation", name=f"{kind}, {name}", value=value, low=low, high=high, n=min(map(len, sets)))
        for kind, (value, low, high) in rows.items()
    ]
