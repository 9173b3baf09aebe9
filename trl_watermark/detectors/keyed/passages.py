"""Finding marked passages in a long text, with p-values that allow for the search.

Spans of several lengths are scored as whole texts are, and the smallest p-value is multiplied by their number. The
best span then tells how strong the mark is, and a two-state model of the tokens' own scores places the edges.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trl_watermark.detectors.keyed.tally import MIN_MARGIN, margins, tail_probability

MIN_TOKENS_TO_SEARCH = 257  # A shorter text is one passage, and pays nothing for a search.
BLOCK_TOKENS = 16
STRIDES = {4: 1, 6: 2, 8: 2, 12: 3, 16: 4, 24: 6, 32: 8}  # By a span's length. Both are in blocks.
SWITCH_COST = 4.0  # Nats for entering or leaving a passage.
WORTH_LOCATING = 0.2


@dataclass(frozen=True)
class Span:
    """Scored tokens `start:end`."""

    start: int
    end: int
    score: float
    p_value: float


class Search:
    """Takes a text's scored tokens in order, and keeps only the last few blocks of them."""

    def __init__(self, matrix: Tensor, least_margin: float = MIN_MARGIN, allowance: float = 1.0) -> None:
        """`allowance` is the share of the spans that count as separate tests."""
        self.matrix = matrix
        self.least_margin = least_margin
        self.allowance = allowance
        self.sizes = [*matrix.shape, matrix.shape[1]]
        self._waiting = matrix.new_zeros(0, sum(self.sizes))
        self._blocks = matrix.new_zeros(0, matrix.numel() + matrix.shape[1] + 2)
        self._num_blocks = 0
        self._token_scores: list[Tensor] = []
        self._spans: list[Span] = []

    def add(self, contexts: Tensor, residuals: Tensor, outputs: Tensor) -> None:
        """One row for each token: its weighted context, its residual and its out(token)."""
        self._token_scores.append(((contexts @ self.matrix) * residuals).sum(-1).cpu())
        rows = torch.cat([self._waiting, torch.cat([contexts, residuals, outputs], 1)])
        whole = len(rows) - len(rows) % BLOCK_TOKENS
        self._waiting = rows[whole:]
        self._score_spans(rows[:whole], is_last=False)

    def passages(self) -> tuple[float, list[Span]]:
        """The p-value of the whole search, and the passages, each with its own. Call it once, after the last `add`."""
        self._score_spans(pad(self._waiting, (0, 0, 0, BLOCK_TOKENS - len(self._waiting))), is_last=True)
        scores = torch.cat(self._token_scores).numpy()
        num_tests = self.allowance * len(self._spans)
        spans = [Span(s.start, min(s.end, len(scores)), s.score, s.p_value * num_tests) for s in self._spans]
        best = min(spans, key=lambda span: (span.p_value, -span.score))
        if best.p_value > WORTH_LOCATING:
            return min(best.p_value, 1.0), []
        spans = [span for span in spans if span.p_value <= WORTH_LOCATING]
        starts, ends, p_values = (
            np.array(column) for column in zip(*((s.start, s.end, s.p_value) for s in spans), strict=True)
        )
        found = []
        for start, end in _marked_runs(scores, best):
            # A run is vouched for only by spans that lie mostly inside it.
            inside = np.minimum(ends, end) - np.maximum(starts, start) >= (ends - starts) / 2
            if inside.any():
                found.append(Span(start, end, best.score, float(p_values[inside].min())))
        if all(span.p_value > best.p_value for span in found):
            found = [*(span for span in found if span.end <= best.start or span.start >= best.end), best]
        return best.p_value, sorted(found, key=lambda span: span.start)

    def _score_spans(self, rows: Tensor, is_last: bool) -> None:
        contexts, residuals, outputs = rows.view(-1, BLOCK_TOKENS, rows.shape[1]).split(self.sizes, -1)
        counts = contexts.any(-1).sum(1, keepdim=True)
        energy = outputs.square().sum((1, 2))[:, None]
        new = torch.cat([(contexts.mT @ residuals).flatten(1), outputs.sum(1), energy, counts], 1)
        self._blocks = torch.cat([self._blocks[-max(STRIDES) :], new])
        self._num_blocks += len(new)
        wanted = [
            (end - length, end)
            for end in range(self._num_blocks - len(new) + 1, self._num_blocks + 1)
            for length, stride in STRIDES.items()
            if length <= end and (is_last or end % stride == 0)
        ]
        if not wanted:
            return
        running = pad(self._blocks.cumsum(0), (0, 0, 1, 0))
        starts, ends = torch.tensor(wanted).T - (self._num_blocks - len(self._blocks))
        sums = running[ends] - running[starts]
        totals, output_sums, energies, num_tokens = sums.split([self.matrix.numel(), self.matrix.shape[1], 1, 1], 1)
        scores = totals @ self.matrix.flatten() / totals.norm(dim=1).clamp(min=1e-12)
        p_values = tail_probability(scores, margins(output_sums, energies[:, 0], num_tokens[:, 0], self.least_margin))
        for (start, end), score, p_value in zip(wanted, scores.tolist(), p_values.tolist(), strict=True):
            self._spans.append(Span(start * BLOCK_TOKENS, end * BLOCK_TOKENS, score, p_value))


def _marked_runs(scores: np.ndarray, best: Span) -> list[tuple[int, int]]:
    """Viterbi's path between unmarked tokens, which score 0 on average, and tokens like those in `best`."""
    inside = scores[best.start : best.end]
    mean, variance = 0.85 * inside.mean(), inside.var() + 1e-12  # The best of many spans overstates the mark.
    lead, leads = 0.0, []  # The marked state's log-likelihood, less the unmarked one's.
    for evidence in (mean * (scores - mean / 2) / variance).tolist():
        lead = min(max(lead, -SWITCH_COST), SWITCH_COST) + evidence
        leads.append(lead)
    is_marked, states = lead > 0, []
    for lead in reversed(leads):
        is_marked = lead > SWITCH_COST or (is_marked and lead > -SWITCH_COST)
        states.append(is_marked)
    edges = np.flatnonzero(np.diff([False, *reversed(states), False])).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
