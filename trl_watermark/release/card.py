"""The detector card: what the public may know about a watermark."""

import math
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from trl_watermark.evaluation.figures import Figure
from trl_watermark.files import Format

CARD_FORMAT = Format("detector-card", 2)
CARD_NAME = "detector_card.json"
MARK_ONLY = "mark"

LIMITS = (
    "Whoever holds the starting model's weights can compare the two models, and so read, forge or undo the mark.",
    "Whoever holds the key can forge the mark, or edit a text until it passes.",
    "Enough further training removes the mark from the weights, and enough rewriting removes it from a text.",
    "Short texts, and texts with one right answer, carry little of the mark.",
    "A text in which no watermark is found may still come from this model, or from another one.",
    "A watermark points to a model, not to a person, and some unmarked texts are flagged at any threshold.",
)


class Backbone(BaseModel):
    """The frozen model with which the detector reads a text."""

    hub_id: str | None = Field(description="Null if it is not on the Hub, and is stored with the detector.")
    revision: str | None
    weights_fingerprint: str


class DetectorFacts(BaseModel):
    kind: str
    id: str = Field(description="A hash of the detector's settings, tensors and key commitment.")
    key_commitment: str = Field(description="SHA-256 of 'trl-watermark/commitment/1', a zero byte and the 32-byte key.")
    backbone: Backbone
    public_repo: str | None = Field(description="Where the detector is published. Null if it is private.")


class Thresholds(BaseModel):
    """A text is flagged when its p-value is at most the chosen false-positive rate."""

    default_fpr: float
    lowest_fpr: float
    min_scored_tokens: int = Field(description="A text with fewer is too short to judge.")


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


class DetectorCard(BaseModel):
    """Pairs released weights with a detector, and states what was measured on them."""

    name: str
    released_at: str = Field(description="ISO 8601, by the owner's clock.")
    files: dict[str, str] = Field(description="SHA-256 of the weights and of every other file that the model loads.")
    detector: DetectorFacts
    thresholds: Thresholds
    training: Training
    method: str = Field(description="How the figures were measured.")
    figures: list[Figure]
    not_measured: list[str]
    contact: str | None = Field(description="How to get a text checked.")
    limits: list[str]

    def save(self, model_folder: Path) -> None:
        CARD_FORMAT.write(model_folder / CARD_NAME, self.model_dump())

    @classmethod
    def load(cls, path: Path) -> Self:
        return CARD_FORMAT.read_as(cls, path)

    @classmethod
    def stored_schema(cls) -> dict[str, Any]:
        """The JSON Schema of `detector_card.json`."""
        schema = cls.model_json_schema()
        stamp = {name: {"const": value} for name, value in CARD_FORMAT.stamp({}).items()}
        return schema | {"properties": stamp | schema["properties"], "required": [*stamp, *schema["required"]]}
