"""Building the public folder: copy the model, measure the copy, and write its cards."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from trl_watermark.detectors import storage
from trl_watermark.detectors.base import DEFAULT_FPR, MIN_SCORED_TOKENS, Detector
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.report import Report, weight_hashes
from trl_watermark.evaluation.subject import Subject
from trl_watermark.files import sha256_file
from trl_watermark.models import PROCESSOR_FILES
from trl_watermark.release import render
from trl_watermark.release.card import CARD_NAME, LIMITS, Backbone, DetectorCard, DetectorFacts, Thresholds
from trl_watermark.release.claims import DEFAULT_OTHER_MODEL, claims, release_check
from trl_watermark.release.inheritance import Inheritance
from trl_watermark.release.readme import Readme

logger = logging.getLogger(__name__)

# Nothing else in a model folder is ever published.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "tekken.json",
    *PROCESSOR_FILES,
)
CARD_FILES = (render.MODEL_CARD_NAME, render.DETECTOR_CARD_NAME, CARD_NAME, render.PLOT_NAME)


@dataclass(frozen=True)
class CardOptions:
    """What the owner adds to the cards, and how much is measured for them."""

    name: str
    contact: str | None = None
    licence: str | None = None
    num_texts: int = 128
    num_tokens: int = 128
    other_model: str = DEFAULT_OTHER_MODEL
    negatives: Mapping[str, Sequence[str]] = field(default_factory=dict)
    readme: str | Path | None = None


def model_files(folder: Path) -> list[str]:
    names = [path.relative_to(folder).as_posix() for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))]
    if "config.json" not in names or not any(name.endswith(".safetensors") for name in names):
        raise WatermarkError(f"{folder} holds no merged model in safetensors. Save one with `save_pretrained`.")
    return names


def file_hashes(folder: Path) -> dict[str, str]:
    return {name: sha256_file(folder / name) for name in model_files(folder)}


def export(
    subject: Subject, inherited: Inheritance, options: CardOptions, public_detector_repo: str | None, folder: Path
) -> None:
    """Fill `folder` with all that is public, or refuse if the copy's watermark is unfit."""
    for name, path in ({name: subject.model / name for name in model_files(subject.model)} | inherited.files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    detector = Detector.from_pretrained(subject.detector, dtype=None)
    evaluation = _evaluation(subject.report, folder, detector)
    size = (options.num_texts, options.num_tokens)
    check = release_check(subject, folder, detector, *size, options.other_model, options.negatives)

    pin = storage.read_manifest(subject.detector).backbone
    card = DetectorCard(
        name=options.name,
        released_at=datetime.now(UTC).isoformat(timespec="seconds"),
        files=file_hashes(folder),
        detector=DetectorFacts(
            kind=detector.kind,
            id=detector.id,
            key_commitment=detector.key.commitment(),
            backbone=Backbone(hub_id=pin.hub_id, revision=pin.revision, weights_fingerprint=pin.weights_fingerprint),
            public_repo=public_detector_repo,
        ),
        thresholds=Thresholds(
            default_fpr=DEFAULT_FPR, lowest_fpr=detector.smallest_p_value, min_scored_tokens=MIN_SCORED_TOKENS
        ),
        training=subject.training,
        **claims(check, evaluation),
        contact=options.contact,
        limits=list(LIMITS),
    )
    licence = {"license": options.licence} if options.licence else inherited.licence
    if not licence:
        logger.warning("The starting model states no licence that can be read. Set one with --license.")
    render.write_cards(card, licence, folder)
    inherited.readme.with_section(Readme.load(folder / render.MODEL_CARD_NAME)).save(folder / render.MODEL_CARD_NAME)


def _evaluation(path: Path | None, folder: Path, detector: Detector) -> Report | None:
    if path is None:
        return None
    report = Report.load(path)
    if report.weights != weight_hashes(folder) or report.detector_id != detector.id:
        raise WatermarkError(f"{path} was measured on other weights or with another detector.")
    return report
