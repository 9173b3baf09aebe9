"""The check that closes a run."""

import logging

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import Detector
from trl_watermark.evaluation.detection import detection
from trl_watermark.evaluation.figures import tagged
from trl_watermark.evaluation.measure import Reward, basic_figures, compare, detection_by_length
from trl_watermark.evaluation.report import Report, weight_hashes
from trl_watermark.evaluation.writer import CHAT, PLAIN, Writer
from trl_watermark.runs.folder import Run
from trl_watermark.runs.recipe import QUICK_CHECK_TEXTS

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
    num_texts = recipe.check_texts or QUICK_CHECK_TEXTS
    logger.info("Measuring on %d held-out prompts", num_texts)
    comparison = compare(saved_model, unmarked_model, tokenizer, run.held_out_prompts(), num_texts, recipe.check_tokens)
    figures = {PLAIN: basic_figures(comparison, detector, tokenizer, reward)}
    figures[PLAIN] += detection_by_length(comparison, detector, tokenizer)
    prompts, num_tokens = comparison.prompts, comparison.num_tokens
    if not isinstance(prompts[0].content, str):  # People sample a chat model cooler, which carries less of a mark.
        answers = Writer(saved_model, tokenizer).texts([prompt.ids for prompt in prompts], num_tokens, CHAT)
        figures[CHAT] = detection(detector, answers)
    report = Report(
        weights=weight_hashes(run.model),
        detector_id=detector.id,
        samples={f"closing check, {each}": each.described("held-out prompts", num_tokens) for each in figures},
        figures=[figure for each in figures for figure in tagged(figures[each], sample=f"closing check, {each}")],
    )
    report.save(run.report)
    return report
