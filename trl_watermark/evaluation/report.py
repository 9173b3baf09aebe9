"""Stored measurements, tied to the weights and the detector that they were made on."""

import re
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from trl_watermark.evaluation.figures import Figure, Sample, Topic
from trl_watermark.files import Format, sha256_file

REPORT_FORMAT = Format("report", 2)

UNDESCRIBED = "evaluation"
# Version 1 stored no topics. These are all the names that it gave to figures that have one.
VERSION_1_TOPICS: dict[Topic, str] = {
    "other_models": r"false_positives: another model(, [\w.-]+(/[\w.-]+)?)?",
    "paraphrase": r"robustness: paraphrased by .+ at [\d.]+",
    "quantize": r"robustness: weights quantised to \d+ bits",
    "finetune": r"robustness: fine-tuned with LoRA for \d+ steps",
    "merge": r"robustness: merged with \d+% of the starting model",
}


class Report(BaseModel):
    weights: dict[str, str]
    detector_id: str
    samples: dict[str, Sample] = {}
    figures: list[Figure]
    baselines: dict[str, list[Figure]] = {}
    baseline_settings: dict[str, str] = {}

    def save(self, path: Path) -> None:
        REPORT_FORMAT.write(path, self.model_dump())

    @classmethod
    def load(cls, path: Path) -> Self:
        return REPORT_FORMAT.read_as(cls, path)

    def described(self) -> Self:
        """With a sample for every figure, which a run's closing check and a report of version 1 lack."""
        if self.samples:
            return self
        sample = Sample(
            description="A separate measurement of these weights, whose report doesn't record its settings."
        )
        figures = [figure.but(sample=UNDESCRIBED, topic=figure.topic or _topic(figure)) for figure in self.figures]
        return self.model_copy(update={"samples": {UNDESCRIBED: sample}, "figures": figures})


def _topic(figure: Figure) -> Topic | None:
    named = f"{figure.metric}: {figure.name}"
    return next((topic for topic, pattern in VERSION_1_TOPICS.items() if re.fullmatch(pattern, named)), None)


def weight_hashes(model_folder: Path) -> dict[str, str]:
    return {path.name: sha256_file(path) for path in sorted(model_folder.glob("*.safetensors"))}
