"""A trainer's policy and its mark, with what checking, saving and pushing need to know of them."""

from dataclasses import dataclass
from typing import Self

from transformers import Trainer

from trl_watermark.data.prompts import Prompt, built_in_prompts
from trl_watermark.release.card import Training
from trl_watermark.training.marks import Mark
from trl_watermark.training.origin import Origin, public_dataset, public_name
from trl_watermark.training.processes import WholePolicy
from trl_watermark.training.rewards.models import Rewards
from trl_watermark.training.vault import Vault

BUILT_IN_PROMPTS = 256


@dataclass(frozen=True)
class Pair:
    trainer: Trainer
    mark: Mark
    vault: Vault
    whole_policy: WholePolicy
    held_out: list[Prompt]
    rewards: Rewards | None  # Those that can judge answers to `held_out`.

    @classmethod
    def of(cls, trainer: Trainer, mark: Mark, vault: Vault, held_out: list[Prompt], rewards: Rewards | None) -> Self:
        """Call this once `Trainer` is set up, and before it wraps or shards the policy."""
        mark.make_room(trainer.model)
        if not held_out:
            negatives = mark.cotraining.negatives
            is_chat = not isinstance(negatives.prompts[0].content, str)
            held_out = built_in_prompts("held_out", negatives.tokenizer, BUILT_IN_PROMPTS, is_chat)
            # A reward function may need columns that the built-in prompts lack.
            rewards = rewards if rewards and rewards.model_name else None
        return cls(trainer, mark, vault, WholePolicy(trainer.model, trainer.accelerator), held_out, rewards)

    def origin(self, dataset_name: str | None = None) -> Origin:
        reference, reward_name = self.mark.reference, self.rewards and self.rewards.model_name
        training = Training(
            base_model=public_name(reference.name_or_path),
            alpha=self.mark.settings.alpha,
            reward_model=public_name(reward_name) if reward_name else None,
            dataset=public_dataset(dataset_name),
        )
        return Origin.of(reference.name_or_path, self.mark.detector.backbone is reference, training, self.held_out)
