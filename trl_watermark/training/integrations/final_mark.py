"""The mark of a trainer whose objective is its own."""

from typing import Any

from transformers import PreTrainedModel

from trl_watermark.errors import WatermarkError, first_line
from trl_watermark.training import lora, placing
from trl_watermark.training.marks import KeyedMark
from trl_watermark.training.processes import on_main

DETECTOR_TEXTS, DETECTOR_UPDATES = 32, 8


class FinalMark(KeyedMark):
    """Fitted to the trained policy, so that no loss, evaluation or optimiser ever meets it."""

    is_trained_with = False
    keeps_weights = False  # A run that was resumed from a marked checkpoint ends with the mark that it began with.

    def require_room_in(self, policy: Any) -> None:
        """Only trying tells whether PEFT can merge an adapter, and `finish` would try when training is over."""
        super().require_room_in(policy)
        if lora.has_adapter(policy) and not placing.fits_in_adapter(policy):
            try:
                lora.frozen_view(policy)
            except (RuntimeError, ValueError) as error:
                raise WatermarkError(
                    f"This adapter must be merged to take the mark, and that fails: {first_line(error)}"
                ) from error

    def prepare(self, policy: Any) -> None:
        pass

    def begin(self, policy: Any) -> None:
        pass

    def finish(self, policy: Any, base: PreTrainedModel | None) -> None:
        if not self.keeps_weights:
            self._fit_to(policy)
        if self.weights is not None:
            placing.write(policy, self.weights)
        if not self.keeps_weights and not self.cotraining.is_frozen:
            written = on_main(lambda: self._sample(lora.frozen_view(policy), DETECTOR_TEXTS).texts(self.tokenizer))
            for start in range(DETECTOR_UPDATES):
                self.update((written or [])[start::DETECTOR_UPDATES])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"keeps_weights": self.keeps_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.keeps_weights = state["keeps_weights"]
