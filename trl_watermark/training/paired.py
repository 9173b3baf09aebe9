"""What every watermarked trainer does around its own training: resuming, checking, saving and pushing."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import HubStrategy, TrainOutput

from trl_watermark.data.prompts import Prompt, built_in_prompts
from trl_watermark.detectors.base import Detector
from trl_watermark.detectors.storage import private_folder
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation import measure
from trl_watermark.evaluation.figures import Figure, table
from trl_watermark.release.card import Training
from trl_watermark.release.export import CardOptions, Source
from trl_watermark.release.hub import Hub
from trl_watermark.release.publish import Destination, publish
from trl_watermark.training import checkpoints, lora
from trl_watermark.training.origin import Origin, public_dataset, public_name
from trl_watermark.training.processes import WholePolicy, from_main, on_main
from trl_watermark.training.rewards.models import Rewards
from trl_watermark.training.watermark import Watermark

logger = logging.getLogger(__name__)

BUILT_IN_PROMPTS = 256


class PairedTrainer(Trainer):
    """A `Trainer` whose policy has a paired detector. Under FSDP or DeepSpeed, every process must call each method."""

    watermark: Watermark
    watermark_figures: list[Figure]  # From the check that ends training.
    watermark_problems: list[str]  # Why that check failed. Empty if the mark took.

    def pair_with(self, watermark: Watermark, held_out: list[Prompt], rewards: Rewards | None = None) -> None:
        """Call this once `Trainer` is set up, and before it wraps or shards the policy."""
        self.watermark = watermark
        self.watermark_figures, self.watermark_problems = [], []
        watermark.make_room(self.model)
        self.whole_policy = WholePolicy(self.model, self.accelerator)
        is_chat = not isinstance(watermark.negatives.prompts[0].content, str)
        self.held_out_prompts = held_out or built_in_prompts("held_out", watermark.tokenizer, BUILT_IN_PROMPTS, is_chat)
        self._reward_name = rewards and rewards.model_name
        # A reward function may need columns that the built-in prompts lack.
        self._held_out_rewards = rewards if held_out or self._reward_name else None

        # `Trainer` would upload checkpoints: unmeasured adapters, optimiser state, and a pickle with the Hub token.
        self._pushes_after_training = self.args.push_to_hub and self.args.hub_strategy != HubStrategy.END
        if self.args.push_to_hub and self.args.hub_strategy in (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS):
            logger.warning("Checkpoints stay on this machine. The merged model is pushed when training ends.")
        self.args.hub_strategy = HubStrategy.END
        self._last_release: tuple[Any, ...] | None = None

    @property
    def detector(self) -> Detector:
        return self.watermark.detector

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        checkpoint = resume_from_checkpoint or None
        if checkpoint is True:
            checkpoint = checkpoints.last_complete(Path(self.args.output_dir), self.args.world_size)
            if checkpoint is None:
                raise WatermarkError(f"{self.args.output_dir} holds no complete checkpoint to resume from.")
        if checkpoint is not None:
            self.load_private_state(checkpoints.load_private(Path(checkpoint), self.watermark.folder, self.args.device))
        elif not self.watermark.is_prepared:
            self.watermark.prepare(self.model)
        output = super().train(checkpoint and str(checkpoint), *args, **kwargs)
        self.watermark.calibrate()
        if self.watermark.settings.check_texts and self.watermark.settings.alpha < 1:
            policy = self.whole_policy()
            self.watermark_figures, self.watermark_problems = from_main(lambda: self._check(policy))
        if self._pushes_after_training:
            self.save_model()
        return output

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        if self.state.global_step >= self.state.max_steps:  # Resumed from the last step, `Trainer` takes one more.
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def private_state(self) -> dict[str, Any]:
        """What a checkpoint keeps out of the model's folder."""
        return {"watermark": self.watermark.state_dict()}

    def load_private_state(self, state: dict[str, Any]) -> None:
        self.watermark.load_state_dict(state["watermark"])

    def save_merged(self, folder: str | Path) -> None:
        """Save the policy as a plain `transformers` model, with any adapter merged in. No detector is saved."""
        self.watermark.require_no_key_in(folder)
        policy = self.whole_policy()
        on_main(lambda: self.write_model(lora.merged(policy), folder))

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save the policy to `output_dir`, and the detector beside it, to `output_dir` + "-detector"."""
        folder = Path(output_dir or self.args.output_dir)
        self.watermark.require_no_key_in(folder)
        if not _internal_call:
            self.watermark.calibrate()
        policy = self.whole_policy()

        def save() -> None:
            if _internal_call:
                checkpoints.save_private(folder, self.watermark.folder, self.private_state())
            elif self.watermark.is_prepared:
                self._save_detector(private_folder(folder, self.args.output_dir))
            self.write_model(policy, folder)

        on_main(save)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub()

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        name = self.args.hub_model_id or Path(self.args.output_dir).resolve().name
        private = self.args.hub_private_repo if private is None else private
        self.hub_model_id = on_main(lambda: Hub.logged_in(token or self.args.hub_token).create(name, private)) or name
        self.push_in_progress = None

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
        if not self.watermark.is_prepared:
            raise WatermarkError("There is no watermark to release before `train()`.")
        self.init_hf_repo(token, private)
        to = Destination(
            repo=self.hub_model_id,
            revision=revision or self.args.hub_revision,
            private=self.args.hub_private_repo if private is None else private,
            overwrite=True,
            message=commit_message or Destination.message,
            token=token or self.args.hub_token,
        )
        release = (self.state.global_step, to.repo, to.revision, card)
        if release != self._last_release:  # Scripts call `save_model` and then this, and measuring takes minutes.
            self.watermark.calibrate()
            policy = self.whole_policy()
            on_main(lambda: self._release(policy, to, **card))
            self._last_release = release
        return self.hub_model_id

    def _check(self, policy: Any) -> tuple[list[Figure], list[str]]:
        """A failure isn't raised, which would end the script before it saved anything."""
        watermark, settings = self.watermark, self.watermark.settings
        models = (lora.runnable(policy.eval()), watermark.reference, watermark.tokenizer)
        comparison = measure.compare(*models, self.held_out_prompts, settings.check_texts, settings.check_tokens)
        figures = measure.basic_figures(comparison, self.detector, watermark.tokenizer, self._held_out_rewards)
        problems = measure.problems(figures)
        print(table(figures))
        if problems:
            logger.error("This run produced no usable watermark. %s", " ".join(problems))
        return figures, problems

    def write_model(self, model: Any, folder: str | Path) -> None:
        """Not `Trainer.save_model`, which also pickles the arguments, Hub token included."""
        model.config.use_cache = True  # `Trainer` turns it off, and the released model would generate slowly.
        model.save_pretrained(folder)
        self.processing_class.save_pretrained(folder)

    def _origin(self, dataset_name: str | None = None) -> Origin:
        starting_model = self.watermark.reference.name_or_path
        training = Training(
            base_model=public_name(starting_model),
            alpha=self.watermark.settings.alpha,
            reward_model=public_name(self._reward_name) if self._reward_name else None,
            dataset=public_dataset(dataset_name),
        )
        is_backbone = self.detector.backbone is self.watermark.reference
        return Origin.of(starting_model, is_backbone, training, self.held_out_prompts)

    def _save_detector(self, folder: Path) -> None:
        self.detector.save_pretrained(folder)
        self._origin().save(folder)

    def _release(self, policy: Any, to: Destination, dataset_name: str | None = None, **card: Any) -> None:
        card.setdefault("name", Path(to.repo or "").name)
        options = CardOptions(**card)
        self._save_detector(self.watermark.folder)
        origin = self._origin(dataset_name)
        with TemporaryDirectory() as workspace:
            model = Path(workspace) / "model"
            self.write_model(lora.merged(policy), model)
            measured = (self.watermark.reference, self.held_out_prompts, self._held_out_rewards)
            publish(
                Source(model, self.watermark.folder, *measured, origin.starting_model, origin.training), options, to
            )
