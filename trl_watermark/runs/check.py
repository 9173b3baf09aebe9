"""The check that closes a run."""

import logging

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import Detector
from trl_watermark.evaluation.measure import Reward, basic_figures, compare, detection_by_length
from trl_watermark.evaluation.report import Report, weight_hashes
from trl_watermark.runs.folder import Run

logger = logging.getLogger(__name__)


def closing_check(
    run: Run,
    saved_model: PreTrainedModel,
    unmarked_model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    detector: Detector,
    reward: Reward | None = None,
) -> Report:
    """Measure the model and the detector, both as read back from the run's files, on its held-out prompts."""
    recipe = run.recipe()
    logger.info("Measuring on %d held-out prompts", recipe.check_texts)
    size = (recipe.check_texts, recipe.check_tokens)
    comparison = compare(saved_model, unmarked_model, tokenizer, run.held_out_prompts(), *size)
    figures = basic_figures(comparison, detector, tokenizer, reward)
    figures += detection_by_length(comparison, detector, tokenizer)
    report = Report(weights=weight_hashes(run.model), detector_id=detector.id, figures=figures)
    report.save(run.report)
    return report
