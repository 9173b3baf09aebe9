"""A watermarked model, with how it was made and all that measuring it needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field
from transformers import PreTrainedModel

from trl_watermark.data.prompts import Prompt, TemplateOptions
from trl_watermark.detectors.base import Detector
from trl_watermark.evaluation.quality import Reward
from trl_watermark.models import load_causal_lm

MARK_ONLY = "mark"


class Stage(BaseModel):
    """One round of training or marking. Models and data are named only if they are public."""

    method: str | None = Field(
        default=None,
        description=f"What trained the model, such as 'PPO' or 'DPO', or {MARK_ONLY!r} where a finished model was "
        "marked with no trainer and no reward. Null if it wasn't recorded.",
    )
    alpha: float
    reward_model: str | None
    dataset: str | None
    sharpening: float = Field(
        default=1.0, description="The factor by which this stage scaled the logits, as a lower temperature would."
    )


class Training(Stage):
    """The last stage, with all that came before it."""

    base_model: str | None = Field(description="The unmarked model that the first stage began with.")
    stages: list[Stage] = Field(default=[], description="The earlier stages that carried this mark, oldest first.")

    @property
    def all_stages(self) -> list[Stage]:
        return [*self.stages, Stage(**self.model_dump(include=set(Stage.model_fields)))]

    @property
    def total_sharpening(self) -> float:
        return math.prod(stage.sharpening for stage in self.all_stages)

    def after(self, earlier: "Training") -> Self:
        """This training, as the continuation of `earlier`."""
        return self.model_copy(update={"base_model": earlier.base_model, "stages": earlier.all_stages})


@dataclass(frozen=True)
class Subject:
    model: Path
    detector: Path
    starting_model: str | PreTrainedModel | None  # None stands for the detector's backbone.
    prompts: Sequence[Prompt]  # Held out from training.
    reward: Reward | None
    starting_model_name: str
    training: Training
    report: Path | None = None  # An evaluation, whose figures the cards take.
    template_options: TemplateOptions = field(default=None, kw_only=True)  # For further prompts.

    def load_starting_model(self, detector: Detector) -> PreTrainedModel:
        if isinstance(self.starting_model, str):
            return load_causal_lm(self.starting_model)[0]
        return detector.backbone if self.starting_model is None else self.starting_model
