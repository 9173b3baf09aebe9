"""The default detector. A secret key fixes what to look for, and co-training learns which tokens to trust."""

import math
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, tee
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import Detector, Evidence, Negatives, Passage
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.keyed.features import Basis, TokenFeatures, read_features
from trl_watermark.detectors.keyed.gate import Gate
from trl_watermark.detectors.keyed.passages import MIN_TOKENS_TO_SEARCH, Search
from trl_watermark.detectors.keyed.tally import MIN_MARGIN, Tally, tail_probability, z_scores
from trl_watermark.detectors.text.reading import WINDOW_TOKENS, Window, read_windows
from trl_watermark.detectors.text.tokens import Runs, character_spans, fresh_tokens, tokenize
from trl_watermark.models import context_length, stop_token_ids

FIT_TOKENS = 96
TOKENS_PER_UPDATE = 288
REPLAY_TEXTS = 1024
GATE_STEPS = 4
GATE_TEXTS = 32
TYPICAL_STRENGTH = 0.4  # A marked text's score, over the root of its length.
TEXTS_PER_PASS = 256


class KeyedDetector(Detector):
    """Correlates a text's deviations from the backbone's expectations with a matrix derived from the key."""

    kind = "keyed"
    default_settings: ClassVar[dict[str, Any]] = {
        "context_size": 8,
        "output_size": 512,
        "constant_share": 0.35,
        "num_fit_texts": 128,
        "learning_rate": 0.01,
    }

    def __init__(self, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key: Key, **settings: Any):
        super().__init__(backbone, tokenizer, key, **settings)
        self._require_between(1, math.inf, "num_fit_texts", "context_size", "output_size")
        self._require_between(0, 1, "constant_share")
        self._require_between(0, math.inf, "learning_rate")
        self.gate = Gate().to(backbone.device)
        self._optimizer: torch.optim.Optimizer | None = None
        # Edited texts, each with the key matrix that its original favours.
        self._marked: deque[tuple[TokenFeatures, Tensor]] = deque(maxlen=REPLAY_TEXTS)

    @cached_property
    def basis(self) -> Basis:
        return Basis(**{name: tensor for name, tensor in self.state.items() if name != "matrix"})

    @cached_property
    def _outputs(self) -> Tensor:
        return self.basis.outputs(self.backbone).to(self.backbone.dtype)

    @cached_property
    def _token_scores(self) -> Tensor:
        """(context, vocabulary): a token's score in a state is the state's context times its column."""
        matrix = self.state["matrix"]
        return matrix @ self.basis.outputs(self.backbone).T / math.sqrt(matrix.shape[1])

    def evidence(self, texts: Sequence[str]) -> list[Evidence]:
        return joint_evidence([self], texts)[0]

    def evidence_after(self, prompts: Sequence[str], texts: Sequence[str]) -> list[Evidence]:
        encoded = tokenize([prompt + text for prompt, text in zip(prompts, texts, strict=True)], self.tokenizer)
        lengths = map(len, tokenize(prompts, self.tokenizer))
        scored = [[False] * n + fresh_tokens(ids)[n:] for ids, n in zip(encoded, lengths, strict=True)]
        parts = self.features(encoded, read_windows(self.backbone, encoded), scored)
        return [self._whole_text_evidence(tally) for tally in self.tally(parts, len(texts))]

    def pooled_evidence(self, texts: Iterable[str]) -> Evidence:
        """The sum's norm holds whatever the texts share, so its score stays N(0, 1) over keys however many they are."""
        tally = self.pooled_tally(texts)
        score = tally.scores(self.state["matrix"])
        return Evidence(score.item(), tail_probability(score, MIN_MARGIN).item(), tally.num_tokens)

    def pooled_tally(self, texts: Iterable[str]) -> Tally:
        def parts() -> Iterator[tuple[int, TokenFeatures]]:
            seen: Runs = set()
            remaining = iter(texts)
            while batch := tokenize(list(islice(remaining, TEXTS_PER_PASS)), self.tokenizer):
                scored = [fresh_tokens(ids, seen) for ids in batch]
                yield from ((0, part) for _, part in self.features(batch, read_windows(self.backbone, batch), scored))

        return self.tally(parts(), 1)[0]

    def tallies(self, texts: Sequence[str]) -> list[Tally]:
        encoded = tokenize(texts, self.tokenizer)
        return self.tally(self.features(encoded, read_windows(self.backbone, encoded)), len(encoded))

    def features(
        self,
        texts: Sequence[Sequence[int]],
        windows: Iterable[tuple[Window, Tensor]],
        scored_tokens: Sequence[Sequence[bool]] | None = None,
    ) -> Iterator[tuple[int, TokenFeatures]]:
        """Detectors with one backbone can share `windows`, and those with one basis can share the result."""
        return read_features(self.backbone, self.basis, self._outputs, texts, windows, scored_tokens)

    def tally(self, parts: Iterable[tuple[int, TokenFeatures]], num_texts: int) -> list[Tally]:
        tallies = [self.empty_tally() for _ in range(num_texts)]
        for index, features in parts:
            self.count(features, tallies[index])
        return tallies

    def empty_tally(self) -> Tally:
        zeros = torch.zeros_like(self.state["matrix"])
        return Tally(zeros, zeros[0])

    @torch.no_grad()
    def count(self, features: TokenFeatures, tally: Tally, search: Search | None = None) -> None:
        contexts, outputs = self.gate(features) * features.contexts, self._outputs[features.tokens].float()
        tally.add(contexts.T @ features.residuals, outputs)
        if search is not None:
            search.add(contexts, features.residuals, outputs)

    def conclude(self, text: str, tally: Tally, search: Search | None) -> Evidence:
        """A long text is tested twice, whole and by passages, and each test gets half of the error rate."""
        whole = self._whole_text_evidence(tally)
        if search is None:
            return whole
        p_value, spans = search.passages()
        places = character_spans(text, self.tokenizer, [(span.start, span.end) for span in spans]) if spans else []
        passages = tuple(Passage(*place, 2 * span.p_value) for place, span in zip(places, spans, strict=True))
        return Evidence(whole.score, min(2 * whole.p_value, 2 * p_value, 1.0), tally.num_tokens, passages)

    @torch.no_grad()
    def prepare(self, negatives: Negatives) -> None:
        sampled = negatives.sampled(self.settings["num_fit_texts"], FIT_TOKENS)
        windows = read_windows(self.backbone, tokenize(sampled, self.tokenizer))
        # The first position is an attention sink, whose state is unlike any other.
        hidden = torch.cat([states[1:] for _, states in windows])
        newline = self.tokenizer.encode("\n", add_special_tokens=False)[-1:]
        neutral = [*stop_token_ids(self.backbone, self.tokenizer), *newline]
        sizes = {name: self.settings[name] for name in ("context_size", "output_size", "constant_share")}
        basis = Basis.fit(self.backbone, hidden, neutral_tokens=neutral, **sizes)
        matrix = self.key.gaussian(basis.hidden_axes.shape[1] + 1, basis.output_axes.shape[1])
        self.state = {**vars(basis), "matrix": matrix.to(hidden.device)}

    def update(self, marked_texts: Sequence[str]) -> dict[str, float]:
        return self.update_on_edits(marked_texts, marked_texts)

    def update_on_edits(self, originals: Sequence[str], edited: Sequence[str]) -> dict[str, float]:
        """The pairwise loss, averaged over keys.

        Under the real key the gate could gain by trusting whatever an edit adds that this key happens to like, and
        unmarked texts would gain as much.
        """
        if self.settings["learning_rate"] == 0:
            return {}
        count = _num_within_budget(originals, self.tokenizer)
        read = self._read_openings([*originals[:count], *edited[:count]])
        for before, after in zip(originals[:count], edited[:count], strict=True):
            if before in read and after in read:
                self._marked.append((read[after], _favoured_matrix(read[before])))
        if not self._marked:
            return {}
        for _ in range(GATE_STEPS):
            marked = torch.stack([self._score(*drawn) for drawn in random.choices(self._marked, k=GATE_TEXTS)])
            unmarked = torch.randn_like(marked)  # Their distribution over keys, whatever the gate and the edit.
            loss = -logsigmoid(marked[:, None] - unmarked[None]).mean()
            self._gate_optimizer().zero_grad()
            loss.backward()
            self._gate_optimizer().step()
        return {"loss": loss.item(), "margin": marked.mean().item()}

    @torch.no_grad()
    def token_rewards(self, hidden: Tensor) -> Tensor:
        """The reward for every candidate token, (positions, vocabulary), from the backbone's view of each position.

        The gate has no part in it, or the mark's KL would drift as the gate learned.
        """
        return self.basis.contexts(hidden) @ self._token_scores

    def hidden_directions(self, model: PreTrainedModel) -> Tensor:
        """(context, hidden): adding `context @ directions` to `model`'s last state adds scores to its logits.

        That is exact if it has the backbone's output embeddings, and otherwise as close as its own allow.
        """
        size = min(len(self.basis.log_frequency), len(model.get_output_embeddings().weight))
        embeddings = model.get_output_embeddings().weight.detach()[:size].float()
        frequency = self.basis.log_frequency[:size].softmax(0)[:, None]
        weighted = (embeddings - frequency.T @ embeddings) * frequency.sqrt()
        gram = (weighted.T @ weighted).double()
        gram.diagonal().add_(1e-6 * gram.diagonal().mean())
        scores = self._token_scores.T[:size] * frequency.sqrt()
        return torch.linalg.solve(gram, (weighted.T @ scores).double()).T.float()

    def state_dict(self) -> dict[str, Tensor]:
        return self.state | self.gate.state_dict(prefix="gate.")

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        gate = {name.removeprefix("gate."): tensor for name, tensor in state.items() if name.startswith("gate.")}
        self.gate.load_state_dict(gate)
        super().load_state_dict({name: tensor for name, tensor in state.items() if not name.startswith("gate.")})

    def training_state(self) -> dict[str, Any]:
        return {
            "optimizer": self._gate_optimizer().state_dict(),
            "marked": [tuple(features) for features, _ in self._marked],
            "matrices": [matrix for _, matrix in self._marked],
        }

    def load_training_state(self, state: dict[str, Any]) -> None:
        self._gate_optimizer().load_state_dict(state["optimizer"])
        texts = [TokenFeatures(*features) for features in state["marked"]]
        # Checkpoint format 1 kept no originals, so its texts stand for their own.
        matrices = state.get("matrices") or map(_favoured_matrix, texts)
        self._marked = deque(zip(texts, matrices, strict=True), REPLAY_TEXTS)

    def _gate_optimizer(self) -> torch.optim.Optimizer:
        if self._optimizer is None:  # Made late: the first optimiser in a process takes a second to import.
            self._optimizer = torch.optim.AdamW(self.gate.parameters(), self.settings["learning_rate"])
        return self._optimizer

    def _read_openings(self, texts: Sequence[str]) -> dict[str, TokenFeatures]:
        """The first window of each text that has a token to score."""
        distinct = list(dict.fromkeys(texts))
        limit = min(WINDOW_TOKENS, context_length(self.backbone))
        openings = [ids[:limit] for ids in tokenize(distinct, self.tokenizer)]
        parts = self.features(openings, read_windows(self.backbone, openings))
        return {distinct[index]: features for index, features in parts if len(features.tokens)}

    def _whole_text_evidence(self, tally: Tally) -> Evidence:
        score = tally.scores(self.state["matrix"])
        return Evidence(score.item(), tally.p_values(score).item(), tally.num_tokens)

    def _score(self, text: TokenFeatures, matrix: Tensor) -> Tensor:
        return z_scores((self.gate(text) * text.contexts).T @ text.residuals, matrix)


