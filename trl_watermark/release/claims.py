"""What a card may claim: the release's own check of the exported files, and any evaluation's figures beside it."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_watermark.attacks.text import Editor, TextAttack
from trl_watermark.detectors.base import Detector
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation import measure
from trl_watermark.evaluation.detection import false_positives, rates
from trl_watermark.evaluation.figures import Figure, Topic, tagged
from trl_watermark.evaluation.names import OTHER_MODEL, STARTING_MODEL, model_name
from trl_watermark.evaluation.quality import text_changes
from trl_watermark.evaluation.report import Report, weight_hashes
from trl_watermark.evaluation.subject import Subject
from trl_watermark.evaluation.writer import CHAT, PLAIN, Sampling, Writer
from trl_watermark.models import load_causal_lm

logger = logging.getLogger(__name__)

DEFAULT_OTHER_MODEL = "distilbert/distilgpt2"
ATTACK = TextAttack("substitute", 0.2)
METHOD = (
    "The released files were reloaded and measured. The detector read decoded text, and unless a row says so, without "
    "its prompt. A change is from the unmarked starting model, on the same prompts or items. The human speeches, and "
    "the passages with the rare next words, are State of the Union addresses, from the American Presidency Project."
)
# What a card admits to lacking, unless a figure with that topic has a value.
EXPECTED_STUDIES: dict[Topic, str] = {
    "tasks": "Accuracy on tasks",
    "judge": "Fluency, as a larger model judges it",
    "other_models": "False positives on other models' text",
    "paraphrase": "Detection after paraphrasing",
    "quantize": "Detection after the weights are quantised",
    "finetune": "Detection after further fine-tuning",
    "merge": "Detection after merging with another model",
    "restore": "Detection after parts are restored from the starting model",
}


def release_check(
    subject: Subject,
    folder: Path,
    detector: Detector,
    num_texts: int,
    num_tokens: int,
    other_model: str,
    negatives: Mapping[str, Sequence[str]],
) -> Report:
    """Measure the copy of `subject`'s model in `folder`. It stops early if the mark is unfit."""
    logger.info("Measuring the exported model on %d texts", num_texts)
    model, tokenizer = load_causal_lm(folder)
    starting = subject.load_starting_model(detector)
    comparison = measure.compare(model, starting, tokenizer, subject.prompts, num_texts, num_tokens)
    figures = {PLAIN: measure.basic_figures(comparison, detector, tokenizer, subject.reward)}
    prompts, num_tokens = comparison.prompts, comparison.num_tokens
    if not measure.problems(figures[PLAIN]):
        figures[PLAIN] += measure.detection_by_length(comparison, detector, tokenizer)
        figures[PLAIN] += _robustness(comparison, detector) + _other_model(other_model, comparison, detector)
        figures[PLAIN] += false_positives(detector, negatives)

        ids = [prompt.ids for prompt in prompts]
        before, after = (Writer(each, tokenizer).texts(ids, num_tokens, CHAT) for each in (starting, model))
        chat = replace(comparison, texts=after, starting_texts=before)
        figures[CHAT] = measure.verdicts(chat, detector) + measure.detection_by_length(chat, detector, tokenizer)
        figures[CHAT] += text_changes(before, after, tokenizer)

    def name(sampling: Sampling) -> str:
        return f"release check, {sampling}"

    return Report(
        weights=weight_hashes(folder),
        detector_id=detector.id,
        samples={name(each): each.described("prompts held out from training", num_tokens) for each in figures},
        figures=[figure for each in figures for figure in tagged(figures[each], sample=name(each))],
    )


def claims(check: Report, evaluation: Report | None) -> dict[str, Any]:
    """The card's fields on what was measured, or a refusal if either report shows the mark to be unfit."""
    reports = [check] if evaluation is None else [check, evaluation.described()]
    figures = [figure for report in reports for figure in report.figures]
    if found := measure.problems(figures):
        raise WatermarkError(f"Not released. {' '.join(found)}")
    measured = {figure.topic for figure in figures if figure.value is not None}
    return {
        "method": METHOD,
        "samples": {name: sample for report in reports for name, sample in report.samples.items()},
        "figures": figures,
        "not_measured": [study for topic, study in EXPECTED_STUDIES.items() if topic not in measured],
    }


def _robustness(comparison: measure.Comparison, detector: Detector) -> list[Figure]:
    """Detection after word substitution, with false positives under the same edit."""
    edit = Editor(measure.human_texts(len(comparison.texts), comparison.num_tokens), random.Random(0))
    found = detector.evidence(edit(ATTACK, comparison.texts))
    unmarked = {f"{STARTING_MODEL}, {ATTACK.label}": edit(ATTACK, comparison.starting_texts)}
    return rates("robustness", ATTACK.label, found, detector.smallest_p_value) + false_positives(detector, unmarked)


def _other_model(name: str, comparison: measure.Comparison, detector: Detector) -> list[Figure]:
    try:
        texts = measure.other_model_texts(name, comparison.prompts, comparison.num_tokens)
    except WatermarkError as error:
        if name != DEFAULT_OTHER_MODEL:
            raise
        logger.warning("The card will say that other models' text was not measured. %s", error)
        return []
    return tagged(false_positives(detector, {model_name(OTHER_MODEL, name): texts}), topic="other_models")
