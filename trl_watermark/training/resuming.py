"""The mark's part of a checkpoint."""

import logging
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import TrainerCallback, TrainerState, TrainingArguments

from trl_watermark.errors import WatermarkError
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.training import checkpoints, released
from trl_watermark.training.pair import Pair

logger = logging.getLogger(__name__)


class Resumer(TrainerCallback):
    """Stores and restores a pair. As a callback, it follows `Trainer`'s loading of weights that hold a mark."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self._released_weights: dict[str, Any] | None = None  # Of a run that began under checkpoints of version 2.
        self._loaded_mark: MarkWeights | None = None

    def state_dict(self) -> dict[str, Any]:
        mark = self.pair.mark
        return {
            "commitment": mark.detector.key.commitment(),
            "alpha": mark.settings.alpha,
            "form": mark.detector.settings.get("form"),
            "mark": mark.state_dict(),
            "released_weights": self._released_weights,
            "holds_mark": False,
        }

    def load(self, checkpoint: Path) -> dict[str, Any]:
        """Restore the mark, and return the whole private half."""
        pair, state = self.pair, self._read(checkpoint)
        if state["commitment"] != pair.mark.detector.key.commitment():
            raise WatermarkError(
                f"{checkpoint} was trained with another key. Give it the key_file or same_as that it had, or put its "
                f"key.json back in {pair.vault.folder}."
            )
        if state["alpha"] != pair.mark.settings.alpha:
            raise WatermarkError(f"{checkpoint} was trained with another alpha: {state['alpha']}.")
        pair.rewind()
        pair.mark.load_state_dict(state["mark"])
        self._released_weights, self._loaded_mark = state["released_weights"], self._mark_to_lift(state)
        if self._released_weights:
            released.make_room(pair.trainer.model, MarkWeights.from_state_dict(self._released_weights))
            if pair.whole_policy.is_sharded:
                logger.warning("This run's mark can't be taken out of sharded weights, so training may wear it down.")
        return state

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._lift()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        if self._released_weights and args.load_best_model_at_end and state.best_model_checkpoint:
            self._loaded_mark = self._mark_to_lift(self._read(Path(state.best_model_checkpoint)))
            self._lift()

    def _lift(self) -> None:
        if self._loaded_mark is not None:
            released.lift(self.pair.trainer.model, self._loaded_mark)
        self._loaded_mark = None

    def _mark_to_lift(self, state: dict[str, Any]) -> MarkWeights | None:
        weights = state["holds_mark"] and state["mark"]["weights"]
        return MarkWeights.from_state_dict(weights) if weights else None

    def _read(self, checkpoint: Path) -> dict[str, Any]:
        pair = self.pair
        state, is_released = checkpoints.load_private(checkpoint, pair.vault.folder, pair.trainer.args.device)
        if not is_released:
            return state
        # PPO trains a whole model with its mark in place, as it did.
        belongs_elsewhere = isinstance(pair.trainer.model, PeftModel) or not pair.mark.is_trained_with
        return released.migrated(state, pair.mark.reference, belongs_elsewhere and not pair.whole_policy.is_sharded)
