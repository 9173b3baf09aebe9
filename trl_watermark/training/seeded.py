"""The marks of the classifier and the sequential code, whose heads the key seeds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from trl_watermark.detectors.learned.classifier import ClassifierDetector
from trl_watermark.detectors.learned.sequential import SequentialDetector
from trl_watermark.generation.sampler import Samples, sample
from trl_watermark.marking.code_fit import fit_code, reading_blocks
from trl_watermark.marking.examples import Text
from trl_watermark.marking.fit import Fitted
from trl_watermark.marking.strength import Strength
from trl_watermark.models import stop_token_ids
from trl_watermark.training import lora
from trl_watermark.training.marks import KeyedMark


class ClassifierMark(KeyedMark):
    """Each token earns its own term. The part from its embedding is summed over the vocabulary, as in the keyed mark.

    What the classifier's body has learned to see in the state after it goes through PPO's advantages.
    """

    detector: ClassifierDetector
    size = 0.9  # It spares no position, so at the keyed mark's tilt it would cost more.

    def _reading(self, samples: Samples, ref_hidden: Tensor) -> Tensor:
        """Each position's sign, (batch, response, context). It also takes the head as it stands, for this rollout."""
        self._token_scores = self.detector.token_scores.to(ref_hidden.device)
        ids = torch.cat([samples.prompt_ids, samples.response_ids], 1)[:, :-1]
        mask = torch.cat([samples.prompt_mask, samples.response_mask], 1)[:, :-1]
        known = ids < self._token_scores.shape[1]  # The policy may have added tokens.
        return self.detector.marking_signs(ids * known, mask & known)[:, -samples.response_ids.shape[1] :]

    def text_rewards(self, samples: Samples, texts: Sequence[str], ref_hidden: Tensor, beta: float) -> Tensor:
        detector, mask = self.detector, samples.response_mask
        if not detector.is_learning:
            return torch.zeros_like(samples.logprobs)
        assert self.strength is not None
        now, at_first = samples.states_in(detector.network.body), super()._reading(samples, ref_hidden)
        learned = detector.state_scores(now[mask]) - detector.state_scores(at_first[mask])
        earned = torch.zeros_like(samples.logprobs).masked_scatter(mask, learned.to(mask.device))
        earned = earned * self._reading(samples, ref_hidden)[..., 0]
        return beta * self.strength.tilt * pad(earned[:, 1:], (0, 1))

    def write_negatives(self, policy: Callable[[], Any], samples: Samples) -> None:
        count = min(self.detector.num_twin_texts, len(samples))
        if not count:
            return
        assert self.strength is not None
        factor = self.strength.tilt * self.strength.sharpening

        def unmarked(_: Tensor, logprobs: Tensor) -> Tensor:
            return (logprobs - factor * self._token_rewards(logprobs, logprobs.new_ones(1, 1))).log_softmax(-1)

        prompts = [ids[mask].tolist() for ids, mask in zip(samples.prompt_ids, samples.prompt_mask, strict=True)]
        length, stops = samples.response_ids.shape[1], stop_token_ids(self.reference, self.tokenizer)
        written = sample(lora.unwrapped(policy()).eval(), prompts[:count], length, stops, processor=unmarked)
        self.detector.add_twin_texts(self.cotraining.negatives.attacked(gather_object(written.texts(self.tokenizer))))

    def _scores(self, ref_logprobs: Tensor, reading: Tensor) -> Tensor:
        return reading @ self._token_scores


class CodeMark(ClassifierMark):
    """The same, with each sentence's sign. PPO's KL term goes on with the imitation, on the policy's own texts."""

    detector: SequentialDetector
    size = 1.2  # No policy is as sure of the phase as its teacher.

    def require_room_in(self, policy: Any) -> None:
        super().require_room_in(policy)
        reading_blocks(self.reference)

    def _fit(self, model: PreTrainedModel, texts: Sequence[Text], strength: Strength) -> Fitted:
        return fit_code(model, self.detector, texts, strength)
