"""The default detector. A secret key fixes what to look for, and co-training learns which tokens to trust."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import batched, tee
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import Evidence, Negatives, Passage
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.keyed.basis import Basis
from trl_watermark.detectors.keyed.features import TokenFeatures, read_features, state_facts
from trl_watermark.detectors.keyed.passages import MIN_TOKENS_TO_SEARCH, Search
from trl_watermark.detectors.keyed.tally import MIN_MARGIN, Tally, tail_probability, template_margin
from trl_watermark.detectors.keyed.trust import Trust, TrustTrainer
from trl_watermark.detectors.scoring import TokenScorer
from trl_watermark.detectors.text.cleaning import Cleaner
from trl_watermark.detectors.text.reader import Asked, Reader, Reading
from trl_watermark.detectors.text.reading import WINDOW_TOKENS, Window, read_windows
from trl_watermark.detectors.text.tokens import Runs, tokenize
from trl_watermark.models import context_length, logprobs_of, vocabulary_chunks
from trl_watermark.settings import Count, NonNegative, Share

TOKENS_PER_UPDATE = 288
TEXTS_PER_PASS = 256
# The constant outlasts edits, but makes a model repeat itself, the more so the colder it is sampled.
CHAT_CONSTANT_SHARE, BASE_CONSTANT_SHARE = 0.02, 0.12
EDITED_EVERY, EDITED_SHARE = 3, 0.25  # Of the fitting texts, and of their tokens.
SEARCH_ALLOWANCE = 0.5  # Neighbouring spans overlap, so they are fewer tests than spans.
BASIS_NAMES = {field.name for field in fields(Basis)}
STORED_TRUST = "gate."  # What the names of its tensors start with.
FORMAT_1_DEFAULTS = {"context_size": 8, "constant_share": 0.35, "num_fit_texts": 128}


class KeyedDetector(TokenScorer):
    """Correlates a text's deviations from the backbone's expectations with a matrix derived from the key."""

    kind = "keyed"
    default_settings: ClassVar[dict[str, Any]] = {
        "context_size": 16,
        "output_size": 512,
        "constant_share": None,
        "num_fit_texts": 96,
        "learning_rate": 0.01,
    }
    setting_kinds: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("context_size", "output_size", "num_fit_texts"), Count),
        "constant_share": Share | None,
        "learning_rate": NonNegative,
    }

    def __init__(self, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key: Key, **settings: Any):
        super().__init__(backbone, tokenizer, key, **settings)
        self._chosen_settings = {name: self.settings[name] for name in settings}
        self.trust = Trust().to(backbone.device)
        self._trust_trainer = TrustTrainer(self.trust, self.settings["learning_rate"])

    @property
    def version(self) -> int:
        """The format whose rules it judges by."""
        return 1 if self.state and "opening" not in self.state else 2

    @property
    def reads_prompts(self) -> bool:  # type: ignore[override]
        return self.version > 1

    @property
    def basis(self) -> Basis:
        return Basis(**{name: tensor for name, tensor in self.state.items() if name in BASIS_NAMES})

    @property
    def reader(self) -> Reader:
        if self.version == 1:
            return Reader(self.tokenizer, Cleaner(1))
        return replace(super().reader, prompt_room=self._window_tokens // 2)

    @property
    def num_fit_texts(self) -> int:
        return self.settings["num_fit_texts"]

    @cached_property
    def token_scores(self) -> Tensor:
        """(context, vocabulary): a token's score in a state is the state's context times its column."""
        matrix = self.state["matrix"]
        return matrix @ self.basis.outputs(self.backbone).T / math.sqrt(matrix.shape[1])

    @property
    def _window_tokens(self) -> int:
        return min(WINDOW_TOKENS, context_length(self.backbone))

    def evidence(self, texts: Sequence[str]) -> list[Evidence]:
        return self.evidence_given(texts, [None] * len(texts))

    def evidence_given(self, texts: Sequence[str], prompts: Sequence[Asked]) -> list[Evidence]:
        return joint_evidence([self], texts, prompts)[0]

    def evidence_after(self, prompts: Sequence[str], texts: Sequence[str]) -> list[Evidence]:
        readings = replace(self.reader, opening=(), prompt_room=self._window_tokens // 2).read(texts, prompts)
        return [self._whole_text_evidence(tally) for tally in self.tally(self.features(readings), readings)]

    def pooled_evidence(self, texts: Iterable[str]) -> Evidence:
        """The sum's norm holds whatever the texts share, so its score stays N(0, 1) over keys however many they are."""
        tally = self.pooled_tally(texts)
        score = tally.scores(self.state["matrix"])
        return Evidence(score.item(), tail_probability(score, MIN_MARGIN).item(), tally.num_tokens)

    def pooled_tally(self, texts: Iterable[str]) -> Tally:
        seen: Runs = set()
        tally = self.empty_tally()
        for batch in batched(texts, TEXTS_PER_PASS):
            for _, features in self.features(self.reader.read(batch, seen=seen)):
                self.count(features, tally)
        return tally

    def tallies(self, texts: Sequence[str], prompts: Sequence[Asked] | None = None) -> list[Tally]:
        readings = self.reader.read(texts, prompts)
        return self.tally(self.features(readings), readings)

    def features(
        self, readings: Sequence[Reading], windows: Iterable[tuple[Window, Tensor]] | None = None
    ) -> Iterator[tuple[int, TokenFeatures]]:
        """Detectors with one backbone and reader can share `windows`, and those with one basis can share the result."""
        windows = windows or read_windows(self.backbone, [reading.ids for reading in readings])
        return read_features(self.backbone, self.basis, self._outputs, readings, windows)

    def tally(self, parts: Iterable[tuple[int, TokenFeatures]], readings: Sequence[Reading]) -> list[Tally]:
        tallies = [self.empty_tally(reading) for reading in readings]
        for index, features in parts:
            self.count(features, tallies[index])
        return tallies

    def empty_tally(self, reading: Reading | None = None) -> Tally:
        zeros = torch.zeros_like(self.state["matrix"])
        least = MIN_MARGIN if reading is None or self.version == 1 else template_margin(reading.scored)
        return Tally(zeros, zeros[0], least_margin=least)

    def empty_search(self, reading: Reading) -> Search | None:
        if sum(reading.scored) < MIN_TOKENS_TO_SEARCH:
            return None
        allowance = 1.0 if self.version == 1 else SEARCH_ALLOWANCE
        return Search(self.state["matrix"], self.empty_tally(reading).least_margin, allowance)

    @torch.no_grad()
    def count(self, features: TokenFeatures, tally: Tally, search: Search | None = None) -> None:
        contexts, outputs = self.trust(features) * features.contexts, self._outputs[features.tokens].float()
        tally.add(contexts.T @ features.residuals, outputs)
        if search is not None:
            search.add(contexts, features.residuals, outputs)

    def conclude(self, text: str, reading: Reading, tally: Tally, search: Search | None) -> Evidence:
        """A long text is tested twice, whole and by passages, and each test gets half of the error rate."""
        whole = self._whole_text_evidence(tally)
        if search is None:
            return whole
        p_value, spans = search.passages()
        places = self.reader.character_spans(text, reading, [(span.start, span.end) for span in spans]) if spans else []
        passages = tuple(Passage(*place, 2 * span.p_value) for place, span in zip(places, spans, strict=True))
        return Evidence(whole.score, min(2 * whole.p_value, 2 * p_value, 1.0), tally.num_tokens, passages)

    @torch.no_grad()
    def prepare(self, negatives: Negatives) -> None:
        sizes = {name: self.settings[name] for name in ("context_size", "output_size", "constant_share")}
        if sizes["constant_share"] is None:
            sizes["constant_share"] = CHAT_CONSTANT_SHARE if self.reader.opening else BASE_CONSTANT_SHARE
        answers, usual, varied = self._fitting_states(negatives)
        drifts = self._drifts(answers[::EDITED_EVERY])
        basis = Basis.fit(self.backbone, usual, varied, drifts, neutral_tokens=self._neutral_tokens(), **sizes)
        matrix = self.key.gaussian(basis.hidden_axes.shape[1] + 1, basis.output_axes.shape[1])
        opening = torch.tensor(self.reader.opening, dtype=torch.long)
        self._replace_state({**vars(basis), "matrix": matrix, "opening": opening, "typical_trust": torch.ones(())})

    def update(self, marked_texts: Sequence[str]) -> dict[str, float]:
        return self.update_on_edits(marked_texts, marked_texts)

    def update_on_edits(self, originals: Sequence[str], edited: Sequence[str]) -> dict[str, float]:
        if self.settings["learning_rate"] == 0:
            return {}
        count = _num_within_budget(originals, self.tokenizer)
        read = self._read_openings([*originals[:count], *edited[:count]])
        pairs = zip(originals[:count], edited[:count], strict=True)
        metrics = self._trust_trainer.learn((read[old], read[new]) for old, new in pairs if old in read and new in read)
        if metrics and self.version > 1:
            self.state["typical_trust"].copy_(self._trust_trainer.typical_trust())
        return metrics

    @torch.no_grad()
    def marking_contexts(self, hidden: Tensor, logprobs: Tensor | None = None) -> Tensor:
        """The mark moves to the states that the detector has learned to trust, and keeps its mean strength."""
        basis, shares = self.basis, []
        if self.version == 1:
            return basis.contexts(hidden)
        for rows in vocabulary_chunks(len(hidden), hidden.device):
            predicted = logprobs_of(self.backbone, hidden[rows]) if logprobs is None else logprobs[rows]
            shares.append(self.trust.of_states(state_facts(predicted.exp(), predicted).to(self.backbone.device)))
        return basis.contexts(hidden) * torch.cat(shares) / self.state["typical_trust"]

    def state_dict(self) -> dict[str, Tensor]:
        return self.state | self.trust.state_dict(prefix=STORED_TRUST)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        trust = {name: tensor for name, tensor in state.items() if name.startswith(STORED_TRUST)}
        self.trust.load_state_dict({name.removeprefix(STORED_TRUST): tensor for name, tensor in trust.items()})
        self._replace_state({name: tensor for name, tensor in state.items() if name not in trust})
        self.settings = self.default_settings | (FORMAT_1_DEFAULTS if self.version == 1 else {}) | self._chosen_settings

    def training_state(self) -> dict[str, Any]:
        return self._trust_trainer.state_dict()

    def load_training_state(self, state: dict[str, Any]) -> None:
        self._trust_trainer.load_state_dict(state)

    def _drifts(self, texts: Sequence[str]) -> list[Tensor]:
        """How the backbone's states change, (positions, hidden) a text, when some tokens give way to other texts'."""
        readings, rng = self.reader.read(texts), random.Random(0)
        pool = [token for reading in readings for token in reading.ids[reading.start :]]

        def edited(reading: Reading) -> Reading:
            ids = [rng.choice(pool) if rng.random() < EDITED_SHARE else t for t in reading.ids[reading.start :]]
            return replace(reading, ids=reading.ids[: reading.start] + ids)

        before, after = self._states(readings), self._states([edited(reading) for reading in readings])
        return [new - old for old, new in zip(before, after, strict=True)]

    def _read_openings(self, texts: Sequence[str]) -> dict[str, TokenFeatures]:
        """The first window of each text that has a token to score."""
        distinct, limit = list(dict.fromkeys(texts)), self._window_tokens
        openings = [replace(r, ids=r.ids[:limit], scored=r.scored[:limit]) for r in self.reader.read(distinct)]
        return {distinct[index]: features for index, features in self.features(openings) if len(features.tokens)}

    def _whole_text_evidence(self, tally: Tally) -> Evidence:
        score = tally.scores(self.state["matrix"])
        return Evidence(score.item(), tally.p_values(score).item(), tally.num_tokens)


