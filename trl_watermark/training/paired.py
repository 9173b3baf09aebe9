"""The public methods by which a watermarked trainer differs from `transformers.Trainer`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from trl_watermark.detectors.base import Detector
from trl_watermark.evaluation.figures import Figure
from trl_watermark.training import checkpoints, closing, pushing, saving
from trl_watermark.training.history import History
from trl_watermark.training.origin import Origin
from trl_watermark.training.resuming import Resumer


class PairedTrainer(Trainer):
    """A `Trainer` whose policy has a paired detector. Under FSDP or DeepSpeed, every process must call each method.

    `patches.graft` lends these methods to trainers of other classes, so they use `_inherited` in place of `super()`.
    """

    detector: Detector
    watermark_figures: list[Figure]  # From the check that ends training.
    watermark_problems: list[str]  # Why that check failed. Empty if the mark took.

    def pair_with(self, history: History) -> None:
        self.history, self.pair = history, history.pair
        self.watermark, self.detector, self.whole_policy = (
            self.pair.mark,
            self.pair.mark.detector,
            self.pair.whole_policy,
        )
        self.watermark_figures, self.watermark_problems = [], []
        self._pusher, self._resumer = pushing.Pusher(history), Resumer(self.pair)
        self.callback_handler.callbacks[:0] = [self._resumer, closing.Finishing(self.pair)]

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        checkpoint = checkpoints.chosen(resume_from_checkpoint, self.args)
        if checkpoint is None:
            self.pair.prepare()
        else:
            self.load_private_state(self._resumer.load(checkpoint))
        self.pair.begin()
        output = self._inherited("train")(checkpoint and str(checkpoint), *args, **kwargs)
        self.watermark.cotraining.calibrate()
        self.watermark_figures, self.watermark_problems = closing.check(self.history)
        if self._pusher.pushes_after_training:
            self.save_model()
        return output

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        if self.state.global_step >= self.state.max_steps:  # Resumed from the last step, `Trainer` takes one more.
            self.control.should_training_stop = True
            return [], None
        return self._inherited("get_batch_samples")(*args, **kwargs)

    def private_state(self) -> dict[str, Any]:
        """What a checkpoint keeps out of the model's folder, beside the mark's own state."""
        return {}

    def load_private_state(self, state: dict[str, Any]) -> None:
        """Restore `private_state`."""

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save the policy to `output_dir`, and the detector beside it, to `output_dir` + "-detector"."""
        folder = Path(output_dir or self.args.output_dir)
        if _internal_call:
            saving.save_checkpoint(self.pair, folder, self._resumer.state_dict() | self.private_state())
            return
        saving.save_model(self.history, folder)
        if self.args.push_to_hub:
            self.push_to_hub()

    def save_merged(self, folder: str | Path) -> None:
        """Save the policy as a plain `transformers` model, with any adapter merged in. No detector is saved."""
        saving.save_merged(self.pair, folder)

    def origin(self, dataset_name: str | None = None) -> Origin:
        """Where the marked model came from, as it is recorded beside the detector."""
        return self.history.origin(dataset_name)

    def write_model(self, model: Any, folder: str | Path) -> None:
        saving.write_model(model, self.processing_class, folder)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        self.hub_model_id, self.push_in_progress = pushing.create_repo(self.args, token, private), None

    def push_to_hub(
        self,
        commit_message: str | None = None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> str:
        """Release the merged policy and its cards as `trlwm release` does, and return the repository's id.

        It always blocks. `card` takes the fields of `CardOptions`, such as `contact`, and TRL's `dataset_name`.
        """
        return self._pusher.push(commit_message, token, revision, private, card)

    def _inherited(self, name: str) -> Callable[..., Any]:
        if isinstance(self, PairedTrainer):
            return getattr(super(), name)
        return getattr(type(self), name).__get__(self)
