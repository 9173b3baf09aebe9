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
from trl_watermark.evaluation import measure
from trl_watermark.evaluation.figures import Figure
from trl_watermark.evaluation.report import Report, weight_hashes
from trl_watermark.evaluation.subject import Subject
from trl_watermark.files import sha256_file
from trl_watermark.models import load_causal_lm
from trl_watermark.release import render
from trl_watermark.release.card import CARD_NAME, LIMITS, Backbone, DetectorCard, DetectorFacts, Thresholds, Training
from trl_watermark.release.inheritance import PROCESSOR_FILES, Inheritance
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
DEFAULT_OTHER_MODEL = "distilbert/distilgpt2"
# What a card admits to lacking, unless a figure's name contains the word.
EXPECTED_STUDIES = {
    "another model": "False positives on other models' text",
    "paraphras": "Detection after paraphrasing",
    "quanti": "Detection after the weights are quantised",
    "fine-tun": "Detection after further fine-tuning",
    "merg": "Detection after merging with another model",
}


@dataclass(frozen=True)
class Source(Subject):
    """A subject, with what its cards say of its training."""

    starting_model_name: str
    training: Training
    report: Path | None = None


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
    source: Source, inherited: Inheritance, options: CardOptions, public_detector_repo: str | None, folder: Path
) -> None:
    """Fill `folder` with all that is public, or refuse if the copy's watermark is unfit."""
    for name, path in ({name: source.model / name for name in model_files(source.model)} | inherited.files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    detector = Detector.from_pretrained(source.detector, dtype=None)
    reported = _reported_figures(source.report, folder, detector)
    figures, num_tokens = _measure(source, options, folder, detector)
    measured = {(figure.metric, figure.name, figure.fpr) for figure in figures}
    figures += [figure for figure in reported if (figure.metric, figure.name, figure.fpr) not in measured]
    if found := measure.problems(figures):
        raise WatermarkError(f"Not released. {' '.join(found)}")

    pin = storage.read_manifest(source.detector).backbone
    names = " ".join(figure.name for figure in figures).lower()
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
        training=source.training,
        method=(
            f"The released files were reloaded and sampled at temperature 1, for up to {num_tokens} tokens, on prompts "
            "held out from training. The detector read the decoded text without its prompt. The human speeches are "
            "State of the Union addresses, from the American Presidency Project."
        ),
        figures=figures,
        not_measured=[study for word, study in EXPECTED_STUDIES.items() if word not in names],
        contact=options.contact,
        limits=list(LIMITS),
    )
    licence = {"license": options.licence} if options.licence else inherited.licence
    if not licence:
        logger.warning("The starting model states no licence that can be read. Set one with --license.")
    render.write_cards(card, licence, folder)
    inherited.readme.with_section(Readme.load(folder / render.MODEL_CARD_NAME)).save(folder / render.MODEL_CARD_NAME)


def _measure(source: Source, options: CardOptions, folder: Path, detector: Detector) -> tuple[list[Figure], int]:
    logger.info("Measuring the exported model on %d texts", options.num_texts)
    model, tokenizer = load_causal_lm(folder)
    starting = source.load_starting_model(detector)
    comparison = measure.compare(model, starting, tokenizer, source.prompts, options.num_texts, options.num_tokens)
    figures = measure.basic_figures(comparison, detector, tokenizer, source.reward)
    if not measure.problems(figures):
        figures += measure.detection_by_length(comparison, detector, tokenizer)
        figures += measure.robustness(comparison, detector)
        negatives = {**_other_model_texts(options.other_model, comparison), **options.negatives}
        figures += measure.false_positives(negatives, detector)
    return figures, comparison.num_tokens


def _other_model_texts(name: str, comparison: measure.Comparison) -> dict[str, list[str]]:
    try:
        return measure.other_model_texts(name, comparison.prompts, comparison.num_tokens)
    except WatermarkError as error:
        if name != DEFAULT_OTHER_MODEL:
            raise
        logger.warning("The card will say that other models' text was not measured. %s", error)
        return {}


def _reported_figures(path: Path | None, folder: Path, detector: Detector) -> list[Figure]:
    if path is None:
        return []
    report = Report.load(path)
    if report.weights != weight_hashes(folder) or report.detector_id != detector.id:
        raise WatermarkError(f"{path} was measured on other weights or with another detector.")
    return report.figures
