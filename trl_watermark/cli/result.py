"""How `mark` and `align` tell their result."""

import shlex

from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.figures import table
from trl_watermark.evaluation.measure import problems
from trl_watermark.evaluation.report import Report
from trl_watermark.release.headline import length_needed
from trl_watermark.runs.folder import Run


def tell_result(run: Run, report: Report) -> None:
    """A watermark that is unfit for use is an error."""
    print(table([figure for figure in report.figures if figure.num_tokens is None]))
    if (alpha := run.recipe().alpha) < 1:
        print(f"\n{length_needed(report.figures)}")
    print(f"\nModel:    {run.model}\nDetector: {run.detector} (holds the key: keep it private, and back it up)")
    if alpha == 1:
        print("Alpha is 1, so this run added no watermark.")
        return
    if found := problems(report.figures):
        raise WatermarkError(f"This run produced no usable watermark. {' '.join(found)}")
    print(f"Next:     trlwm detect {shlex.quote(str(run.folder))} suspect.txt")
