"""What a detector asks of the policy. A trainer chooses one mark when it is built."""

import logging
import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import Detector
from trl_watermark.detectors.scoring import TokenScorer
from trl_watermark.errors import WatermarkError
from trl_watermark.generation.sampler import Samples, sample_in_batches
from trl_watermark.marking.anatomy import require_markable
from trl_watermark.marking.examples import Text, fitting_texts
from trl_watermark.marking.fit import Fitted, fit_mark
from trl_watermark.marking.strength import Strength, marked_logprobs
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import (
    context_length,
    kl_divergence,
    logprobs_of,
    require_supported_head,
    solve_strength,
    vocabulary_chunks,
)
from trl_watermark.training import lora, placing
from trl_watermark.training.config import WatermarkConfig
from trl_watermark.training.cotraining import CoTraining
from trl_watermark.training.ppo import maths
from trl_watermark.training.processes import from_main

SAMPLE_TOKENS = 96
COSTING_TEXTS = 16

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Aim:
    """The best policy for a mark's reward, at some positions and at a temperature of 1."""

    logprobs: Tensor  # (positions, vocabulary)
    rewards: Tensor | None = None  # The same, for every candidate token, where a detector gives them.

    def statistics(self, probabilities: Tensor, ref_logprobs: Tensor) -> dict[str, Tensor]:
        if self.rewards is None:
            return {}
        return {"watermark/token_reward": maths.expectation(probabilities - ref_logprobs.exp(), self.rewards)}


class Mark:
    """No mark, as at α = 1, and the interface of the others. The detector is prepared, and then plays no part."""

    is_trained_with = True  # Whether training uses the starting model and the detector, and sees the mark.
    rewards_texts = False

    def __init__(self, settings: WatermarkConfig, cotraining: CoTraining) -> None:
        self.settings = settings
        self.cotraining = cotraining
        self.reference = cotraining.negatives.model
        self.tokenizer = cotraining.negatives.tokenizer
        require_supported_head(self.reference)

    @property
    def detector(self) -> Detector:
        return self.cotraining.detector

    @property
    def sharpening(self) -> float:
        """This stage's factor on the logits."""
        return 1.0

    @property
    def alignment_weight(self) -> float:
        """The weight of the raw alignment reward, under TRL's objective."""
        return self.settings.alpha

    def require_room_in(self, policy: Any) -> None:
        """Refuse, before any training, a policy that can't take the mark."""

    def prepare(self, policy: Any) -> None:
        """What a run does once, before its first step, and a checkpoint remembers."""
        self.cotraining.prepare()

    def begin(self, policy: Any) -> None:
        """Ready the policy to train, before `Trainer` loads a checkpoint into it, wraps it or shards it."""

    def finish(self, policy: Any, base: PreTrainedModel | None) -> None:
        """Change a trained policy so that what is saved of it carries the mark. `base` is its adapter's, if any."""

    def read(self, samples: Samples, ref_hidden: Tensor) -> Tensor:
        """What `aim` needs to know of each position, (batch, response, any)."""
        return ref_hidden

    def aim(self, ref_logprobs: Tensor, reading: Tensor) -> Aim:
        return Aim(ref_logprobs)

    def text_rewards(self, samples: Samples, texts: Sequence[str], ref_hidden: Tensor, beta: float) -> Tensor:
        """Whatever of (1−α)·D isn't in the aim, on the tokens that earn it: (batch, response)."""
        return torch.zeros_like(samples.logprobs)

    def write_negatives(self, policy: Callable[[], Any], samples: Samples) -> None:
        """Give the detector any unmarked counterparts of a rollout that it wants. Every process must call it."""

    def update(self, texts: Sequence[str]) -> dict[str, float]:
        """The detector's turn, after the policy's. Returns metrics in the main process."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return self.cotraining.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cotraining.load_state_dict(state)


class LearnedMark(Mark):
    """The detector judges whole texts, and its score reaches the policy through PPO's advantages."""

    rewards_texts = True

    def text_rewards(self, samples: Samples, texts: Sequence[str], ref_hidden: Tensor, beta: float) -> Tensor:
        rewards = torch.zeros(samples.response_ids.shape)
        earned = self.detector.rewards(texts)
        for row, ids, text, pairs in zip(rewards, samples.responses(), texts, earned, strict=True):
            for offset, reward in pairs:
                row[len(ids) - 1 if offset == len(text) else self._token_at(offset, ids)] += reward
        return (1 - self.settings.alpha) * rewards.to(samples.response_ids.device)

    def update(self, texts: Sequence[str]) -> dict[str, float]:
        return self.cotraining.update(texts)

    def _token_at(self, offset: int, ids: list[int]) -> int:
        """The first token by which the decoded text is `offset` characters long."""

        def length(index: int) -> int:
            return len(self.tokenizer.decode(ids[: index + 1], skip_special_tokens=True))

        return bisect_left(range(len(ids) - 1), offset, key=length)


