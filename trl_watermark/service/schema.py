"""What callers send and get."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from trl_watermark.detectors.base import Passage, Verdict
from trl_watermark.service.about import MarkedModel


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: str
    id: str | int = 0
    prompt: str | list[dict[str, Any]] | None = Field(
        None, description="What the model was asked: text, or messages with a 'role' and a 'content'. Never scored."
    )


class Answer(BaseModel):
    """`score`, `p_value` and `passages` are null when the owner serves verdicts alone."""

    id: str | int
    verdict: Verdict
    is_watermarked: bool
    score: float | None = None
    p_value: float | None = None
    num_scored_tokens: int
    passages: list[Passage] | None = Field(
        None, description="Offsets count Unicode code points. A flagged text has none if the evidence can't place them."
    )
    fpr: float = Field(description="The share of unmarked texts that may be flagged.")
    text_sha256: str = Field(description="Of the text in UTF-8.")
    detector_id: str
    checked_at: datetime


class Flagged(BaseModel):
    texts: list[str] = Field(max_length=10_000)


class Copies(BaseModel):
    originals: list[int | None] = Field(
        description="For each text, the index of an earlier one that it mostly repeats."
    )


class Health(BaseModel):
    detector_ids: list[str]
    needs_token: bool
    max_body_bytes: int


class About(BaseModel):
    """All that the page shows before a text is checked."""

    models: list[MarkedModel]
    fpr: float
    needs_token: bool
    reads_prompts: bool
    max_body_bytes: int
    max_file_bytes: int
