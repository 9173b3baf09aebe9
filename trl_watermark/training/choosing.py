"""The one place where a trainer's settings become a detector and a mark."""

from typing import Any, cast

from transformers import PreTrainedModel

from trl_watermark.detectors.base import PUBLISHED, Detector, detector_class_for
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.detectors.learned.classifier import ClassifierDetector
from trl_watermark.detectors.learned.sequential import SequentialDetector
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.models import fingerprint, is_quantized, load_causal_lm, vocabulary_fingerprint
from trl_watermark.training import checkpoints, placing
from trl_watermark.training.config import WatermarkConfig
from trl_watermark.training.cotraining import CoTraining
from trl_watermark.training.lineage import NEW_MARK, EarlierMark, earlier_mark
from trl_watermark.training.marks import KeyedMark, LearnedMark, Mark, shares_vocabulary
from trl_watermark.training.processes import from_main, loading_whole, on_main
from trl_watermark.training.seeded import ClassifierMark, CodeMark
from trl_watermark.training.vault import Vault


def choose_mark(
    settings: WatermarkConfig,
    policy: Any,
    vault: Vault,
    negatives: TrainingNegatives,
    new: type[KeyedMark],
    continued: type[KeyedMark],
    room: float = 0.0,
) -> tuple[Mark, EarlierMark | None]:
    """The mark, and the earlier one that it continues. `new` and `continued` are the trainer's keyed marks."""
    earlier = _earlier(settings, policy, vault, negatives.model)
    if earlier is not None:
        detector = _earlier_detector(earlier, settings, negatives)
        return continued(settings, CoTraining(detector, negatives, is_frozen=True), room), earlier
    cotraining = CoTraining(_new_detector(settings, vault, negatives), negatives)
    if settings.alpha == 1:
        return Mark(settings, cotraining), None
    for kind, mark in ((KeyedDetector, new), (SequentialDetector, CodeMark), (ClassifierDetector, ClassifierMark)):
        if isinstance(cotraining.detector, kind):
            return mark(settings, cotraining, room), None
    return LearnedMark(settings, cotraining), None


def _earlier(settings: WatermarkConfig, policy: Any, vault: Vault, reference: PreTrainedModel) -> EarlierMark | None:
    if settings.alpha == 1 or checkpoints.holds_released(vault.folder):  # Such a run keeps the mark that it began.
        return None
    earlier = earlier_mark(reference.name_or_path, settings.same_as)
    if earlier is None and settings.same_as is None and placing.looks_widened(policy):
        raise WatermarkError(
            "The model's adapter seems to carry a watermark already. Set same_as to the folder that it was saved to, "
            f"or to {NEW_MARK!r} for a new mark."
        )
    return earlier


def _new_detector(settings: WatermarkConfig, vault: Vault, negatives: TrainingNegatives) -> Detector:
    backbone, tokenizer = negatives.model, negatives.tokenizer
    if settings.detector_backbone is not None:
        with loading_whole():
            backbone, tokenizer = load_causal_lm(settings.detector_backbone, device=str(backbone.device))
    key, options = from_main(vault.find_key), cast(dict[str, Any], settings.detector_settings)
    # A seeded head scores the policy's own tokens. A run that is under way keeps the form that it began with.
    form = checkpoints.detector_form(vault.folder) if shares_vocabulary(tokenizer, negatives.tokenizer) else PUBLISHED
    detector_class = detector_class_for(settings.detector, options.get("form", form))
    return detector_class(backbone.requires_grad_(False), tokenizer, key, **options)


def _earlier_detector(earlier: EarlierMark, settings: WatermarkConfig, negatives: TrainingNegatives) -> Detector:
    on_main(lambda: earlier.require_key(settings.key_file))
    model, tokenizer = negatives.model, negatives.tokenizer
    at_hand = (
        {} if is_quantized(model) else {(fingerprint(model), vocabulary_fingerprint(tokenizer)): (model, tokenizer)}
    )
    with loading_whole():
        detector = Detector.from_pretrained(earlier.detector, dtype=None, backbones=at_hand)
    if not isinstance(detector, KeyedDetector) or settings.detector != "keyed" or not settings.head_start:
        raise WatermarkError(
            f"Continuing the mark of {earlier.detector} needs a keyed detector, there and here, and head_start. "
            f"For a second mark at a second cost, set same_as to {NEW_MARK!r}."
        )
    return detector
