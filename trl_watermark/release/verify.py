"""Checking that weights, card and detector belong together."""

from pathlib import Path

from trl_watermark.detectors import storage
from trl_watermark.errors import WatermarkError
from trl_watermark.files import sha256_file
from trl_watermark.models import PROCESSOR_FILES
from trl_watermark.release.card import CARD_NAME, DetectorCard
from trl_watermark.release.export import MODEL_FILES
from trl_watermark.release.hub import STALE_SUFFIXES


def verify(model: Path, detector: Path | None) -> DetectorCard:
    """The card of `model`, or an error that names every mismatch. Without a detector, only the files are checked."""
    card = DetectorCard.load(model / CARD_NAME)
    faults = _file_faults(card, model) + (_detector_faults(card, detector) if detector else [])
    if faults:
        raise WatermarkError(f"Verification failed: {'; '.join(faults)}.")
    return card


def _file_faults(card: DetectorCard, model: Path) -> list[str]:
    patterns = (*MODEL_FILES, *(f"*{suffix}" for suffix in STALE_SUFFIXES))
    present = {path.relative_to(model).as_posix() for pattern in patterns for path in model.glob(pattern)}
    faults = [f"{name} is missing" for name in card.files if name not in present]
    for name in sorted(present):
        if name in PROCESSOR_FILES and name not in card.files:
            continue  # Version 0.1 left these for the publisher to add, and they change no text.
        if name not in card.files:
            faults.append(f"{name} is not in the card")
        elif sha256_file(model / name) != card.files[name]:
            faults.append(f"{name} differs from the file that the card was measured on")
    return faults


def _detector_faults(card: DetectorCard, detector: Path) -> list[str]:
    manifest, state, key = storage.read(detector)
    checks = {
        f"the detector is {manifest.id}, and the card names {card.detector.id}": manifest.id == card.detector.id,
        "the detector's key doesn't match the card's commitment": key.commitment() == card.detector.key_commitment,
        "the detector's backbone is not the one that the card pins": (
            manifest.backbone.weights_fingerprint == card.detector.backbone.weights_fingerprint
        ),
        "the detector's matrix was not derived from its key": (
            "matrix" not in state or state["matrix"].allclose(key.gaussian(*state["matrix"].shape), atol=1e-5)
        ),
    }
    return [fault for fault, holds in checks.items() if not holds]
