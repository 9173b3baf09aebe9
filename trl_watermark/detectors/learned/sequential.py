"""The paper's sequential code: the sign of each sentence's score spells a pattern that the owner chose."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import Evidence, Negatives
from trl_watermark.detectors.key import KEY_BYTES, Key
from trl_watermark.detectors.keyed.tally import MIN_MARGIN
from trl_watermark.detectors.learned import phases
from trl_watermark.detectors.learned.classifier import ClassifierDetector, Terms
from trl_watermark.errors import WatermarkError
from trl_watermark.settings import Count, NonNegative

OTHER_HEADS, HEADS_AT_ONCE = 16_383, 4096
LEAST_SENTENCES = 2
END_BONUS = 0.3  # A tilt takes probability from every token that it leaves alone, and sentences would run on.
TEACHING_EVIDENCE = 0.25  # What a unit of a token's score says of its sentence's sign, in nats.


class SequentialDetector(ClassifierDetector):
    """Asks how well the sentences' scores follow the code. The p-value is a rank among other heads' answers."""

    kind = "sequential"
    default_settings: ClassVar[dict[str, Any]] = {
        "form": "seeded",
        "code": "10",
        "lambda_nw": 1.0,
        "imitation_steps": 400,
        **{
            name: value
            for name, value in ClassifierDetector.default_settings.items()
            if name not in ("negatives", "pretraining_steps")
        },
    }
    setting_kinds: ClassVar[dict[str, Any]] = ClassifierDetector.setting_kinds | {
        "lambda_nw": NonNegative,
        "imitation_steps": Count,
    }
    smallest_p_value = 1 / (1 + OTHER_HEADS)
    least_margin = MIN_MARGIN  # Whatever a text leans to cancels between its 0s and its 1s.

    def __init__(self, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key: Key, **settings: Any):
        super().__init__(backbone, tokenizer, key, **settings)
        phases.require_balanced(self.settings["code"])
        self.signs = phases.signs_of(self.settings["code"])
        words = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self.end_tokens = {token for token, word in enumerate(words) if phases.SENTENCE_END.search(word)}
        if not self.end_tokens:
            raise WatermarkError("The sequential code needs sentences, and no token of this model ends one.")

    @property
    def token_scores(self) -> Tensor:
        """The second row holds in every sentence, whatever its sign."""
        return torch.cat([super().token_scores, END_BONUS * self._is_end[None]])

    def marking_contexts(self, hidden: Tensor, logprobs: Tensor | None = None) -> Tensor:
        return super().marking_contexts(hidden).expand(-1, 2)

    def marking_signs(self, ids: Tensor, mask: Tensor) -> Tensor:
        """The policy has nothing but the text to tell it the phase, so that is what it is taught to go by."""
        rows = ids.masked_fill(~mask, -1).tolist()
        ends = torch.tensor([phases.sentence_ends(row, self.end_tokens) for row in rows])
        scores = self._outputs[ids.to(self._outputs.device)].float() @ self._unit_head()
        signs = phases.expected_signs(TEACHING_EVIDENCE * scores.cpu() * mask.cpu(), ends, self.signs)
        return torch.stack([signs, torch.ones_like(signs)], -1).to(ids.device)

    def sentence_scores(self, texts: Sequence[str]) -> list[list[float]]:
        """Each is about standard normal in unmarked text. In marked text, their signs spell the code."""
        direction = self.network.direction().detach()
        with torch.no_grad():
            return [(normalize(self._sentences(terms), dim=1) @ direction).tolist() for terms in self._terms(texts)]

    @cached_property
    def _is_end(self) -> Tensor:
        tokens = torch.arange(len(self._outputs), device=self._outputs.device)
        return torch.isin(tokens, tokens.new_tensor([*self.end_tokens]))

    def _gather_negatives(self, negatives: Negatives) -> None:
        self._unmarked = negatives.attacked(negatives.human(self.settings["num_negatives"], 32))

    def _sentences(self, terms: Terms) -> Tensor:
        """(sentences, output). One that only repeats another keeps its place in the code, and has no features."""
        reading, features = terms.reading, terms.features
        ends = phases.sentence_ends(reading.ids[reading.start :], self.end_tokens)
        numbers = torch.tensor([0, *ends], device=features.device).cumsum(0)[[p - reading.start for p in terms.places]]
        count = int(numbers[-1]) + 1 if len(numbers) else 0
        return features.new_zeros(count, features.shape[1]).index_add(0, numbers, features)

    def _spelled(self, sentences: Tensor, phase: int = 0) -> Tensor:
        """The code's sign for each of `sentences`, (sentences,)."""
        return self.signs[(torch.arange(len(sentences)) + phase) % len(self.signs)].to(sentences)

    def _score(self, terms: Terms) -> Tensor:
        """From the first phase alone, which makes it standard normal over keys."""
        sentences = self._sentences(terms)
        return normalize(self._spelled(sentences) @ sentences, dim=0) @ self.network.direction()

    def _judge(self, terms: Terms) -> Evidence:
        sentences = self._sentences(terms).cpu()
        if sentences.any(1).sum() < LEAST_SENTENCES:
            return Evidence(0.0, 1.0, len(terms.places), least_p_value=1.0)
        own = self.network.direction().cpu() / self._margin(terms.reading)
        heads = torch.cat([own[None], _other_heads(len(own))])
        fits = torch.cat([phases.agreement(some @ sentences.T, self.signs) for some in heads.split(HEADS_AT_ONCE)])
        spread, mean = torch.std_mean(fits[1:])
        return Evidence(((fits[0] - mean) / spread).item(), (fits >= fits[0]).double().mean().item(), len(terms.places))

    def _loss(self, marked: Sequence[Terms], unmarked: Sequence[Terms]) -> tuple[Tensor, Tensor]:
        """Each marked text is taken at the phase that suits it best, since its prompt chose where it began."""
        direction, signed = self.network.direction(), []
        for sentences in map(self._sentences, marked):
            scores = normalize(sentences, dim=1) @ direction
            signed.append(max((scores * self._spelled(sentences, at) for at in range(len(self.signs))), key=torch.sum))
        margins = torch.cat(signed)
        others = normalize(torch.cat([self._sentences(terms) for terms in unmarked]), dim=1) @ direction
        # Scores have a spread of 1 by their scale, so only more than that is held against the detector.
        excess = (others.square().sum() / max(len(others), 1) - 1).relu()
        count = max(len(margins), 1)
        return -logsigmoid(margins).sum() / count + self.settings["lambda_nw"] * excess, margins.sum() / count


@cache
def _other_heads(size: int) -> Tensor:
    """As other keys would seed them. They are the same everywhere, and so are the verdicts."""
    return normalize(Key(bytes(KEY_BYTES)).gaussian(OTHER_HEADS, size), dim=1) * size**0.5
