"""Releasing a trainer's policy on the Hub, in place of `Trainer`'s own uploads."""

import logging
from pathlib import Path
from typing import Any

from transformers.trainer_utils import HubStrategy

from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.subject import Subject
from trl_watermark.files import workspace_beside
from trl_watermark.release.export import CardOptions
from trl_watermark.release.hub import Hub
from trl_watermark.release.publish import Destination, publish
from trl_watermark.training import lora, saving
from trl_watermark.training.history import History
from trl_watermark.training.processes import on_main

logger = logging.getLogger(__name__)

# What scripts pass on to `Trainer`'s own card. Ours takes two of them, and has the rest from the run or not at all.
RENAMED_FIELDS = {"model_name": "name", "license": "licence"}
UNUSED_FIELDS = {"language", "tags", "finetuned_from", "tasks", "dataset_tags", "dataset", "dataset_args"}


class Pusher:
    def __init__(self, history: History) -> None:
        self.history = history
        self.pair = history.pair
        self.args = args = self.pair.trainer.args
        # `Trainer` would upload checkpoints: unmeasured adapters, optimiser state, and a pickle with the Hub token.
        self.pushes_after_training = args.push_to_hub and args.hub_strategy != HubStrategy.END
        if args.push_to_hub and args.hub_strategy in (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS):
            logger.warning("Checkpoints stay on this machine. The merged model is pushed when training ends.")
        args.hub_strategy = HubStrategy.END
        self._last_release: tuple[Any, ...] | None = None

    def push(
        self, message: str | None, token: str | None, revision: str | None, private: bool | None, card: dict[str, Any]
    ) -> str:
        trainer, cotraining = self.pair.trainer, self.pair.mark.cotraining
        if not self.pair.has_begun:
            raise WatermarkError("There is no watermark to release before `train()`.")
        card = {RENAMED_FIELDS.get(f, f): v for f, v in card.items() if f not in UNUSED_FIELDS and v is not None}
        trainer.init_hf_repo(token, private)
        to = Destination(
            repo=trainer.hub_model_id,
            revision=revision or self.args.hub_revision,
            private=self.args.hub_private_repo if private is None else private,
            overwrite=True,
            message=message or Destination.message,
            token=token or self.args.hub_token,
        )
        release = (trainer.state.global_step, to.repo, to.revision, card)
        if release != self._last_release:  # Scripts call `save_model` and then this, and measuring takes minutes.
            policy = self.pair.marked_policy()
            cotraining.calibrate()
            on_main(lambda: self._release(policy, to, **card))
            self._last_release = release
        return trainer.hub_model_id

    def _release(self, policy: Any, to: Destination, dataset_name: str | None = None, **card: Any) -> None:
        pair, history, origin = self.pair, self.history, self.history.origin(dataset_name)
        card.setdefault("name", Path(to.repo or "").name)
        options = CardOptions(**card)
        saving.save_detector(history, pair.vault.folder)
        with workspace_beside(pair.vault.folder) as workspace:
            model = workspace / "model"
            saving.write_model(lora.merged(policy), pair.trainer.processing_class, model)
            measured = (history.unmarked_model(), history.held_out, history.rewards)
            publish(Subject(model, pair.vault.folder, *measured, origin.starting_model, origin.training), options, to)


def create_repo(args: Any, token: str | None, private: bool | None) -> str:
    """The repository's full id."""
    name = args.hub_model_id or Path(args.output_dir).resolve().name
    private = args.hub_private_repo if private is None else private
    return on_main(lambda: Hub.logged_in(token or args.hub_token).create(name, private)) or name
