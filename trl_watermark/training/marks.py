"""What a detector asks of the policy. A trainer chooses one mark when it is built: none, learned or keyed."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from trl_watermark.detectors.base import Detector
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.errors import WatermarkError
from trl_watermark.generation.sampler import Samples
from trl_watermark.marking import edit, head_start
from trl_watermark.models import require_supported_head
from trl_watermark.training import lora
from trl_watermark.training.budget import KLBudget
from trl_watermark.training.config import WatermarkConfig
from trl_watermark.training.cotraining import CoTraining
from trl_watermark.training.ppo import maths
from trl_watermark.training.processes import from_main

logger = logging.getLogger(__name__)


class Mark:
    """No mark, as at α = 1, and the interface of the others. The detector is prepared, and then plays no part."""

    def __init__(self, settings: WatermarkConfig, cotraining: CoTraining, fixed_beta: float | None) -> None:
        self.settings = settings
        self.cotraining = cotraining
        self.reference = cotraining.negatives.model
        self.budget = KLBudget(settings.alpha, settings.kl_budget, fixed_beta)
        require_supported_head(self.reference)

    @property
    def detector(self) -> Detector:
        return self.cotraining.detector

    @property
    def alignment_weight(self) -> float:
        """The weight of the raw alignment reward, under TRL's objective."""
        return self.settings.alpha

    def make_room(self, policy: Any) -> None:
        """Ready the policy for the mark, before `Trainer` wraps or shards it."""

    def prepare(self, policy: Any) -> None:
        """Fit the detector to the starting model, and move the policy to the detector's optimum where it is known."""
        self.cotraining.prepare()
        self._start(policy)
        self.cotraining.negatives.samples = []

    def _start(self, policy: Any) -> None:
        pass

    def read(self, samples: Samples, ref_hidden: Tensor) -> Tensor:
        """The states from which `token_rewards` come, (batch, response, hidden)."""
        return ref_hidden

    def token_rewards(self, reading: Tensor) -> Tensor:
        """The reward for every candidate token, which broadcasts to (positions, vocabulary)."""
        return reading.new_zeros(())

    def best_logprobs(self, logprobs: Tensor, tempered: Tensor, reading: Tensor, temperature: float) -> Tensor:
        """The best policy for `token_rewards`, given the starting model's log-probabilities at 1 and `temperature`."""
        return tempered

    def token_statistics(self, probabilities: Tensor, ref_logprobs: Tensor, rewards: Tensor) -> dict[str, Tensor]:
        """What to log of `token_rewards`, for each position."""
        return {}

    def text_rewards(self, samples: Samples, texts: Sequence[str]) -> Tensor:
        """(1−α)·D on the tokens that earn it, (batch, response), for a detector that judges whole texts."""
        return torch.zeros_like(samples.logprobs)

    def update(self, texts: Sequence[str]) -> dict[str, float]:
        """The detector's turn, after the policy's. Returns metrics in the main process."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return self.cotraining.state_dict() | {"budget": vars(self.budget), "edit": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = KLBudget(**state["budget"])
        if any(getattr(stored, name) != getattr(self.budget, name) for name in ("alpha", "total", "fixed_beta")):
            raise WatermarkError("The checkpoint was trained with another alpha, kl_budget or kl_coef.")
        self.budget = stored
        self.cotraining.load_state_dict(state)


class LearnedMark(Mark):
    """The detector judges whole texts, and its score reaches the policy through PPO's advantages."""

    def text_rewards(self, samples: Samples, texts: Sequence[str]) -> Tensor:
        rewards = torch.zeros(samples.response_ids.shape)
        for row, ids, text, earned in zip(
            rewards, samples.responses(), texts, self.detector.rewards(texts), strict=True
        ):
            for offset, reward in earned:
                row[len(ids) - 1 if offset == len(text) else self._token_at(offset, ids)] += reward
        return (1 - self.settings.alpha) * rewards.to(samples.response_ids.device)

    def update(self, texts: Sequence[str]) -> dict[str, float]:
        return self.cotraining.update(texts)

    def _token_at(self, offset: int, ids: list[int]) -> int:
        """The first token by which the decoded text is `offset` characters long."""

        def length(index: int) -> int:
            return len(self.cotraining.negatives.tokenizer.decode(ids[: index + 1], skip_special_tokens=True))

        return bisect_left(range(len(ids) - 1), offset, key=length)


