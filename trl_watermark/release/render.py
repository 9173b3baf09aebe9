"""The cards as people read them."""

import re
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import PercentFormatter

from trl_watermark.evaluation.figures import Figure, show
from trl_watermark.evaluation.measure import FPRS, WHOLE_RESPONSES
from trl_watermark.release.card import MARK_ONLY, DetectorCard

MODEL_CARD_NAME = "README.md"
DETECTOR_CARD_NAME = "DETECTOR_CARD.md"
PLOT_NAME = "detector_card.png"
MAX_SOURCES_PLOTTED = 10
COLOURS = ("#0b6e99", "#d1611f")


class Markdown(str):
    """Text of our own, which templates leave unescaped."""


def one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def escape(value: object) -> str:
    """Keep a user's text as text: no markup, link, table cell, formula or new block."""
    if isinstance(value, Markdown):
        return value
    return re.sub(r"([\\`*_{}\[\]<>#!|~&$:@]|(?<=www)\.)", r"\\\1", one_line(str(value)))


def write_cards(card: DetectorCard, licence: dict[str, str], folder: Path) -> None:
    templates = Environment(
        loader=PackageLoader("trl_watermark.release", "."),
        undefined=StrictUndefined,
        finalize=escape,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"show": lambda figure: Markdown(show(figure)), "by_name": _by_name, "trusted": Markdown}
    headline = [f for f in card.figures if f.metric == "detection" and f.name == WHOLE_RESPONSES]
    values = {"card": card, "headline": headline, "fprs": FPRS, "licence": licence.get("license")}
    trainers = [stage.method for stage in card.training.all_stages if stage.method not in (None, MARK_ONLY)]
    values |= {"trainers": trainers, "mark_only": MARK_ONLY}
    body = templates.get_template("model_card.md.jinja").render(values)
    metadata = _metadata(card, licence).to_yaml()
    (folder / MODEL_CARD_NAME).write_text(f"---\n{metadata}\n---\n\n{body}", encoding="utf-8")
    detector_card = templates.get_template("detector_card.md.jinja").render(values)
    (folder / DETECTOR_CARD_NAME).write_text(detector_card, encoding="utf-8")
    _plot(card.figures, folder / PLOT_NAME)
    card.save(folder)


def _by_name(figures: list[Figure], metric: str) -> dict[str, dict[float | None, Figure]]:
    rows: dict[str, dict[float | None, Figure]] = {}
    for figure in figures:
        if figure.metric == metric:
            rows.setdefault(figure.name, {})[figure.fpr] = figure
    return rows


def _metadata(card: DetectorCard, licence: dict[str, str]) -> ModelCardData:
    results = [
        EvalResult(
            task_type="text-generation",
            dataset_type="held-out-prompts",
            dataset_name="Held-out prompts",
            metric_type=f"watermark_{figure.metric}",
            metric_name=one_line(f"{figure.name}, p ≤ {figure.fpr}, n = {figure.n}"),
            metric_value=round(figure.value, 4),
        )
        for figure in card.figures
        if figure.fpr is not None and figure.num_tokens is None
    ]
    return ModelCardData(
        model_name=one_line(card.name),
        base_model=card.training.base_model,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["watermark", "trl-watermark", "trl"],
        eval_results=results,
        license=licence.get("license"),
        license_name=licence.get("license_name"),
        license_link=licence.get("license_link"),
    )


def _plot(figures: list[Figure], path: Path) -> None:
    canvas = Canvas(figsize=(10, 3.4), dpi=110, layout="constrained")
    by_length, by_source = canvas.subplots(1, 2)
    for fpr, colour in zip(FPRS, COLOURS, strict=True):
        rows = [f for f in figures if f.metric == "detection" and f.num_tokens and f.fpr == fpr]
        rows.sort(key=lambda figure: figure.num_tokens or 0)
        lengths = [figure.num_tokens for figure in rows]
        by_length.plot(lengths, [figure.value for figure in rows], "o-", color=colour, label=f"p ≤ {fpr}")
        by_length.fill_between(lengths, [f.low for f in rows], [f.high for f in rows], color=colour, alpha=0.15, lw=0)
    by_length.set(title="This model's texts detected", xlabel="Tokens", ylim=(0, 1.02))
    by_length.yaxis.set_major_formatter(PercentFormatter(1))
    by_length.legend(loc="lower right", frameon=False)

    rows = [figure for figure in figures if figure.metric == "false_positives" and figure.fpr == FPRS[0]]
    rows = rows[:MAX_SOURCES_PLOTTED]
    by_source.hlines(range(len(rows)), [f.low for f in rows], [f.high for f in rows], color=COLOURS[0])
    by_source.plot([figure.value for figure in rows], range(len(rows)), "o", color=COLOURS[0], clip_on=False)
    by_source.axvline(FPRS[0], color="grey", linestyle="--")
    by_source.set_yticks(range(len(rows)), [one_line(figure.name)[:40] for figure in rows], parse_math=False)
    by_source.set(title=f"Unmarked texts flagged at p ≤ {FPRS[0]}", xlabel="With 95% intervals", xlim=(0, None))
    by_source.set_ylim(len(rows) - 0.5, -0.5)
    by_source.xaxis.set_major_formatter(PercentFormatter(1))
    for axes in (by_length, by_source):
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, metadata={"Software": None})
