"""The classifier as the paper gives it: it starts blank, and rewards whole texts."""

import copy
import random
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import PUBLISHED, Detector, Evidence, Negatives
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.text.reading import read_windows
from trl_watermark.detectors.text.tokens import fresh_tokens, tokenize
from trl_watermark.errors import WatermarkError
from trl_watermark.models import has_fast_bf16
from trl_watermark.settings import Count, CountOrZero, NonNegative

NEGATIVE_SOURCES = ("human", "starting_model")


class PublishedClassifier(Detector):
    """Scores a text by the mean of a scalar head over its tokens. Its p-value is a rank among held-out negatives."""

    kind = "classifier"
    default_settings: ClassVar[dict[str, Any]] = {
        "form": PUBLISHED,
        "negatives": list(NEGATIVE_SOURCES),
        "max_tokens": 64,
        "num_negatives": 512,
        "num_calibration_texts": 1000,
        "pretraining_steps": 32,
        "pairs_per_step": 16,
        "learning_rate": 5e-5,
    }
    setting_kinds: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("max_tokens", "num_negatives", "pairs_per_step"), Count),
        "num_calibration_texts": CountOrZero,
        "learning_rate": NonNegative,
    }

    def __init__(self, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key: Key, **settings: Any):
        super().__init__(backbone, tokenizer, key, **settings)
        sources = self.settings.get("negatives", NEGATIVE_SOURCES)
        if "human" not in sources or set(sources) - set(NEGATIVE_SOURCES):
            raise WatermarkError(f"The classifier's negatives must be ['human'] or {list(NEGATIVE_SOURCES)}.")
        self.body = copy.deepcopy(backbone).float().requires_grad_(True).eval()
        self.body.get_input_embeddings().requires_grad_(False)
        width = self.body.get_output_embeddings().in_features
        self.head = nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, 1, bias=False))
        nn.init.zeros_(self.head[1].weight)  # type: ignore[arg-type]
        self.network = nn.ModuleDict({"body": self.body.base_model, "head": self.head}).to(backbone.device)
        rate = self.settings["learning_rate"]
        groups = [{"params": self.body.base_model.parameters()}, {"params": self.head.parameters(), "lr": 20 * rate}]
        self._optimizer = torch.optim.AdamW(groups, rate, fused=True)
        self._unmarked: list[list[int]] = []

    @property
    def smallest_p_value(self) -> float:  # type: ignore[override]
        """The rank of a text that beats all of the smallest source's negatives at full length."""
        return max((1 / (1 + int(table[:, -1].isfinite().sum())) for table in self.state.values()), default=1.0)

    @torch.no_grad()
    def evidence(self, texts: Sequence[str]) -> list[Evidence]:
        encoded = tokenize(texts, self.tokenizer)
        scores = self._scores(encoded).tolist()
        return [
            Evidence(score, self._p_value(score, len(ids)), sum(fresh_tokens(ids)))
            for score, ids in zip(scores, encoded, strict=True)
        ]

    def prepare(self, negatives: Negatives) -> None:
        """Algorithm 1's pre-training, in which the starting model's text stands in for marked text."""
        count, length = self.settings["num_negatives"], self.settings["max_tokens"]
        human = self._encode(negatives.attacked(negatives.human(count, length)))
        sampled = self._encode(negatives.attacked(negatives.sampled(count, length)))
        for _ in range(self.settings["pretraining_steps"]):
            self._step(random.choices(sampled, k=self.settings["pairs_per_step"]), human)
        self._unmarked = human + (sampled if "starting_model" in self.settings["negatives"] else [])

    def update(self, marked_texts: Sequence[str]) -> dict[str, float]:
        marked, size = self._encode(marked_texts), self.settings["pairs_per_step"]
        if self.settings["learning_rate"] == 0 or not marked:
            return {}
        steps = [self._step(marked[start : start + size], self._unmarked) for start in range(0, len(marked), size)]
        return steps[0]

    @torch.no_grad()
    def calibrate(self, negatives: Negatives) -> None:
        """Store, for each source, held-out negatives' scores at every length: (texts, max_tokens)."""
        count, length = self.settings["num_calibration_texts"], self.settings["max_tokens"]
        sources = {"human": negatives.human(count, length, held_out=True)}
        if "starting_model" in self.settings["negatives"]:
            # Extra, since some end early and others come back from decoding a token short.
            sources["starting_model"] = negatives.sampled(count + count // 4, length + 4, held_out=True)
        for name, texts in sources.items():
            encoded = self._encode(texts)
            table = torch.full((len(encoded), length), torch.nan, device=self.body.device)
            for row, scores in zip(table, self._token_scores(encoded), strict=True):
                row[: len(scores)] = scores.cumsum(0) / torch.arange(1, len(scores) + 1, device=scores.device)
            self.state[f"calibration.{name}"] = table

    @torch.no_grad()
    def rewards(self, texts: Sequence[str]) -> list[list[tuple[int, float]]]:
        with self._training_precision():
            scores = self._scores(tokenize(texts, self.tokenizer))
        return [[(len(text), score)] for text, score in zip(texts, (scores - scores.mean()).tolist(), strict=True)]

    def state_dict(self) -> dict[str, Tensor]:
        return self.state | self.network.state_dict(prefix="network.")

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        network = {name.removeprefix("network."): state[name] for name in state if name.startswith("network.")}
        self.network.load_state_dict(network)
        super().load_state_dict({name: state[name] for name in state if not name.startswith("network.")})

    def training_state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict(), "unmarked": self._unmarked}

    def load_training_state(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._unmarked = state["unmarked"]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids[: self.settings["max_tokens"]] for ids in tokenize(texts, self.tokenizer) if ids]

    def _training_precision(self) -> torch.autocast:
        return torch.autocast(self.body.device.type, torch.bfloat16, enabled=has_fast_bf16())

    def _token_scores(self, texts: Sequence[Sequence[int]]) -> list[Tensor]:
        """A long text is read in pieces of the length that the classifier was trained on."""
        pieces: list[list[Tensor]] = [[torch.zeros(0, device=self.body.device)] for _ in texts]
        for window, hidden in read_windows(self.body, texts, self.settings["max_tokens"], overlap=0):
            pieces[window.text].append(self.head(hidden)[:, 0].float())
        return [torch.cat(scores) for scores in pieces]

    def _scores(self, texts: Sequence[Sequence[int]]) -> Tensor:
        means = [scores.sum() / max(len(scores), 1) for scores in self._token_scores(texts)]
        return torch.stack(means) if means else torch.zeros(0)

    def _p_value(self, score: float, length: int) -> float:
        """Conformal, and the worst over sources, so that it holds for each of them."""
        p_values = []
        for table in self.state.values():
            peers = table[:, min(length, table.shape[1]) - 1]
            p_values.append((1 + int((peers >= score).sum())) / (1 + int(peers.isfinite().sum())))
        return max(p_values, default=1.0)

    def _step(self, marked: Sequence[list[int]], pool: Sequence[list[int]]) -> dict[str, float]:
        # A pair is cut to one length, which would otherwise give the class away.
        drawn = zip(marked, random.choices(pool, k=len(marked)), strict=True)
        texts = [text for ours, other in drawn for text in (ours[: len(other)], other[: len(ours)])]
        with self._training_precision():
            scores = self._scores(texts)
        margins = scores[0::2] - scores[1::2]
        loss = -logsigmoid(margins).mean()
        self._descend(loss)
        return {"loss": loss.item(), "margin": margins.mean().item()}

    def _descend(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
