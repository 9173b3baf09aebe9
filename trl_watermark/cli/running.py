"""What `mark` and `align` share: claiming the folder, resuming, and telling the result."""

import shlex
import sys
from collections.abc import Callable, Collection
from typing import Any

from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.figures import table
from trl_watermark.evaluation.measure import problems
from trl_watermark.evaluation.report import Report
from trl_watermark.files import writing
from trl_watermark.runs.folder import Run
from trl_watermark.runs.recipe import Recipe


def carry_out(
    job: Callable[[Run, Any], Report | None], run: Run, recipe: Recipe, chosen: Collection[str], resume: bool
) -> None:
    """`chosen` names the settings that the user gave. On resuming, they must be the run's own."""
    quoted = shlex.quote(str(run.folder))
    with run.claimed(resume):
        if resume:
            wanted, recipe = recipe, run.recipe()
            if changed := [name for name in wanted.differences(recipe) if name in chosen]:
                raise WatermarkError(f"--resume can't change the run's settings, and these differ: {changed}.")
        try:
            with writing(run.folder):
                report = job(run, recipe)
        except (KeyboardInterrupt, OSError, WatermarkError):
            if run.has_started:
                print(f"\nTo go on from what is saved: trlwm align --resume --output {quoted}", file=sys.stderr)
            raise

    if report is None:
        return
    print(table(report.figures))
    print(f"\nModel:    {run.model}\nDetector: {run.detector} (holds the key: keep it private, and back it up)")
    if recipe.alpha == 1:
        print("Alpha is 1, so this run added no watermark.")
        return
    if found := problems(report.figures):
        raise WatermarkError(f"This run produced no usable watermark. {' '.join(found)}")
    print(f"Next:     trlwm detect {quoted} suspect.txt")
