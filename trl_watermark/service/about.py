"""What the page says about the model behind each detector: its name, and how often short texts are caught."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from trl_watermark.detectors.storage import locate, read_manifest
from trl_watermark.errors import WatermarkError, printable
from trl_watermark.evaluation.figures import Figure
from trl_watermark.evaluation.report import Report
from trl_watermark.release.card import CARD_NAME, DetectorCard

logger = logging.getLogger(__name__)

UNNAMED = "this service's model"


class MarkedModel(BaseModel):
    """Nothing here depends on a caller's text, and no path is in it."""

    detector_id: str
    name: str = UNNAMED
    contact: str | None = None
    detection_by_length: list[Figure] = Field(
        default=[],
        description="Shortest first. Measured at the service's threshold, or else at the nearest looser one, which "
        "makes each an upper bound.",
    )


def describe(
    sources: Sequence[str], fpr: float, cards: Sequence[Path] = (), names: Sequence[str] = ()
) -> list[MarkedModel]:
    """From `cards`, and from the card and reports that lie beside each detector. `names` go in the same order."""
    if len(names) > len(sources):
        raise WatermarkError(f"There are {len(names)} names for {len(sources)} detector(s).")
    folders = [locate(source).resolve() for source in sources]
    ids = {read_manifest(folder).id for folder in folders}
    given = [DetectorCard.load(path) for path in cards]
    for path, card in zip(cards, given, strict=True):
        if card.detector.id not in ids:
            raise WatermarkError(f"{path} is the card of another detector, {card.detector.id}.")
    models = [_describe(folder, fpr / len(ids), given) for folder in folders]  # A panel shares out its error rate.
    for model, name in zip(models, names, strict=False):
        model.name = name
    return models


def _describe(folder: Path, fpr: float, given: Sequence[DetectorCard]) -> MarkedModel:
    manifest, run = read_manifest(folder), folder.parent
    beside = _readable(DetectorCard.load, run / "model" / CARD_NAME)
    cards = [card for card in (*given, *beside) if card.detector.id == manifest.id]
    reports = _readable(Report.load, run / "evaluation/report.json", run / "report.json")
    measured: list[DetectorCard | Report] = [*cards, *(one for one in reports if one.detector_id == manifest.id)]
    model = MarkedModel(detector_id=manifest.id)
    model.detection_by_length = next(filter(None, (_by_length(each, fpr) for each in measured)), [])
    if cards:
        model.name, model.contact = cards[0].name, cards[0].contact
    elif manifest.backbone.hub_id:
        model.name = f"a watermarked version of {manifest.backbone.hub_id}"
    return model


def _readable[T](load: Callable[[Path], T], *paths: Path) -> list[T]:
    """Nobody named these files, and verdicts don't depend on them, so a bad one doesn't stop the service."""
    found = []
    for path in filter(Path.exists, paths):
        try:
            found.append(load(path))
        except WatermarkError as error:
            logger.warning("The page goes without a file: %s", printable(str(error)))
    return found


def _by_length(measured: DetectorCard | Report, fpr: float) -> list[Figure]:
    """Of unedited texts without their prompt, from the coolest sampling: it is nearest to how people use a model."""
    rates = [f for f in measured.figures if f.metric == "detection" and f.name == f"first {f.num_tokens} tokens"]
    usable = [f for f in rates if f.value is not None and f.fpr and f.fpr >= fpr]
    temperatures = {name: sample.temperature for name, sample in measured.samples.items()}

    def rank(figure: Figure) -> tuple[float, float, str]:
        temperature = temperatures.get(figure.sample or "")
        return figure.fpr or 1, 1 if temperature is None else temperature, figure.sample or ""

    best = min(map(rank, usable), default=None)
    return sorted((f for f in usable if rank(f) == best), key=lambda figure: figure.num_tokens or 0)
