"""What a trainer knows of its run, for the closing check and the cards."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from transformers import PreTrainedModel

from trl_watermark.data.prompts import Prompt, TemplateOptions, built_in_prompts
from trl_watermark.models import load_causal_lm
from trl_watermark.release.card import Training
from trl_watermark.training import placing
from trl_watermark.training.lineage import EarlierMark
from trl_watermark.training.origin import AdapterBase, Origin, public_dataset, public_name
from trl_watermark.training.pair import Pair
from trl_watermark.training.rewards.models import Rewards

BUILT_IN_PROMPTS = 256


@dataclass(frozen=True)
class History:
    pair: Pair
    method: str
    earlier: EarlierMark | None
    began_with_marked_adapter: bool
    held_out: list[Prompt]
    rewards: Rewards | None  # Those that can judge answers to `held_out`.

    @classmethod
    def of(
        cls,
        pair: Pair,
        method: str,
        earlier: EarlierMark | None,
        held_out: list[Prompt],
        rewards: Rewards | None = None,
        template_options: TemplateOptions = None,
    ) -> Self:
        if not held_out:
            is_chat = not isinstance(pair.mark.cotraining.negatives.prompts[0].content, str)
            held_out = built_in_prompts("held_out", pair.mark.tokenizer, BUILT_IN_PROMPTS, is_chat, template_options)
            # A reward function may need columns that the built-in prompts lack.
            rewards = rewards if rewards and rewards.model_name else None
        return cls(pair, method, earlier, placing.looks_widened(pair.trainer.model), held_out, rewards)

    def origin(self, dataset_name: str | None = None) -> Origin:
        mark, base, reward_name = self.pair.mark, self.pair.base, self.rewards and self.rewards.model_name
        training = Training(
            method=self.method,
            base_model=public_name(mark.reference.name_or_path),
            alpha=mark.settings.alpha,
            sharpening=mark.sharpening,
            reward_model=public_name(reward_name) if reward_name else None,
            dataset=public_dataset(dataset_name),
        )
        origin = Origin.of(
            mark.reference.name_or_path, mark.detector.backbone is mark.reference, training, self.held_out
        )
        if base is not None and base is not mark.detector.backbone:
            origin.adapter_base = AdapterBase.of(base)
        return self.earlier.continued_by(origin) if self.earlier and self.began_marked else origin

    def unmarked_model(self) -> PreTrainedModel:
        """The model from which the cost counts: the one before the first stage of this mark."""
        mark = self.pair.mark
        if self.earlier is None or not self.began_marked:
            return mark.reference
        return mark.detector.backbone if self.earlier.is_backbone else load_causal_lm(self.earlier.unmarked_model)[0]

    @cached_property
    def began_marked(self) -> bool:
        """A new version with the same mark may as well start from an unmarked model."""
        mark = self.pair.mark
        probe = (mark.reference, mark.tokenizer, mark.detector, mark.cotraining.negatives.prompts)
        return self.earlier is not None and (self.began_with_marked_adapter or self.earlier.is_in(*probe))
