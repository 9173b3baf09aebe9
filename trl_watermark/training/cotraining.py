"""The detector's side of a run."""

from collections.abc import Sequence
from typing import Any, Self, cast

from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.base import Detector, detector_class_for
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.models import load_causal_lm
from trl_watermark.training.config import WatermarkConfig
from trl_watermark.training.processes import copy_from_main, from_main, is_main, make_whole
from trl_watermark.training.vault import Vault


class CoTraining:
    """Trains a detector beside a policy. The main process does the work, and the others receive each change."""

    def __init__(self, detector: Detector, negatives: TrainingNegatives) -> None:
        self.detector = detector
        self.negatives = negatives
        self.is_prepared = False
        self._is_calibrated = False

    @classmethod
    def of(
        cls,
        settings: WatermarkConfig,
        vault: Vault,
        reference: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Sequence[Prompt],
        human_texts: Sequence[str],
    ) -> Self:
        negatives = TrainingNegatives(reference, tokenizer, prompts, human_texts, settings.attacks)
        backbone = reference
        if settings.detector_backbone is not None:
            backbone, tokenizer = load_causal_lm(settings.detector_backbone, device=str(reference.device))
            make_whole(backbone)
        key = from_main(vault.find_key)
        options = cast(dict[str, Any], settings.detector_settings)
        detector = detector_class_for(settings.detector)(backbone.requires_grad_(False), tokenizer, key, **options)
        return cls(detector, negatives)

    def prepare(self) -> None:
        """Fit the detector to the starting model."""

        def prepared() -> tuple[str, dict[str, Tensor]]:
            self.detector.prepare(self.negatives)
            return self.detector.run_id, send_to_device(self.detector.state_dict(), "cpu")

        self.detector.run_id, state = from_main(prepared)
        if not is_main():
            self.detector.load_state_dict(state)
        self.is_prepared = True

    def update(self, texts: Sequence[str]) -> dict[str, float]:
        """Learn from every process's `texts`. Returns metrics in the main one."""
        self._is_calibrated = False
        texts = gather_object(list(texts))
        metrics = self.detector.update_on_edits(texts, self.negatives.attacked(texts)) if is_main() else {}
        copy_from_main(self.detector.state_dict().values())
        return {f"detector/{name}": value for name, value in metrics.items()}

    def calibrate(self) -> None:
        """Fix the p-values, unless nothing was learned since the last time."""

        def calibrated() -> dict[str, Tensor]:
            self.detector.calibrate(self.negatives)
            self.negatives.samples = []
            return send_to_device(self.detector.state, "cpu")

        if self.is_prepared and not self._is_calibrated:
            self.detector.state = send_to_device(from_main(calibrated), self.detector.backbone.device)
            self._is_calibrated = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "run_id": self.detector.run_id,
            "detector": self.detector.state_dict(),
            "detector_training": self.detector.training_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.detector.run_id = state["run_id"]
        self.detector.load_state_dict(state["detector"])
        self.detector.load_training_state(state["detector_training"])
        self.is_prepared = True
