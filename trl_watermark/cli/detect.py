"""Judge whether texts, or a suspect model, came from a watermarked model."""

__lazy_modules__ = [
    "torch",
    "trl_watermark.cli.verdicts",
    "trl_watermark.data.entries",
    "trl_watermark.detectors.base",
    "trl_watermark.detectors.panel",
    "trl_watermark.evaluation.measure",
]

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Annotated, Literal

import torch
from typer import Argument, Exit

from trl_watermark.cli.flags import Also, DetectorArgument, Fpr, exclusive, panel
from trl_watermark.cli.verdicts import CsvOutput, JsonOutput, PlainOutput, say
from trl_watermark.data.entries import Entry, Sources
from trl_watermark.detectors.base import Detection
from trl_watermark.detectors.panel import Panel
from trl_watermark.errors import WatermarkError, first_line
from trl_watermark.evaluation.measure import sample_suspect

EXAMPLES = (
    "trlwm detect run essay.docx",
    "trlwm detect run posts.xlsx --column body --csv",
    "trlwm detect run posts.jsonl --fpr 0.0001 --json",
    "trlwm detect run --model OWNER/SUSPECT",
)
TEXTS_PER_BATCH, CHARACTERS_PER_BATCH = 256, 2**20

reading, verdict, running, printing = map(panel, ("What to judge", "The verdict", "Hardware", "Output"))


def run(
    detector: DetectorArgument,
    files: Annotated[
        list[str] | None,
        Argument(metavar="FILE", help="A text, a document, a table, a folder, a Hub dataset, or -."),
    ] = None,
    typed: Annotated[
        list[str] | None, reading("--text", metavar="TEXT", help="A text to judge. May be repeated.")
    ] = None,
    column: Annotated[
        str | None, reading(metavar="NAME", help="The column of texts, if not text, completion or messages.")
    ] = None,
    prompt: Annotated[
        str | None, reading(metavar="TEXT", help="What the model was asked, for texts with no prompt of their own.")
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
    device: Annotated[
        str | None, running(metavar="NAME", help="Such as cpu, cuda:1 or mps. By default a GPU, if there is one.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "auto"],
        running(help="float32 scores the same on any machine. auto takes bfloat16 where that is faster."),
    ] = "float32",
    as_json: Annotated[bool, printing("--json", help="Print one JSON object for each text.")] = False,
    as_csv: Annotated[bool, printing("--csv", help="Print a CSV row for each text, with its other columns.")] = False,
) -> None:
    exclusive({"--json": as_json, "--csv": as_csv})
    exclusive({"--prompt": prompt, "--pool or --model": pool or model})
    if model and (files or typed):
        raise WatermarkError("--model writes its own texts, so it takes no FILE or --text.")
    if not (model or files or typed):
        if sys.stdin.isatty():
            raise WatermarkError("Give a file, --text, or - for standard input.")
        files = ["-"]
    sources = Sources(files or [], column, report=say)
    entries = chain(sources, (Entry(f"text:{number}", text) for number, text in enumerate(typed or [], 1)))
    first = next(entries, None)  # Bad input is reported before the model loads.
    if first is None and not model:
        raise WatermarkError("None of the files could be read.")
    entries = chain([first] if first else [], entries)

    judges = _load([detector, *(also or [])], dtype, device)
    with closing(CsvOutput() if as_csv else JsonOutput() if as_json else PlainOutput(bool(also))) as output:
        if pool or model:
            texts = sample_suspect(model, samples) if model else [entry.text for entry in entries]
            output.add(Entry("pooled", ""), judges.detect_pooled(texts, fpr))
        for batch in _batches(replace(entry, prompt=entry.prompt or prompt) for entry in entries):
            for entry, result in zip(batch, _judged(judges, batch, fpr), strict=True):
                output.add(entry, result)
    output.summarize()
    if sources.failed or sources.skipped:
        say(f"{len(sources.failed) + len(sources.skipped):,} of {sources.num_files:,} files could not be read.")
    if sources.failed:
        raise Exit(1)


def _load(detectors: list[str], dtype: str, device: str | None) -> Panel:
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # By the kind of device that is missing.
        raise WatermarkError(f"--device {device} can't be used here: {first_line(error)}") from None
    return Panel.from_pretrained(detectors, None if dtype == "auto" else getattr(torch, dtype), device)


def _judged(judges: Panel, batch: list[Entry], fpr: float) -> list[Detection]:
    """A conversation that the model's chat template refuses costs its text the prompt, and stops no other."""
    try:
        return judges.detect([e.text for e in batch], fpr, [e.id for e in batch], [e.prompt for e in batch])
    except WatermarkError as error:
        if len(batch) > 1:
            return [result for entry in batch for result in _judged(judges, [entry], fpr)]
        results = judges.detect([batch[0].text], fpr, [batch[0].id])
        say(f"{batch[0].id} was judged without its prompt. {error}")
        return results


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        size += len(entry.text)
        if len(batch) == TEXTS_PER_BATCH or size > CHARACTERS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
