"""The watermark's side of a run: its key, its detector and its pull on the policy."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import gather_object, send_to_device
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors import storage
from trl_watermark.detectors.base import detector_class_for
from trl_watermark.detectors.key import Key, require_outside
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.generation.sampler import Samples
from trl_watermark.marking import edit, head_start
from trl_watermark.models import load_causal_lm, require_supported_head
from trl_watermark.training import lora
from trl_watermark.training.budget import KLBudget
from trl_watermark.training.config import WatermarkConfig
from trl_watermark.training.processes import copy_from_main, from_main, is_main, make_whole

logger = logging.getLogger(__name__)


class Watermark:
    """Co-trains a detector with a policy, and tells the policy what the detector rewards.

    Among several processes, the main one trains the detector, and the others receive it after each change.
    """

    def __init__(
        self,
        settings: WatermarkConfig,
        output_dir: str,
        reference: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Sequence[Prompt],
        human_texts: Sequence[str],
        fixed_beta: float | None = None,
    ) -> None:
        require_supported_head(reference)
        require_outside(settings.key_file, output_dir)
        self.settings = settings
        self.reference = reference
        self.tokenizer = tokenizer
        self.folder = storage.private_folder(output_dir, output_dir)
        self.budget = KLBudget(settings.alpha, settings.kl_budget, fixed_beta)
        self.negatives = TrainingNegatives(reference, tokenizer, prompts, human_texts, settings.attacks)
        backbone, backbone_tokenizer = reference, tokenizer
        if settings.detector_backbone is not None:
            backbone, backbone_tokenizer = load_causal_lm(settings.detector_backbone, device=str(reference.device))
            make_whole(backbone)
        self.detector = detector_class_for(settings.detector)(
            backbone.requires_grad_(False),
            backbone_tokenizer,
            from_main(self._find_key),
            **cast(dict[str, Any], settings.detector_settings),
        )
        # The detector again, if it rewards single tokens rather than whole texts.
        self.keyed = self.detector if isinstance(self.detector, KeyedDetector) and settings.alpha < 1 else None
        if self.keyed is not None and backbone is not reference:
            require_supported_head(backbone)
            if backbone_tokenizer.get_vocab() != tokenizer.get_vocab():
                raise WatermarkError(f"The backbone {settings.detector_backbone} must have the policy's vocabulary.")
        self.edited_layer: str | None = None
        self.edit: edit.Edit | None = None
        self.is_prepared = False
        self.is_calibrated = False

    def make_room(self, policy: Any) -> None:
        """Choose the head start's layer, and give an adapter the ranks that it will fill."""
        if self.keyed is None or not self.settings.head_start:
            return
        is_adapter = isinstance(policy, PeftModel)
        if not is_adapter or lora.is_plain_lora(policy):
            self.edited_layer = head_start.last_writer(self.reference)
        if self.edited_layer is None:
            logger.warning("This model or adapter allows no head start, so the watermark will need many more steps.")
        elif is_adapter:
            lora.widen(policy, self.edited_layer, self.keyed.settings["context_size"])
            edit.freeze_ranks(policy, self.edited_layer, self.keyed.settings["context_size"])

    def prepare(self, policy: Any) -> None:
        """Fit the detector to the starting model, and move the policy to the detector's optimum where it is known."""
        run_id, state, self.budget.tilt, solved = from_main(lambda: self._fit(policy))
        if not is_main():
            self.detector.run_id = run_id
            self.detector.load_state_dict(state)
        self.replace_edit(policy, solved)
        self.is_prepared = True

    def replace_edit(self, policy: Any, solved: edit.Edit | None) -> None:
        if solved is not None and self.edited_layer is not None:
            previous, self.edit = self.edit, solved.to(self.reference.device)
            edit.write(policy.to(self.reference.device), self.edited_layer, self.edit, previous)

    def solve_edit(self, model: PreTrainedModel, samples: Sequence[Samples], readings: Sequence[Tensor]) -> edit.Edit:
        """The head start for `model`, fitted on `samples` and the backbone's states for them."""
        assert self.keyed is not None and self.edited_layer is not None
        target = (self.budget.tilt, self.budget.watermark_share)
        return head_start.solve_edit(model, self.edited_layer, self.keyed, samples, readings, *target).to("cpu")

    def read(self, samples: Samples) -> Tensor | None:
        """The backbone's hidden states, if it needs a pass of its own beside the reference model's."""
        if self.keyed is None or self.keyed.backbone is self.reference:
            return None
        return samples.states_in(self.keyed.backbone)

    @torch.no_grad()
    def token_rewards(self, ref_hidden: Tensor, backbone_hidden: Tensor | None) -> Tensor:
        """The keyed detector's reward for every candidate token, (positions, vocabulary)."""
        assert self.keyed is not None
        if backbone_hidden is None:
            return self.keyed.token_rewards(ref_hidden)
        rewards = self.keyed.token_rewards(backbone_hidden)
        # Two models with one vocabulary may still pad their logits to different widths.
        width = len(self.reference.get_output_embeddings().weight)
        return torch.nn.functional.pad(rewards, (0, width - rewards.shape[-1]))

    def text_rewards(self, samples: Samples, texts: Sequence[str]) -> Tensor:
        """(1−α)·D on the tokens that earn it, (batch, response). Zero where `token_rewards` carries it instead."""
        rewards = torch.zeros(samples.response_ids.shape)
        if self.keyed is None and self.settings.alpha < 1:
            earned = self.detector.rewards(texts)
            for row, ids, text, pairs in zip(rewards, samples.responses(), texts, earned, strict=True):
                for offset, reward in pairs:
                    row[len(ids) - 1 if offset == len(text) else self._token_at(offset, ids)] += reward
        return (1 - self.settings.alpha) * rewards.to(samples.response_ids.device)

    def update(self, texts: Sequence[str]) -> dict[str, float]:
        """The detector's turn, after the policy's. Returns metrics in the main process."""
        if self.settings.alpha == 1:
            return {}
        self.is_calibrated = False
        texts = gather_object(list(texts))
        metrics = self.detector.update_on_edits(texts, self.negatives.attacked(texts)) if is_main() else {}
        copy_from_main(self.detector.state_dict().values())
        return {f"detector/{name}": value for name, value in metrics.items()}

    def calibrate(self) -> None:
        def calibrated() -> dict[str, Tensor]:
            self.detector.calibrate(self.negatives)
            self.negatives.samples = []
            return send_to_device(self.detector.state, "cpu")

        if self.is_prepared and not self.is_calibrated:
            self.detector.state = send_to_device(from_main(calibrated), self.reference.device)
            self.is_calibrated = True

    def require_no_key_in(self, model_folder: str | Path) -> None:
        for secret in (self.settings.key_file, self.folder):
            require_outside(secret, model_folder)

    def state_dict(self) -> dict[str, Any]:
        return {
            "run_id": self.detector.run_id,
            "commitment": self.detector.key.commitment(),
            "detector": self.detector.state_dict(),
            "detector_training": self.detector.training_state(),
            "budget": vars(self.budget),
            "edit": self.edit and vars(self.edit),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["commitment"] != self.detector.key.commitment():
            raise WatermarkError(f"The checkpoint was trained with another key than the one in {self.folder}.")
        budget = KLBudget(**state["budget"])
        if (budget.alpha, budget.total, budget.fixed_beta) != (
            self.budget.alpha,
            self.budget.total,
            self.budget.fixed_beta,
        ):
            raise WatermarkError("The checkpoint was trained with another alpha, kl_budget or kl_coef.")
        self.budget = budget
        self.detector.run_id = state["run_id"]
        self.detector.load_state_dict(state["detector"])
        self.detector.load_training_state(state["detector_training"])
        self.edit = edit.Edit(**state["edit"]) if state["edit"] else None
        self.is_prepared = True

    def _token_at(self, offset: int, ids: list[int]) -> int:
        """The first token by which the decoded text is `offset` characters long."""

        def length(index: int) -> int:
            return len(self.tokenizer.decode(ids[: index + 1], skip_special_tokens=True))

        return bisect_left(range(len(ids) - 1), offset, key=length)

    def _fit(self, policy: Any) -> tuple[str, dict[str, Tensor], float, edit.Edit | None]:
        storage.require_vacant(self.folder, self.detector.run_id)
        storage.save_key(self.folder, self.detector.key)
        self.detector.prepare(self.negatives)
        samples, self.negatives.samples = self.negatives.samples, []
        solved = None
        if self.keyed is not None:
            own_readings = [self.read(batch) for batch in samples]
            self.budget.tilt = head_start.tilt_for(
                self.token_rewards, self.reference, samples[0], own_readings[0], self.budget.watermark_share
            )
            if self.edited_layer is not None:
                readings = [s.hidden if own is None else own for s, own in zip(samples, own_readings, strict=True)]
                solved = self.solve_edit(lora.inert_copy(policy.to(self.reference.device)), samples, readings)
        return self.detector.run_id, send_to_device(self.detector.state_dict(), "cpu"), self.budget.tilt, solved

    def _find_key(self) -> Key:
        if self.settings.key_file is not None:
            return Key.load_or_create(Path(self.settings.key_file).expanduser())
        stored = self.folder / storage.KEY_NAME
        return Key.load(stored) if stored.exists() else Key.generate()
