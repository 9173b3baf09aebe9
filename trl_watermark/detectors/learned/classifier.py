"""The paper's detector: a language model with a scalar head, trained like a reward model. The key seeds the head."""

import math
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import cached_property
from itertools import batched
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import DEFAULT_FPR, MIN_SCORED_TOKENS, Evidence, Negatives
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.keyed.tally import tail_probability, template_margin
from trl_watermark.detectors.learned.network import Network
from trl_watermark.detectors.outputs import OutputSpace, smoothed_frequency
from trl_watermark.detectors.scoring import TokenScorer
from trl_watermark.detectors.text.reader import Reading
from trl_watermark.detectors.text.reading import read_windows
from trl_watermark.models import logprobs_of, vocabulary_chunks
from trl_watermark.settings import Count, CountOrZero, NonNegative

OUTPUT_SIZE = 256  # With more, rare tokens get the extreme scores, and with fewer, common ones. Either makes tics.
HEAD_RATE = 50  # Times the body's learning rate.
LEAST_CALIBRATION_TEXTS = 16
TWIN_TEXTS = 64
TEXTS_PER_PASS = 64
STORED_NETWORK = "network."  # What the names of its tensors start with.

type Source = Literal["twin", "human", "starting_model"]


class Terms(NamedTuple):
    """A text as the head meets it."""

    reading: Reading
    places: list[int]  # Where in `reading.ids` each scored token is
    features: Tensor  # (tokens, output)


