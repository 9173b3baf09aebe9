"""Judge whether texts, or a suspect model, came from a watermarked model."""

__lazy_modules__ = [
    "trl_watermark.data.readers",
    "trl_watermark.detectors.base",
    "trl_watermark.detectors.panel",
    "trl_watermark.evaluation.measure",
]

import csv
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import Annotated

from typer import Argument

from trl_watermark.cli.flags import Also, DetectorArgument, Fpr, exclusive, panel
from trl_watermark.data.readers import read_source
from trl_watermark.detectors.base import Detection
from trl_watermark.detectors.panel import Panel
from trl_watermark.errors import WatermarkError, printable
from trl_watermark.evaluation.measure import sample_suspect

EXAMPLES = (
    "trlwm detect run essay.txt",
    "trlwm detect run posts.jsonl --fpr 0.0001 --json",
    "trlwm detect run --model OWNER/SUSPECT",
)
TEXTS_PER_BATCH, CHARACTERS_PER_BATCH = 256, 2**20
CSV_COLUMNS = ("id", "verdict", "is_watermarked", "p_value", "score", "num_scored_tokens", "passages", "detector_id")
EXCERPT_CHARACTERS = 160

Text = tuple[str | int, str]  # With its id first.

reading, verdict, printing = panel("What to judge"), panel("The verdict"), panel("Output")


def run(
    detector: DetectorArgument,
    files: Annotated[
        list[str] | None,
        Argument(metavar="FILE", help="A text, a table with a 'text' column, a folder, a Hub dataset, or -."),
    ] = None,
    typed: Annotated[
        list[str] | None, reading("--text", metavar="TEXT", help="A text to judge. May be repeated.")
    ] = None,
    model: Annotated[
        str | None, reading(metavar="ID", help="Sample this suspect model, and give one verdict on it.")
    ] = None,
    samples: Annotated[int, reading(metavar="N", min=1, help="Texts to draw from --model.")] = 100,
    fpr: Fpr = 0.001,
    also: Also = None,
    pool: Annotated[
        bool, verdict("--pool", help="Give one verdict on all the texts, as coming from one model.")
    ] = False,
    as_json: Annotated[bool, printing("--json", help="Print one JSON object for each text.")] = False,
    as_csv: Annotated[bool, printing("--csv", help="Print one CSV row for each text.")] = False,
) -> None:
    exclusive({"--json": as_json, "--csv": as_csv})
    if model and (files or typed):
        raise WatermarkError("--model writes its own texts, so it takes no FILE or --text.")
    texts = iter(()) if model else _read_texts(files or [], typed or [])
    first = next(texts, None)  # Bad input is reported before the model loads.

    panel = Panel.from_pretrained([detector, *(also or [])])
    texts = chain([first], texts) if first else _sample(model, samples)
    if pool or model:
        results = iter([(panel.detect_pooled([text for _, text in texts], fpr), "")])
    else:
        results = (
            pair for ids, batch in _batches(texts) for pair in zip(panel.detect(batch, fpr, ids), batch, strict=True)
        )
    table, verdicts = csv.writer(sys.stdout), set()
    if as_csv:
        table.writerow(CSV_COLUMNS)
    for result, text in results:
        verdicts.add(result.verdict)
        if as_csv:
            table.writerow(_cells(result))
        else:
            print(json.dumps(asdict(result)) if as_json else _lines(result, text, bool(also)))
        sys.stdout.flush()
    if "not_detected" in verdicts and not as_json and not as_csv:
        print('"No watermark found" does not mean that a person wrote the text.', file=sys.stderr)


def _read_texts(files: list[str], typed: list[str]) -> Iterator[Text]:
    if not files and not typed and sys.stdin.isatty():
        raise WatermarkError("Give a file, --text, or - for standard input.")
    for source in files or ([] if typed else ["-"]):
        row = None
        for row in read_source(source):
            own_id = row.fields.get("id")
            yield own_id if isinstance(own_id, str | int) and own_id != "" else row.location, row.written_text()
        if row is None:
            raise WatermarkError(f"{source} holds no text.")
    for number, text in enumerate(typed, 1):
        yield f"text:{number}", text


def _sample(name: str, count: int) -> Iterator[Text]:
    return enumerate(sample_suspect(name, count))


def _batches(texts: Iterator[Text]) -> Iterator[tuple[list[str | int], list[str]]]:
    ids: list[str | int] = []
    batch: list[str] = []
    for text_id, text in texts:
        ids.append(text_id)
        batch.append(text)
        if len(batch) == TEXTS_PER_BATCH or sum(map(len, batch)) > CHARACTERS_PER_BATCH:
            yield ids, batch
            ids, batch = [], []
    yield ids, batch


def _cells(result: Detection) -> list[object]:
    text_id = printable(str(result.id))
    # A leading apostrophe keeps a spreadsheet from running the id as a formula.
    safe_id = f"'{text_id}" if text_id.lstrip().startswith(("=", "+", "-", "@")) else text_id
    row = vars(result) | {"id": safe_id, "passages": " ".join(f"{p.start}..{p.end}" for p in result.passages)}
    return [row[column] for column in CSV_COLUMNS]


def _lines(result: Detection, text: str, names_detector: bool) -> str:
    chance = f"p = {result.p_value:.2g}" if result.p_value > 1e-300 else "p < 1e-300"
    evidence = f"{chance}, score {result.score:.1f}, {result.num_scored_tokens} tokens"
    verdict = {
        "watermarked": f"WATERMARKED ({evidence})" + (f" by detector {result.detector_id}" if names_detector else ""),
        "not_detected": f"no watermark found ({evidence})",
        "too_short": f"too short to judge ({result.num_scored_tokens} tokens, not counting repeats)",
    }[result.verdict]
    lines = [f"{printable(str(result.id))}: {verdict}"]
    for passage in result.passages:
        if passage.end - passage.start < len(text.strip()):
            words = " ".join(text[passage.start : passage.end].split())
            half = EXCERPT_CHARACTERS // 2
            excerpt = words if len(words) <= EXCERPT_CHARACTERS else f"{words[:half]} … {words[-half:]}"
            lines.append(f"  characters {passage.start} to {passage.end}: {printable(excerpt)}")
    return "\n".join(lines)