@torch.no_grad()
def joint_evidence(
    detectors: Sequence[KeyedDetector], texts: Sequence[str], prompts: Sequence[Asked]
) -> list[list[Evidence]]:
    """Each detector's evidence on each text, from one pass of the backbone and the reader that they share."""
    found: list[list[Evidence]] = [[] for _ in detectors]
    for start in range(0, len(texts), TEXTS_PER_PASS):
        batch = texts[start : start + TEXTS_PER_PASS]
        readings = detectors[0].reader.read(batch, prompts[start : start + TEXTS_PER_PASS])
        records = [[(d.empty_tally(reading), d.empty_search(reading)) for reading in readings] for d in detectors]
        copies = tee(read_windows(detectors[0].backbone, [reading.ids for reading in readings]), len(detectors))
        streams = [d.features(readings, windows) for d, windows in zip(detectors, copies, strict=True)]
        for parts in zip(*streams, strict=True):
            for detector, record, (index, features) in zip(detectors, records, parts, strict=True):
                detector.count(features, *record[index])
        for detector, record, evidence in zip(detectors, records, found, strict=True):
            counted = zip(batch, readings, record, strict=True)
            evidence += [detector.conclude(text, reading, *sums) for text, reading, sums in counted]
    return found


def _num_within_budget(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> int:
    """How many texts to read, so that an update costs little beside the policy's."""
    mean_length = sum(map(len, tokenize(texts, tokenizer))) / len(texts)
    return math.ceil(TOKENS_PER_UPDATE / max(mean_length, 1))
