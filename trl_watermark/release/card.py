"""The detector card: what the public may know about a watermark."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from trl_watermark.evaluation.figures import Figure, Sample
from trl_watermark.evaluation.subject import MARK_ONLY, Stage, Training
from trl_watermark.files import Format

__all__ = ["MARK_ONLY", "DetectorCard", "Stage", "Training"]

CARD_FORMAT = Format("detector-card", 2)
CARD_NAME = "detector_card.json"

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


class DetectorCard(BaseModel):
    """Pairs released weights with a detector, and states what was measured on them."""

    name: str
    released_at: str = Field(description="ISO 8601, by the owner's clock.")
    files: dict[str, str] = Field(description="SHA-256 of the weights and of every other file that the model loads.")
    detector: DetectorFacts
    thresholds: Thresholds
    training: Training
    method: str = Field(description="How the figures were measured.")
    samples: dict[str, Sample] = Field(default={}, description="The sets of texts that the figures name.")
    figures: list[Figure] = Field(description="The release's own check comes first, then any evaluation's.")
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