class KeyedMark(Mark):
    """The detector rewards every candidate token, so the best policy is known, and can be written into weights."""

    detector: KeyedDetector

    def __init__(self, settings: WatermarkConfig, cotraining: CoTraining, fixed_beta: float | None) -> None:
        super().__init__(settings, cotraining, fixed_beta)
        if self.detector.backbone is not self.reference:
            require_supported_head(self.detector.backbone)
            if self.detector.tokenizer.get_vocab() != cotraining.negatives.tokenizer.get_vocab():
                raise WatermarkError(f"The backbone {settings.detector_backbone} must have the policy's vocabulary.")
        self.layer: str | None = None
        self.weights: edit.Edit | None = None

    @property
    def alignment_weight(self) -> float:
        """The keyed reward is set against β, so a script's own balance of reward and KL needs no α."""
        return 1.0

    def make_room(self, policy: Any) -> None:
        if not self.settings.head_start:
            return
        is_adapter = isinstance(policy, PeftModel)
        if not is_adapter or lora.is_plain_lora(policy):
            self.layer = head_start.last_writer(self.reference)
        if self.layer is None:
            logger.warning("This model or adapter allows no head start, so the watermark will need many more steps.")
        elif is_adapter:
            lora.widen(policy, self.layer, self.detector.settings["context_size"])
            edit.freeze_ranks(policy, self.layer, self.detector.settings["context_size"])

    def _start(self, policy: Any) -> None:
        self.budget.tilt, weights = from_main(lambda: self._fit(policy))
        self.write(policy, weights)

    def write(self, policy: Any, weights: edit.Edit | None) -> None:
        if weights is not None and self.layer is not None:
            previous, self.weights = self.weights, weights.to(self.reference.device)
            edit.write(policy.to(self.reference.device), self.layer, self.weights, previous)

    def fit(self, model: PreTrainedModel, samples: Sequence[Samples], readings: Sequence[Tensor]) -> edit.Edit:
        """The mark's weights for `model`, fitted on `samples` and the backbone's states for them."""
        assert self.layer is not None
        target = (self.budget.tilt, self.budget.watermark_share)
        return head_start.solve_edit(model, self.layer, self.detector, samples, readings, *target).to("cpu")

    def read(self, samples: Samples, ref_hidden: Tensor) -> Tensor:
        backbone = self.detector.backbone
        return ref_hidden if backbone is self.reference else samples.states_in(backbone)

    @torch.no_grad()
    def token_rewards(self, reading: Tensor) -> Tensor:
        rewards = self.detector.token_rewards(reading)
        # Two models with one vocabulary may still pad their logits to different widths.
        missing = len(self.reference.get_output_embeddings().weight) - rewards.shape[-1]
        return torch.nn.functional.pad(rewards, (0, missing)) if missing else rewards

    def best_logprobs(self, logprobs: Tensor, tempered: Tensor, reading: Tensor, temperature: float) -> Tensor:
        return ((logprobs + self.budget.tilt * self.token_rewards(reading)) / temperature).log_softmax(-1)

    def token_statistics(self, probabilities: Tensor, ref_logprobs: Tensor, rewards: Tensor) -> dict[str, Tensor]:
        return {"watermark/token_reward": maths.expectation(probabilities - ref_logprobs.exp(), rewards)}

    def update(self, texts: Sequence[str]) -> dict[str, float]:
        return self.cotraining.update(texts)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"edit": self.weights and vars(self.weights)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.weights = edit.Edit(**state["edit"]) if state["edit"] else None

    def _fit(self, policy: Any) -> tuple[float, edit.Edit | None]:
        samples = self.cotraining.negatives.samples
        readings = [self.read(batch, batch.hidden) for batch in samples]
        self.budget.tilt = head_start.tilt_for(
            lambda _, reading: self.token_rewards(reading),
            self.reference,
            samples[0],
            readings[0],
            self.budget.watermark_share,
        )
        if self.layer is None:
            return self.budget.tilt, None
        return self.budget.tilt, self.fit(lora.inert_copy(policy.to(self.reference.device)), samples, readings)


def choose_mark(settings: WatermarkConfig, cotraining: CoTraining, fixed_beta: float | None = None) -> Mark:
    if settings.alpha == 1:
        return Mark(settings, cotraining, fixed_beta)
    kind = KeyedMark if isinstance(cotraining.detector, KeyedDetector) else LearnedMark
    return kind(settings, cotraining, fixed_beta)
