"""The detector's side of a run."""

from collections.abc import Sequence
from typing import Any

from accelerate.utils import gather_object, send_to_device
from torch import Tensor

from trl_watermark.detectors.base import Detector
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.training.processes import copy_from_main, from_main, is_main


class CoTraining:
    """Trains a detector beside a policy. The main process does the work, and the others receive each change."""

    def __init__(self, detector: Detector, negatives: TrainingNegatives, is_frozen: bool = False) -> None:
        """A frozen detector is an earlier stage's. It keeps its id, so that one detector covers every stage."""
        self.detector = detector
        self.negatives = negatives
        self.is_prepared = is_frozen
        self.is_frozen = is_frozen
        self._is_calibrated = is_frozen

    def prepare(self) -> None:
        """Fit the detector to the starting model."""

        def prepared() -> tuple[str, dict[str, Tensor]]:
            self.detector.prepare(self.negatives)
            return self.detector.run_id, send_to_device(self.detector.state_dict(), "cpu")

        if not self.is_prepared:
            self.detector.run_id, state = from_main(prepared)
            if not is_main():
                self.detector.load_state_dict(state)
        self.is_prepared = True

    def update(self, texts: Sequence[str]) -> dict[str, float]:
        """Learn from every process's `texts`. Returns metrics in the main one."""
        if self.is_frozen:
            return {}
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
        """A detector that is frozen, or has yet to be prepared, has learned nothing that resuming needs."""
        state: dict[str, Any] = {"run_id": self.detector.run_id}
        if self.is_prepared and not self.is_frozen:
            state |= {"detector": self.detector.state_dict(), "detector_training": self.detector.training_state()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.detector.run_id = state["run_id"]
        if "detector" in state:
            self.detector.load_state_dict(state["detector"])
            self.detector.load_training_state(state["detector_training"])
            self.is_prepared = True