class ClassifierDetector(TokenScorer):
    """A token's term is the head's score for its embedding, less the score that the body expected there."""

    kind = "classifier"
    default_settings: ClassVar[dict[str, Any]] = {
        "form": "seeded",
        "negatives": ["twin"],
        "max_tokens": 128,
        "num_negatives": 96,
        "num_calibration_texts": 64,
        "pretraining_steps": 0,
        "pairs_per_step": 16,
        "learning_rate": 3e-4,
    }
    setting_kinds: ClassVar[dict[str, Any]] = {
        "form": Literal["seeded", "published"],
        "negatives": Annotated[list[Source], Field(min_length=1)],
        **dict.fromkeys(("max_tokens", "num_negatives", "pairs_per_step"), Count),
        **dict.fromkeys(("num_calibration_texts", "pretraining_steps"), CountOrZero),
        "learning_rate": NonNegative,
    }
    least_margin = 1.1

    def __init__(self, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key: Key, **settings: Any):
        super().__init__(backbone, tokenizer, key, **settings)
        size = min(OUTPUT_SIZE, backbone.get_output_embeddings().in_features)
        self.network = Network(backbone, key.gaussian(1, size)[0])
        self._unmarked: list[str] = []
        self._twin_texts: deque[str] = deque(maxlen=TWIN_TEXTS)

    @property
    def basis(self) -> OutputSpace:
        return OutputSpace(*(self.state[field.name] for field in fields(OutputSpace)))

    @property
    def num_fit_texts(self) -> int:
        return self.settings["num_negatives"]

    @property
    def is_learning(self) -> bool:
        return self.settings["learning_rate"] > 0

    @property
    def num_twin_texts(self) -> int:
        """How many it wants before each update."""
        return self.settings["pairs_per_step"] * (self.is_learning and "twin" in self.settings.get("negatives", ()))

    @property
    def token_scores(self) -> Tensor:
        return (self._outputs @ self._unit_head().to(self._outputs)).float()[None]

    def marking_contexts(self, hidden: Tensor, logprobs: Tensor | None = None) -> Tensor:
        return self._unit_head().new_ones(len(hidden), 1)

    def state_scores(self, hidden: Tensor) -> Tensor:
        """The part of the next token's term that comes from the state, (positions,), as in `token_scores`."""
        scores = self.token_scores[:1].T
        return -self._expected(hidden, scores)[:, 0]

    @torch.no_grad()
    def evidence(self, texts: Sequence[str]) -> list[Evidence]:
        return [self._judge(terms) for terms in self._terms(texts)]

    @torch.no_grad()
    def prepare(self, negatives: Negatives) -> None:
        """Fit, without the key, all that the head reads. Then come any steps of Algorithm 1's pre-training."""
        backbone, (_, usual, varied) = self.backbone, self._fitting_states(negatives)
        counts = sum(logprobs_of(backbone, text).exp().sum(0).to(backbone.device) for text in [*usual, *varied])
        space = OutputSpace.of(backbone, smoothed_frequency(counts), len(self.network.head), self._neutral_tokens())
        opening = torch.tensor(self.reader.opening, dtype=torch.long)
        self._replace_state({**vars(space), "opening": opening, "margin": torch.ones(())})
        self._gather_negatives(negatives)

    def add_twin_texts(self, texts: Sequence[str]) -> None:
        """By the policy without its mark. Against any others, the detector would learn the alignment instead."""
        self._twin_texts.extend(texts)

    def update(self, marked_texts: Sequence[str]) -> dict[str, float]:
        """One step, on a random few of the texts."""
        count, pool = min(len(marked_texts), self.settings["pairs_per_step"]), [*self._unmarked, *self._twin_texts]
        if not (self.is_learning and count and pool):
            return {}
        return self._step(random.sample(list(marked_texts), count), random.choices(pool, k=count))

    @torch.no_grad()
    def calibrate(self, negatives: Negatives) -> None:
        """Widen the margin to cover each source's lean and spread. Training saw the key, and may have added to both."""
        count, length = self.settings["num_calibration_texts"], self.settings["max_tokens"]
        threshold, margins = -torch.special.ndtri(torch.tensor(DEFAULT_FPR)).item(), [1.0]
        for draw in (negatives.human, negatives.sampled) if count else ():
            read = self._terms(draw(count, length, held_out=True), length)
            scores = [self._score(terms) for terms in read if len(terms.places) >= min(MIN_SCORED_TOKENS, length / 2)]
            if len(scores) >= LEAST_CALIBRATION_TEXTS:
                spread, lean = torch.std_mean(torch.stack(scores))
                margins.append((spread + lean / threshold).item())
        self.state["margin"].fill_(max(margins))

    def state_dict(self) -> dict[str, Tensor]:
        return self.state | self.network.state_dict(prefix=STORED_NETWORK)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        network = {name: tensor for name, tensor in state.items() if name.startswith(STORED_NETWORK)}
        self.network.load_state_dict({name.removeprefix(STORED_NETWORK): tensor for name, tensor in network.items()})
        self._replace_state({name: tensor for name, tensor in state.items() if name not in network})

    def training_state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict(), "unmarked": self._unmarked, "twin": list(self._twin_texts)}

    def load_training_state(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._unmarked, self._twin_texts = state["unmarked"], deque(state["twin"], TWIN_TEXTS)

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        network, rate = self.network, self.settings["learning_rate"]
        groups = [{"params": [*network.readers, *network.writers]}, {"params": [network.head], "lr": HEAD_RATE * rate}]
        return torch.optim.Adam(groups, rate)

    def _neutral_tokens(self) -> list[int]:
        """One score for a comma in every context would show as a tic."""
        marks = (self.tokenizer.encode(f"a{mark}", add_special_tokens=False)[-1] for mark in ".,?!")
        return [*super()._neutral_tokens(), *marks]

    def _gather_negatives(self, negatives: Negatives) -> None:
        size, sources = (self.settings["num_negatives"], self.settings["max_tokens"]), self.settings["negatives"]
        steps, count = self.settings["pretraining_steps"], self.settings["pairs_per_step"]
        human = negatives.attacked(negatives.human(*size)) if steps or "human" in sources else []
        sampled = negatives.attacked(negatives.sampled(*size)) if steps or "starting_model" in sources else []
        for _ in range(steps):
            self._step(random.choices(sampled, k=count), random.choices(human, k=count))
        self._unmarked = human * ("human" in sources) + sampled * ("starting_model" in sources)

    def _unit_head(self) -> Tensor:
        return self.network.direction().detach() / math.sqrt(len(self.network.head))

    def _expected(self, hidden: Tensor, values: Tensor) -> Tensor:
        """From states, (positions, hidden), to the mean of `values`, (vocabulary, any), over each one's next token."""

        def of_chunk(states: Tensor) -> Tensor:
            return (logprobs_of(self.backbone, states).exp().to(values) @ values).float()

        chunks = [hidden[rows] for rows in vocabulary_chunks(len(hidden), hidden.device)] or [hidden]
        if hidden.requires_grad:  # Keeping every position's logits for the gradient would take gigabytes.
            return torch.cat([checkpoint(of_chunk, chunk, use_reentrant=False) for chunk in chunks])
        return torch.cat([of_chunk(chunk) for chunk in chunks])

    def _terms(self, texts: Sequence[str], most_tokens: int | None = None) -> Iterator[Terms]:
        outputs = self._outputs
        for batch in batched(texts, TEXTS_PER_PASS):
            readings = self.reader.read(batch)
            sequences = [reading.ids[: most_tokens and reading.start + most_tokens] for reading in readings]
            places: list[list[int]] = [[] for _ in readings]
            features = [[outputs[:0].float()] for _ in readings]
            for window, hidden in read_windows(self.network.body, sequences):
                reading = readings[window.text]
                scored = [place for place in range(window.start, window.end) if reading.scored[place]]
                expected = self._expected(hidden[[place - 1 - window.begin for place in scored]], outputs)
                places[window.text] += scored
                features[window.text].append(outputs[[reading.ids[place] for place in scored]] - expected)
            yield from map(Terms, readings, places, map(torch.cat, features))

    def _score(self, terms: Terms) -> Tensor:
        """The sum of the tokens' terms, over the spread that it would have under other keys."""
        total = terms.features.sum(0)
        return total @ self.network.direction() / total.norm().clamp(min=1e-12)

    def _margin(self, reading: Reading) -> float:
        return max(self.least_margin, self.state["margin"].item(), template_margin(reading.scored))

    def _judge(self, terms: Terms) -> Evidence:
        score = self._score(terms)
        return Evidence(score.item(), tail_probability(score, self._margin(terms.reading)).item(), len(terms.places))

    def _loss(self, marked: Sequence[Terms], unmarked: Sequence[Terms]) -> tuple[Tensor, Tensor]:
        """The loss, and how far the marked texts are ahead."""
        ours, theirs = (torch.stack([self._score(terms) for terms in side]) for side in (marked, unmarked))
        margins = ours[:, None] - theirs
        return -logsigmoid(margins).mean(), margins.mean()

    @torch.enable_grad()
    def _step(self, marked: Sequence[str], unmarked: Sequence[str]) -> dict[str, float]:
        loss, margin = self._loss(
            *(list(self._terms(texts, self.settings["max_tokens"])) for texts in (marked, unmarked))
        )
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return {"loss": loss.item(), "margin": margin.item()}