class KeyedMark(Mark):
    """The detector rewards every candidate token, so the best policy is known, and the policy starts from it."""

    detector: TokenScorer
    size = 1.0  # A factor on the tilt that α gives.

    def __init__(self, settings: WatermarkConfig, cotraining: CoTraining, room: float = 0.0) -> None:
        """`room` is the KL that training will add to the mark's, within any `kl_budget`."""
        super().__init__(settings, cotraining)
        if self.detector.backbone is not self.reference:
            require_supported_head(self.detector.backbone)
            if not shares_vocabulary(self.detector.tokenizer, self.tokenizer):
                raise WatermarkError(
                    f"The backbone {self.detector.backbone.name_or_path} must have the policy's vocabulary."
                )
        self.room = room
        self.strength: Strength | None = None
        self.weights: MarkWeights | None = None

    @property
    def sharpening(self) -> float:
        source = self.weights or self.strength
        return source.sharpening if source else 1.0

    @property
    def alignment_weight(self) -> float:
        """The keyed reward is set against β, so a script's own balance of reward and KL needs no α."""
        return 1.0

    def require_room_in(self, policy: Any) -> None:
        if self.settings.head_start:
            require_markable(self.reference)
            placing.require_room(policy)

    def prepare(self, policy: Any) -> None:
        self._fit_to(policy)

    def begin(self, policy: Any) -> None:
        if self.weights is not None:
            placing.lay_under(policy, self.weights)

    def finish(self, policy: Any, base: PreTrainedModel | None) -> None:
        if self.weights is not None and base is not None:
            placing.raise_up(policy, self.weights, base)

    def read(self, samples: Samples, ref_hidden: Tensor) -> Tensor:
        return self._reading(samples, ref_hidden)

    def aim(self, ref_logprobs: Tensor, reading: Tensor) -> Aim:
        assert self.strength is not None
        rewards = self._token_rewards(ref_logprobs, reading)
        return Aim(marked_logprobs(ref_logprobs, rewards, self.strength), rewards)

    def update(self, texts: Sequence[str]) -> dict[str, float]:
        return self.cotraining.update(texts)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "strength": self.strength and asdict(self.strength),
            "weights": self.weights and self.weights.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._take(state["strength"], state["weights"])

    def _take(self, strength: dict[str, float] | None, weights: dict[str, Any] | None) -> None:
        self.strength = Strength(**strength) if strength else None
        self.weights = MarkWeights.from_state_dict(send_to_device(weights, self.reference.device)) if weights else None

    def _fit_to(self, policy: Any) -> None:
        def fitted() -> tuple[dict[str, float], dict[str, Any] | None]:
            strength = self.strength or self._strength_within_budget()
            if not self.settings.head_start:
                return asdict(strength), None
            logger.info("Fitting the mark, which takes minutes on a CPU")
            prompts = [prompt.ids for prompt in negatives.prompts]
            # What the starting model wrote for the detector will do for a policy that has yet to train.
            samples = negatives.samples if self.is_trained_with else ()
            model = lora.frozen_view(policy)
            fit = self._fit(model, fitting_texts(model, self.detector, prompts, samples), strength)
            return asdict(strength), send_to_device(fit.weights.state_dict(), "cpu")

        negatives = self.cotraining.negatives
        self.cotraining.prepare()
        self._take(*from_main(fitted))
        negatives.samples = []

    def _fit(self, model: PreTrainedModel, texts: Sequence[Text], strength: Strength) -> Fitted:
        return fit_mark(model, self.detector, texts, strength)

    @torch.no_grad()
    def _strength_within_budget(self) -> Strength:
        is_chat = self.tokenizer.chat_template is not None

        def scaled(factor: float) -> Strength:
            return Strength.of(1 - (self.size * factor) ** 2 * (1 - self.settings.alpha), is_chat)

        full, total = scaled(1.0), self.settings.kl_budget
        if total is None:
            return full
        samples = self._sample(self.reference, COSTING_TEXTS)
        mask = samples.response_mask
        hidden, reading = samples.hidden[mask], self._reading(samples, samples.hidden)[mask]

        def cost(factor: float) -> float:
            kl = 0.0
            for rows in vocabulary_chunks(len(hidden), hidden.device):
                logprobs = logprobs_of(self.reference, hidden[rows])
                marked = marked_logprobs(logprobs, self._token_rewards(logprobs, reading[rows]), scaled(factor))
                kl += kl_divergence(marked, logprobs).sum().item()
            return kl / len(hidden)

        wanted = cost(1.0)
        share = total / (wanted + self.room)  # If both don't fit, the mark and the room shrink in proportion.
        return full if share >= 1 else scaled(solve_strength(cost, share * wanted, start=share**0.5, tolerance=0.02))

    def _sample(self, model: PreTrainedModel, count: int) -> Samples:
        prompts = [prompt.ids for prompt in random.choices(self.cotraining.negatives.prompts, k=count)]
        length = min(SAMPLE_TOKENS, context_length(model) - max(map(len, prompts)))
        return Samples.concatenate(list(sample_in_batches(model, self.tokenizer, prompts, length)))

    def _reading(self, samples: Samples, ref_hidden: Tensor) -> Tensor:
        backbone = self.detector.backbone
        return ref_hidden if backbone is self.reference else samples.states_in(backbone)

    def _scores(self, ref_logprobs: Tensor, reading: Tensor) -> Tensor:
        return self.detector.token_rewards(reading, ref_logprobs if self.detector.backbone is self.reference else None)

    @torch.no_grad()
    def _token_rewards(self, ref_logprobs: Tensor, reading: Tensor) -> Tensor:
        rewards = self._scores(ref_logprobs, reading)
        # The policy may have added tokens, or pad its logits to another width than the backbone.
        missing = ref_logprobs.shape[-1] - rewards.shape[-1]
        return torch.nn.functional.pad(rewards, (0, missing)) if missing else rewards


class ContinuedMark(KeyedMark):
    """An earlier stage's mark. The starting model may carry any part of it, so the aim is that model topped up."""

    def read(self, samples: Samples, ref_hidden: Tensor) -> Tensor:
        assert self.weights is not None
        with self.weights.applied_to(self.reference):
            return samples.states_in(self.reference)

    def aim(self, ref_logprobs: Tensor, reading: Tensor) -> Aim:
        return Aim(logprobs_of(self.reference, reading))


def shares_vocabulary(backbone: PreTrainedTokenizerBase, policy: PreTrainedTokenizerBase) -> bool:
    """The policy may have added tokens."""
    return backbone is policy or backbone.get_vocab().items() <= policy.get_vocab().items()
