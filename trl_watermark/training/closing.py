"""The check that ends training."""

import logging
from typing import Any

from trl_watermark.evaluation import measure
from trl_watermark.evaluation.figures import Figure, table
from trl_watermark.training import lora
from trl_watermark.training.pair import Pair
from trl_watermark.training.processes import from_main

logger = logging.getLogger(__name__)


def check(pair: Pair) -> tuple[list[Figure], list[str]]:
    """The figures, and why the mark is unfit. That isn't raised, which would end the script before it saved."""
    if not pair.mark.settings.check_texts or pair.mark.settings.alpha == 1:
        return [], []
    policy = pair.whole_policy()
    return from_main(lambda: _check(pair, policy))


def _check(pair: Pair, policy: Any) -> tuple[list[Figure], list[str]]:
    settings, tokenizer = pair.mark.settings, pair.trainer.processing_class
    models = (lora.runnable(policy.eval()), pair.mark.reference, tokenizer)
    comparison = measure.compare(*models, pair.held_out, settings.check_texts, settings.check_tokens)
    figures = measure.basic_figures(comparison, pair.mark.detector, tokenizer, pair.rewards)
    problems = measure.problems(figures)
    print(table(figures))
    if problems:
        logger.error("This run produced no usable watermark. %s", " ".join(problems))
    return figures, problems