@torch.no_grad()
def joint_evidence(detectors: Sequence[KeyedDetector], texts: Sequence[str]) -> list[list[Evidence]]:
    """Each detector's evidence on each text, from one pass of the backbone that they share."""
    found: list[list[Evidence]] = [[] for _ in detectors]
    for start in range(0, len(texts), TEXTS_PER_PASS):
        batch = texts[start : start + TEXTS_PER_PASS]
        encoded = tokenize(batch, detectors[0].tokenizer)
        scored = [fresh_tokens(ids) for ids in encoded]
        is_long = [sum(flags) >= MIN_TOKENS_TO_SEARCH for flags in scored]
        records = [
            [(d.empty_tally(), Search(d.state["matrix"]) if long else None) for long in is_long] for d in detectors
        ]
        copies = tee(read_windows(detectors[0].backbone, encoded), len(detectors))
        streams = [d.features(encoded, windows, scored) for d, windows in zip(detectors, copies, strict=True)]
        for parts in zip(*streams, strict=True):
            for detector, record, (index, features) in zip(detectors, records, parts, strict=True):
                detector.count(features, *record[index])
        for detector, record, evidence in zip(detectors, records, found, strict=True):
            evidence += [detector.conclude(text, *counted) for text, counted in zip(batch, record, strict=True)]
    return found


def _favoured_matrix(text: TokenFeatures) -> Tensor:
    """The mean of the key matrices that could have marked this text."""
    total = text.contexts.T @ text.residuals
    direction = normalize(total.flatten(), dim=0).view_as(total)
    return TYPICAL_STRENGTH * math.sqrt(len(text.tokens)) * direction


def _num_within_budget(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> int:
    """How many texts to read, so that an update costs little beside the policy's."""
    mean_length = sum(map(len, tokenize(texts, tokenizer))) / len(texts)
    return math.ceil(TOKENS_PER_UPDATE / max(mean_length, 1))
