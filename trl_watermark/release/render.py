"""The cards as people read them."""

import re
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import PercentFormatter

from trl_watermark.evaluation.detection import WITH_PROMPT
from trl_watermark.evaluation.figures import Figure, by_sample, label, remark, show
from trl_watermark.release import headline
from trl_watermark.release.card import MARK_ONLY, DetectorCard

MODEL_CARD_NAME = "README.md"
DETECTOR_CARD_NAME = "DETECTOR_CARD.md"
PLOT_NAME = "detector_card.png"
MAX_SOURCES_PLOTTED = 10
PLOTTED_FPR = 0.01  # For false positives: a card's samples are too small to show one in a thousand.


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
    templates.filters |= {"show": lambda figure: Markdown(show(figure)), "remark": remark, "label": label}
    templates.filters |= {"by_name": _by_name, "trusted": Markdown}
    values = {
        "card": card,
        "bought": headline.bought(card),
        "paid": headline.paid(card),
        "samples": by_sample(card.figures),
        "trainers": [stage.method for stage in card.training.all_stages if stage.method not in (None, MARK_ONLY)],
        "mark_only": MARK_ONLY,
        "licence": licence.get("license"),
    }
    body = templates.get_template("model_card.md.jinja").render(values)
    metadata = _metadata(card, licence).to_yaml()
    (folder / MODEL_CARD_NAME).write_text(f"---\n{metadata}\n---\n\n{body}", encoding="utf-8")
    detector_card = templates.get_template("detector_card.md.jinja").render(values)
    (folder / DETECTOR_CARD_NAME).write_text(detector_card, encoding="utf-8")
    _plot(card, folder / PLOT_NAME)
    card.save(folder)


def _by_name(figures: list[Figure]) -> list[dict[float | None, Figure]]:
    """A table's rows, each from a threshold to its figure. A name that comes again starts a row of its own."""
    rows: list[dict[float | None, Figure]] = []
    latest: dict[str, dict[float | None, Figure]] = {}
    for figure in figures:
        if figure.name not in latest or figure.fpr in latest[figure.name]:
            latest[figure.name] = {}
            rows.append(latest[figure.name])
        latest[figure.name][figure.fpr] = figure
    return rows


def _metadata(card: DetectorCard, licence: dict[str, str]) -> ModelCardData:
    results = [
        EvalResult(
            task_type="text-generation",
            dataset_type="held-out-prompts",
            dataset_name="Held-out prompts",
            metric_type=f"watermark_{figure.metric}",
            metric_name=one_line(
                f"{figure.name}, p ≤ {figure.fpr}, n = {figure.n} ({figure.sample or 'release check'})"
            ),
            metric_value=round(figure.value, 4),
        )
        for figure in card.figures
        if figure.fpr is not None and figure.num_tokens is None and figure.value is not None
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


def _plot(card: DetectorCard, path: Path) -> None:
    canvas = Canvas(figsize=(10, 3.9), dpi=110, layout="constrained")
    by_length, by_source = canvas.subplots(1, 2)
    figures = [figure for figure in card.figures if figure.value is not None]
    fpr = min((figure.fpr for figure in figures if figure.fpr), default=card.thresholds.default_fpr)
    openings = (f for f in figures if f.num_tokens and f.fpr == fpr and WITH_PROMPT not in f.name)
    for sample, rows in by_sample(sorted(openings, key=lambda figure: figure.num_tokens or 0)).items():
        lengths = [figure.num_tokens for figure in rows]
        by_length.plot(lengths, [figure.value for figure in rows], "o-", label=one_line(sample or "release check"))
        by_length.fill_between(lengths, [f.low for f in rows], [f.high for f in rows], alpha=0.15, lw=0)
    by_length.set(title=f"This model's texts detected at p ≤ {fpr}", xlabel="Tokens", ylim=(0, 1.02))
    by_length.yaxis.set_major_formatter(PercentFormatter(1))
    if by_length.lines:
        for text in canvas.legend(loc="outside lower left", frameon=False, fontsize="small", ncols=2).get_texts():
            text.set_parse_math(False)

    rows = [f for f in figures if f.metric == "false_positives" and f.fpr == PLOTTED_FPR]
    rows = [figure for figure in rows if figure.sample == rows[0].sample][:MAX_SOURCES_PLOTTED]
    by_source.hlines(range(len(rows)), [f.low for f in rows], [f.high for f in rows])
    by_source.plot([figure.value for figure in rows], range(len(rows)), "o", clip_on=False)
    by_source.axvline(PLOTTED_FPR, color="grey", linestyle="--")
    by_source.set_yticks(range(len(rows)), [one_line(figure.name)[:40] for figure in rows], parse_math=False)
    by_source.set(title=f"Unmarked texts flagged at p ≤ {PLOTTED_FPR}", xlabel="With 95% intervals", xlim=(0, None))
    by_source.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    by_source.xaxis.set_major_formatter(PercentFormatter(1))
    for axes in (by_length, by_source):
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, metadata={"Software": None})
