"""An evaluation as one HTML page that loads nothing."""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import PercentFormatter

from trl_watermark.detectors.base import DEFAULT_FPR
from trl_watermark.evaluation.detection import WHOLE_RESPONSES, WITH_PROMPT
from trl_watermark.evaluation.figures import Figure, by_sample, label, remark, show
from trl_watermark.evaluation.measure import problems
from trl_watermark.evaluation.report import Report
from trl_watermark.evaluation.robustness import Result
from trl_watermark.evaluation.separation import strengths
from trl_watermark.evaluation.study import Study
from trl_watermark.files import replacing

SECTIONS = {
    "detection": "Detection",
    "false_positives": "False positives, by source",
    "robustness": "Detection after attacks on the text or the weights",
    "separation": "Separation",
    "accuracy": "Accuracy",
    "quality": "Quality and cost",
}
SAMPLES_SHOWN = 4
DETECTED = f"Detected at p ≤ {DEFAULT_FPR}"


def write_page(study: Study, report: Report, results: Sequence[Result], path: Path) -> None:
    """One set of tables for each sample. The plots and the quoted texts are of the first."""
    tables: dict[str | None, dict[str, dict[str, dict[str, Figure]]]] = {
        name: {title: {} for title in SECTIONS.values()} for name in report.samples
    }
    for result in results:
        for figure in result.figures:
            tables[figure.sample][SECTIONS[figure.metric]].setdefault(label(figure), {})[result.method.name] = figure
    plots = {
        "ROC against the starting model": _plot(results, _roc, "False positives", "Detected", xscale="log"),
        "By length": _plot(results, _by_length, "Tokens", DETECTED),
        "By attack strength": _plot(results, _by_strength, "Share of words edited", DETECTED),
        "Against quality": _plot(results, _by_quality, "Log-perplexity under the starting model", DETECTED),
    }
    ours = results[0]
    quoted = zip(study.prompts, ours.written.texts, ours.marked, study.starting.texts, ours.unmarked, strict=False)
    templates = Environment(
        loader=PackageLoader("trl_watermark.evaluation", "."), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("page.html.jinja").render(
        study=study,
        report=report,
        methods=[result.method.name for result in results],
        problems=problems(ours.figures),
        tables=tables,
        plots=plots,
        quoted=list(quoted)[:SAMPLES_SHOWN],
        show=show,
        remark=remark,
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _plot(results: Sequence[Result], draw: Callable[..., None], xlabel: str, ylabel: str, **options: Any) -> str:
    """A PNG in base64, or nothing if there is nothing to draw."""
    canvas = Canvas(figsize=(5.2, 3.6), dpi=130, layout="constrained")
    axes = canvas.subplots()
    for index, result in enumerate(results):
        draw(axes, result, color=f"C{index}")
    axes.set(xlabel=xlabel, ylabel=ylabel, ylim=(0, 1.03), **options)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    if not axes.get_legend_handles_labels()[0]:
        return ""
    axes.legend(frameon=False, fontsize="small")
    image = io.BytesIO()
    canvas.savefig(image, format="png")
    return base64.b64encode(image.getvalue()).decode()


def _roc(axes: Any, result: Result, color: str) -> None:
    marked, thresholds = strengths(result.marked), np.sort(strengths(result.unmarked))[::-1]
    rates = np.arange(1, len(thresholds) + 1) / len(thresholds)
    axes.step(rates, (marked[:, None] >= thresholds).mean(0), where="post", color=color, label=result.method.name)


def _by_length(axes: Any, result: Result, color: str) -> None:
    points = [(f.num_tokens, f) for f in _plotted(result) if f.num_tokens and WITH_PROMPT not in f.name]
    _line(axes, points, result.method.name, color=color)


def _by_strength(axes: Any, result: Result, color: str) -> None:
    unedited = [(0.0, figure) for figure in _headline(result)]
    for kind, style in (("substitute", "-"), ("delete", "--"), ("insert", ":")):
        if kind in result.by_strength:
            _line(
                axes, unedited + result.by_strength[kind], f"{result.method.name}, {kind}", color=color, linestyle=style
            )


def _by_quality(axes: Any, result: Result, color: str) -> None:
    points = [(fmean(result.written.log_perplexity), figure) for figure in _headline(result)]
    _line(axes, points, result.method.name, color=color)


def _headline(result: Result) -> list[Figure]:
    return [figure for figure in _plotted(result) if figure.name == WHOLE_RESPONSES]


def _plotted(result: Result) -> list[Figure]:
    first_sample = next(iter(by_sample(result.figures).values()))
    return [f for f in first_sample if f.metric == "detection" and f.fpr == DEFAULT_FPR and f.value is not None]


def _line(axes: Any, points: Sequence[tuple[float, Any]], name: str, **style: Any) -> None:
    if points:
        places, figures = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        errors = [[f.value - f.low for f in figures], [f.high - f.value for f in figures]]
        axes.errorbar(places, [f.value for f in figures], errors, marker="o", elinewidth=0.6, label=name, **style)
